"""Finding and importing training scripts."""

import hashlib
import sys
import types
import uuid
from pathlib import Path

from benchmark.common.cli import ToolError

ALGOS = Path(__file__).resolve().parents[2] / "algos"
# Tried in this order when no command is given. The first that does not refuse an environment trains it.
PPO_SCRIPTS = [ALGOS / f"ppo_{kind}.py" for kind in ("continuous", "discrete", "atari", "multimodal")]
# How the SHA-256 of each released script begins: in 35cbc67 and in fef73e0, with LF and with CRLF line ends.
RELEASED = {
    "a2c_continuous": "50e8644acb99e8a1 ff174c7b6afd1cd5 be1b75cc668b69cd 1ca927beba8f3b4f",
    "acer_continuous": "b5a04a86f591dc06 f3fdd0adbc1170e5",
    "acktr_continuous": "523271f478d62bf7 79ca48360a48aedc",
    "appo_atari": "cdb9d2a6e01c4a4b 0a95cbdd955ccf72 c62492193c3e743e e2ea4b26a838029f",
    "avg_ppo_continuous": "f8121a3b77cf1722 7fd1616864925bea ce2f01b1ced3e458 f1adfc684e6515d7",
    "ddpg_continuous": "bfacb540a617117c ef8f4928be300db6 9ce089511ab3c69a 2527420e2e0791dd",
    "dqn_atari": "b5efaa5530f52829 84dd7d88b33b1a22 9eedab5b439dbad2 fcf255e7c0c727b3",
    "dqn_discrete": "142e1f59fed101ff 992f3ff45ea46cc5",
    "ga3c_atari": "00320fc051773108 937c894b5e3e26a2 cd1296ded7e07722 e9b29f20d2634a85",
    "ppo_atari": "07c2984223c16899 170ea012fb9357d9 df52d3086e11a1c7 2afe2088a6ba537e",
    "ppo_atari_lstm": "81a2f3d184457c75 f8e09c28671edb79 44d1a1714bef3ca3 a361d313a3fa633c",
    "ppo_atari_multigpu": "da45ee730c9ee374 895dabd7076f9eaa bfd77eb495f061d1 41b952285500388d",
    "ppo_continuous": "d2dec683d4b33ae3 f24be610bcc13d33 d9a0965ce8a407f3 cb6a92600f55557d",
    "ppo_discrete": "49e7b0f14b154add 1b3fa44d51224ce3 6305a15be5a07f2a c43a77322390e7f2",
    "ppo_multimodal": "566d2d6fc1d74dfe 5a91af0d7e8acd89",
    "sac_continuous": "c82fc17781844a05 16c34684c2766c67 ed3274c5ee79f96a 5f9f1c8ef3bfb313",
    "sac_her": "7637e0819e558a4c 18347473008c2dc2 1e8f324e7bd169ff 66d2e5119b3fb76d",
}


def successor(sha256: str) -> Path | None:
    """Today's version of the released script that has this hash."""
    return next((ALGOS / f"{name}.py" for name, hashes in RELEASED.items() if sha256[:16] in hashes.split()), None)


def script_of(run_dir: Path) -> Path:
    """The script with which to open a run: its own, unless that is an earlier release's, unedited."""
    own = run_dir / "script.py"
    return (own.is_file() and successor(hashlib.sha256(own.read_bytes()).hexdigest())) or own


def read_source(script: Path, advice: str = "Check the path.") -> bytes:
    if not script.is_file():
        raise ToolError(f"there is no script at {script}. {advice}")
    return script.read_bytes()


def load_script(path: Path) -> types.ModuleType:
    """Execute a script as a module, leaving no __pycache__ beside it."""
    module = types.ModuleType(f"script_{uuid.uuid4().hex}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    exec(compile(read_source(path), module.__file__, "exec"), module.__dict__)
    return module
