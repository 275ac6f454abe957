"""From run directories to scores: one per run, grouped by task and experiment, with warnings."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.common.cli import ToolError
from benchmark.common.kept_policies import EVAL_RETURN, KEPT_SCORES, kept_policies, read_kept_scores
from benchmark.common.run_directories import (
    EPISODES,
    EVALUATIONS,
    RETURN,
    FinishedRun,
    UnusableRunError,
    env_source,
    is_number,
    read_rows,
    read_run,
    reading,
)
from benchmark.report.evaluations import Evaluation, describe_evaluation, shared_policies
from benchmark.report.labels import label_experiments

BINS = 50
SCORED_FROM = 0.9  # of a run's steps
EPISODE_METRICS = (RETURN, "charts/episodic_length", "charts/average_reward", "charts/success_rate")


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
    evaluation: Evaluation | None = None  # how an eval/ metric was measured
    rank: int = 0  # of its experiment, in the report's order


Scores = dict[tuple[str, str], list[Score]]  # by task and experiment label


def experiments(scores: Scores) -> list[str]:
    """The labels, in the report's order."""
    return list(dict.fromkeys(label for _, label in sorted(scores, key=lambda key: scores[key][0].rank)))


def rows_with(run: FinishedRun, metric: str, seen_metrics: set[str]) -> tuple[list[dict[str, Any]], str]:
    """The rows that have the metric, and their file. Evaluations may be in several, and the first with any counts."""
    names = [KEPT_SCORES, "metrics.jsonl", EVALUATIONS] if metric.startswith("eval/") else ["metrics.jsonl"]
    for name in [name for name in names if (run.dir / name).exists()]:
        rows = []
        with reading(name):
            for row in read_kept_scores(run.dir) if name == KEPT_SCORES else read_rows(run.dir / name):
                seen_metrics.update(row)
                if is_number(row.get(metric)) and is_number(row.get(EPISODES, 1)):
                    rows.append(row)
        if rows:
            return rows, name
    if metric == EVAL_RETURN:
        if kept_policies(run.dir):
            read_kept_scores(run.dir)  # which says how to get them
        raise UnusableRunError("it has no evaluations. Train with --eval-every, or see benchmark.evaluate --all")
    return [], ""


def score_run(run: FinishedRun, metric: str, seen_metrics: set[str]) -> Score:
    """Average the metric over bins of the run. A row that stands for several episodes weighs as many."""
    rows, name = rows_with(run, metric, seen_metrics)
    by_episode = metric in EPISODE_METRICS
    points = [(x.get(EPISODES, 1) if by_episode else 1, x["global_step"], x["wall_time"], x[metric]) for x in rows]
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
    if rows and metric.startswith("eval/"):  # they may be too far apart for one to fall in the last tenth
        return Score(run, float(values[-1]) if value is None else value, curve, describe_evaluation(run, rows[-1]))
    return Score(run, value, curve)


def share_steps(group: list[Score]) -> int:
    """Give the seeds' curves of kept policies the same steps. Return how many points that left out."""
    group = [score for score in group if not score.run.stopped_early]  # which would cut the others short
    if not group or any(score.curve.binned for score in group):
        return 0
    before = sum(len(score.curve.steps) for score in group)
    chosen = shared_policies([(score.run, score.curve.steps.tolist()) for score in group])
    steps = np.mean([score.curve.steps[indices] for score, indices in zip(group, chosen)], axis=0).round()
    for score, indices in zip(group, chosen):
        score.curve = Curve(steps, score.curve.seconds[indices], score.curve.values[indices], binned=False)
    return before - len(steps) * len(group)


def protocol(run: FinishedRun) -> str:
    recorded = {key: value for key, value in run.config.items() if key == "backend" or "protocol" in key}
    recorded |= {name: run.args[name] for name in ("env_kwargs", "eval_env_kwargs") if run.args.get(name)}
    return json.dumps(recorded, sort_keys=True)


def mixed(
    scores: list[Score], by: Callable[[FinishedRun], str], aspect: Callable[[Score], Any]
) -> dict[str, list[str]]:
    """The groups of runs in which an aspect has more than one value, with those values. None is no value."""
    values = defaultdict(set)
    for score in scores:
        values[by(score.run)].add(aspect(score))
    return {group: sorted(found - {None}) for group, found in sorted(values.items()) if len(found - {None}) > 1}


def mixture_warnings(scores: list[Score], edited: dict[str, list[str]]) -> list[str]:
    game, task = attrgetter("game"), attrgetter("task")
    mixtures = {
        "protocols": mixed(scores, game, lambda score: protocol(score.run)),
        "budgets": mixed(scores, game, lambda score: f"{score.run.args.get('total_timesteps', score.run.steps)} steps"),
        "versions of the environment's source, which count as different tasks": edited,
        "evaluations": mixed(scores, task, lambda score: score.evaluation and score.evaluation.command),
    }
    return [
        f"Warning: {name} mixes {aspect}: {'; '.join(kinds)}"
        for aspect, groups in mixtures.items()
        for name, kinds in groups.items()
    ]


def collect_scores(
    run_dirs: Iterable[Path], metric: str = RETURN, labels: Sequence[tuple[str, str]] = (), order: Sequence[str] = ()
) -> tuple[Scores, list[str]]:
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
    usable = list(kept.values())
    if not usable:
        return {}, notes
    if metric != RETURN and not any(len(score.curve.steps) for score in usable):
        raise ToolError(f"no run logged {metric!r}. Pass --metric one of: {', '.join(sorted(seen_metrics - {metric}))}")

    names = label_experiments([score.run for score in usable], labels, order)
    edited = mixed(usable, lambda run: run.args["env_id"], lambda score: env_source(score.run.config))
    conditions = mixed(usable, attrgetter("task"), lambda score: score.evaluation and score.evaluation.conditions)

    def task(score: Score) -> str:
        """What was measured: the environment, its version, and whatever the evaluation did otherwise."""
        run = score.run
        marks = [f"source {env_source(run.config) or 'unknown'}"] if run.args["env_id"] in edited else []
        if score.evaluation and run.task in conditions:
            marks.append(score.evaluation.conditions)
        return f"{run.task} ({'; '.join(marks)})" if marks else run.task

    for score in usable:
        score.rank = list(names).index(score.run.experiment)
    scores: Scores = {}
    for score in sorted(usable, key=lambda score: (task(score), score.rank, score.run.seed)):
        scores.setdefault((task(score), names[score.run.experiment]), []).append(score)
        if score.value is None:
            notes.append(f"No score for {score.run.dir}: it logged no {metric} in the last tenth of training")
    for (name, label), group in scores.items():
        if left_out := share_steps(group):
            notes.append(
                f"Not in the curve of {label} on {name}, since other seeds lack them: {left_out} kept policies"
            )
    return scores, notes + mixture_warnings(usable, edited)
