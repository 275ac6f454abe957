"""Tables that compare experiments across tasks."""

import itertools
import statistics
from collections import defaultdict

from benchmark.common.run_directories import RETURN
from benchmark.common.tables import MeanAndStd, Number, Table
from benchmark.report.atari import RANDOM_AND_HUMAN, SOURCE, atari_game
from benchmark.report.references import Reference, built_in_reference
from benchmark.report.scores import Scores, experiments
from benchmark.report.statistics import (
    RESAMPLES,
    Estimate,
    interquartile_mean,
    mean_over_tasks,
    probability_of_improvement,
)

METHOD = (
    f"Intervals: 95% percentile bootstrap, stratified by environment, {RESAMPLES:,} resamples; none with one seed "
    "(Agarwal et al. 2021)."
)
MAX_FOR_ALL_PAIRS = 10


def by_experiment(scores: Scores) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for (task, label), group in scores.items():
        if values := [score.value for score in group if score.value is not None]:
            samples[label][task] = values
    return {label: samples[label] for label in experiments(scores) if label in samples}


def value_and_interval(estimate: Estimate) -> list[Number]:
    low, high = estimate.interval or (None, None)
    return [Number(value, ".3f") for value in (estimate.value, low, high)]


def iqm_table(scores: Scores, own_references: dict[str, Reference], use_built_in: bool) -> tuple[Table, list[str]]:
    """Each experiment is scored on its own runs against fixed references, so no other can change its number."""
    references = {}
    for (task, _), group in scores.items():
        reference = own_references.get(group[0].run.args["env_id"])
        if reference is None and use_built_in:
            game = atari_game(group[0])
            reference = Reference(*RANDOM_AND_HUMAN[game]) if game else built_in_reference(task)
        if reference:
            references[task] = reference
    scale = "; ".join(f"{task} {low:g} and {high:g}" for task, (low, high) in references.items())
    table = Table(
        ["experiment", "environments", "runs", "IQM", "low", "high"],
        caption=f"Interquartile mean of normalised scores, where 0 and 1 are: {scale}. {METHOD}",
    )
    task_sets = set()
    for label, samples in by_experiment(scores).items():
        tasks = [task for task in references if task in samples]
        if tasks:
            task_sets.add(frozenset(tasks))
            normalised = [[references[task].normalise(score) for score in samples[task]] for task in tasks]
            estimate = interquartile_mean(normalised)
            table.rows.append([label, len(tasks), sum(map(len, normalised)), *value_and_interval(estimate)])
    notes = []
    if missing := sorted({task for task, _ in scores} - references.keys()):
        notes.append(f"Not in the IQM, for want of a reference (--reference ID LOW HIGH): {', '.join(missing)}")
    if len(task_sets) > 1:
        notes.append("Warning: the experiments cover different environments, so their IQMs are not comparable")
    return table, notes


def human_normalised_tables(scores: Scores, metric: str) -> tuple[Table, Table]:
    """A row for each Atari task and experiment, and one for each experiment over all its games."""
    name = "train return" if metric == RETURN else metric
    scale = f"A random agent scores 0 and a human 1 ({SOURCE})."
    by_game = Table(
        ["environment", "experiment", "seeds", "random", "human", name, "eval return"],
        caption=f"Human-normalised scores, as mean ± standard deviation over seeds. {scale}",
    )
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (task, label), group in scores.items():
        if game := atari_game(group[0]):
            reference = Reference(*RANDOM_AND_HUMAN[game])
            columns = [score.value for score in group], [score.run.eval_return for score in group]
            values, finals = (MeanAndStd([x if x is None else reference.normalise(x) for x in xs]) for xs in columns)
            by_game.rows.append([task, label, len(group), *reference, values, finals])
            if values.known:
                samples[label][game] += values.known  # a game counts once, under however many ids it was played

    overall = Table(
        ["experiment", "games", "runs", "mean", "low", "high", "median"],
        caption=f"Human-normalised {name}: the mean and the median, over games, of each game's mean over seeds. "
        f"{scale} {METHOD}",
    )
    for label in [label for label in experiments(scores) if label in samples]:
        sample = list(samples[label].values())
        mean = value_and_interval(mean_over_tasks(sample))
        median = Number(statistics.median(map(statistics.fmean, sample)), ".3f")
        overall.rows.append([label, len(sample), sum(map(len, sample)), *mean, median])
    if len({frozenset(games) for games in samples.values()}) > 1:
        overall.caption += " Warning: the experiments cover different games, so their rows are not comparable."
    return by_game, overall


def improvement_table(scores: Scores, lower_is_better: bool) -> Table:
    samples = by_experiment(scores)
    pairs = list(itertools.combinations(samples, 2))
    table = Table(
        ["experiment", "improves on", "environments", "probability", "low", "high"],
        caption=f"The probability that a run of the first experiment scores {'lower' if lower_is_better else 'higher'} "
        f"than a run of the second, averaged over the environments that they share. {METHOD}",
    )
    if len(samples) > MAX_FOR_ALL_PAIRS:
        first, *others = samples
        pairs = [(first, other) for other in others]
        table.caption += f" With more than {MAX_FOR_ALL_PAIRS} experiments, each is compared with the first alone."
    for baseline, label in pairs:
        if shared := [task for task in samples[label] if task in samples[baseline]]:
            ours, theirs = ([samples[each][task] for task in shared] for each in (label, baseline))
            estimate = probability_of_improvement(*((theirs, ours) if lower_is_better else (ours, theirs)))
            table.rows.append([label, baseline, len(shared), *value_and_interval(estimate)])
    return table
