"""From run directories to scores: one per run, grouped by task and experiment, with warnings."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.common.cli import ToolError
from benchmark.common.kept_policies import KEPT_SCORES, kept_policies, read_kept_scores
from benchmark.common.run_directories import (
    EPISODES,
    EVALUATIONS,
    RETURN,
    Experiment,
    FinishedRun,
    UnusableRunError,
    env_source,
    is_number,
    read_rows,
    read_run,
)
from benchmark.report.evaluations import Evaluation, describe_evaluation, shared_policies

BINS = 50
SCORED_FROM = 0.9  # of a run's steps
EPISODE_METRICS = (RETURN, "charts/episodic_length", "charts/average_reward")
MAX_MARKS = 3  # differences that a label spells out; with more, it gives a digest


@dataclass
class Curve:
    """A point for each bin of the run in which the metric was logged, or else for each kept policy."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    binned: bool = True


@dataclass
class Score:
    run: FinishedRun
    value: float | None  # the metric over the last tenth of training
    curve: Curve
    evaluation: Evaluation | None = None  # how benchmark.evaluate measured an eval/ metric


Scores = dict[tuple[str, str], list[Score]]  # by task and experiment label


def log_name(run: FinishedRun, metric: str) -> str:
    if not metric.startswith("eval/"):
        return "metrics.jsonl"
    if (run.dir / KEPT_SCORES).exists() or (kept_policies(run.dir) and not (run.dir / EVALUATIONS).exists()):
        return KEPT_SCORES
    return EVALUATIONS


def score_run(run: FinishedRun, metric: str, seen_metrics: set[str]) -> Score:
    """Average the metric over bins of the run. A row that stands for several episodes weighs as many."""
    name = log_name(run, metric)
    points = []
    row: dict[str, Any] = {}
    try:
        for row in read_kept_scores(run.dir) if name == KEPT_SCORES else read_rows(run.dir / name):
            seen_metrics.update(row)
            weight = row.get(EPISODES, 1) if metric in EPISODE_METRICS else 1
            if is_number(row.get(metric)) and is_number(weight):
                points.append((weight, row["global_step"], row["wall_time"], row[metric]))
    except OSError:
        raise UnusableRunError(f"{name} is missing") from None
    weights, steps, seconds, values = np.array(points, float).reshape(-1, 4).T

    bins = np.ceil(steps / max(run.steps, 1) * BINS).clip(0, BINS).astype(int)
    bin_weights = np.bincount(bins, weights)
    filled = bin_weights > 0

    def bin_means(column: np.ndarray) -> np.ndarray:
        return np.bincount(bins, weights * column)[filled] / bin_weights[filled]

    if name == KEPT_SCORES:
        curve = Curve(steps, seconds, values, binned=False)
    else:
        curve = Curve(steps=bin_means(steps), seconds=bin_means(seconds), values=bin_means(values))
    if metric == RETURN:
        return Score(run, run.train_return, curve)
    late = steps > SCORED_FROM * run.steps
    value = float(np.average(values[late], weights=weights[late])) if weights[late].sum() else None
    return Score(run, value, curve, describe_evaluation(row) if metric.startswith("eval/") else None)


def share_steps(group: list[Score]) -> int:
    """Give the seeds' curves of kept policies the same steps. Return how many points that left out."""
    if any(score.curve.binned for score in group):
        return 0
    before = sum(len(score.curve.steps) for score in group)
    chosen = shared_policies([(score.run, score.curve.steps.tolist()) for score in group])
    steps = np.mean([score.curve.steps[indices] for score, indices in zip(group, chosen)], axis=0).round()
    for score, indices in zip(group, chosen):
        score.curve = Curve(steps, score.curve.seconds[indices], score.curve.values[indices], binned=False)
    return before - len(steps) * len(group)


def label_experiments(runs: Iterable[FinishedRun]) -> dict[Experiment, str]:
    """An experiment's name, and what tells it from others of that name."""
    by_name: dict[str, dict[Experiment, FinishedRun]] = defaultdict(dict)  # one run of each experiment
    for run in runs:
        by_name[run.name][run.experiment] = run
    labels = {}
    for name, experiments in by_name.items():
        group = list(experiments.values())
        flags = sorted({flag for run in group for flag in run.settings})
        differing = [flag for flag in flags if len({repr(run.settings.get(flag)) for run in group}) > 1]
        sources_differ = len({run.source for run in group}) > 1
        for experiment, run in experiments.items():
            marks = [f"{flag}={run.settings[flag]}" for flag in differing if flag in run.settings]
            if sources_differ:
                marks.append(f"source {run.source}")
            if len(marks) > MAX_MARKS:
                marks = [experiment.digest]
            labels[experiment] = f"{name} ({', '.join(marks)})" if marks else name
    return labels


def protocol(run: FinishedRun) -> str:
    recorded = {key: value for key, value in run.config.items() if key == "backend" or "protocol" in key}
    return json.dumps(recorded | {"env_kwargs": run.args.get("env_kwargs") or {}}, sort_keys=True)


def edited_environments(runs: list[FinishedRun]) -> dict[str, list[str]]:
    """The ids whose runs recorded more than one version of the environment's source, with those versions."""
    sources = defaultdict(set)
    for run in runs:
        if source := env_source(run.config):
            sources[run.args["env_id"]].add(source)
    return {env_id: sorted(found) for env_id, found in sorted(sources.items()) if len(found) > 1}


def mixture_warnings(runs: list[FinishedRun]) -> list[str]:
    aspects: dict[str, Callable[[FinishedRun], Any]] = {
        "protocols": protocol,
        "budgets": lambda run: f"{run.args.get('total_timesteps', run.steps)} steps",
    }
    warnings = []
    for game in sorted({run.game for run in runs}):
        for aspect, describe in aspects.items():
            kinds = sorted({describe(run) for run in runs if run.game == game})
            if len(kinds) > 1:
                warnings.append(f"Warning: {game} mixes {aspect}: {'; '.join(kinds)}")
    for env_id, sources in edited_environments(runs).items():
        warnings.append(
            f"Warning: {env_id} mixes versions of the environment's source, which count as different tasks: "
            + "; ".join(sources)
        )
    return warnings


def evaluation_warnings(scores: list[Score]) -> list[str]:
    kinds = defaultdict(set)
    for score in scores:
        if score.evaluation:
            kinds[score.run.task].add(score.evaluation.command)
    return [
        f"Warning: {task} mixes evaluations: {'; '.join(sorted(found))}. Evaluate all its runs with one command."
        for task, found in sorted(kinds.items())
        if len(found) > 1
    ]


def collect_scores(run_dirs: Iterable[Path], metric: str = RETURN) -> tuple[Scores, list[str]]:
    """The scores of the usable runs, and a note for each run left out and each doubtful comparison."""
    kept: dict[tuple[Any, ...], Score] = {}
    notes: list[str] = []
    seen_metrics: set[str] = set()
    for run_dir in run_dirs:
        try:
            run = read_run(run_dir)
            key = (run.task, run.experiment, run.seed, protocol(run), env_source(run.config))
            if key in kept:
                raise UnusableRunError(f"it repeats seed {run.seed} of {kept[key].run.dir}")
            kept[key] = score_run(run, metric, seen_metrics)
        except UnusableRunError as reason:
            notes.append(f"Left out {run_dir}: {reason}")
    if kept and metric != RETURN and metric not in seen_metrics:
        raise ToolError(f"no run logged {metric!r}. Pass --metric one of: {', '.join(sorted(seen_metrics))}")

    runs = [score.run for score in kept.values()]
    labels = label_experiments(runs)
    edited = edited_environments(runs)
    conditions = defaultdict(set)
    for score in kept.values():
        if score.evaluation:
            conditions[score.run.task].add(score.evaluation.conditions)

    def task(score: Score) -> str:
        """What was measured: the environment, its version, and whatever the evaluation did otherwise."""
        run = score.run
        marks = [f"source {env_source(run.config) or 'unknown'}"] if run.args["env_id"] in edited else []
        if score.evaluation and len(conditions[run.task]) > 1:
            marks.append(score.evaluation.conditions)
        return f"{run.task} ({'; '.join(marks)})" if marks else run.task

    scores: Scores = defaultdict(list)
    for score in sorted(kept.values(), key=lambda s: (task(s), labels[s.run.experiment], s.run.seed)):
        scores[task(score), labels[score.run.experiment]].append(score)
        if score.value is None:
            notes.append(f"No score for {score.run.dir}: it logged no {metric} in the last tenth of training")
    for (name, label), group in scores.items():
        if left_out := share_steps(group):
            notes.append(
                f"Not in the curve of {label} on {name}, since other seeds lack them: {left_out} kept policies"
            )
    return dict(scores), notes + mixture_warnings(runs) + evaluation_warnings(list(kept.values()))
