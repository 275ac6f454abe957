"""A2C's own loss, targets and loop. What it shares with PPO is the same source, and tested there."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, load_agent, result, rows, toy_args, unfinished

from algos import a2c_continuous as a2c


def learn(name, env_kwargs=None, **overrides):
    settings = dict(num_envs=8, num_steps=4, total_timesteps=8000, learning_rate=5e-3, init_noise=0.5)
    return a2c.train(toy_args(name, env_kwargs, a2c, **settings | overrides))


def values(run_dir, *observations):
    agent, obs = load_agent(run_dir, a2c), torch.tensor(observations, dtype=torch.float32)[:, None]
    return agent.value_norm.inverse(agent.critic(agent.normalise(obs))).flatten().tolist()


def test_the_gradient_is_the_policy_gradient():
    """With mean 0 and deviation 1, d log p / d mean is the action, and d log p / d log std its square less 1."""
    args = toy_args(script=a2c, init_noise=1.0, ent_coef=0.1)
    agent = a2c.Agent(args, a2c.read_spaces(args))
    obs, actions, advantages = torch.zeros(2, 1), torch.tensor([[3.0], [-1.0]]), torch.tensor([2.0, -1.0])
    batch = a2c.Batch(obs, actions, advantages, torch.zeros(2), torch.tensor([1.0, 3]))
    a2c.actor_loss(agent, batch, args)[0].backward()
    assert agent.actor[-1].bias.grad.item() == pytest.approx(-(3 * 2 + 1) / 2)
    assert agent.log_std.grad.item() == pytest.approx(-(8 * 2 + 0) / 2 - 0.1)
    assert a2c.critic_loss(agent, batch).item() == pytest.approx(0.5 * (1 + 9) / 2)


@pytest.mark.parametrize(
    ("ending", "lam", "expected"),
    [("terminated", 0, [6, 11, 1, 6]), ("truncated", 0, [6, 11, 16, 6]), ("truncated", 1, [5.5, 9, 16, 6])],
)
def test_targets_by_hand(ending, lam, expected):
    """Step t is worth 10 t and pays 1, and gamma is 0.5. An episode has three steps, and the unroll four."""
    args = toy_args("Steps-v0", dict(length=3, ending=ending), a2c, gamma=0.5, gae_lambda=lam, num_envs=1, num_steps=4)
    spaces = a2c.read_spaces(args)
    agent = a2c.Agent(args, spaces)
    agent.critic.forward = lambda obs: 10 * obs
    agent.value_norm.var.fill_(1)  # so that the critic's outputs are the values
    run = a2c.Run(args, spaces, torch.device("cpu"), {"agent": agent})
    with run.open_envs(args) as envs:
        batch = a2c.estimate(agent, a2c.collect(agent, envs, run, torch.zeros(4, 1, 1)), args)
    assert agent.value_norm.inverse(batch.returns).tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_time_limit_is_bootstrapped():
    settings = dict(gamma=0.9, num_envs=2, num_steps=5, total_timesteps=5000, learning_rate=0.02)
    assert values(learn("Steps-v0", dict(ending="truncated", clock=False), **settings), 0) == pytest.approx([10], 0.02)


@pytest.mark.slow
def test_last_step_of_an_unroll_is_kept():
    run = learn("Steps-v0", dict(rewards="last"), gamma=0.9, num_steps=5)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [1, 6])
def test_filler_steps_are_neither_trained_on_nor_counted(num_steps):
    """Episodes last 2 or 3 steps. At step 2 one reward is left; a filler step, worth 0, would also show 2."""
    run = learn("Vector-v0", num_envs=2, num_steps=num_steps, gamma=0.5, total_timesteps=400 + 100 * num_steps)
    agent = load_agent(run, a2c)
    assert values(run, 2) == pytest.approx([1], abs=0.05)
    assert agent.obs_norm.count == agent.value_norm.count == result(run)["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [dict(best=[11.5, 0]), dict(low=[-math.inf], high=[math.inf], best=[1.5])], ids=["off-centre", "infinite"]
)
def test_learns_the_best_action_within_any_bounds(task):
    assert a2c.load_policy(learn("Target-v0", task))(np.zeros((1, 1)))[0] == pytest.approx(task["best"], abs=0.15)


@pytest.mark.slow
def test_saved_policy_has_its_normaliser():
    policy = a2c.load_policy(learn("Offset-v0"))
    assert policy(np.array([[999.2], [1000.8]]))[:, 0] == pytest.approx([-0.4, 0.4], abs=0.1)


def test_a_batch_of_one_needs_raw_advantages():
    with pytest.raises(a2c.UsageError, match="Pass --no-norm-adv"):
        a2c.Args(num_envs=1, num_steps=1, norm_adv=True)
    run = learn("Target-v0", num_envs=1, num_steps=1, norm_adv=False, total_timesteps=20)
    assert all(tensor.isfinite().all() for tensor in checkpoint(run)["agent"].values())


def test_resumes_with_its_schedule_and_one_step_for_each_batch(monkeypatch):
    args = toy_args(script=a2c, run_dir=Path("run"), learning_rate=1e-3)
    unfinished(monkeypatch, args, script=a2c)
    assert [row["charts/learning_rate"] for row in rows(a2c.train(args))] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    steps = [checkpoint("run")[name]["state"][0]["step"] for name in ("optimizer", "critic_optimizer")]
    assert steps == [4, 4 * args.critic_steps]


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_halfcheetah():
    """Standing still scores 0."""
    run = a2c.train(a2c.Args(total_timesteps=256_000, cuda=False, num_threads=1, eval_episodes=0))
    assert result(run)["train_return"] > 700
