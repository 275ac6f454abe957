"""What ppo_discrete.py does not share with ppo_continuous.py."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_agent, result, rows, same_weights, toy_args
from hypothesis import given, strategies as st

from algos import ppo_discrete as ppo

DEFAULTS = ppo.Args()


def small(name, env_kwargs=None, **overrides):
    return toy_args(name, env_kwargs, ppo, **overrides)


def learn(name, env_kwargs=None, **overrides):
    settings = dict(num_envs=8, update_epochs=4, total_timesteps=4000, learning_rate=3e-3)
    return ppo.train(small(name, env_kwargs, **settings | overrides))


def values(run_dir, *observations):
    agent, obs = load_agent(run_dir, ppo), torch.tensor(observations, dtype=torch.float32)[:, None]
    return agent.value_norm.inverse(agent.critic(agent.normalise(obs))).flatten().tolist()


def agent_with(logits, counts, masked=False):
    """An agent with the same logits in every state. Its observation is its mask, if it has one."""
    entry = ppo.Entry(["action_mask"] if masked else [], [len(logits)], [])
    agent = ppo.Agent(DEFAULTS, ppo.Spaces([entry], ppo.DiscreteActions(counts, 0), "int64"))
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data = torch.tensor(logits, dtype=torch.float32)
    return agent


def test_samples_follow_the_softmax_in_each_part():
    agent = agent_with(np.log([0.1, 0.2, 0.7, 0.9, 0.1]).tolist(), [3, 2])
    noise = torch.randn(50_000, 5, generator=torch.Generator().manual_seed(0))
    actions = agent.policy(torch.zeros(50_000, 5)).sample(noise)
    joint = torch.bincount(2 * actions[:, 0] + actions[:, 1]) / 50_000
    assert joint.tolist() == pytest.approx([0.09, 0.01, 0.18, 0.02, 0.63, 0.07], abs=0.007)
    assert agent.policy(torch.zeros(1, 5)).mode().tolist() == [[2, 0]]


@given(st.lists(st.tuples(st.floats(-30, 30), st.booleans()), min_size=1, max_size=8), st.integers(0, 7))
def test_a_masked_policy_is_the_categorical_over_allowed_actions(entries, forced):
    logits, mask = map(torch.tensor, zip(*entries))
    mask[forced % len(mask)] = True
    agent, obs = agent_with(logits.tolist(), len(mask), masked=True), mask.float().expand(64, -1)
    agent.obs_norm.update(obs)  # standardising would turn this mask into all zeros
    noise = 2 * torch.randn(obs.shape, generator=torch.Generator().manual_seed(0))
    actions = agent.policy(agent.normalise(obs)).sample(noise)
    assert mask[actions].all()

    reference = torch.distributions.Categorical(logits=logits.masked_fill(~mask, -math.inf))
    log_probs, zeros = reference.log_prob(actions[:, 0]), torch.zeros(64)
    batch = ppo.Batch(agent.normalise(obs), actions, log_probs, zeros + 1, zeros, zeros)
    loss, parts = ppo.ppo_loss(agent, batch, DEFAULTS)
    torch.testing.assert_close(parts["ratio"], zeros + 1, atol=1e-4, rtol=0)
    assert parts["entropy"].item() == pytest.approx(reference.entropy().item(), abs=1e-4)
    [gradient] = torch.autograd.grad(loss, agent.actor[-1].bias)
    assert gradient.isfinite().all() and not gradient[~mask].any()


def test_loss_by_hand():
    """Both ratios are 2. The clip stops the gain of the first at 1.2, and the second costs in full."""
    agent, zeros = agent_with([0, 0], 2), torch.zeros(2)
    batch = ppo.Batch(
        torch.zeros(2, 2), torch.tensor([[0], [1]]), zeros + math.log(0.25), torch.tensor([1.0, -1]), zeros, zeros + 2
    )
    loss, _ = ppo.ppo_loss(agent, batch, ppo.Args(ent_coef=0.1, vf_coef=0.5))
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 + 0.5 * 2 - 0.1 * math.log(2))


@pytest.mark.parametrize(("size", "expected"), [(1, 1), (0.001, 0.02)])
def test_advantages_that_are_tiny_beside_the_returns_stay_small(size, expected):
    agent, obs, ended = agent_with([0, 0], 2), torch.zeros(1, 2, 2), torch.ones(1, 2, dtype=torch.bool)
    rollout = ppo.Rollout(
        obs, torch.zeros(1, 2, 1), obs, torch.zeros(1, 2), torch.tensor([[size, -size]]), ended, ended, ended
    )
    batch = ppo.estimate(
        agent, rollout, torch.zeros(1, 2), 0, epoch=1, args=ppo.Args(gamma=1)
    )  # the returns' deviation is 1
    assert batch.advantages.tolist() == pytest.approx([expected, -expected])


def test_logits_can_be_negative():
    agent = ppo.Agent(DEFAULTS, ppo.read_spaces(DEFAULTS))
    assert agent.actor(torch.linspace(-1, 1, 40).view(10, 4)).min() < 0


@pytest.mark.slow
def test_time_limit_is_bootstrapped():
    settings = dict(gamma=0.9, num_envs=2, total_timesteps=5000, learning_rate=0.01, anneal_lr=False)
    run = learn("Idle-v0", dict(ending="truncated", clock=False), **settings)
    assert values(run, 0) == pytest.approx([10], abs=0.1)


@pytest.mark.slow
def test_last_step_is_kept_and_filler_is_not():
    run = learn("Idle-v0", dict(rewards="last"), gamma=0.9, num_steps=5)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1], abs=0.02)
    assert load_agent(run, ppo).obs_norm.count == 4000


def test_ratio_is_one_before_the_first_update():
    run = ppo.train(small("Idle-v0", dict(length=500), num_minibatches=1, update_epochs=1, eval_episodes=0))
    assert [row["losses/old_approx_kl"] for row in rows(run)] == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        dict(counts=4, start=-2, best=-1),
        dict(counts=[3, 1, 4], start=[5, 0, -1], best=[7, 0, 0]),
        dict(counts=[[2, 3], [3, 2]], start=[[0, 0], [0, 1]], best=[[1, 0], [2, 1]]),
    ],
)
def test_finds_the_best_choice(task):
    policy = ppo.load_policy(learn("Choose-v0", task, total_timesteps=1500))
    assert policy(np.zeros((2, 1))).tolist() == [task["best"]] * 2


@pytest.mark.filterwarnings("error:an action_mask")
@pytest.mark.parametrize("parts", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_mask_is_honoured_in_training_and_by_the_saved_policy(parts):
    run = learn("Masked-v0", dict(parts=parts), total_timesteps=2000)  # The environment raises on a forbidden action.
    masks = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 1]])
    obs = {"action_mask": np.hstack([masks, masks[::-1]][:parts]), "a": np.zeros(4), "z": np.zeros((4, 2))}
    assert ppo.load_policy(run)(obs).reshape(4, -1).T.tolist() == [[2, 1, 0, 2], [2, 0, 1, 2]][:parts]


def test_a_mask_that_allows_nothing_gets_a_warning_and_any_action():
    with pytest.warns(UserWarning, match="action_mask allowed no action"):
        run = ppo.train(small("Masked-v0", dict(stuck=True)))
    assert [row["losses/entropy"] for row in rows(run)] == pytest.approx([math.log(3)] * 4)


@pytest.mark.parametrize(("kind", "other"), [("vector", "continuous"), ("stack", "atari"), ("senses", "multimodal")])
def test_a_refusal_names_the_script_that_takes_the_task(kind, other):
    with pytest.raises(ppo.UsageError, match=f"use ppo_{other}.py"):
        ppo.train(small("", dict(kind=kind), env_id="export_envs:Sampled-v0"))
    assert not Path("runs").exists()


def test_a_game_for_several_players_is_refused():
    with pytest.raises(ValueError, match="several players"):
        ppo.train(small("", env_id="TicTacToe-v1"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:an action_mask")  # a maze can wall its agent in
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Maze-v0"])
def test_a_seed_fixes_the_weights(env_id):
    first, again, other = (ppo.train(small("", env_id=env_id, seed=seed)) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_a_desired_kl_steers_the_actors_rate_alone():
    run = ppo.train(
        small("Choose-v0", dict(counts=4, start=0, best=1), desired_kl=1e-12, anneal_lr=False, learning_rate=0.008)
    )
    assert [row["charts/actor_learning_rate"] for row in rows(run)] == [0.002, 0.001, 0.0005, 0.00025]
    assert {row["charts/learning_rate"] for row in rows(run)} == {0.008}


@pytest.mark.learning
@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "steps", "floor"),
    [("CartPole-v1", 80_000, 475), pytest.param("Acrobot-v1", 200_000, -110, marks=pytest.mark.long)],
)
def test_defaults_learn_a_real_task(env_id, steps, floor):
    run = ppo.train(ppo.Args(env_id=env_id, total_timesteps=steps, cuda=False, num_threads=1))
    assert np.mean(result(run)["eval_returns"]) > floor
