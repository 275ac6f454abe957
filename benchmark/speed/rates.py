"""Steps per second: timing one contender in a process of its own, from its log, and the tables over the rounds."""

import os
import statistics
import sys
import time
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import NamedTuple

from benchmark.common.cli import ToolError
from benchmark.common.processes import stop_all
from benchmark.common.tables import Entry, MedianAndRange, Number, Table
from benchmark.speed.contenders import CONTENDERS, POLL_SECONDS, launch

WARM_UP_ROWS = 2  # compiling and first-call costs fall in these iterations
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit in which the system reports peak memory


class Usage(NamedTuple):
    """What can be seen of a contender from outside."""

    first_row_after: float  # seconds from launch to the first row of its log
    peak_mb: float | None  # unknown on Windows


@dataclass
class Timing:
    steps_per_second: float
    start_up: float  # seconds from launch to the first step
    warm_up: float  # seconds that the first iterations took beyond the steady rate
    peak_mb: float | None
    simulator: float  # shares of the steady time, which overlap if the script learns while it simulates
    inference: float
    update: float


def execute(words: list[str], out_dir: Path) -> Usage:
    """Run `python *words`, which writes its metrics.jsonl to `out_dir`."""
    log = out_dir / "metrics.jsonl"
    peak_mb = None
    started_at = time.perf_counter()
    child = launch(words, out_dir)
    try:
        while not (log.exists() and log.stat().st_size) and child.process.poll() is None:
            time.sleep(POLL_SECONDS)
        first_row_after = time.perf_counter() - started_at
        if sys.platform != "win32" and child.process.returncode is None:
            _, status, resources = os.wait4(child.process.pid, 0)
            child.process.returncode = os.waitstatus_to_exitcode(status)
            peak_mb = resources.ru_maxrss * MAXRSS_BYTES / 1e6
        if child.process.wait():
            raise ToolError(f"{out_dir.name} failed: {child.error()}")
    finally:
        stop_all([child])
    return Usage(first_row_after, peak_mb)


def read_timing(rows: list[dict[str, float]], usage: Usage) -> Timing:
    if len(rows) <= WARM_UP_ROWS:
        raise ToolError(f"only {len(rows)} iterations fit, and {WARM_UP_ROWS} are warm-up. Raise --steps.")
    first, warm, last = rows[0], rows[WARM_UP_ROWS - 1], rows[-1]

    def steady(total: str) -> float:
        """What a running total of the log gained after the warm-up."""
        return last[total] - warm[total]

    seconds = steady("wall_time")
    rate = steady("global_step") / seconds
    return Timing(
        steps_per_second=rate,
        start_up=usage.first_row_after - first["wall_time"],
        warm_up=max(0, warm["wall_time"] - warm["global_step"] / rate),
        peak_mb=usage.peak_mb,
        simulator=steady("time/simulator") / seconds,
        inference=steady("time/inference") / seconds,
        update=steady("time/update") / seconds,
    )


Timings = dict[str, list[Timing]]  # by contender, with one for each round
# The columns that hold only a median: the heading, the field of Timing, and the format.
MEDIANS = [
    ("start-up s", "start_up", ".1f"),
    ("warm-up s", "warm_up", ".1f"),
    ("peak MB", "peak_mb", ".0f"),
    ("simulator", "simulator", ".1%"),
    ("inference", "inference", ".1%"),
    ("update", "update", ".1%"),
]


def speed_table(timings: Timings) -> Table:
    table = Table(
        ["contender", "steps per second", "script's speed-up", *(heading for heading, _, _ in MEDIANS)],
        caption=f"Medians of {len(timings['script'])} interleaved rounds, with the range. Speed-ups are taken within "
        "a round. Warm-up is what the first iterations, compiling included, cost beyond the steady rate.",
    )
    for name, rounds in timings.items():
        rates = [timing.steps_per_second for timing in rounds]
        ratios = [ours.steps_per_second / rate for ours, rate in zip(timings["script"], rates)]
        speed_up = None if name == "script" else MedianAndRange(ratios, ".2f")
        row: list[Entry] = [CONTENDERS[name].description, MedianAndRange(rates, ".0f"), speed_up]
        for _, field, format in MEDIANS:
            values = [getattr(timing, field) for timing in rounds]
            row.append(Number(None if None in values else statistics.median(values), format))
        table.rows.append(row)
    return table


def round_table(timings: Timings) -> Table:
    table = Table(["contender", "round", *(field.name for field in fields(Timing))])
    for name, rounds in timings.items():
        for number, timing in enumerate(rounds, 1):
            values = [None if value is None else round(value, 4) for value in astuple(timing)]
            table.rows.append([name, number, *values])
    return table
