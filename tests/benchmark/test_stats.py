"""The statistics across tasks, against cases worked by hand."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from benchmark.report.statistics import interquartile_mean, probability_of_improvement

task = st.lists(st.integers(-5, 5), min_size=2, max_size=5)


def test_iqm_drops_a_quarter_at_each_end_of_the_pooled_runs():
    assert interquartile_mean([[1, 2, 3, 1000], [-1000, 4, 5, 6]]).value == (2 + 3 + 4 + 5) / 4


def test_iqm_interval_by_enumeration():
    # Resampling (0, 1) gives a mean of 0, 0.5 or 1 with chances 1/4, 1/2, 1/4. Beside (10, 10), the middle two
    # of the four runs are the larger of the resampled pair and 10.
    assert interquartile_mean([[0, 1]]) == (0.5, (0, 1))
    assert interquartile_mean([[0, 1], [10, 10]]) == (5.5, (5, 5.5))


def test_resampling_never_mixes_tasks():
    assert interquartile_mean([[0, 0, 0], [1, 1, 1]]) == (0.5, (0.5, 0.5))


def test_one_seed_has_no_interval():
    assert interquartile_mean([[1], [2, 3]]) == (2, None)


def test_probability_of_improvement_counts_ties_half_and_tasks_equally():
    # First task: of 6 pairs 3 are wins, and 2 are ties. Second task: no wins.
    estimate = probability_of_improvement([[1, 2, 3], [0, 0]], [[1, 2], [5, 6]])
    assert estimate.value == pytest.approx((4 / 6 + 0) / 2)
    assert probability_of_improvement([[3, 4]], [[1, 2]]) == (1, (1, 1))


@settings(max_examples=20)
@given(st.lists(st.tuples(task, task), min_size=1, max_size=3))
def test_probability_equals_its_definition(tasks):
    ours, theirs = zip(*tasks)
    expected = np.mean([np.mean([(x > y) + (x == y) / 2 for x, y in itertools.product(*pair)]) for pair in tasks])
    assert probability_of_improvement(ours, theirs).value == pytest.approx(expected)
    assert probability_of_improvement(theirs, ours).value == pytest.approx(1 - expected)


@settings(max_examples=20)
@given(st.lists(task, min_size=1, max_size=3))
def test_iqm_equals_its_definition_whatever_the_order_of_seeds(tasks):
    pooled = sorted(itertools.chain(*tasks))
    cut = len(pooled) // 4
    estimate = interquartile_mean(tasks)
    assert estimate.value == pytest.approx(np.mean(pooled[cut : len(pooled) - cut]))
    assert pooled[0] <= estimate.interval[0] <= estimate.interval[1] <= pooled[-1]
    assert interquartile_mean([scores[::-1] for scores in tasks]) == estimate
