"""An Optuna study whose trials are sets of training runs, pruned from their logs while they train."""

import contextlib
import json
import sqlite3
import statistics
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from benchmark.common.cli import ToolError
from benchmark.common.locks import in_use
from benchmark.common.machine import Slot
from benchmark.common.processes import Child, stop_all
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
from benchmark.tune.search_space import Space, as_flags, suggest

STAGES = 4  # a run is compared with other trials' after each quarter
UNPRUNED_TRIALS = 4  # must be complete before any is pruned
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)
POLL_SECONDS = 0.3

# A trial in progress. It yields whenever it has to wait, so that one thread can tend several, and returns its score.
TrialSteps = Generator[None, None, float]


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


def open_storage(path: Path) -> optuna.storages.RDBStorage:
    """The path stays out of the URL, since SQLAlchemy 2.0 and 2.1 disagree on how it would be quoted there."""
    file = path.absolute()
    engine = {"creator": lambda: sqlite3.connect(file, check_same_thread=False)}
    return optuna.storages.RDBStorage("sqlite:///unused", engine_kwargs=engine)


@dataclass
class TrialScore:
    """The mean normalised score of a trial's runs, as the pruner sees it grow. A run that has not begun counts as 0."""

    trial: optuna.Trial
    run_count: int
    finished_total: float = 0.0
    stages_passed: int = 0  # by all its runs together

    def report_stage(self, score: float | None) -> None:
        """`score` is the current run's in its next stage. Raises if the trial is to be pruned."""
        self.stages_passed += 1
        if score is not None:
            self.trial.report((self.finished_total + score) / self.run_count, step=self.stages_passed)
            if self.trial.should_prune() and self.stages_passed < self.run_count * STAGES:
                raise optuna.TrialPruned

    def follow(self, run_dir: Path, reference: Reference) -> None:
        """Report the stages that the current run has passed since the last call."""
        for mean_return in stage_returns(run_dir)[self.stages_passed % STAGES :]:
            self.report_stage(None if mean_return is None else reference.normalise(mean_return))

    def finish_run(self, score: float) -> None:
        while self.stages_passed % STAGES < STAGES - 1:  # those that its log does not show
            self.report_stage(None)
        self.report_stage(score)
        self.finished_total += score


def advance(study: optuna.Study, trial: optuna.Trial, steps: TrialSteps) -> FrozenTrial | None:
    """Let a trial go on until it has to wait. If it ends instead, tell the study how, and return its record."""
    try:
        next(steps)
    except StopIteration as end:
        return study.tell(trial, end.value)
    except optuna.TrialPruned:
        return study.tell(trial, state=TrialState.PRUNED)
    except (TrialError, UnusableRunError) as error:
        # The sampler would learn nothing from a failed trial, and keep trying its like.
        trial.set_user_attr("error", str(error))
        return study.tell(trial, state=TrialState.PRUNED)
    return None


@dataclass
class Search:
    runs: list[PlannedRun]  # of one trial, before its values are added
    space: Space
    whole: set[str]  # the flags that take whole numbers
    references: dict[str, Reference]
    out_dir: Path
    children: list[Child] = field(default_factory=list)

    def open(self, settings: dict[str, Any]) -> optuna.Study:
        """Create or continue the study. Trials that were cut short are queued again, and their runs resume."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        path = self.out_dir / "study.db"
        try:
            storage = open_storage(path)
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

    def train(self, run: PlannedRun, slot: Slot) -> Generator[None, None, None]:
        """Yields while the run goes on. Closing the generator stops the run."""
        while in_use(run.dir):
            yield
        if run.finished:
            return
        run.command.freeze(run.experiment_dir)
        child = Child(run.words(slot.threads, "--eval-episodes=0"), run.log, run.command.variables | slot.variables)
        self.children.append(child)
        try:
            while child.process.poll() is None:
                yield
        finally:
            stop_all([child])
            self.children.remove(child)
        if child.process.returncode:
            raise TrialError(child.error())

    def run_trial(self, trial: optuna.Trial, slot: Slot) -> TrialSteps:
        flags = as_flags(suggest(trial, self.space, self.whole))
        trial.set_user_attr("flags", flags)
        score = TrialScore(trial, run_count=len(self.runs))
        for template in self.runs:
            run = template.with_flags(flags, self.out_dir / "trials" / digest(flags))
            reference = self.references[run.env_id]
            with contextlib.closing(self.train(run, slot)) as training:
                for _ in training:
                    check_same_environment(run)
                    score.follow(run.dir, reference)
                    yield
            check_same_environment(run)
            score.follow(run.dir, reference)
            train_return = read_run(run.dir).train_return
            if train_return is None:
                raise TrialError(f"no episode of {run.env_id} ended in the last tenth of training")
            score.finish_run(reference.normalise(train_return))
        return score.finished_total / len(self.runs)

    def optimise(
        self, study: optuna.Study, trials: int, slots: list[Slot], signals: list[int]
    ) -> Iterator[FrozenTrial]:
        """Yield each trial as it ends, until `trials` have or `signals` gets an entry."""
        left = trials - len(study.get_trials(states=ENDED))
        running: dict[int, tuple[optuna.Trial, TrialSteps]] = {}  # by the index of the slot
        try:
            while (left > 0 or running) and not signals:
                for index, slot in enumerate(slots):
                    if index not in running and left > 0:
                        left -= 1
                        trial = study.ask()
                        running[index] = trial, self.run_trial(trial, slot)
                for index, (trial, steps) in list(running.items()):
                    if ended := advance(study, trial, steps):
                        del running[index]
                        yield ended
                time.sleep(POLL_SECONDS)
        finally:
            stop_all(self.children)
