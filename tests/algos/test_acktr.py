"""K-FAC against the exact Fisher matrix, its trust region, and inputs that make a factor singular."""

from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.spaces import Box
from helpers import ROOT, checkpoint, load_agent, result, rows, toy_args, unfinished
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.distributions import Normal

from algos import acktr_continuous as acktr
from benchmark.common.scripts import load_script


class Enumerated(Normal):
    """The rows take turns at +-sqrt(d) along each axis. Those samples have exactly a Gaussian's second moments."""

    def sample(self):
        rows, size = self.loc.shape
        points = size**0.5 * torch.cat([torch.eye(size), -torch.eye(size)]).to(self.loc)
        return (self.loc + self.scale * points.repeat(rows // len(points), 1)).detach()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradients(loss, network):
    return dict(zip(network.parameters(), torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)))


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_the_step_is_the_exact_natural_gradient_of_a_linear_gaussian(seed, inputs, outputs, bias):
    """The gradient at the layer's output does not depend on its input, so the Kronecker form is exact."""
    torch.manual_seed(seed)
    layer, std = nn.Linear(inputs, outputs, bias=bias).double(), torch.rand(outputs).double() + 0.5
    x = (torch.randn(8, inputs).double() + 1).repeat_interleave(2 * outputs, dim=0)
    jacobian = torch.stack([flat(gradients(z, layer).values()) for z in (layer(x) / std).flatten()])
    fisher = jacobian.T @ jacobian / len(x)
    target = torch.randn(len(x), outputs)
    gradient = flat(gradients((layer(x) - target).square().mean(), layer).values())

    optimizer = acktr.KFAC(layer, lambda x: Enumerated(layer(x), std), 1e9, acktr.Args(damping=1e-3, learning_rate=0.1))
    before = flat(layer.parameters()).detach()
    optimizer.estimate_curvature(x)
    (layer(x) - target).square().mean().backward()
    outcome = optimizer.step()
    step = -0.1 * torch.linalg.solve(fisher + 1e-3 * torch.eye(len(fisher)).double(), gradient)
    torch.testing.assert_close(flat(layer.parameters()) - before, step)
    assert outcome == {"step_size": 0.1, "kl": pytest.approx(float(step @ fisher @ step / 2))}


def test_the_noise_gets_its_fisher_information_of_two():
    torch.manual_seed(0)
    args = toy_args("Target-v0", script=acktr, curvature_decay=0.99)
    agent = acktr.Agent(args, acktr.read_spaces(args))
    optimizer = acktr.KFAC(nn.ParameterList([agent.log_std]), agent.action_distribution, 0.01, args)
    for _ in range(400):
        optimizer.estimate_curvature(torch.zeros(32, 1))
    assert optimizer.state[agent.log_std]["diagonal"].tolist() == pytest.approx([2, 2], abs=0.6)


@pytest.mark.parametrize("bound", [pytest.param(0.001, marks=pytest.mark.slow), 0.02])
def test_the_measured_kl_stays_near_the_bound(bound, monkeypatch):
    measured, step = [], acktr.KFAC.step

    def spy(optimizer):
        inputs = optimizer.inputs
        with torch.no_grad():
            before = optimizer.distribution(inputs)
        outcome = step(optimizer)
        after = optimizer.distribution(inputs)
        if after.loc.shape[-1] > 1:  # the actor
            ratio = (before.scale / after.scale) ** 2
            kl = 0.5 * (ratio + ((before.loc - after.loc) / after.scale) ** 2 - 1 - ratio.log())
            measured.append(kl.sum(-1).mean().item())
        return outcome

    monkeypatch.setattr(acktr.KFAC, "step", spy)
    flags = dict(desired_kl=bound, anneal_lr=False, total_timesteps=1280, eval_episodes=0)
    run = acktr.train(toy_args(script=acktr, env_id="HalfCheetah-v4", **flags))
    assert measured == pytest.approx([bound] * 20, rel=0.11)
    assert [row["losses/approx_kl"] for row in rows(run)] == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize("kind", ["zero", "constant", "duplicated"])
def test_a_singular_factor_gives_a_finite_step_that_lowers_the_loss(kind):
    torch.manual_seed(0)
    column = {"zero": torch.zeros(64, 1), "constant": torch.full((64, 1), 7.0), "duplicated": torch.randn(64, 1)}[kind]
    x = column.expand(-1, 40)
    network = nn.Sequential(nn.Linear(40, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
    optimizer = acktr.KFAC(network, lambda x: Normal(network(x), 1.0), 0.5, acktr.Args(momentum=0, learning_rate=0.2))
    for _ in range(40):
        optimizer.estimate_curvature(x)
        ((network(x) - 1).square().mean() / 2).backward()
        optimizer.step()
    assert (network(x) - 1).square().mean() < 0.01


def test_a_forks_new_layer_is_preconditioned():
    old = "nn.Tanh(), last)"
    source = (ROOT / "algos/acktr_continuous.py").read_text()
    Path("fork.py").write_text(source.replace(old, "linear(width, 7), linear(7, width), " + old))
    fork = load_script(Path("fork.py"))
    state = checkpoint(fork.train(toy_args("Target-v0", script=fork)))["optimizer"]["state"]
    factors = [(len(entry["A"]), len(entry["S"])) for entry in state.values() if "A" in entry]
    assert factors == [(2, 64), (65, 64), (65, 7), (8, 64), (65, 2)]


def test_a_resumed_run_keeps_its_curvature(monkeypatch):
    args = toy_args("Offset-v0", script=acktr, run_dir=Path("run"), curvature_decay=1.0)
    before = checkpoint(unfinished(monkeypatch, args, script=acktr))
    after = checkpoint(acktr.train(args))
    for name in ("optimizer", "critic_optimizer"):
        assert torch.equal(before[name]["state"][0]["A"], after[name]["state"][0]["A"])


def test_observations_too_wide_for_a_factor_are_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(toy_envs.Steps, "observation_space", Box(-1, 1, (100_000,)))
    with pytest.raises(acktr.UsageError, match=r"at most 4,096 inputs or actions, not 100,000\. Use ppo_continuous"):
        acktr.train(toy_args(script=acktr))
    with pytest.raises(acktr.UsageError, match="--hidden-size"):
        acktr.Args(hidden_size=16_384)


def learn(name, env_kwargs=None, **overrides):
    flags = dict(num_envs=8, num_steps=8, total_timesteps=3000, init_noise=0.5, hidden_size=16)
    return acktr.train(toy_args(name, env_kwargs, acktr, **flags | overrides))


def values(run_dir, *observations):
    agent, obs = load_agent(run_dir, acktr), torch.tensor(observations, dtype=torch.float32)[:, None]
    return agent.value_norm.inverse(agent.critic(agent.normalise(obs))).flatten().tolist()


@pytest.mark.slow
def test_time_limit_is_bootstrapped():
    run = learn(
        "Steps-v0", dict(ending="truncated", clock=False), gamma=0.9, num_envs=2, num_steps=5, total_timesteps=2000
    )
    assert values(run, 0) == pytest.approx([10], 0.03)


@pytest.mark.slow
def test_last_step_of_an_unroll_is_kept():
    run = learn("Steps-v0", dict(rewards="last"), gamma=0.9, num_steps=5)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1], abs=0.02)


@pytest.mark.slow
def test_filler_steps_are_neither_trained_on_nor_counted():
    run = learn("Vector-v0", num_envs=2, num_steps=6, gamma=0.5, total_timesteps=1200)
    assert values(run, 2) == pytest.approx([1], abs=0.05)
    assert load_agent(run, acktr).obs_norm.count == result(run)["global_step"]


def test_learns_the_best_action_within_bounds_that_are_off_centre():
    assert acktr.load_policy(learn("Target-v0"))(np.zeros(1)) == pytest.approx([11.5, 0], abs=0.15)


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_halfcheetah():
    """Standing still scores 0."""
    run = acktr.train(acktr.Args(total_timesteps=200_000, cuda=False, num_threads=1, eval_episodes=0))
    assert result(run)["train_return"] > 700
