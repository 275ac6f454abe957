"""A race as tables. A contender that did not reach the score has only a bound on its time, and is shown so."""

import math
import statistics
from typing import NamedTuple

from benchmark.common.tables import NOT_AVAILABLE, Entry, Number, Table
from benchmark.speed.contenders import RACERS
from benchmark.speed.race import PATIENCE, Finish

Finishes = dict[str, list[Finish]]  # by contender, with one for each seed from 1


class Bounds(NamedTuple):
    """What is known of a positive number."""

    low: float
    high: float

    def text(self, decimals: int) -> str:
        low, high = f"{self.low:.{decimals}f}", f"{self.high:.{decimals}f}"
        if self.low == self.high:
            return low
        if self.high == math.inf:
            return f"more than {low}" if self.low else NOT_AVAILABLE
        return f"{low} to {high}" if self.low else f"less than {high}"


def time_to_score(finish: Finish) -> Bounds:
    return Bounds(finish.seconds, finish.seconds if finish.outcome == "reached" else math.inf)


def speed_up(ours: Bounds, theirs: Bounds) -> Bounds:
    return Bounds(theirs.low / ours.high, theirs.high / ours.low)


def median(values: list[Bounds]) -> Bounds:
    return Bounds(statistics.median(x.low for x in values), statistics.median(x.high for x in values))


def race_table(finishes: Finishes, env_id: str, score: float) -> Table:
    table = Table(
        ["contender", "seed", "outcome", "seconds", "script's speed-up", "steps", "return"],
        caption=f"Wall time from launch to a training return of {score:g} on {env_id}. The others are stopped at "
        f"{PATIENCE} times the script's time, and speed-ups are taken within a seed.",
    )
    our_times = [time_to_score(finish) for finish in finishes["script"]]
    for name, seeds in finishes.items():
        description = RACERS[name].description
        times = [time_to_score(finish) for finish in seeds]
        ratios = [speed_up(ours, theirs) for ours, theirs in zip(our_times, times)]
        for seed, (finish, seconds, ratio) in enumerate(zip(seeds, times, ratios), 1):
            row: list[Entry] = [description, seed, finish.outcome, seconds.text(1)]
            row += [None if name == "script" else ratio.text(2), finish.steps, Number(finish.training_return, ".1f")]
            table.rows.append(row)
        reached = f"{sum(finish.outcome == 'reached' for finish in seeds)} of {len(seeds)} reached"
        median_ratio = None if name == "script" else median(ratios).text(2)
        table.rows.append([description, "median", reached, median(times).text(1), median_ratio, None, None])
    return table


def finish_table(finishes: Finishes, env_id: str, score: float) -> Table:
    table = Table(["contender", "env_id", "score", "seed", *Finish._fields])
    for name, seeds in finishes.items():
        for seed, finish in enumerate(seeds, 1):
            mean = None if finish.training_return is None else round(finish.training_return, 4)
            table.rows.append([name, env_id, score, seed, finish.outcome, round(finish.seconds, 4), finish.steps, mean])
    return table
