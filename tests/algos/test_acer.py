"""Retrace by brute force, the truncated weights, the trust region, the duelling critic and the buffer of unrolls."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, load_agent, result, toy_args, unfinished
from hypothesis import given, strategies as st
from scipy.optimize import minimize

from algos import acer_continuous as acer

seeds = st.integers(0, 1000)


@given(seeds, st.lists(st.sampled_from(["on", "on", "terminated", "truncated"]), min_size=1, max_size=9))
def test_retrace_is_the_sum_of_traced_errors_within_an_episode(seed, endings):
    torch.manual_seed(seed)
    rewards, q_values, next_values = torch.randn(3, len(endings), 1).double()
    traces, gamma = torch.rand(len(endings), 1).double(), 0.9
    terminated, done = (
        torch.tensor([[x in kinds] for x in endings]) for kinds in ({"terminated"}, {"terminated", "truncated"})
    )
    rollout = acer.Rollout(None, None, None, rewards, terminated, done, None)
    expected = q_values.clone()
    for start in range(len(endings)):
        for t in range(start, len(endings)):
            error = rewards[t] + (0 if endings[t] == "terminated" else gamma * next_values[t]) - q_values[t]
            expected[start] += gamma ** (t - start) * traces[start + 1 : t + 1].prod() * error
            if endings[t] != "on":
                break
    torch.testing.assert_close(acer.retrace(rollout, q_values, next_values, traces, gamma), expected)


@given(seeds, st.floats(0.1, 10))
def test_the_bias_correction_makes_up_for_the_truncation(seed, limit):
    """On five actions the expectations are sums."""
    torch.manual_seed(seed)
    (old, new), f = (3 * torch.randn(2, 5).double()).softmax(-1), torch.randn(5).double()
    played, sampled = acer.truncate(new / old, new / old, limit)
    assert played.max() <= limit
    assert (old * played + new * sampled) @ f == pytest.approx(new @ f)


def test_importance_weights_are_ratios_of_densities_and_stay_finite():
    actions, means, old_means = torch.tensor([[[0.2, 0.0]], [[0.0, 0.1]], [[0.5, -0.1]]])
    new, old = (torch.distributions.Normal(x, 0.3).log_prob(actions).sum(-1) for x in (means, old_means))
    torch.testing.assert_close(acer.FixedGaussian(means, 0.3).ratio(actions, old_means), (new - old).exp())
    extremes = acer.FixedGaussian(torch.ones(1), 0.01).ratio(torch.tensor([[99.0], [-99]]), -torch.ones(1))
    assert extremes.isfinite().all() and (1 / extremes).isfinite().all()


@given(seeds, st.floats(0.01, 2))
def test_the_projection_solves_its_quadratic_programme(seed, limit):
    g, k = np.random.default_rng(seed).normal(size=(2, 3))
    constraint = {"type": "ineq", "fun": lambda z: limit - k @ z}
    solved = minimize(lambda z: (z - g) @ (z - g), np.zeros(3), constraints=constraint, tol=1e-12).x
    projected = acer.project(torch.tensor(g), torch.tensor(k), limit).numpy()
    assert projected == pytest.approx(solved, abs=1e-4)
    assert projected == pytest.approx(g - max(0, (k @ g - limit) / (k @ k)) * k)


def test_at_the_average_policy_nothing_is_projected():
    assert acer.project(torch.tensor([[3.0, -4]]), torch.zeros(1, 2), 0.1).tolist() == [[3, -4]]


@pytest.mark.parametrize(("average_mean", "is_held"), [(-1.0, True), (1.0, False)])
def test_the_trust_region_holds_back_only_a_move_away_from_the_average(average_mean, is_held):
    """The mean is 0, and the action 0.3 has an advantage of 1. So its score, 0.3 / 0.3 ** 2, points upwards."""
    args = toy_args(script=acer, trust_region=0.5, action_noise=0.3)
    agent, ones = acer.Agent(args, acer.read_spaces(args)), torch.ones(1, 1)
    obs = torch.zeros(1, 1, 1)
    rollout = acer.Rollout(obs, obs + 0.3, obs, ones, ones.bool(), ones.bool(), ones.bool())
    batch, _ = acer.estimate(agent, lambda obs: obs + average_mean, rollout, obs, False, args)
    assert batch.ascent.item() == pytest.approx(0.5 * 0.3**2 if is_held else 1 / 0.3, rel=1e-4)


def test_q_averages_to_v_over_the_policys_samples():
    args = toy_args("Target-v0", script=acer)
    agent = acer.Agent(args, acer.read_spaces(args))
    samples, obs = torch.randn(6, 4, 2), torch.randn(4, 1)
    agent.advantage[-1].weight.data.normal_()
    values, q_values = agent.duel(obs, samples, samples)
    assert q_values.std(0).min() > 0.01
    torch.testing.assert_close(q_values.mean(0), values)


def test_the_buffer_is_bounded_resumes_and_returns_whole_unrolls(monkeypatch):
    """Observations count an episode's steps. The ring has room for six unrolls of 16."""
    args = toy_args(script=acer, run_dir=Path("run"), buffer_size=100, replay_ratio=1)
    assert checkpoint(unfinished(monkeypatch, args, script=acer))["unrolls"] == {"first": 2, "count": 8}
    drawn, draw = [], acer.draw_unrolls
    monkeypatch.setattr(acer, "draw_unrolls", lambda replay, *_: drawn.append(draw(replay, 50, "cpu")) or drawn[-1])
    assert checkpoint(acer.train(args))["unrolls"] == {"first": 10, "count": 16}
    rollout, _ = drawn[0]
    assert {*rollout.obs[0, :, 0].tolist()} == {0, 1}  # unrolls of the resumed run, and from before it
    assert torch.equal(rollout.next_obs, rollout.obs + 1) and torch.equal(rollout.obs[1:], rollout.next_obs[:-1] % 5)
    assert torch.equal(rollout.done, rollout.next_obs[..., 0] == 5)


def test_the_buffer_holds_at_least_one_batch():
    assert checkpoint(acer.train(toy_args(script=acer, buffer_size=1)))["unrolls"] == {"first": 12, "count": 16}


def learn(name, env_kwargs=None, **overrides):
    settings = dict(num_envs=8, num_steps=5, total_timesteps=2400, replay_ratio=3, learning_rate=1e-2, hidden_size=16)
    return acer.train(toy_args(name, env_kwargs, acer, **settings | overrides))


def values(run_dir, *observations):
    return load_agent(run_dir, acer).value(torch.tensor(observations, dtype=torch.float32)[:, None]).tolist()


def test_time_limit_is_bootstrapped():
    assert values(learn("Steps-v0", dict(ending="truncated", clock=False), gamma=0.9), 0) == pytest.approx([10], 0.03)


@pytest.mark.slow
def test_last_step_of_an_unroll_is_kept():
    run = learn("Steps-v0", dict(rewards="last"), gamma=0.9)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1], abs=0.02)


def test_filler_steps_are_neither_trained_on_nor_counted():
    run = learn("Vector-v0", num_envs=2, num_steps=6, gamma=0.5, total_timesteps=600)
    agent = load_agent(run, acer)
    assert values(run, 2) == pytest.approx([1], abs=0.05)
    assert agent.obs_norm.count == agent.value_norm.count == result(run)["global_step"]


@pytest.mark.slow
def test_learns_the_best_action_within_bounds_that_are_off_centre():
    assert acer.load_policy(learn("Target-v0", tau=0.1, action_noise=0.2))(np.zeros(1)) == pytest.approx(
        [11.5, 0], abs=0.15
    )


@pytest.mark.parametrize("flags", [dict(action_samples=10**9), dict(action_samples=10_000), dict(hidden_size=16_384)])
def test_an_update_that_cannot_fit_is_refused_before_memory_is_taken(flags, monkeypatch):
    monkeypatch.setattr(acer, "free_memory", lambda: 4e9)
    with pytest.raises(acer.UsageError, match=acer.flag(*flags)):
        acer.train(acer.Args(env_id="Pendulum-v1", cuda=False, **flags))
    assert not Path("runs").exists()


class LatePay(toy_envs.Steps):
    """The best action is 0.5, but nothing pays in an environment's first 300 steps."""

    total = 0

    def reward(self, action):
        self.total += 1
        return -(float(action[0] - 0.5) ** 2) if self.total > 300 else 0.0


gym.register("AcerLatePay-v0", entry_point=LatePay, disable_env_checker=True)


@pytest.mark.slow
def test_it_learns_after_a_stretch_without_rewards():
    run = learn("", dict(length=1), env_id="AcerLatePay-v0", total_timesteps=4800)
    assert acer.load_policy(run)(np.zeros(1)) == pytest.approx([0.5], abs=0.1)


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_halfcheetah():
    """Standing still scores 0."""
    run = acer.train(acer.Args(total_timesteps=100_000, cuda=False, num_threads=1, eval_episodes=0))
    assert result(run)["train_return"] > 300
