"""`EncoderOptimizer`: SOAP's steps for the encoder of the PPO scripts for images."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

from algos import ppo_atari as ppo


class Small(nn.Module):
    dtype = torch.float32

    def __init__(self, inputs=5, outputs=4):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Conv2d(inputs, outputs, 1), nn.Linear(outputs, 1)

    def loss(self, seed=0):
        x = torch.randn(32, self.encoder.in_channels, generator=torch.Generator().manual_seed(seed))
        return (self.head(self.encoder(x[..., None, None]).flatten(1).tanh()) - x[:, :1]).square().mean()


def optimizer_of(agent, **flags):
    return ppo.EncoderOptimizer(agent, ppo.Args(**dict(learning_rate=0.01, max_grad_norm=1e9) | flags))


def descend(optimizer, loss):
    loss.backward()
    optimizer.step()


def change_after(gradients):
    """What these gradients of the encoder's matrix add to it."""
    agent = Small(*reversed(gradients[0].shape))
    optimizer, before = optimizer_of(agent), agent.encoder.weight.detach().clone()
    for gradient in gradients:
        descend(optimizer, (agent.encoder.weight.flatten(1) * torch.tensor(gradient, dtype=torch.float32)).sum())
    return (agent.encoder.weight.detach() - before).flatten(1).numpy()


def orthogonal(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def reference(gradients, axes):
    """SOAP in NumPy, with the identity as the basis of an axis that is left out."""
    shape = gradients[0].shape
    grams, bases = [np.zeros((n, n)) for n in shape], [np.eye(n) for n in shape]
    momentum, squares, total = np.zeros((3, *shape))
    for t, gradient in enumerate(gradients):
        for axis in axes:
            if t % 2 == 0:
                grams[axis] = 0.95 * grams[axis] + (gradient.T @ gradient if axis else gradient @ gradient.T)
            if t % 16 == 0:
                bases[axis] = np.linalg.eigh(grams[axis])[1]
        left, right = bases
        momentum = 0.9 * momentum + 0.1 * gradient
        squares = 0.99 * squares + 0.01 * (left.T @ gradient @ right) ** 2
        step = left.T @ momentum @ right / (1 - 0.9 ** (t + 1)) / (np.sqrt(squares / (1 - 0.99 ** (t + 1))) + 1e-8)
        total -= 0.04 * left @ step.clip(-2, 2) @ right.T
    return total


@pytest.mark.parametrize(("max_side", "axes"), [(6, [0, 1]), (5, [0]), (1, [])])
def test_steps_match_a_reference_across_refreshes(max_side, axes, monkeypatch):
    monkeypatch.setattr(ppo.EncoderOptimizer, "MAX_SIDE", max_side)
    gradients = np.random.default_rng(0).normal(size=(40, 3, 6)) + np.arange(6)
    gradients[0] = 0  # as in a run's first batch. A single gradient would leave most of a basis undetermined.
    assert change_after(gradients) == pytest.approx(reference(gradients, axes), abs=1e-4)


@given(st.integers(0, 2**31), st.integers(2, 6))
def test_a_weak_direction_moves_as_far_as_a_strong_one(seed, size):
    rng = np.random.default_rng(seed)
    left, right = orthogonal(rng, size), orthogonal(rng, size)
    core = left.T @ change_after([left * np.geomspace(1, 0.1, size) @ right.T]) @ right
    assert np.diag(core) == pytest.approx(-0.04, rel=0.05)


def test_the_first_steps_have_adams_length():
    """A steady gradient moves a weight by the learning rate at each step, and SOAP's rate is 4 x 0.01."""
    assert [change_after(np.full((steps, 1, 1), 3.0)).item() for steps in (1, 5)] == pytest.approx([-0.04, -0.2])


def test_a_second_encoder_is_treated_like_the_first():
    """SOAP's step is four times Adam's. The gradient is diagonal, so that no rounding error is scaled up with it."""
    agent = Small()
    agent.twin = copy.deepcopy(agent.encoder)
    optimizer, before = optimizer_of(agent), agent.twin.weight.detach().clone()
    gradient = (torch.eye(4, 5) * torch.arange(1, 6))[..., None, None]
    descend(optimizer, ((agent.encoder.weight + agent.twin.weight) * gradient).sum())
    for layer in (agent.encoder, agent.twin):
        torch.testing.assert_close(layer.weight.detach() - before, -0.04 * gradient.sign())


def test_no_gradient_gives_no_step():
    assert not change_after(np.zeros((20, 3, 4))).any()


def test_a_nan_reaches_the_weights_where_the_run_looks_for_it():
    assert np.isnan(change_after(np.full((1, 3, 4), np.nan))).all()


def test_without_soap_it_is_adam():
    ours, theirs = Small(), Small()
    optimizer = optimizer_of(ours, soap=False, max_grad_norm=0.1)
    adam = torch.optim.Adam(theirs.parameters(), lr=0.01, eps=1e-5)
    for seed in range(5):
        descend(optimizer, ours.loss(seed))
        adam.zero_grad()
        theirs.loss(seed).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("frozen", "expected"), [(False, {"encoder.weight"}), (True, set())])
def test_only_the_encoders_trained_matrices_differ_from_adam(frozen, expected):
    ours, theirs = Small(), Small()
    for agent, soap in (ours, True), (theirs, False):
        agent.encoder.weight.requires_grad_(not frozen)
        descend(optimizer_of(agent, soap=soap), agent.loss())
    adam = theirs.state_dict()
    assert {name for name, p in ours.state_dict().items() if not torch.equal(p, adam[name])} == expected


def test_a_restored_optimizer_goes_on_exactly():
    agent, file = Small(), io.BytesIO()
    optimizer = optimizer_of(agent)
    for seed in range(5):
        descend(optimizer, agent.loss(seed))
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(agent)
    restored = optimizer_of(twin)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for seed in range(5, 20):
        descend(optimizer, agent.loss(seed))
        descend(restored, twin.loss(seed))
    torch.testing.assert_close(twin.state_dict(), agent.state_dict(), atol=0, rtol=0)
