"""The pure functions, against hand-computed values and independent definitions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from algos import ppo_continuous as ppo

seeds = st.integers(0, 2**31)
unit = st.floats(0, 1)


def make_agent(low=(-1.0, -1.0), high=(1.0, 1.0)):
    torch.manual_seed(0)
    return ppo.Agent(ppo.Args(), ppo.Spaces([ppo.Entry([], [3], [])], list(low), list(high), "float32"))


def gae(rewards, values, next_values, terminated, done, gamma, lam):
    floats = (torch.tensor(x, dtype=torch.float64) for x in (rewards, values, next_values))
    return ppo.compute_gae(*floats, torch.tensor(terminated).bool(), torch.tensor(done).bool(), gamma, lam).tolist()


def test_gae_bootstraps_from_the_next_state():
    # V is the step index, so the deltas are 1 + 0.5 (t + 1) - t = 1.5, 1, 0.5, and the carry is 0.25.
    assert gae([1, 1, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0], [0, 0, 0], 0.5, 0.5) == [1.78125, 1.125, 0.5]


@pytest.mark.parametrize("later_reward", [0, 1000])
def test_gae_does_not_leak_across_a_time_limit(later_reward):
    assert gae([0, later_reward], [2, 50], [2, 50], [0, 0], [1, 0], 1, 1)[0] == 0


@given(seeds, st.integers(1, 12), unit, unit)
def test_gae_equals_its_definition(seed, steps, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, steps))
    done = rng.random(steps) < 0.3
    terminated = done & (rng.random(steps) < 0.5)
    deltas = [rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t] for t in range(steps)]
    ends = [next((k for k in range(t, steps) if done[k]), steps - 1) for t in range(steps)]
    expected = [sum((gamma * lam) ** (k - t) * deltas[k] for k in range(t, ends[t] + 1)) for t in range(steps)]
    assert gae(rewards, values, next_values, terminated, done, gamma, lam) == pytest.approx(expected, abs=1e-5)


@given(seeds)
def test_log_prob_equals_torch_distributions(seed):
    x, mean, log_std = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(seed))
    expected = torch.distributions.Normal(mean, log_std[0].exp()).log_prob(x).sum(-1)
    torch.testing.assert_close(ppo.Gaussian(mean, log_std[0]).log_prob(x), expected)


@given(seeds, st.lists(st.integers(1, 40), min_size=1, max_size=6), st.sampled_from([0.0, 1000.0]))
def test_normaliser_equals_the_moments_of_all_it_has_seen(seed, sizes, offset):
    data = offset + torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(seed))
    normaliser = ppo.Normaliser(2)
    for chunk in data.split(sizes):
        normaliser.update(chunk)
    assert normaliser.count == len(data)
    torch.testing.assert_close(normaliser.mean, data.mean(0), atol=1e-3, rtol=0)
    torch.testing.assert_close(normaliser.var, data.var(0, correction=0), atol=1e-3, rtol=0)
    torch.testing.assert_close(normaliser.inverse(normaliser(data)), data)


@pytest.mark.parametrize("reading", [1e4, -1e6, 1e30])
@pytest.mark.parametrize("batch", [0, 9], ids=["first batch", "later"])
def test_one_wild_reading_does_not_flatten_a_sensor(reading, batch):
    data = torch.randn(10, 4096, 2, generator=torch.Generator().manual_seed(0))
    data[batch, 5, 0] = reading
    normaliser = ppo.Normaliser(2)
    for rows in data:
        normaliser.update(rows)
    assert 0.9 < normaliser.std[0] < 1.7 and normaliser.std[1].item() == pytest.approx(1, abs=0.02)


def test_a_sensor_that_really_grows_is_followed():
    normaliser = ppo.Normaliser(1)
    for scale in [1e-3] * 4 + [1e3] * 16:
        normaliser.update(scale * torch.tensor([[-1.0], [1.0]]).repeat(256, 1))
    assert normaliser.std.item() == pytest.approx(1e3, rel=0.25)


@pytest.mark.parametrize(("progress", "expected"), [(0, [0.64, 0.8, 1]), (0.5, [0.36, 0.6, 1]), (1, [0.16, 0.4, 1])])
def test_only_the_actors_lambda_decays(progress, expected):
    agent = make_agent()
    agent.critic[-1].weight.data.zero_()  # V = 0, so a last reward of 1 goes back as powers of lambda
    obs, ends = torch.zeros(3, 1, 3), torch.tensor([[False], [False], [True]])
    rollout = ppo.Rollout(
        obs, torch.zeros(3, 1, 2), obs, torch.zeros(3, 1), ends.float(), ends, ends, torch.ones_like(ends)
    )
    args = ppo.Args(gamma=1, gae_lambda=0.8, lambda_decay=0.5, norm_adv=False)
    batch = ppo.estimate(agent, rollout, torch.zeros(3, 1), progress, 0, args)
    assert batch.advantages.tolist() == pytest.approx(expected)
    assert agent.value_norm.inverse(batch.returns).tolist() == pytest.approx([0.64, 0.8, 1])


def batch_with(agent, ratios, advantages, value_errors=0.0, value_changes=0.0):
    obs, actions = torch.randn(len(ratios), 3), torch.randn(len(ratios), 2)
    with torch.no_grad():
        log_probs = agent.policy(obs).log_prob(actions) - torch.tensor(ratios).log()
        values = agent.critic(obs).squeeze(-1)
    old_values, returns = values - torch.tensor(value_changes), values + torch.tensor(value_errors)
    return ppo.Batch(obs, actions, log_probs, torch.tensor(advantages), old_values, returns)


def test_loss_has_one_term_per_row():
    agent = make_agent()
    batch = batch_with(agent, [1.5, 1.5, 0.5, 0.5], [1.0, -1.0, 2.0, -2.0], value_errors=[1.0, -1.0, 2.0, 0.0])
    loss, parts = ppo.ppo_loss(agent, batch, ppo.Args(clip_coef=0.2, vf_coef=2, ent_coef=0.1))
    entropy = torch.distributions.Normal(0, agent.log_std.exp()).entropy().sum().item()
    assert parts["policy_loss"].item() == pytest.approx(-(1.2 - 1.5 + 1.0 - 1.6) / 4, abs=1e-5)
    assert parts["value_loss"].item() == pytest.approx(0.5 * (1 + 1 + 4 + 0) / 4, abs=1e-5)
    assert loss.item() == pytest.approx(0.225 + 2 * 0.75 - 0.1 * entropy, abs=1e-5)


def test_clipped_value_loss_takes_the_worse_error():
    agent = make_agent()  # The value has moved by 1, onto its target; clipped at 0.2, it is 0.8 short.
    batch = batch_with(agent, [1.0], [0.0], value_changes=1.0)
    _, parts = ppo.ppo_loss(agent, batch, ppo.Args(clip_vloss=True, clip_coef=0.2))
    assert parts["value_loss"].item() == pytest.approx(0.5 * 0.8**2)


def test_the_entropy_bonus_stops_paying_for_wide_noise():
    """Or a long stretch without rewards would leave a policy of pure noise."""
    agent = make_agent()
    agent.log_std.data += torch.tensor([1.4, 1.6]).log()
    ppo.ppo_loss(agent, batch_with(agent, [1.0], [0.0]), ppo.Args(ent_coef=0.1))[0].backward()
    assert agent.log_std.grad.tolist() == pytest.approx([-0.1, 0])


def test_only_bounded_actions_are_pulled_back():
    agent = make_agent(low=(-1.0, -math.inf), high=(1.0, math.inf))
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data = torch.tensor([-3.1, 50.0])  # Also shows that the means have no activation.
    loss, _ = ppo.ppo_loss(agent, batch_with(agent, [1.0], [0.0]), ppo.Args(bound_coef=0.5, ent_coef=0))
    assert loss.item() == pytest.approx(0.5 * 2**2, abs=1e-4)


bound = st.floats(-1e4, 1e4, width=32) | st.sampled_from([-math.inf, math.inf, -(2.0**127), 2.0**127])


@given(bound, bound, st.floats(-1e6, 1e6))
def test_actions_always_land_within_bounds(a, b, action):
    if a == b and math.isinf(a):
        return
    low, high = sorted((a, b))
    [[mapped]] = ppo.Spaces([], [low], [high], "float32").to_bounds(np.array([[action]]))
    assert low <= mapped <= high and np.isfinite(mapped)


def test_minus_one_and_one_are_the_bounds():
    spaces = ppo.Spaces([], [10.0, -1.0, -math.inf], [12.0, 3.0, math.inf], "float32")
    actions = np.array([[-1, -1, -7], [0, 0, 0], [1, 1, 7]])
    assert spaces.to_bounds(actions).tolist() == [[10, -1, -7], [11, 1, 0], [12, 3, 7]]
