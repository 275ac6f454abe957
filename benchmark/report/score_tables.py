"""Scores as tables: a summary over seeds, and the data behind it and behind the figures."""

import statistics

from benchmark.common.run_directories import RETURN, has_target
from benchmark.common.tables import MeanAndStd, Number, Table, round_significant
from benchmark.report.published import published_scores
from benchmark.report.scores import Scores

SCORE_DIGITS = 7
CURVE_DIGITS = 5


def score_table(scores: Scores, metric: str = RETURN, published: bool = False) -> Table:
    name = "train return" if metric == RETURN else metric
    table = Table(
        ["environment", "experiment", "seeds", "steps", name, "eval return", "minutes"],
        caption=f"Mean ± standard deviation over seeds. {name[0].upper() + name[1:]}: the last tenth of training. "
        "Eval return: the final evaluation. Minutes: mean training time.",
    )
    for (task, label), group in scores.items():
        steps = max(score.run.steps for score in group)
        value = MeanAndStd([score.value for score in group])
        eval_return = MeanAndStd([score.run.eval_return for score in group])
        minutes = Number(statistics.fmean(score.run.wall_time for score in group) / 60, ".1f")
        table.rows.append([task, label, len(group), steps, value, eval_return, minutes])
    if any_target(scores):
        add_targets(table, scores)
    if published and metric == RETURN:
        add_published_scores(table, tasks=[task for task, _ in scores])
    return table


def any_target(scores: Scores) -> bool:
    return any(score.run.stopped_early or has_target(score.run.args) for group in scores.values() for score in group)


def add_targets(table: Table, scores: Scores) -> None:
    table.header += ["reached target", "steps to target"]
    table.caption += " A run that reached its target stopped there. Steps to target: over those runs alone."
    for row, group in zip(table.rows, scores.values()):
        steps = MeanAndStd([score.run.steps if score.run.stopped_early else None for score in group])
        aimed = steps.known or has_target(group[0].run.args)
        row += [f"{len(steps.known)} of {len(group)}", steps] if aimed else [None, None]


def add_published_scores(table: Table, tasks: list[str]) -> None:
    """A column for each source that has a score for any row's task."""
    by_row = [published_scores(task) for task in tasks]
    for source in dict.fromkeys(source for by_source in by_row for source in by_source):
        table.header.append(source.name)
        table.caption += f" {source.name}: {source.method}."
        for row, by_source in zip(table.rows, by_row):
            row.append(by_source.get(source))


def seed_table(scores: Scores, metric: str) -> Table:
    """The data behind the score table."""
    name = "train_return" if metric == RETURN else metric
    table = Table(["environment", "experiment", "seed", "steps", name, "eval_return", "wall_time", "source"])
    table.header += ["stopped_early"] * (targets := any_target(scores))
    for (task, label), group in scores.items():
        for score in group:
            run = score.run
            numbers = [round_significant(x, SCORE_DIGITS) for x in (score.value, run.eval_return, run.wall_time)]
            table.rows.append(
                [task, label, run.seed, run.steps, *numbers, f"sha256:{run.source}", *[run.stopped_early] * targets]
            )
    return table


def curve_table(scores: Scores, metric: str) -> Table:
    """The data behind the figures."""
    table = Table(["environment", "experiment", "seed", "global_step", "wall_time", metric])
    for (task, label), group in scores.items():
        for score in group:
            curve = score.curve
            for step, seconds, value in zip(curve.steps.tolist(), curve.seconds.tolist(), curve.values.tolist()):
                point = [round(step), round(seconds, 2), round_significant(value, CURVE_DIGITS)]
                table.rows.append([task, label, score.run.seed, *point])
    return table
