"""Other libraries' published scores."""

import re
from typing import NamedTuple


class Source(NamedTuple):
    name: str
    method: str


TIANSHOU = Source("Tianshou PPO", "test return at 1M steps, mean of 10 seeds, -v3 tasks (thu-ml/tianshou)")
SB3_ZOO = Source(
    "SB3 zoo PPO",
    "deterministic evaluation of one 1M-step run, tuned per task, -v3 tasks (DLR-RM/rl-baselines3-zoo)",
)
CLEANRL = Source("CleanRL PPO", "training return at 1M steps, -v4 tasks (vwxyzjn/cleanrl)")

SCORES = {
    TIANSHOU: {"HalfCheetah": 5650, "Hopper": 2483, "Walker2d": 3410, "Ant": 3141, "Swimmer": 65, "Humanoid": 732},
    SB3_ZOO: {"HalfCheetah": 5819, "Hopper": 2410, "Walker2d": 3479, "Ant": 1327, "Swimmer": 282},
    CLEANRL: {"HalfCheetah": 1443, "Hopper": 2383, "Walker2d": 2288, "Humanoid": 716},
}


def family(task: str) -> str:
    """Hopper-v4 gives Hopper. A task with --env-kwargs stays as it is, and so matches nothing."""
    return re.sub(r"^(?:gymnasium:)?(\w+)-v[345]$", r"\1", task)


def published_scores(task: str) -> dict[Source, int]:
    return {source: scores[family(task)] for source, scores in SCORES.items() if family(task) in scores}
