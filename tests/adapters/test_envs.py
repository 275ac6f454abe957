"""Steps, `info`, masks and actions, as a script gets them from each kind of Gymnasium environment."""

from contextlib import closing

import numpy as np
import optree
import pytest
import torch
import toy_envs
from awkward_envs import Levers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import result, rows
from hypothesis import given, strategies as st
from variants import each, tiny_args

from algos import ppo_continuous as ppo, ppo_discrete, ppo_multimodal
from benchmark.adapters import open_pool
from benchmark.adapters.actions import flatten_space, split
from benchmark.adapters.masks import flatten_mask
from benchmark.adapters.trees import leaves_of, take_rows

each_mode = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def open_envs(args, n, script=ppo):
    return closing(script.Envs(args, script.read_spaces(args), list(range(n))))


def idle(envs):
    return envs.step(np.zeros((len(envs.obs), 1), np.float32))


@pytest.mark.parametrize("subprocess_envs", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_gymnasium_returns_the_last_observation_and_acts_on_the_first(ending, subprocess_envs):
    args = tiny_args(ppo, env_kwargs=dict(length=2, ending=ending), subprocess_envs=subprocess_envs)
    with open_envs(args, 2) as envs:
        steps = [(envs.obs, idle(envs)) for _ in range(3)]
    assert [(obs[0, 0], step.next_obs[0, 0]) for obs, step in steps] == [(0, 1), (1, 2), (0, 1)]
    assert [(step.rewards[0], step.terminated[0], step.done[0], step.real[0]) for _, step in steps] == [
        (1, False, False, True),
        (1, ending == "terminated", True, True),
        (1, False, False, True),
    ]
    assert [envs.tally[name] for name in ("steps", "episodes", "episodic_return")] == [6, 2, 4]


@pytest.mark.parametrize("task", [{}, dict(subprocess_envs=True), dict(toy="vector", env_kwargs={"mode": "Disabled"})])
def test_an_episode_can_be_cut(task):
    with closing(open_pool(tiny_args(ppo, **task), [1, 2, 3])) as pool:
        pool.reset()
        pool.step(np.zeros((3, 1)))
        assert pool.can_cut and pool.reset(np.array([1]))[0].tolist() == [[0]]
        assert pool.step(np.zeros((3, 1)))[0].tolist() == [[2], [1], [2]]


def test_the_time_limit_and_the_picture_are_the_tasks_own():
    args = tiny_args(ppo, env_kwargs=dict(max_episode_steps=3))
    args.render_mode = "rgb_array"
    with closing(open_pool(args, [1])) as pool:
        pool.reset()
        pool.step(np.zeros((1, 1)))
        assert pool.config["max_episode_steps"] == 3 and (pool.render() == 40).all()


@each_mode
@pytest.mark.parametrize("n", [1, 3])
def test_real_rows_of_a_vector_entry_point(mode, n):
    """The episodes of row i last i + 2 steps. All is read at the end, so a step must not change an earlier one."""
    with open_envs(tiny_args(ppo, "vector", env_kwargs=dict(mode=mode)), n) as envs:
        steps = [(envs.obs[:, 0], idle(envs), envs.ended) for _ in range(12)]
    games = {(i, x["episodic_return"], x["episodic_length"]) for *_, ended in steps for i, x in ended.items()}
    assert games == {(i, i + 2, i + 2) for i in range(n)}
    assert envs.tally["steps"] == sum(step.real.sum() for _, step, _ in steps)
    assert (envs.tally["steps"] < 12 * n) == (mode == "NextStep" and n > 1)
    for clock, step, _ in steps:
        assert step.real.any() and (step.next_obs[:, 0] == clock + 1)[step.real].all()
        assert np.array_equal(step.rewards, step.real)
        assert np.array_equal(step.done, step.next_obs[:, 0] == np.arange(n) + 2)


@each("ppo_continuous", slow=["ppo_atari", "appo_atari", "sac_her"])
@each_mode
def test_a_run_logs_and_evaluates_whole_episodes_in_each_mode(script, mode):
    run = script.train(tiny_args(script, "vector", env_kwargs=dict(mode=mode), total_timesteps=128))
    assert all(row["charts/average_reward"] == 1 and 2 < row["charts/episodic_length"] < 5 for row in rows(run))
    assert result(run)["eval_returns"] == [2, 3]


@pytest.mark.filterwarnings("ignore:.*(autoreset_mode|AutoresetMode)")
def test_a_mode_that_is_not_declared_can_be_given():
    args = tiny_args(ppo, env_id="awkward_envs:Undeclared-v0", env_kwargs={"autoreset_mode": "SameStep"})
    assert result(ppo.train(args))["eval_returns"] == [2, 3]


def second_info(info, monkeypatch, mode="NextStep"):
    """Of a vector environment with three rows, at the step on which the first ends."""
    step = toy_envs.Vector.step

    def step_with_info(*inputs):
        *outcome, own = step(*inputs)
        return *outcome, own | info

    monkeypatch.setattr(toy_envs.Vector, "step", step_with_info)
    with open_envs(tiny_args(ppo, "vector", env_kwargs=dict(mode=mode)), 3) as envs:
        idle(envs)
        idle(envs)
    return envs


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({}, None),
        ({"is_success": np.array([True, False, False])}, 1),
        ({"success": [0.0, 1.0, 1.0]}, 0),
        ({"success": np.ones((3, 1))}, 1),
        ({"is_success": [1, 0, 0], "success": [0, 1, 1]}, 1),
        ({"is_success": np.ones(3), "_is_success": np.array([False, True, True])}, 0),
        ({"is_success": [0, 1, 1], "final_info": {"is_success": [1, 0, 0]}}, 1),
        ({"final_info": [{"is_success": True}, None, None]}, 1),
        ({"is_success": True}, None),
        ({"is_success": [True, True]}, None),
        ({"success": np.ones((3, 2))}, None),
        ({"success": "no"}, None),
    ],
)
def test_a_success_needs_one_number_per_environment(info, expected, monkeypatch):
    assert second_info(info, monkeypatch, "SameStep").ended[0].get("success_rate") == expected


def test_a_vector_environments_info_is_that_of_the_step_just_taken(monkeypatch):
    info = {"cost": np.arange(3.0), "rare": np.ones(3), "_rare": np.array([True, True, False]), "level": 7}
    info |= {"terms": {"speed": np.zeros(3)}, "final_info": {"cost": np.full(3, 9), "terms": {"speed": np.ones(3)}}}
    seen = second_info(info, monkeypatch, "SameStep").info
    assert list(seen) == ["cost", "level", "rare", "terms"]
    assert [seen["cost"].tolist(), seen["terms"]["speed"].tolist()] == [[9, 1, 2], [1, 0, 0]]
    assert seen["level"].tolist() == [7] * 3 and np.array_equal(seen["rare"], [np.nan, 1, np.nan], equal_nan=True)


def tempting(script=ppo_discrete, name="Tempting", subprocess_envs=False, **task):
    flags = dict(env_id=f"awkward_envs:{name}-v0", env_kwargs=task, total_timesteps=128)
    return tiny_args(script, subprocess_envs=subprocess_envs, **flags)


@pytest.mark.parametrize("way", ["info", "method"])
@pytest.mark.parametrize(
    "task",
    [
        {},
        pytest.param({"subprocess_envs": True}, marks=pytest.mark.slow),
        *({"name": "TemptingVector", "mode": x} for x in ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_no_forbidden_action_is_taken(way, task):
    run = ppo_discrete.train(tempting(way=way, **task))
    assert [row["charts/episodic_return"] for row in rows(run)] == [0, 0] and result(run)["eval_returns"] == [0, 0]


@each("dqn_discrete", "ppo_multimodal")
def test_other_scripts_and_their_loaded_policies_honour_a_mask(script):
    run = script.train(tempting(script))
    assert not any(row.get("charts/episodic_return") for row in rows(run))
    policy = script.load_policy(run)
    assert [policy({"observation": np.zeros(1), "action_mask": mask}) for mask in np.eye(3, dtype=np.int8)] == [0, 1, 2]
    with pytest.raises(ValueError, match="action_mask"):
        policy(np.zeros(1))


def test_taxi_is_masked_unless_it_is_taken_as_is():
    args = tiny_args(ppo_discrete, env_id="gymnasium:Taxi", env_kwargs=dict(max_episode_steps=10), total_timesteps=128)
    assert [row["charts/average_reward"] for row in rows(ppo_discrete.train(args))] == [-1, -1]  # a fault costs 10
    args.env_kwargs["as_is"] = True
    assert ppo_discrete.read_spaces(args).obs_size == 500


@pytest.mark.parametrize(("way", "message"), [("short", "3 in all, not 2"), ("late", "not from the first reset")])
def test_a_mask_that_cannot_be_used_is_refused(way, message):
    with pytest.raises(ValueError, match=message):
        ppo_discrete.train(tempting(way=way))


def test_a_mask_may_have_the_form_of_the_actions():
    actions = Dict(arm=Box(-1, 1, (2,)), gear=Discrete(2), keys=MultiDiscrete([2, 3]), lamp=Discrete(2))
    mask = {"gear": np.array([0, 1]), "keys": (np.array([1, 0]), np.array([0, 0, 1]))}
    assert flatten_mask(mask, actions).tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 1]


PARTS = Discrete(3, start=-1), MultiDiscrete([[2, 3]]), MultiBinary(2), Box(2, 4, (2,), np.uint8), Box(0, 1, (2, 1))
composites = st.recursive(
    st.sampled_from([*PARTS, Box(-3, -2, (), np.float64)]),
    lambda x: st.lists(x, min_size=1, max_size=3).map(Tuple) | st.dictionaries(st.text("ab"), x, min_size=1).map(Dict),
    max_leaves=5,
).filter(lambda space: isinstance(space, Dict | Tuple))


@given(composites)
def test_every_flat_action_is_one_of_the_tasks_own_in_numpy_and_torch(space):
    flat = flatten_space(space)
    flat.seed(0)
    actions = np.hstack([np.stack([part.sample() for _ in range(4)]) for part in leaves_of(flat)])
    own, as_tensors = split(actions, flat.form), split(torch.from_numpy(actions), flat.form)
    assert all(space.contains(optree.tree_map(np.asarray, take_rows(own, row))) for row in range(4))
    arrays = optree.tree_leaves(own)
    assert all(np.array_equal(x, y) for x, y in zip(arrays, optree.tree_leaves(as_tensors)))
    assert sorted(np.hstack([x[0].ravel() for x in arrays])) == pytest.approx(sorted(actions[0]))


@pytest.mark.parametrize(
    ("script", "kind", "subprocess_envs"),
    [
        (ppo, "floats", False),
        (ppo_discrete, "discrete", False),
        (ppo_multimodal, "mixed", False),
        pytest.param(ppo_discrete, "discrete", True, marks=pytest.mark.slow),
    ],
)
def test_every_part_of_a_dict_or_a_tuple_of_actions_is_learned(script, kind, subprocess_envs):
    flags = dict(total_timesteps=1024, learning_rate=1e-2, eval_episodes=8, subprocess_envs=subprocess_envs)
    run = script.train(tiny_args(script, env_id="awkward_envs:Levers-v0", env_kwargs=dict(kind=kind), **flags))
    assert result(run)["eval_returns"] == [2] * 8
    task = Levers(kind)
    assert task.step(script.load_policy(run)(task.reset(seed=0)[0]))[1] == 2
