"""The two returns that count as 0 and 1 on an environment, and the flag that gives them."""

import math
from typing import Annotated, NamedTuple

from tyro.conf import UseAppendAction, arg

from benchmark.common.cli import ToolError
from benchmark.report.published import family

ReferenceFlag = Annotated[UseAppendAction[list[tuple[str, float, float]]], arg(metavar="ID LOW HIGH")]
# The returns that count as 1, where nothing counts as 0: the best of the PPO scores in published.py. Add tasks but
# change none, or reports made at different times can no longer be compared.
BEST_PUBLISHED = {"HalfCheetah": 5819, "Hopper": 2483, "Walker2d": 3479, "Ant": 3141, "Swimmer": 282, "Humanoid": 732}


class Reference(NamedTuple):
    low: float
    high: float

    def normalise(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


def built_in_reference(task: str) -> Reference | None:
    best = BEST_PUBLISHED.get(family(task))
    return Reference(0.0, float(best)) if best else None


def parse_references(triples: ReferenceFlag) -> dict[str, Reference]:
    for env_id, low, high in triples:
        if not math.isfinite(high - low) or low == high:
            raise ToolError(f"--reference {env_id} needs two different numbers, not {low:g} and {high:g}.")
    return {env_id: Reference(low, high) for env_id, low, high in triples}
