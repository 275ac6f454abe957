"""What the scripts' optional flags do, a file for each. A script imports this when a run needs it.

The `script.py` of a stored run calls the names in `__all__` for ever, so keep their arguments as they are.
"""

import sys
from typing import Any

from benchmark.extras import environment
from benchmark.extras.compiling import compiled

__all__ = ["attach", "compiled", "upgrade"]


def attach(run: Any) -> None:
    """Check a run's optional flags, and listen to its events for them. This writes nothing."""
    environment.attach(run, sys.modules[type(run).__module__])


def upgrade(config: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Bring a stored run to today's format, in place."""
    from benchmark.extras.upgrading import upgrade

    upgrade(config, checkpoint)
