"""`PolicyOptimizer`: Muon's steps, and the actor's rate that follows a desired KL."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, load_agent, rows, toy_args, unfinished
from hypothesis import given, strategies as st

from algos import avg_ppo_continuous as apo, ppo_continuous as ppo


def make_agent():
    torch.manual_seed(0)
    return ppo.Agent(ppo.Args(), ppo.Spaces([ppo.Entry([], [3], [])], [-1.0, -1.0], [1.0, 1.0], "float32"))


def loss_of(agent):
    obs, targets = torch.randn(2, 512, 3, generator=torch.Generator().manual_seed(1))
    return ((agent.actor(obs) - targets[:, :2]) ** 2 + (agent.critic(obs) - obs[:, :1]) ** 2 + agent.log_std).mean()


def first_step(agent=None, **flags):
    """What one step adds to each parameter, by name."""
    agent = agent or make_agent()
    before = copy.deepcopy(agent.state_dict())
    optimizer = ppo.PolicyOptimizer(agent, ppo.Args(learning_rate=0.01, **flags))
    loss_of(agent).backward()
    optimizer.step()
    return {name: p.detach() - before[name] for name, p in agent.named_parameters()}


@given(st.integers(0, 2**31), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-9, 1.0, 1e9]))
def test_orthogonalise_keeps_the_directions_and_levels_their_lengths(seed, height, width, scale):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=(height, width)), full_matrices=False)
    lengths = scale * rng.uniform(0.04, 1, len(right))
    result = ppo.orthogonalise(torch.tensor(left * lengths @ right, dtype=torch.float32)).numpy()
    core = left.T @ result @ right.T
    assert np.diag(core) == pytest.approx(1, abs=0.3)
    assert left * np.diag(core) @ right == pytest.approx(result, abs=1e-3)


def test_no_gradient_gives_no_step():
    assert not ppo.orthogonalise(torch.zeros(3, 5)).any()


@pytest.mark.parametrize("max_grad_norm", [0.01, 100])
@pytest.mark.parametrize("zero_grad", [False, True])
def test_with_both_changes_off_it_is_adam_with_clipping(max_grad_norm, zero_grad):
    ours, theirs = make_agent(), make_agent()
    optimizer = ppo.PolicyOptimizer(ours, ppo.Args(muon=False, desired_kl=0, max_grad_norm=max_grad_norm))
    plain = torch.optim.Adam(theirs.parameters(), optimizer.defaults["lr"], eps=1e-5)
    for _ in range(10):
        if zero_grad:
            ours.log_std.sum().backward()
            optimizer.zero_grad()
        loss_of(ours).backward()
        optimizer.step()
        plain.zero_grad()
        loss_of(theirs).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_forks_new_network_steps_like_the_critic():
    agent = make_agent()
    agent.cost_critic = copy.deepcopy(agent.critic)
    optimizer, obs = ppo.PolicyOptimizer(agent, ppo.Args()), torch.randn(64, 3)
    (agent.critic(obs).square().mean() + agent.cost_critic(obs).square().mean()).backward()
    optimizer.step()
    torch.testing.assert_close(agent.cost_critic.state_dict(), agent.critic.state_dict())
    assert not torch.equal(agent.critic[0].weight, make_agent().critic[0].weight)


def test_muon_steps_down_the_orthogonalised_gradient_of_hidden_layers_only():
    agent = make_agent()
    gradient = dict(zip(dict(agent.named_parameters()), torch.autograd.grad(loss_of(agent), [*agent.parameters()])))
    adam, muon = first_step(muon=False, desired_kl=0), first_step(desired_kl=0)
    hidden = {name for name in adam if not torch.equal(adam[name], muon[name])}
    assert hidden == {"actor.0.weight", "actor.3.weight", "critic.0.weight", "critic.3.weight"}
    for name in hidden:
        expected = -0.2 * 0.01 * math.sqrt(max(muon[name].shape)) * ppo.orthogonalise(gradient[name])
        torch.testing.assert_close(muon[name], expected, atol=2e-5, rtol=0)


def test_a_layer_added_by_a_fork_gets_muon_and_a_frozen_one_stays():
    agent = make_agent()
    agent.actor.insert(0, ppo.linear(3, 3))
    agent.critic[0].requires_grad_(False)
    step = first_step(agent, desired_kl=0)
    assert torch.linalg.svdvals(step["actor.0.weight"]) / (0.2 * 0.01 * 3**0.5) == pytest.approx([0.95] * 3, abs=0.3)
    assert not step["critic.0.weight"].any()


def test_only_the_actor_is_scaled():
    plain, scaled = first_step(desired_kl=0), first_step()
    for name, step in plain.items():
        torch.testing.assert_close(scaled[name], step * (0.25 if name.startswith("actor.") else 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("kl", "factor"), [(0.05, 1), (0.05 * 1.25**4, 0.8), (100, 0.5), (0, 2), (-1e-9, 2)])
def test_the_scale_moves_against_the_error(kl, factor):
    optimizer = ppo.PolicyOptimizer(make_agent(), ppo.Args())
    optimizer.adapt(kl, 0.05)
    assert optimizer.param_groups[0]["actor_scale"] == pytest.approx(0.25 * factor)


def test_the_scale_has_a_ceiling():
    optimizer = ppo.PolicyOptimizer(make_agent(), ppo.Args())
    for _ in range(100):
        optimizer.adapt(0, 0.05)
    assert optimizer.param_groups[0]["actor_scale"] == 4


@pytest.mark.parametrize("actions", [1, 17])
@pytest.mark.parametrize("desired", [0.001, 0.01])  # so far apart that no fixed rate passes with both
def test_the_kl_settles_near_the_desired_one_with_any_number_of_actions(actions, desired):
    task = dict(low=[-1] * actions, high=[1] * actions, best=[0.3] * actions)
    settings = dict(desired_kl=desired, anneal_lr=False, noise_decay=0, tanh_actor=False, total_timesteps=64 * 60)
    kls = [row["losses/approx_kl"] for row in rows(ppo.train(toy_args("Target-v0", task, **settings)))]
    assert desired / 3 < np.median(kls[20:]) < desired * 3


def test_the_scale_survives_a_resume(monkeypatch):
    args = toy_args("Target-v0", run_dir=Path("run"), desired_kl=1e-9, anneal_lr=False, learning_rate=0.01)
    unfinished(monkeypatch, args)
    rates = [row["charts/actor_learning_rate"] for row in rows(ppo.train(args))]
    assert rates == pytest.approx([0.0025 * 0.5**batch for batch in range(4)])
    assert checkpoint("run")["optimizer"]["param_groups"][0]["actor_scale"] == pytest.approx(0.25 * 0.5**4)


@pytest.mark.parametrize("script", [ppo, apo], ids=["ppo", "apo"])
def test_noise_decay_takes_its_amount_off_the_log_std_late(script):
    run = script.train(toy_args(script=script, learning_rate=0, init_noise=1.0, noise_decay=2.0))
    assert load_agent(run, script).log_std.tolist() == pytest.approx([-2])
    entropies = np.array([row["losses/entropy"] for row in rows(run)])
    assert entropies - entropies[0] == pytest.approx([0, -2 / 4**4, -2 / 2**4, -2 * 0.75**4], abs=1e-5)
