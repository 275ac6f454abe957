"""Timings as tables: a summary over the rounds, and the data behind it."""

import statistics
from dataclasses import astuple, fields

from benchmark.common.tables import Entry, MedianAndRange, Number, Table
from benchmark.speed.contenders import CONTENDERS
from benchmark.speed.measurement import Timing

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
