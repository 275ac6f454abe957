"""The adapters for PettingZoo and for batched simulators, as the scripts use them."""

import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, config, replay_args, result, rows, toy_args, unfinished
from other_simulators import Lab, Relay

from algos import dqn_discrete, ppo_continuous, ppo_discrete, sac_continuous
from benchmark.adapters import batched, open_pool

PETTINGZOO, BATCHED = "benchmark.adapters:PettingZoo-v0", "benchmark.adapters:Batched-v0"
SPREAD = {"make": "mpe2.simple_spread_v4:parallel_env"}


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    batched.close_idle()
    Lab.starts = Relay.open_count = 0


def relay_args(script=ppo_discrete, task=None, **overrides):
    settings = dict(env_id=PETTINGZOO, num_envs=6, eval_episodes=3) | overrides
    return toy_args(env_kwargs={"make": "other_simulators:Relay"} | (task or {}), script=script, **settings)


def open_envs(script, args):
    return closing(script.Envs(args, script.read_spaces(args), list(range(args.num_envs))))


def games(ended):
    return [(game["episodic_return"], game["episodic_length"]) for step in ended for game in step.values()]


@pytest.mark.parametrize("cut", [False, True])
def test_an_agent_that_ends_early_makes_no_transitions_until_all_start_again(cut):
    with open_envs(ppo_discrete, relay_args(task={"cut": cut}, num_envs=3)) as envs:
        seen = [(envs.obs, envs.step(np.zeros(3, int)), envs.ended) for _ in range(8)]
    assert [step.real.sum() for _, step, _ in seen] == [3, 3, 2, 1] * 2
    for obs, step, _ in seen:
        assert (step.next_obs - obs)[step.real].tolist() == [[0, 1]] * step.real.sum()
        assert np.array_equal(step.done, (step.next_obs[:, 1] == obs[:, 0] + 2) & step.real)
        assert np.array_equal(step.terminated, step.done & (not cut))
    assert games(ended for *_, ended in seen) == [(2, 2), (6, 3), (12, 4)] * 2
    assert Relay.open_count == 0


@pytest.mark.parametrize("script", [ppo_discrete, dqn_discrete], ids=["ppo", "dqn"])
def test_each_agent_is_an_episode_in_training_evaluation_and_after_resuming(script, monkeypatch):
    own = dict(learning_starts=32, batch_size=32, buffer_size=1000, hidden_size=16) if script is dqn_discrete else {}
    args = relay_args(script, run_dir=Path("run"), total_timesteps=400, **own)
    unfinished(monkeypatch, args, script=script)
    run = script.train(args)
    assert (result(run)["eval_returns"], result(run)["eval_success_rate"]) == ([2, 6, 12], 1 / 3)
    assert checkpoint(run)["agent"]["obs_norm.count"] == result(run)["global_step"]
    assert all(2 <= row["charts/episodic_length"] <= 4 for row in rows(run))


@pytest.mark.parametrize(
    ("agents", "num_envs", "rounded"), [(3, 4, 6), pytest.param(40, 8, 40, marks=pytest.mark.slow)]
)
def test_teams_are_whole_whatever_the_flags(agents, num_envs, rounded, capsys):
    task = {"make": "other_simulators:Team", "agents": agents}
    flags = dict(num_envs=num_envs, eval_episodes=10, total_timesteps=rounded * 16 * 12, learning_rate=1e-2, gamma=0.5)
    run = ppo_discrete.train(relay_args(task=task, **flags))
    assert result(run)["eval_returns"] == pytest.approx([5.5] * 10) and config(run)["args"]["num_envs"] == rounded
    assert capsys.readouterr().out.count(f"--num-envs {num_envs} is rounded up to {rounded}") == 1


def test_a_mask_in_an_agents_info_is_honoured():
    run = ppo_discrete.train(relay_args(task={"make": "other_simulators:Team", "agents": 2, "masked": True}))
    assert {row["charts/episodic_return"] for row in rows(run)} == {0} and result(run)["eval_returns"] == [0] * 3


def test_an_agent_that_returns_keeps_all_its_points():
    run = ppo_discrete.train(relay_args(task={"make": "other_simulators:Respawns"}, eval_episodes=2))
    assert result(run)["eval_returns"] == [5.5, 6]
    assert {(row["charts/episodic_return"], row["charts/episodic_length"]) for row in rows(run)} == {(5.75, 5.5)}


def test_it_is_still_a_vector_environment_of_the_size_asked_for():
    with closing(gym.make_vec(PETTINGZOO, 4, make="other_simulators:Relay")) as env:
        env.reset(seed=0)
        assert env.step(np.zeros(4, int))[1].tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"unequal": True}, r"action_space of agent_0 is Discrete\(2\), and that of agent_1 is Discrete\(3\)"),
        ({"make": None}, "must name a function as module:name"),
        ({"make": "no_such_package:make"}, "cannot import.*Install that package"),
        ({"make": "other_simulators:Rellay"}, "cannot find other_simulators:Rellay"),
        ({"make": "mpe2.simple_spread_v4:env"}, "must return an environment of PettingZoo's parallel API"),
        ({"agentz": 2}, "takes no 'agentz'"),
        ({"num_envs": 2}, "the script sets 'num_envs' itself"),
    ],
)
def test_a_wrong_task_is_refused_and_closed(task, message):
    with pytest.raises(ValueError, match=message):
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
    task = {"make": "other_simulators:TorchRows", "autoreset_mode": "SameStep"} | (task or {})
    return toy_args(env_kwargs=task, env_id=BATCHED, **overrides)


gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAB = {"make": "other_simulators:Lab"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("key", ["final_observation", "final_obs"])
def test_a_torch_simulators_last_observations_reach_the_script(key, device):
    with open_envs(ppo_continuous, torch_args({"final": key, "device": device}, num_envs=2)) as envs:
        steps = [(envs.step(np.full((2, 1), 0.5, np.float32)), envs.ended) for _ in range(4)]
    assert [step.next_obs[:, 0].tolist() for step, _ in steps] == [[1, 1], [2, 2], [1, 3], [2, 1]]
    assert games(ended for _, ended in steps) == [(1, 2), (1.5, 3), (1, 2)]


def test_without_last_observations_a_time_limit_uses_the_one_before_and_says_so():
    with open_envs(ppo_continuous, torch_args({"final": "other"}, num_envs=1)) as envs:
        envs.step(np.zeros((1, 1), np.float32))
        with pytest.warns(UserWarning, match="gives no final_obs"):
            assert envs.step(np.zeros((1, 1), np.float32)).next_obs == 1


def test_the_autoreset_mode_is_never_guessed():
    with pytest.raises(ValueError, match='add "autoreset_mode" to --env-kwargs'):
        ppo_continuous.train(torch_args({"autoreset_mode": None}))


def test_a_refused_simulator_is_not_kept_for_reuse():
    """Gymnasium 1.1 closes every vector environment that is collected, even one whose __init__ raised."""
    half_made = object.__new__(batched.BatchedArrays)
    with pytest.raises(ValueError, match="autoreset mode"):
        half_made.__init__(2, make="other_simulators:TorchRows")
    half_made.close()
    assert not batched.IDLE


@pytest.mark.slow
def test_a_torch_simulator_is_learned_resumed_and_evaluated(monkeypatch):
    args = torch_args(run_dir=Path("run"), total_timesteps=2000, learning_rate=1e-2)
    unfinished(monkeypatch, args)
    assert result(ppo_continuous.train(args))["eval_returns"] == pytest.approx([2, 3], abs=0.3)


def test_a_simulator_that_starts_once_trains_logs_and_keeps_its_critic_group_from_the_actor():
    args = toy_args(env_id=BATCHED, env_kwargs=LAB, log_info=["log", "speed"], eval_episodes=6)
    run = ppo_continuous.train(args)
    assert (result(run)["eval_returns"], result(run)["eval_success_rate"]) == ([2, 3, 4, 5, 2, 3], 2 / 6)
    assert (rows(run)[0]["info/log.Episode_Reward/alive"], rows(run)[0]["info/speed"]) == (3, 0.5)
    policy = ppo_continuous.load_policy(run)
    assert policy({"policy": np.ones(1)}) == policy({"policy": np.ones(1), "critic": np.full(1, 9)})


def test_a_script_without_a_privileged_critic_drops_the_group():
    run = sac_continuous.train(replay_args(sac_continuous, env_id=BATCHED, env_kwargs=LAB, total_timesteps=64))
    assert result(run)["eval_returns"] == [2, 3] and sac_continuous.load_policy(run)({"policy": np.ones(1)}).shape == (
        1,
    )


@pytest.mark.parametrize("flags", [dict(eval_every=64), dict(curriculum="teach")])
def test_what_needs_a_second_simulator_is_refused_at_the_start_if_there_can_be_none(flags):
    with pytest.raises(ValueError, match="the simulation exists already"):
        ppo_continuous.train(toy_args(env_id=BATCHED, env_kwargs=LAB, run_dir=Path("run"), **flags))
    assert not Path("run").exists()


def test_a_curriculum_without_an_evaluation_needs_only_one():
    run = ppo_continuous.train(toy_args(env_id=BATCHED, env_kwargs=LAB, curriculum="teach", eval_episodes=0))
    assert rows(run)[-1]["charts/average_reward"] == 101


def test_evaluation_does_not_inherit_a_curriculum():
    run = ppo_continuous.train(toy_args(env_id=BATCHED, env_kwargs=LAB | {"restarts": True}, curriculum="teach"))
    assert rows(run)[-1]["charts/average_reward"] == 101 and result(run)["eval_returns"] == [2, 3]


def test_a_step_runs_as_much_python_with_many_environments_as_with_few():
    def count_lines(num_envs):
        lines = []
        with closing(open_pool(toy_args(env_id=BATCHED, env_kwargs=LAB | {"restarts": True}), [0] * num_envs)) as pool:
            pool.reset()
            sys.settrace(trace := lambda *_: lines.append(1) or trace)
            try:
                for _ in range(2):
                    pool.step(np.zeros((num_envs, 1), np.float32))
                pool.reset(np.array([0]))
            finally:
                sys.settrace(None)
        return len(lines)

    assert count_lines(4) >= count_lines(1000) - 100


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
