"""DQN on vectors: masks, the buffer and the schedule of exploration. Its loss and priorities are dqn_atari.py's."""

import types
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import load_agent, replay_args, result, rows

from algos import dqn_atari, dqn_discrete as dqn

CPU = torch.device("cpu")


@pytest.mark.parametrize("script", [dqn, dqn_atari], ids=["vectors", "images"])
def test_cleanrls_flags_give_its_schedule(script):
    """A row of the log has the rate of its last step, which began 4 steps before."""
    flags = script.parse_args("--start-e 0.9 --end-e 0.1 --exploration-fraction 0.5".split())
    settings = {name: getattr(flags, name) for name in ("start_e", "end_e", "exploration_fraction")}
    name = "Idle-v0" if script is dqn else "Screen-v0"
    run = script.train(replay_args(script, name, batch_size=64, train_frequency=64.0, **settings))
    expected = [0.9 - 0.8 * 60 / 128, 0.9 - 0.8 * 124 / 128, 0.1, 0.1]
    assert [row["charts/epsilon"] for row in rows(run)] == pytest.approx(expected)


def test_without_end_e_atari_keeps_a_fixed_rate_for_each_environment():
    args = dqn_atari.Args(num_envs=8)
    assert dqn_atari.epsilon_at(0, dqn_atari.exploration_rates(args), args) == pytest.approx(0.4 ** np.arange(1, 9))
    assert dqn_atari.Args(end_e=0.01).exploration_fraction == 0.1


def test_exploration_is_uniform_over_the_allowed_actions():
    np.random.seed(0)
    q_values = np.tile(np.array([1, dqn.MASKED_VALUE, -5, 0], np.float32), (20_000, 1))
    assert np.bincount(dqn.explore(q_values, 0.3)) / 20_000 == pytest.approx([0.8, 0, 0.1, 0.1], abs=0.01)


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize(("mask", "next_value"), [([1, 1, 0], 2), ([1, 0, 0], 1), ([0, 0, 0], 50)])
def test_a_target_counts_only_on_allowed_actions(double, mask, next_value):
    args = replay_args(dqn, "Masked-v0", dueling=False, double=double)
    agent = dqn.Agent(args, dqn.read_spaces(args))
    agent.advantages.weight.data.zero_()
    agent.advantages.bias.data = torch.tensor([1.0, 2, 50])
    obs, next_obs = (torch.tensor([[1.0, 0, 0, *allowed, 0, 0]]) for allowed in ([1, 1, 1], mask))
    one = torch.ones(1)
    _, errors, _ = dqn.dqn_loss(agent, agent, dqn.Transitions(obs, next_obs, torch.tensor([0]), one, one, one), args)
    assert errors.item() == -next_value


def test_learns_the_best_allowed_action_and_never_takes_another():
    """The toy raises on a masked action."""
    policy = dqn.load_policy(
        dqn.train(replay_args(dqn, "Masked-v0", total_timesteps=1500, learning_rate=3e-3, gamma=0))
    )
    masks = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 1], [1, 0, 0]])
    assert policy({"a": np.zeros(4, int), "action_mask": masks, "z": np.zeros((4, 2))}).tolist() == [2, 1, 2, 0]


class Fenced(toy_envs.Steps):
    """An integer Box from 3 to 5, of which one value is allowed at each step. The mask is in `info`, or a method."""

    action_space = gym.spaces.Box(3, 5, (1,), np.int64)

    def __init__(self, in_info):
        super().__init__()
        self.in_info = in_info
        if not in_info:
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(3) == self.t % 3).astype(np.int8)

    def reset(self, **how):
        return super().reset(**how)[0], {"action_mask": self.mask()} if self.in_info else {}

    def step(self, action):
        assert action.tolist() == [3 + self.t % 3]
        return *super().step(np.zeros(1, np.float32))[:4], {"action_mask": self.mask()} if self.in_info else {}


gym.register("DqnFenced-v0", entry_point=Fenced, disable_env_checker=True)


@pytest.mark.parametrize("in_info", [True, False])
def test_a_mask_outside_the_observation_holds_in_training_and_evaluation(in_info):
    run = dqn.train(replay_args(dqn, "", dict(in_info=in_info), env_id="DqnFenced-v0"))
    assert result(run)["eval_returns"] == [5, 5]
    obs = {"observation": np.zeros((2000, 1)), "action_mask": np.tile([0, 1, 0], (2000, 1))}
    assert (dqn.load_policy(run, deterministic=False)(obs) == 4).all()


def transitions(args, steps):
    spaces = dqn.read_spaces(args)
    replay, agent = dqn.StepReplay(args, spaces, CPU), dqn.Agent(args, spaces)
    run = types.SimpleNamespace(device=CPU, timer=lambda _: torch.no_grad())
    with closing(dqn.Envs(args, spaces, list(range(args.num_envs)))) as envs:
        for _ in range(steps):
            dqn.play_step(agent, envs, run, replay, 1.0)
    _, batch = replay.draw(1, CPU)
    return set(zip(*(x.flatten().tolist() for x in (batch.obs, batch.next_obs, batch.returns, batch.discounts))))


@pytest.mark.parametrize(("ending", "cut"), [("terminated", 0), ("truncated", 1)])
def test_n_step_transitions_by_hand_in_a_ring_that_wraps(ending, cut):
    args = replay_args(dqn, "Idle-v0", dict(ending=ending), n_step=3, gamma=0.5, buffer_size=17, num_envs=3)
    full = {(0, 3, 1.75, 1 / 8), (1, 4, 1.75, 1 / 8), (2, 5, 1.75, cut / 8)}
    assert transitions(args, 43) == full | {(3, 5, 1.5, cut / 4), (4, 5, 1, cut / 2)}


@pytest.mark.parametrize("seed", range(8))
def test_n_step_transitions_by_brute_force(seed):
    """An observation is the number of its step. Some steps are fillers, even in the middle of an episode."""
    rng = np.random.default_rng(seed)
    steps, envs, n_step, gamma = 40, 3, int(rng.integers(1, 6)), float(rng.choice([0, 0.5, 1]))
    args = replay_args(dqn, "Idle-v0", n_step=n_step, gamma=gamma, num_envs=envs, buffer_size=200)
    replay = dqn.StepReplay(args, dqn.read_spaces(args), CPU)
    numbers = np.arange(steps * envs, dtype=np.float32).reshape(steps, envs, 1)
    rewards, (real, ends, fails) = rng.integers(9, size=(steps, envs)), rng.random((3, steps, envs))
    real, done, terminated = real < 0.8, ends < 0.2, (ends < 0.2) & (fails < 0.5)
    real[-1] = done[-1] = True
    for t in range(steps):
        step = dqn.Step(numbers[t] + 0.5, rewards[t], terminated=terminated[t], done=done[t], real=real[t])
        replay.add(numbers[t], np.full(envs, t), step)

    expected = []
    for t, i in zip(*real.nonzero()):
        ahead = [u for u in range(t, steps) if real[u, i]][:n_step]
        ahead = [u for k, u in enumerate(ahead) if not done[ahead[:k], i].any()]
        total = sum(gamma**k * rewards[u, i] for k, u in enumerate(ahead))
        discount = 0 if terminated[ahead[-1], i] else gamma ** len(ahead)
        expected.append((t * envs + i, ahead[-1] * envs + i + 0.5, t, total, discount))
    stored = replay.steps.get(np.arange(len(replay.steps))).values()
    assert sorted(zip(*(column.flatten().tolist() for column in stored))) == expected


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_no_transition_crosses_a_reset(mode):
    args = replay_args(dqn, "IdleVector-v0", dict(mode=mode), n_step=1, gamma=0.5, num_envs=2, batch_size=100)
    assert transitions(args, 30) == {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (1, 2, 1, 0), (2, 3, 1, 0)}


def test_time_limit_is_bootstrapped():
    settings = dict(gamma=0.9, total_timesteps=2000, target_network_frequency=64.0, learning_rate=0.1)
    run = dqn.train(replay_args(dqn, "Idle-v0", dict(ending="truncated", clock=False), **settings))
    assert load_agent(run, dqn)(torch.zeros(1, 1)).tolist() == [pytest.approx([10, 10], 0.03)]


def test_an_action_of_several_parts_is_sent_to_ppo():
    with pytest.raises(dqn.UsageError, match=r"use ppo_discrete\.py"):
        dqn.read_spaces(replay_args(dqn, "Masked-v0", dict(parts=2)))


@pytest.mark.learning
@pytest.mark.slow
def test_defaults_learn_cartpole():
    """Random play scores about 22."""
    assert np.mean(result(dqn.train(dqn.Args(total_timesteps=50_000, cuda=False, num_threads=1)))["eval_returns"]) > 200
