"""Statistics across tasks (Agarwal et al. 2021, arXiv:2108.13264). A sample holds one task's scores, one per seed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

RESAMPLES = 2000
TRIMMED_SHARE = 0.25  # at each end
Samples = Sequence[Sequence[float]]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%; one seed says nothing about the spread


def stratified_bootstrap(statistic: Callable[..., np.ndarray], samples: Samples) -> Estimate:
    """A percentile interval, from resampling the seeds of each task separately. Seeded, so reports repeat."""
    arrays = [np.sort(np.array(sample, float)) for sample in samples]  # so that the order of seeds does not matter
    value = float(statistic(*arrays, axis=-1))
    if min(map(len, arrays)) < 2:
        return Estimate(value, None)
    low, high = scipy.stats.bootstrap(
        arrays, statistic, n_resamples=RESAMPLES, method="percentile", rng=np.random.default_rng(0)
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))


def interquartile_mean(samples: Samples) -> Estimate:
    """The mean of all runs, without the best and the worst quarter (rounded down)."""

    def statistic(*tasks: np.ndarray, axis: int) -> np.ndarray:
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), TRIMMED_SHARE, axis)

    return stratified_bootstrap(statistic, samples)


def mean_over_tasks(samples: Samples) -> Estimate:
    """Every task weighs the same, however many seeds it has."""

    def statistic(*tasks: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([task.mean(axis) for task in tasks], axis=0)

    return stratified_bootstrap(statistic, samples)


def probability_of_improvement(ours: Samples, theirs: Samples) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half."""

    def wins(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
        """The Mann-Whitney U statistic, as a share of all pairs. The method only concerns the unused p-value."""
        pairs = x.shape[axis] * y.shape[axis]
        return scipy.stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic / pairs

    def statistic(*tasks: np.ndarray, axis: int) -> np.ndarray:
        our_tasks, their_tasks = tasks[: len(ours)], tasks[len(ours) :]
        return np.mean([wins(x, y, axis) for x, y in zip(our_tasks, their_tasks)], axis=0)

    return stratified_bootstrap(statistic, [*ours, *theirs])
