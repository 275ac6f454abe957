"""What benchmark.speed compares a script with. Each peer runs in a process of its own and logs as a script does.

    python -m benchmark.speed.peers NAME RUN_DIR STEPS OUT_DIR

RUN_DIR is a run of the script, which supplies the environment, hyperparameters, networks and thread count.
The peers of a race have their own hyperparameters, networks and budgets, and STEPS can only shorten those budgets.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark.common.cli import MAX_STEPS, between, make_parser, run_tool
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
    "rl_games-published": rl_games_published,
    "rl_games-published-compile": partial(rl_games_published, compiled=True),
    "sb3-zoo": sb3_zoo,
    "sb3-zoo-envpool": partial(sb3_zoo, on_envpool=True),
}


def main(argv: list[str]) -> int:
    parser = make_parser("peers", __doc__)
    add = parser.add_argument
    add("name", choices=list(PEERS), metavar="NAME", help=f"one of: {', '.join(PEERS)}")
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("steps", type=between(0, MAX_STEPS), metavar="STEPS")
    add("out_dir", type=Path, metavar="OUT_DIR", help="an existing folder, for the peer's metrics.jsonl")
    args = parser.parse_args(argv)
    PEERS[args.name](Workload(args.run_dir, args.steps, args.out_dir))
    return 0


if __name__ == "__main__":
    run_tool(main)
