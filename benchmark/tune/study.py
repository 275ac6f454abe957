"""An Optuna study whose trials are sets of training runs, pruned from their logs while they train."""

import json
import shlex
import sqlite3
import statistics
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from benchmark.common.cli import ToolError
from benchmark.common.machine import Slot
from benchmark.common.run_directories import (
    EPISODES,
    RETURN,
    UnusableRunError,
    digest,
    env_source,
    read_args,
    read_config,
    read_rows,
    read_run,
)
from benchmark.report.references import Reference
from benchmark.run.plan import PlannedRun
from benchmark.run.workers import Workers
from benchmark.tune.search_space import Space, suggest

STAGES = 4  # a run is compared with other trials' after each quarter
UNPRUNED_TRIALS = 4  # must be complete before any is pruned
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


class TrialError(Exception):
    """A run diverged, or its flags were refused."""


def stage_returns(run_dir: Path) -> list[float | None]:
    """The mean return in each stage that the log has passed, but the last. None where no episode ended."""
    budget = read_args(run_dir).get("total_timesteps")
    if not budget or not (run_dir / "metrics.jsonl").exists():
        return []
    totals, episodes = [0.0] * STAGES, [0] * STAGES
    step = 0
    for row in read_rows(run_dir / "metrics.jsonl"):
        step = row["global_step"]
        if RETURN in row:
            stage = min(STAGES - 1, int((step - 1) * STAGES // budget))
            totals[stage] += row[RETURN] * row.get(EPISODES, 1)
            episodes[stage] += row.get(EPISODES, 1)
    passed = min(STAGES - 1, int(step * STAGES // budget))
    return [totals[stage] / episodes[stage] if episodes[stage] else None for stage in range(passed)]


def check_same_environment(run: PlannedRun) -> None:
    """Each run imports the environment anew, so an edit reaches a study that is under way."""
    if read_args(run.dir) and env_source(read_config(run.dir)) != env_source(run.config):
        raise ToolError(
            f"{run.env_id} was edited during the study. To continue it, undo the edit and delete {run.dir}. "
            "Or pass another --out-dir."
        )


class BelowMedianPruner(optuna.pruners.BasePruner):
    """Prunes by a trial's latest score. Optuna's MedianPruner takes its best so far, which spares a collapse."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if step is None or step < STAGES // 2 or len(complete) < UNPRUNED_TRIALS:
            return False
        others = [other.intermediate_values[step] for other in complete if step in other.intermediate_values]
        return bool(others) and trial.intermediate_values[step] < statistics.median(others)


def open_study(path: Path, settings: dict[str, Any]) -> optuna.Study:
    """Create or continue the study. Trials that were cut short are queued again, and their runs resume."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # The path stays out of the URL, since SQLAlchemy 2.0 and 2.1 disagree on how it would be quoted there.
        engine = {"creator": lambda: sqlite3.connect(path, check_same_thread=False, timeout=60)}
        storage = optuna.storages.RDBStorage("sqlite:///unused", engine_kwargs=engine)
        study = optuna.create_study(storage=storage, study_name="tune", direction="maximize", load_if_exists=True)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ToolError(f"cannot open {path} ({cause}). Restore a copy, or pass another --out-dir.") from error
    stored = study.user_attrs.get("settings")
    settings = json.loads(json.dumps(settings))  # as they will be stored, with lists for tuples
    if stored and (changed := [name for name in settings if stored.get(name) != settings[name]]):
        raise ToolError(
            f"{path} is another study: its {changed[0]} was {stored.get(changed[0])}, and is now "
            f"{settings[changed[0]]}. Undo that to continue it, or pass another --out-dir."
        )
    study.set_user_attr("settings", settings)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(trial.params or trial.system_attrs.get("fixed_params", {}))
        study.tell(trial.number, state=TrialState.FAIL)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))  # the same seed would repeat old trials
    study.pruner = BelowMedianPruner()
    return study


def describe(trial: FrozenTrial) -> str:
    outcome = f"score {trial.value:.3f}" if trial.state == TrialState.COMPLETE else "pruned"
    if "error" in trial.user_attrs:
        outcome = f"failed ({trial.user_attrs['error']})"
    return f"trial {trial.number}: {outcome} | {shlex.join(trial.user_attrs['flags'])}"


@dataclass
class Search:
    study: optuna.Study
    runs: list[PlannedRun]  # of one trial, before its values are added
    space: Space
    references: dict[str, Reference]
    out_dir: Path
    workers: Workers
    asking: threading.Lock = field(default_factory=threading.Lock)  # SQLite would hand a queued trial to two threads

    def run_trial(self, _: int, slot: Slot) -> None:
        """One that a signal cuts short stays RUNNING."""
        with self.asking:
            trial = self.study.ask()
            flags = suggest(trial, self.space)
        trial.set_user_attr("flags", flags)
        runs = [run.with_flags(flags, self.out_dir / "trials" / digest(flags)) for run in self.runs]
        try:
            scores: list[float] = []
            for run in runs:
                scores.append(self.score_run(run, slot, trial, scores))
            ended = self.study.tell(trial, statistics.fmean(scores))
        except (optuna.TrialPruned, TrialError, UnusableRunError) as error:
            if not isinstance(error, optuna.TrialPruned):
                trial.set_user_attr("error", str(error))
            # The sampler would learn nothing from a trial in the state FAIL, and keep trying its like.
            ended = self.study.tell(trial, state=TrialState.PRUNED)
        print(f"{describe(ended)}\n", end="", flush=True)

    def score_run(self, run: PlannedRun, slot: Slot, trial: optuna.Trial, earlier: list[float]) -> float:
        """Train it, and after each stage report the trial's mean score so far. A run that has not begun counts as 0."""
        normalise = self.references[run.env_id].normalise
        reported: set[int] = set()

        def report(stage: int, mean_return: float | None) -> None:
            step = len(earlier) * STAGES + stage
            if mean_return is not None and stage not in reported:
                reported.add(stage)
                trial.report((sum(earlier) + normalise(mean_return)) / len(self.runs), step)
                if trial.should_prune() and step < len(self.runs) * STAGES:
                    raise optuna.TrialPruned

        def follow(_: str = "") -> None:
            check_same_environment(run)
            for stage, mean_return in enumerate(stage_returns(run.dir), 1):
                report(stage, mean_return)

        run.command.freeze(run.experiment_dir)
        error = self.workers.train(run, slot, follow, "--eval-episodes=0")
        check_same_environment(run)
        if error:
            raise TrialError(error)
        follow()
        train_return = read_run(run.dir).train_return
        if train_return is None:
            raise TrialError(f"no episode of {run.env_id} ended in the last tenth of training")
        report(STAGES, train_return)
        return normalise(train_return)
