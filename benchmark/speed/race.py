"""A race to a score: the rule for reaching it, and running one contender until it does."""

import json
import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmark.common.cli import ToolError
from benchmark.common.processes import stop_all
from benchmark.common.run_directories import EPISODES, RETURN, is_number, read_config
from benchmark.speed.measurement import POLL_SECONDS, launch

RECENT_EPISODES = 128  # those under way included
MIN_FINISHED = 64  # of them, however many environments there are
PATIENCE = 3  # times the script's time, after which another contender is stopped


class TrainingReturn:
    """The mean return of the last RECENT_EPISODES episodes, of which one in each environment has no return yet.

    With n environments an episode of length L is spread over n L steps of training, so its return describes the
    policy of n L / 2 steps ago. A mean over the last k returns adds k L / 2. Keeping n + k fixed makes that delay
    the same for few environments and for many.
    """

    def __init__(self, num_envs: int) -> None:
        self.returns: deque[float] = deque(maxlen=max(RECENT_EPISODES - num_envs, MIN_FINISHED))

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


class GrowingLog:
    """A metrics.jsonl that another process is writing, or has yet to create."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0

    def new_rows(self) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.position)
            lines = file.readlines()
        for line in lines:
            if line.endswith(b"\n"):
                self.position += len(line)
                yield json.loads(line)


def run_to_score(words: list[str], out_dir: Path, score: float, limit: float = math.inf) -> Finish:
    """Run `python *words`, which logs to `out_dir`, and kill it at the score or after `limit` seconds."""
    log = GrowingLog(out_dir / "metrics.jsonl")
    recent: TrainingReturn | None = None
    latest = Finish("budget spent", 0, 0, None)
    started_at = time.perf_counter()
    child = launch(words, out_dir)
    try:
        while True:
            status = child.process.poll()  # first, so that the rows written just before an exit are read
            seconds = time.perf_counter() - started_at
            for row in log.new_rows():
                recent = recent or TrainingReturn(read_config(out_dir)["args"]["num_envs"])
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
