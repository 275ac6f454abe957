"""A loaded policy takes one observation or a batch, refuses other shapes, and notices another script."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import SCRIPT
from hypothesis import given, strategies as st
from variants import tiny_args

from algos import ppo_continuous as ppo
from benchmark.common.scripts import load_script


@pytest.fixture
def cheetah():
    return ppo.train(tiny_args(ppo, env_id="HalfCheetah-v4", total_timesteps=64, eval_episodes=0))


def edited(old, new):
    Path("fork.py").write_text(SCRIPT.read_text().replace(old, new))
    return load_script(Path("fork.py"))


def test_a_run_is_not_loaded_into_other_layers(cheetah):
    with pytest.raises(ValueError, match=re.escape(f"other layers than this script. Load it with {cheetah}/script.py")):
        edited("nn.Tanh()", "nn.ReLU()").load_policy(cheetah)


def test_an_edit_that_the_layers_do_not_show_gets_a_warning(cheetah):
    with pytest.warns(UserWarning, match=re.escape(f"If its network differs, use {cheetah}/script.py")):
        edited("clamp(-10, 10)", "clamp(-5, 5)").load_policy(cheetah)


def test_a_row_of_the_wrong_width_is_not_broadcast(cheetah):
    policy = ppo.load_policy(cheetah)
    assert policy(np.zeros(17)).shape == (6,) and policy(np.zeros((17, 17))).shape == (17, 6)
    for shape in [(17, 1), (16,), (2, 18), (1,)]:
        with pytest.raises(ppo.UsageError, match="expected"):
            policy(np.zeros(shape))
    with pytest.raises(ppo.RunError, match="non-finite"):
        policy(np.full(17, np.nan))


sizes = st.integers(1, 3)
leaves = (
    st.lists(sizes, max_size=2).map(lambda shape: Box(-1, 1, tuple(shape)))
    | st.builds(Discrete, sizes, start=st.integers(-2, 2))
    | st.lists(sizes, min_size=1, max_size=3).map(lambda counts: MultiDiscrete(counts, start=[2] * len(counts)))
)
spaces = st.recursive(
    leaves,
    lambda inner: st.lists(inner, min_size=1, max_size=3).map(Tuple) | st.builds(Dict, a=inner, b=inner),
    max_leaves=5,
)


@given(spaces, sizes)
def test_any_nesting_flattens_as_in_gymnasium_alone_or_in_a_batch(space, count):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(0)
    batch = batched.sample()
    singles = list(gym.vector.utils.iterate(batched, batch))
    ours = ppo.Spaces(ppo.list_entries(space, []), 0, 1, "float32")
    expected = [gym.spaces.flatten(space, obs) for obs in singles]
    assert np.array_equal(ours.read(batch), expected) and np.array_equal(ours.read(singles[0]), expected[:1])


@pytest.mark.parametrize("obs", [4, -1, [0, 5]])
def test_a_discrete_observation_outside_its_space_is_refused(obs):
    with pytest.raises(ValueError, match="outside its space of 0 to 3"):
        ppo.list_entries(Discrete(4), [])[0].find(obs)
