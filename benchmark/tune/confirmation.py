"""The winner against the defaults, on seeds that the search never saw.

The best trial's score is flattered by being the best of many. Fresh seeds tell what it is worth.
"""

import statistics
from dataclasses import replace
from pathlib import Path

from benchmark.common.run_directories import digest, read_run
from benchmark.common.tables import MeanAndStd, Table
from benchmark.report.references import Reference
from benchmark.run.plan import PlannedRun

FinalRuns = dict[str, list[PlannedRun]]  # by setting: "defaults" or "winner"


def plan_final_runs(trial_runs: list[PlannedRun], winning_flags: list[str], seeds: range, out_dir: Path) -> FinalRuns:
    """Also freezes their scripts."""
    one_per_environment = {run.env_id: run for run in trial_runs}.values()
    settings = [("defaults", [], "defaults"), ("winner", winning_flags, f"winner-{digest(winning_flags)}")]
    final_runs: FinalRuns = {}
    for name, flags, folder in settings:
        final_runs[name] = []
        for template in one_per_environment:
            run = template.with_flags([*flags, f"--exp-name={name}"], out_dir / "final" / folder)
            run.command.freeze(run.experiment_dir)
            final_runs[name] += [replace(run, seed=seed) for seed in seeds]
    return final_runs


def usable_return(run: PlannedRun) -> float | None:
    return read_run(run.dir).train_return if run.finished and not run.fault() else None


def final_table(final_runs: FinalRuns, references: dict[str, Reference], seeds: range) -> Table:
    table = Table(
        ["setting", *references, "normalised score"],
        caption=f"Training return on seeds {seeds[0]} to {seeds[-1]}, which the search never saw: mean ± deviation.",
    )
    for name, runs in final_runs.items():
        returns = {(run.env_id, run.seed): usable_return(run) for run in runs}
        by_environment = [MeanAndStd([returns[env_id, seed] for seed in seeds]) for env_id in references]
        by_seed = [normalised_score(returns, references, seed) for seed in seeds]
        table.rows.append([name, *by_environment, MeanAndStd(by_seed)])
    return table


def normalised_score(
    returns: dict[tuple[str, int], float | None], references: dict[str, Reference], seed: int
) -> float | None:
    """One seed's mean over the environments. None if it lacks a return on any."""
    scores = []
    for env_id, reference in references.items():
        train_return = returns[env_id, seed]
        if train_return is None:
            return None
        scores.append(reference.normalise(train_return))
    return statistics.mean(scores)
