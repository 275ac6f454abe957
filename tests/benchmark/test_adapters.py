"""The adapters for PettingZoo and for batched simulators, as the scripts use them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, result, rows, toy_args, unfinished
from other_simulators import Relay

from algos import dqn_discrete, ppo_continuous, ppo_discrete

PETTINGZOO, BATCHED = "benchmark.adapters:PettingZoo-v0", "benchmark.adapters:Batched-v0"
SPREAD = {"make": "mpe2.simple_spread_v4:parallel_env"}


def relay_args(script=ppo_discrete, task=None, **overrides):
    settings = dict(env_id=PETTINGZOO, num_envs=6, eval_episodes=3) | overrides
    return toy_args(env_kwargs={"make": "other_simulators:Relay"} | (task or {}), script=script, **settings)


def open_envs(script, args):
    return script.Envs(args, script.read_spaces(args), list(range(args.num_envs)))


def test_an_agent_that_ends_early_makes_no_transitions_until_all_start_again():
    with open_envs(ppo_discrete, relay_args(num_envs=3)) as envs:
        seen = [(envs.obs, envs.step(np.zeros(3, int))) for _ in range(8)]
    assert [step.real.sum() for _, step in seen] == [3, 3, 2, 1] * 2
    for obs, step in seen:
        assert (step.next_obs - obs)[step.real].tolist() == [[0, 1]] * step.real.sum()
        assert np.array_equal(step.terminated[step.real], (step.next_obs[:, 1] == obs[:, 0] + 2)[step.real])
    assert [episode[1:] for episode in envs.episodes] == [(2, 2), (6, 3), (12, 4)] * 2
    assert Relay.open_count == 0


@pytest.mark.parametrize("script", [ppo_discrete, dqn_discrete], ids=["ppo", "dqn"])
def test_each_agent_is_an_episode_in_training_evaluation_and_after_resuming(script, monkeypatch):
    own = dict(learning_starts=32, batch_size=32) if script is dqn_discrete else {}
    args = relay_args(script, run_dir=Path("run"), total_timesteps=400, **own)
    unfinished(monkeypatch, args, script=script)
    run = script.train(args)
    assert (result(run)["eval_returns"], result(run)["eval_success_rate"]) == ([2, 6, 12], 1 / 3)
    assert checkpoint(run)["agent"]["obs_norm.count"] == result(run)["global_step"]
    assert all(2 <= row["charts/episodic_length"] <= 4 for row in rows(run))


def test_agents_without_a_row_are_announced():
    with pytest.warns(UserWarning, match="With 4 rows, 2 of one copy's 3 agents act at random.*multiples of 3"):
        assert result(ppo_discrete.train(relay_args(eval_episodes=4)))["eval_returns"] == [2, 6, 12, 2]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"unequal": True}, r"action_space of agent_0 is Discrete\(2\), and that of agent_1 is Discrete\(3\)"),
        ({"make": None}, "must name a function as module:name"),
        ({"make": "no_such_package:make"}, r"cannot import.*pip install -e '\.\[pettingzoo\]'"),
        ({"make": "other_simulators:Rellay"}, "cannot find other_simulators:Rellay"),
        ({"make": "mpe2.simple_spread_v4:env"}, "must return an environment of PettingZoo's parallel API"),
        ({"agentz": 2}, "takes no 'agentz'"),
    ],
)
def test_a_wrong_task_is_refused_and_closed(task, message):
    with pytest.raises(ppo_discrete.UsageError, match=message):
        ppo_discrete.train(relay_args(task=task))
    assert Relay.open_count == 0


def test_a_seed_fixes_a_real_task_and_its_copies_differ():
    args = relay_args(task=SPREAD)
    with open_envs(ppo_discrete, args) as first, open_envs(ppo_discrete, args) as second:
        assert np.array_equal(first.obs, second.obs) and len(np.unique(first.obs, axis=0)) == 6


@pytest.mark.learning
@pytest.mark.long
def test_ppo_learns_simple_spread():
    """The manual's command. Random play scores about -27."""
    settings = dict(num_envs=30, eval_episodes=30, total_timesteps=300_000, desired_kl=0.05, cuda=False, num_threads=1)
    assert result(ppo_discrete.train(ppo_discrete.Args(PETTINGZOO, SPREAD, **settings)))["train_return"] > -22


def torch_args(task=None, **overrides):
    pytest.importorskip("array_api_compat")
    task = {"make": "other_simulators:TorchRows", "autoreset_mode": "SameStep"} | (task or {})
    return toy_args(env_kwargs=task, env_id=BATCHED, **overrides)


gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("key", ["final_observation", "final_obs"])
def test_a_torch_simulators_last_observations_reach_the_script(key, device):
    with open_envs(ppo_continuous, torch_args({"final": key, "device": device}, num_envs=2)) as envs:
        steps = [envs.step(np.full((2, 1), 0.5, np.float32)) for _ in range(4)]
    assert [step.next_obs[:, 0].tolist() for step in steps] == [[1, 1], [2, 2], [1, 3], [2, 1]]
    assert [episode[1:] for episode in envs.episodes] == [(1, 2), (1.5, 3), (1, 2)]


def test_without_last_observations_a_time_limit_uses_the_one_before_and_says_so():
    with open_envs(ppo_continuous, torch_args({"final": "other"}, num_envs=1)) as envs:
        envs.step(np.zeros((1, 1), np.float32))
        with pytest.warns(UserWarning, match="gives no final_obs"):
            assert envs.step(np.zeros((1, 1), np.float32)).next_obs == 1


def test_the_autoreset_mode_is_never_guessed():
    with pytest.raises(ppo_continuous.UsageError, match='Add "autoreset_mode" to --env-kwargs'):
        ppo_continuous.train(torch_args({"autoreset_mode": None}))


def test_a_torch_simulator_is_learned_resumed_and_evaluated(monkeypatch):
    args = torch_args(run_dir=Path("run"), total_timesteps=2000, learning_rate=1e-2)
    unfinished(monkeypatch, args)
    assert result(ppo_continuous.train(args))["eval_returns"] == pytest.approx([2, 3], abs=0.3)


@pytest.mark.slow
def test_gymnasiums_jax_pendulum_gives_the_same_steps_through_the_adapter():
    jax = pytest.importorskip("jax")
    task = {"make": "gymnasium.envs.phys2d.pendulum:PendulumJaxVectorEnv", "max_episode_steps": 200}
    args = toy_args(env_kwargs=task | {"autoreset_mode": "NextStep"}, env_id=BATCHED, num_envs=2)
    plain, actions = gym.make_vec("phys2d/Pendulum-v0", 2), np.array([[0.5], [-1]], np.float32)
    plain.reset(seed=0)
    with open_envs(ppo_continuous, args) as envs:
        for _ in range(3):
            obs, rewards, *_ = plain.step(jax.numpy.array(actions))
            step = envs.step(actions)
            assert np.array_equal(step.next_obs, obs) and np.array_equal(step.rewards, rewards)
    assert all(-3300 < score < 0 for score in result(ppo_continuous.train(args))["eval_returns"])
