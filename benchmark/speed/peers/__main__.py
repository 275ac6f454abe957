"""A peer runs in a process of its own, and logs as a script does:

    python -m benchmark.speed.peers NAME RUN_DIR STEPS OUT_DIR

RUN_DIR is a run of the script, which supplies the environment, hyperparameters, networks and thread count.
The peers of a race have their own hyperparameters, networks and budgets, and STEPS can only shorten those budgets.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark.speed.peers.bare_envpool import bare_envpool
from benchmark.speed.peers.published import rl_games_published, sb3_zoo
from benchmark.speed.peers.rl_games import rl_games
from benchmark.speed.peers.sb3 import sb3
from benchmark.speed.peers.workload import Workload

# Each imports its library only when it runs, so that none needs another's, or pays for it in time and memory.
PEERS: dict[str, Callable[[Workload], None]] = {
    "envpool": bare_envpool,
    "rl_games": rl_games,
    "rl_games-compile": partial(rl_games, compiled=True),
    "sb3": sb3,
    "sb3-envpool": partial(sb3, on_envpool=True),
    "sb3-defaults": partial(sb3, matched=False),
    "race:rl_games": rl_games_published,
    "race:rl_games-compile": partial(rl_games_published, compiled=True),
    "race:sb3": sb3_zoo,
    "race:sb3-envpool": partial(sb3_zoo, on_envpool=True),
}

if __name__ == "__main__":
    name, run_dir, steps, out_dir = sys.argv[1:]
    PEERS[name](Workload(Path(run_dir), int(steps), Path(out_dir)))
