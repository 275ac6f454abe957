"""The environment adapter, and the facts about envpool that it relies on."""

import envpool
import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import result, rows, toy_args
from toy_envs import Cue
from variants import each, kind_of, tiny_args

from algos import ppo_continuous as ppo

each_kind_of_spaces = each("Envs", "prepare_obs", "Spaces")
each_mode = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


def open_envs(script, args, n):
    return script.Envs(args, script.read_spaces(args), list(range(n)))


def idle(envs):
    """Take a step in a toy, which ignores the action."""
    return envs.step(envs.spaces.to_bounds(np.zeros(len(envs.obs), int)))


def clock(obs):
    """The step that each of a toy's observations shows, as a vector or as an image."""
    return obs.reshape(len(obs), -1)[:, 0].astype(int)


def assert_equal_to_plain_envpool(script, args, action):
    with open_envs(script, args, 3) as envs:
        actions = np.full((3, *envs.env.single_action_space.shape), action)
        ours = [(envs.obs, envs.step(actions)) for _ in range(60)]
    assert all(step.real.all() for _, step in ours)

    for i in range(3):
        plain = envpool.make_gymnasium(env_seed=[i], **script.envpool_task(args))
        obs = plain.reset()[0]
        for our_obs, step in ours:
            next_obs, reward, terminated, truncated, _ = plain.step(actions[:1])
            assert np.array_equal(our_obs[i], script.prepare_obs(obs, envs.spaces)[0])
            assert np.array_equal(step.next_obs[i], script.prepare_obs(next_obs, envs.spaces)[0])
            assert (step.rewards[i], step.terminated[i], step.done[i]) == (reward, terminated, terminated | truncated)
            obs = plain.step(actions[:1])[0] if terminated | truncated else next_obs
    assert sum(step.done.sum() for _, step in ours) >= 6


@each("Envs", "prepare_obs", where=lambda script: kind_of(script) == "continuous")
@pytest.mark.parametrize("env_id", ["Hopper-v4", "CheetahRun-v1"])
def test_envpool_transitions_equal_plain_autoreset_without_its_filler(script, env_id):
    assert_equal_to_plain_envpool(script, tiny_args(script, env_id=env_id, env_kwargs=dict(max_episode_steps=25)), 0.3)


@each("Envs", "prepare_obs", where=lambda script: kind_of(script) == "images")
def test_envpool_frames_equal_plain_autoreset_without_its_filler(script):
    assert_equal_to_plain_envpool(script, tiny_args(script, env_id="Pong-v5", env_kwargs=dict(max_episode_steps=25)), 2)


@each_kind_of_spaces
@pytest.mark.parametrize("subprocess_envs", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_gymnasium_returns_the_last_observation_and_acts_on_the_first(script, ending, subprocess_envs):
    args = tiny_args(script, env_kwargs=dict(length=2, ending=ending), subprocess_envs=subprocess_envs)
    with open_envs(script, args, 2) as envs:
        steps = [(envs.obs, idle(envs)) for _ in range(3)]
        assert isinstance(envs.env, gym.vector.AsyncVectorEnv) == subprocess_envs
    assert [(clock(obs)[0], clock(step.next_obs)[0]) for obs, step in steps] == [(0, 1), (1, 2), (0, 1)]
    assert [(step.rewards[0], step.terminated[0], step.done[0], step.real[0]) for _, step in steps] == [
        (1, False, False, True),
        (1, ending == "terminated", True, True),
        (1, False, False, True),
    ]
    assert (envs.steps, envs.episodes) == (6, [(4, 2, 2), (4, 2, 2)])


@each_kind_of_spaces
def test_a_step_has_one_row_per_environment_in_fixed_types(script):
    with open_envs(script, tiny_args(script), 3) as envs:
        step = idle(envs)
    if hasattr(envs.spaces, "record"):  # a field for each entry
        obs = (3,), np.dtype([("f0", np.float32, (1,))])
    else:
        obs = ((3, 42, 42), np.uint8) if kind_of(script) == "images" else ((3, envs.spaces.obs_size), np.float32)
    assert isinstance(step, script.Step) and (envs.obs.shape, envs.obs.dtype) == obs
    assert [(name, (column.shape, column.dtype)) for name, column in step._asdict().items()] == [
        ("next_obs", obs),
        ("rewards", ((3,), np.float32)),
        ("terminated", ((3,), bool)),
        ("done", ((3,), bool)),
        ("real", ((3,), bool)),
    ]


@each_kind_of_spaces
@each_mode
@pytest.mark.parametrize("n", [1, 3])
def test_real_rows_of_a_vector_entry_point(script, mode, n):
    """The episodes of row i last i + 2 steps. All is read at the end, so a step must not change an earlier one."""
    with open_envs(script, tiny_args(script, "vector", env_kwargs=dict(mode=mode)), n) as envs:
        steps = [(envs.obs, idle(envs)) for _ in range(12)]
    assert {(total, length) for _, total, length in envs.episodes} == {(i + 2, i + 2) for i in range(n)}
    assert envs.steps == sum(step.real.sum() for _, step in steps)
    assert (envs.steps < 12 * n) == (mode == "NextStep" and n > 1)
    for obs, step in steps:
        real = step.real
        assert real.any() and (clock(step.next_obs)[real] == clock(obs)[real] + 1).all()
        assert (step.rewards[real] == 1).all()
        assert np.array_equal(step.done, clock(step.next_obs) == np.arange(n) + 2)


@each("Envs", "prepare_obs", "AsyncEnvs")
@each_mode
def test_a_run_logs_and_evaluates_whole_episodes_in_each_mode(script, mode):
    run = script.train(tiny_args(script, "vector", env_kwargs=dict(mode=mode), total_timesteps=128))
    for row in rows(run):
        assert row["charts/average_reward"] == 1 and 2 < row["charts/episodic_length"] < 5
    assert result(run)["eval_returns"] == [2, 3]


def test_a_tally_counts_episodes_from_its_own_first_step():
    tally = ppo.Tally()
    tally.add(10, [(4, 1.5, 4)])
    tally.add(6, [(2, -1.0, 8), (6, 3.0, 4)])
    assert (tally.steps, tally.episodes) == (16, [(4, 1.5, 4), (12, -1.0, 8), (16, 3.0, 4)])


def test_taking_a_tally_empties_it_but_keeps_the_episodes_under_way():
    with open_envs(ppo, tiny_args(ppo), 1) as envs:
        for _ in range(7):
            idle(envs)
        taken = envs.take()
        assert (envs.steps, envs.episodes) == (0, [])
        for _ in range(3):
            idle(envs)
    assert type(taken) is ppo.Tally and (taken.steps, taken.episodes) == (7, [(5, 5, 5)])
    assert (envs.steps, envs.episodes) == (3, [(3, 5, 5)])


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({}, []),
        ({"is_success": np.array([True, True, False])}, [True, False]),
        ({"success": [0.0, 1.0, 1.0]}, [False, True]),
        ({"is_success": [1, 0, 0], "success": [0, 1, 1]}, [True, False]),
        ({"is_success": [1, 1, 1], "final_info": {"is_success": [0, 0, 1]}}, [False, True]),
        ({"is_success": True}, []),
        ({"is_success": [True, True]}, []),
        ({"success": np.ones((3, 2))}, []),
    ],
    ids=["absent", "is_success", "success", "both", "final_info", "scalar", "too-few", "matrix"],
)
def test_successes_need_one_entry_per_environment(info, expected, monkeypatch):
    step = toy_envs.Vector.step
    monkeypatch.setattr(toy_envs.Vector, "step", lambda *inputs: (*step(*inputs)[:4], info))
    with open_envs(ppo, tiny_args(ppo, "vector"), 3) as envs:
        idle(envs)
        assert envs.succeeded(np.array([True, False, True])) == expected
        assert envs.succeeded(np.zeros(3, bool)) == []


def test_evaluation_reports_the_success_of_each_first_episode_only(monkeypatch, capsys):
    """Only row 0 succeeds, and it ends twice while row 3 ends once."""
    step = toy_envs.Vector.step
    run = ppo.train(tiny_args(ppo, "vector", total_timesteps=64))
    assert "success" not in capsys.readouterr().err
    monkeypatch.setattr(toy_envs.Vector, "step", lambda *inputs: (*step(*inputs)[:4], {"success": [1, 0, 0, 0]}))
    assert ppo.evaluate(run, episodes=4) == [2, 3, 4, 5]
    assert "success rate 25% in 4 episodes" in capsys.readouterr().err


def test_flattening_agrees_with_gymnasium():
    space = gym.vector.utils.batch_space(Cue.observation_space, 20)
    space.seed(0)
    batch = space.sample()
    expected = [gym.spaces.flatten(Cue.observation_space, x) for x in gym.vector.utils.iterate(space, batch)]
    assert np.array_equal(ppo.flatten_obs(batch, ppo.obs_layout(Cue.observation_space)), expected)


@pytest.mark.parametrize("env_id", ["FingerSpin-v1", "FetchReach-v4", "BipedalWalker-v3", "gymnasium:Hopper-v5"])
def test_other_families_train_and_evaluate(env_id):
    if env_id == "FingerSpin-v1" and np.__version__.startswith("1."):
        pytest.skip("envpool needs NumPy 2 to describe an observation that is one unbounded number")
    outcome = result(ppo.train(toy_args(env_id=env_id, env_kwargs=dict(max_episode_steps=4))))
    assert outcome["global_step"] == 256
    assert np.isfinite([outcome["train_return"], *outcome["eval_returns"]]).sum() == 3


def test_env_kwargs_reach_envpool_and_evaluation():
    free = dict(terminate_when_unhealthy=False, max_episode_steps=300, forward_reward_weight=0.0, ctrl_cost_weight=0.0)
    run = ppo.train(toy_args(env_id="Hopper-v4", env_kwargs=free))
    paid = ppo.evaluate(run, episodes=1, env_kwargs=dict(max_episode_steps=9, healthy_reward=2.0))
    assert paid == [18]
    with pytest.raises(ppo.UsageError, match="changes the spaces"):
        ppo.evaluate(run, env_kwargs=dict(exclude_current_positions_from_observation=False))
