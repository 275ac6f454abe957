"""Finding and importing training scripts."""

import sys
import types
import uuid
from pathlib import Path

from benchmark.common.cli import ToolError

ALGOS = Path(__file__).resolve().parents[2] / "algos"
# Tried in this order when no command is given. The first that does not refuse an environment trains it.
PPO_SCRIPTS = [ALGOS / f"ppo_{kind}.py" for kind in ("continuous", "discrete", "atari", "multimodal")]


def load_script(path: Path) -> types.ModuleType:
    """Execute a script as a module, leaving no __pycache__ beside it."""
    if not path.is_file():
        raise ToolError(f"there is no script at {path}. Check the path.")
    module = types.ModuleType(f"script_{uuid.uuid4().hex}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    exec(compile(path.read_bytes(), module.__file__, "exec"), module.__dict__)
    return module
