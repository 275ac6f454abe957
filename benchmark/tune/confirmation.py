"""The winner against the defaults, on seeds that the search never saw.

The best trial's score is flattered by being the best of many. Fresh seeds tell what it is worth.
"""

import shlex
import statistics
from dataclasses import replace
from pathlib import Path

from benchmark.common.cli import FAILED
from benchmark.common.commands import Command
from benchmark.common.processes import signal_status
from benchmark.common.run_directories import digest, read_run
from benchmark.common.tables import Entry, MeanAndStd, Table
from benchmark.report.references import Reference
from benchmark.run.plan import PlannedRun
from benchmark.run.sweep import sweep
from benchmark.run.workers import Workers


def score_columns(runs: list[PlannedRun], references: dict[str, Reference], seeds: range) -> list[Entry]:
    """The returns on each environment, and the normalised scores of the seeds that have a return on all of them."""
    usable = [run for run in runs if run.finished and not run.fault()]
    returns = {(run.env_id, run.seed): read_run(run.dir).train_return for run in usable}
    means = []
    for seed in seeds:
        scores = [
            scale.normalise(x) for env, scale in references.items() if (x := returns.get((env, seed))) is not None
        ]
        means.append(statistics.mean(scores) if len(scores) == len(references) else None)
    return [*(MeanAndStd([returns.get((env, seed)) for seed in seeds]) for env in references), MeanAndStd(means)]


def command_to_type(command: Command, flags: list[str]) -> str:
    script = command.script.relative_to(Path.cwd()) if command.script.is_relative_to(Path.cwd()) else command.script
    return shlex.join([*command.portable_launcher, str(script), *command.flags, *flags])


def confirm(
    winner: list[str],
    templates: list[PlannedRun],
    references: dict[str, Reference],
    seeds: range,
    workers: Workers,
    folder: Path,
) -> int:
    """`templates` has a run for each environment. Returns the exit status."""
    settings: dict[str, list[PlannedRun]] = {}
    for name, flags, place in [("defaults", [], "defaults"), ("winner", winner, f"winner-{digest(winner)}")]:
        runs = [template.with_flags([*flags, f"--exp-name={name}"], folder / place) for template in templates]
        for run in runs:
            run.command.freeze(run.experiment_dir)
        settings[name] = [replace(run, seed=seed) for run in runs for seed in seeds]
    print(f"\nRunning the winner and the defaults on seeds 1 to {seeds[-1]} ...", flush=True)
    failed = [status for status in sweep(settings["defaults"] + settings["winner"], workers) if status.error]
    if workers.signals:
        return signal_status(workers.signals[0])

    table = Table(
        ["setting", *references, "normalised score"],
        [[name, *score_columns(runs, references, seeds)] for name, runs in settings.items()],
        f"Training return on seeds 1 to {seeds[-1]}, which the search never saw: mean ± deviation.",
    )
    print("\n" + table.markdown())
    for status in failed:
        print(f"FAILED {status.run.dir}: {status.error}")
    commands = dict.fromkeys(command_to_type(run.command, winner) for run in templates)
    print("To train with the winner:", *commands, sep="\n  ")
    return FAILED if failed else 0
