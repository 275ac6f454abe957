"""The two returns that count as 0 and 1 on an environment, and the flag that gives them."""

import math
from typing import Annotated, NamedTuple

from tyro.conf import UseAppendAction, arg

from benchmark.common.cli import ToolError
from benchmark.report.published import REFERENCES, family

ReferenceFlag = Annotated[UseAppendAction[list[tuple[str, float, float]]], arg(metavar="ID LOW HIGH")]


class Reference(NamedTuple):
    low: float
    high: float

    def normalise(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


def built_in_reference(task: str) -> Reference | None:
    bounds = REFERENCES.get(family(task))
    return Reference(*bounds) if bounds else None


def parse_references(triples: ReferenceFlag) -> dict[str, Reference]:
    for env_id, low, high in triples:
        if not math.isfinite(high - low) or low == high:
            raise ToolError(f"--reference {env_id} needs two different numbers, not {low:g} and {high:g}.")
    return {env_id: Reference(low, high) for env_id, low, high in triples}
