"""A race to a score: the rule for reaching it, running one contender until it does, and the tables.

A contender that did not reach the score has only a bound on its time, and is shown so.
"""

import json
import math
import statistics
import time
from collections import deque
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmark.common.cli import ToolError
from benchmark.common.processes import stop_all
from benchmark.common.run_directories import EPISODES, RETURN, is_number, read_config
from benchmark.common.tables import NOT_AVAILABLE, Entry, Number, Table
from benchmark.speed.contenders import POLL_SECONDS, RACERS, launch

RECENT_EPISODES = 128  # those under way included
RECENT_OFF_POLICY = 12  # the same for a race of off-policy learners, whose whole run may have only 100
PATIENCE = 3  # times the script's time, after which another contender is stopped


class TrainingReturn:
    """The mean return of the last `episodes`, of which one in each environment has no return yet.

    With n environments an episode of length L is spread over n L steps of training, so its return describes the
    policy of n L / 2 steps ago. A mean over the last k returns adds k L / 2. Keeping n + k fixed makes that delay
    the same for few environments and for many.
    """

    def __init__(self, num_envs: int, episodes: int = RECENT_EPISODES) -> None:
        self.returns: deque[float] = deque(maxlen=max(episodes - num_envs, episodes // 2))

    def add(self, row: dict[str, Any]) -> None:
        """A row of a log holds the mean of its episodes, which then stands for each of them."""
        if is_number(row.get(RETURN)):
            self.returns.extend([row[RETURN]] * int(row.get(EPISODES, 1)))

    @property
    def mean(self) -> float | None:
        return math.fsum(self.returns) / len(self.returns) if self.returns else None

    def reaches(self, score: float) -> bool:
        return len(self.returns) == self.returns.maxlen and math.fsum(self.returns) >= score * len(self.returns)


class Finish(NamedTuple):
    outcome: Literal["reached", "stopped", "budget spent"]
    seconds: float  # since the launch
    steps: int  # at the last row of the log
    training_return: float | None


def whole_lines(path: Path, start: int) -> list[bytes]:
    """From a position on, in a file that another process is writing or has yet to create."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(start)
        return [line for line in file.readlines() if line.endswith(b"\n")]


def run_to_score(
    words: list[str], out_dir: Path, score: float, limit: float = math.inf, episodes: int = RECENT_EPISODES
) -> Finish:
    """Run `python *words`, which logs to `out_dir`, and kill it at the score or after `limit` seconds."""
    position = 0
    recent: TrainingReturn | None = None
    latest = Finish("budget spent", 0, 0, None)
    started_at = time.perf_counter()
    child = launch(words, out_dir)
    try:
        while True:
            status = child.process.poll()  # first, so that the rows written just before an exit are read
            seconds = time.perf_counter() - started_at
            for line in whole_lines(out_dir / "metrics.jsonl", position):
                position += len(line)
                row = json.loads(line)
                recent = recent or TrainingReturn(read_config(out_dir)["args"]["num_envs"], episodes)
                recent.add(row)
                latest = Finish("budget spent", seconds, row["global_step"], recent.mean)
                if recent.reaches(score):
                    return latest._replace(outcome="reached")
            if status:
                raise ToolError(f"{out_dir.name} failed: {child.error()}")
            if status == 0:
                if recent is None:
                    raise ToolError(f"{out_dir.name} ended without a row in its metrics.jsonl, so it cannot race.")
                return latest
            if seconds >= limit:
                return latest._replace(outcome="stopped", seconds=limit)
            time.sleep(POLL_SECONDS)
    finally:
        stop_all([child], grace_seconds=0)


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
        description = RACERS[name]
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
