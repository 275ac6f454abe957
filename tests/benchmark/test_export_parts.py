"""The maths and the names of benchmark.export, without an export."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st

from algos.ppo_continuous import Entry
from benchmark.common.cli import ToolError
from benchmark.export.recording import Recording
from benchmark.export.substitutions import resize_uint8

comparison = pytest.importorskip("benchmark.export.comparison")  # which needs the extra
compare, schedule = comparison.compare, comparison.schedule
sides = st.integers(1, 260)


@given(sides, sides, st.sampled_from([1, 3, 4, 6]), st.sampled_from([42, 84]))
@example(210, 160, 3, 84)
@example(42, 50, 4, 42)
def test_resizing_gives_torchs_pixels_exactly(height, width, channels, size):
    pixels = np.random.default_rng(0).integers(256, size=(2, height, width, channels), dtype=np.uint8)
    images = torch.from_numpy(pixels).movedim(3, 1)
    expected = torch.nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
    assert torch.equal(resize_uint8(images, size, size), expected)


def input_names(obs, *keys):
    entries = [Entry(list(path), [], []) for path in keys]
    return list(Recording(obs, None, {"actions.0": None}, entries).inputs(np.zeros(1, int)))


def test_inputs_are_named_by_their_keys():
    x = np.zeros(1)
    assert input_names(x, []) == ["obs"]
    assert input_names((x, {"a": x}), [0], [1, "a"]) == ["obs.0", "obs.1.a"]
    obs = {"state": x, "memory": x, "a b/ü": (x,), 7: x, "actions": (x,)}
    names = input_names(obs, ["state"], ["memory"], ["a b/ü", 0], [7], ["actions", 0])
    assert names == ["state", "obs.memory", "a b/ü.0", "7", "obs.actions.0"]
    with pytest.raises(ToolError, match=r"both be the input 'a\.b'"):
        input_names({"a.b": x, "a": {"b": x}}, ["a.b"], ["a", "b"])


@given(st.integers(1, 40), st.integers(1, 9))
def test_batches_cover_the_recording_in_its_order(count, rows):
    starts = np.arange(count) % 5 == 0
    steps, found = map(np.array, zip(*schedule(starts, rows)))
    assert {*steps.flat} == {*range(count)}
    assert found[0].all() and (found[1:] == starts[steps[1:]]).all()
    assert (np.diff(steps, axis=0)[~found[1:]] == 1).all()


@pytest.mark.parametrize(("centre", "width"), [(0, 1), (0, 1e-9), (1e6, 1)])
def test_continuous_actions_are_judged_by_their_own_range(centre, width):
    expected = np.stack([centre + np.linspace(0, width, 50), np.linspace(0, 1000, 50)], 1)
    for error, agrees in [(1e-5 * width, True), (1e-2 * width, False), (np.nan, False)]:
        found = expected.copy()
        found[7, 0] += error
        assert compare(found, expected, expected)[0] == agrees


def test_discrete_actions_may_differ_only_as_rarely_as_ties():
    expected = np.zeros(200, int)
    assert compare(1 * (np.arange(200) < 2), expected, expected) == (True, "differ in 2 of 200 steps")
    assert compare(1 * (np.arange(200) < 3), expected, expected) == (False, "differ in 3 of 200 steps")
    assert not compare(expected.astype(np.int32), expected, expected)[0]
    assert not compare(expected[:, None], expected, expected)[0]
