"""The two returns that count as 0 and 1 on an environment, and the flag that gives them."""

import argparse
import math
from typing import NamedTuple

from benchmark.common.cli import ToolError
from benchmark.report.published import REFERENCES, family


class Reference(NamedTuple):
    low: float
    high: float

    def normalise(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


def built_in_reference(task: str) -> Reference | None:
    bounds = REFERENCES.get(family(task))
    return Reference(*bounds) if bounds else None


def add_reference_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        nargs=3,
        action="append",
        default=[],
        metavar=("ID", "LOW", "HIGH"),
        help="the scores that count as 0 and 1 when an environment's are normalised; repeat it for several",
    )


def parse_references(triples: list[list[str]]) -> dict[str, Reference]:
    references = {}
    for env_id, low, high in triples:
        try:
            reference = Reference(float(low), float(high))
            if not math.isfinite(reference.high - reference.low) or reference.low == reference.high:
                raise ValueError
        except ValueError:
            raise ToolError(f"--reference {env_id} needs two different numbers, not {low} and {high}.") from None
        references[env_id] = reference
    return references
