"""Average-reward PPO, on tasks with exact answers. What it shares with PPO is tested there."""

import numpy as np
import pytest
import torch
from helpers import SMALL, checkpoint, load_agent, result, rows, same_weights, toy_args, toy_flags, unfinished
from hypothesis import given, strategies as st

from algos import avg_ppo_continuous as apo, ppo_continuous as ppo


def learn(name, env_kwargs=None, script=apo, **overrides):
    settings = dict(num_envs=8, num_steps=30, update_epochs=4, total_timesteps=12_000, learning_rate=3e-3)
    return script.train(toy_args(name, env_kwargs, script, **settings | dict(eval_episodes=0) | overrides))


def values(run_dir, *observations):
    return load_agent(run_dir, apo).value(torch.tensor(observations, dtype=torch.float32)[:, None]).tolist()


def rate(run_dir):
    return rows(run_dir)[-1]["charts/reward_rate"]


def action(run_dir, *obs, script=apo):
    return script.load_policy(run_dir)(np.array([obs]))[0, 0]


def test_cycle_has_its_rate_and_differential_values():
    # The rate is 1, so V(0) = V(1) - 1 and V(1) = V(2) - 1. The constraint sets their mean to 0.
    run = learn("Cycle-v0", dict(pays=[0, 0, 3]))
    assert rate(run) == pytest.approx(1)
    assert values(run, 0, 1, 2) == pytest.approx([-1, 0, 1], abs=0.05)
    assert rows(run)[-1]["charts/value_bias"] == pytest.approx(0, abs=0.05)


@pytest.mark.slow
def test_constant_reward_is_all_rate_and_no_value():
    run = learn("Cycle-v0", dict(pays=[7]), total_timesteps=5000)
    assert {row["charts/reward_rate"] for row in rows(run)} == {7}
    assert values(run, 0) == pytest.approx([0], abs=0.01)


@pytest.mark.slow
def test_it_waits_for_the_reward_that_a_discount_passes_up():
    settings = dict(num_steps=300, total_timesteps=48_000, gae_lambda=1, lambda_decay=0)
    discounted, average = learn("Loops-v0", script=ppo, gamma=0.99, **settings), learn("Loops-v0", **settings)
    assert action(discounted, 1, 0, 0, script=ppo) < -0.3 and action(average, 1, 0, 0) > 0.3
    assert rate(average) == pytest.approx(2 / 150, rel=0.15)


@pytest.mark.slow
def test_time_limit_is_bootstrapped_and_costs_nothing():
    # Episodes are cut after states 0, 1, 2, 0, 1, 2. Treated as an ending, the cut would lower V(2).
    run = learn("Cycle-v0", dict(pays=[0, 0, 3], max_episode_steps=6), reset_cost=100)
    assert rate(run) == pytest.approx(1)
    assert values(run, 0, 1, 2) == pytest.approx([-1, 0, 1], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminated", "both"])
def test_termination_leads_to_the_next_start_at_a_cost(ending):
    # Five steps pay 1 each and the last costs 10, so the rate is -1 and the value falls by 2 a step.
    run = learn("Steps-v0", dict(ending=ending), reset_cost=10)
    assert rate(run) == pytest.approx(-1)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([4, 2, 0, -2, -4], abs=0.15)
    assert {(row["charts/episodic_return"], row["charts/average_reward"]) for row in rows(run)} == {(5, 1)}


@pytest.mark.slow
def test_papers_treatment_ends_at_zero_and_charges_nothing():
    # Only the last of five steps pays, so the rate is 0.2 and V(t) = 1 - 0.2 * (5 - t).
    run = learn("Steps-v0", dict(rewards="last"), continuing=False, nu=0)
    assert rate(run) == pytest.approx(0.2)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [0.001, 1000])
def test_unset_cost_follows_the_reward_scale(unit):
    run = learn("Cycle-v0", dict(pays=[-unit]), total_timesteps=240)
    assert load_agent(run, apo).reward_size.mean.item() == pytest.approx(unit)
    run = learn("Ledge-v0", dict(unit=unit), total_timesteps=6000)
    first = rows(run)[0]
    jumps = first["charts/episodes"] / 240
    pay = unit * (1 + 0.2 * jumps)
    assert first["charts/reward_rate"] == pytest.approx(pay - 70 * pay * jumps, rel=1e-4)
    assert action(run, 0) < -0.5


@pytest.mark.slow
@pytest.mark.parametrize("flags", [dict(reset_cost=0), dict(reset_cost=-1), dict(continuing=False)])
def test_without_a_cost_it_takes_the_ending(flags):
    assert action(learn("Ledge-v0", total_timesteps=6000, **flags), 0) > 0.5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_filler_steps_stay_out_of_the_rate_and_the_values(mode):
    run = learn("Vector-v0", dict(mode=mode), num_envs=2, num_steps=60, reset_cost=0, total_timesteps=600)
    assert {row["charts/reward_rate"] for row in rows(run)} == {1}
    assert load_agent(run, apo).obs_norm.count == result(run)["global_step"]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("num_steps", [2, 7])
def test_every_termination_is_joined_to_a_start(mode, num_steps, monkeypatch):
    seen, estimate = [], apo.estimate
    monkeypatch.setattr(apo, "estimate", lambda *inputs: seen.append(inputs[1]) or estimate(*inputs))
    learn("Vector-v0", dict(mode=mode), num_envs=2, num_steps=num_steps, reset_cost=5, total_timesteps=40)
    for rollout in seen:
        last = rollout.real & (rollout.obs[..., 0] == torch.tensor([1, 2]))
        following = torch.where(last, 0, rollout.obs[..., 0] + 1)
        assert torch.equal(rollout.next_obs[..., 0][rollout.real], following[rollout.real])
        assert torch.equal(rollout.rewards == -4, last) and not rollout.terminated.any()
        assert torch.equal(rollout.done[:-1], ~rollout.real[1:])  # the trace goes on, except into a filler step


def estimate_by_hand(rewards, obs, progress=0, epoch=0, agent=None, **flags):
    """Estimate a chain of steps through `obs`, where each state's value is its observation."""
    args = apo.Args(**dict(alpha=0.5, nu=0.25, gae_lambda=0.5, norm_adv=False) | flags)
    agent = agent or apo.Agent(args, apo.Spaces([apo.Entry([], [1], [])], [-1.0], [1.0], "float32"))
    agent.normalise, agent.critic, agent.value_norm = lambda obs: obs, torch.nn.Identity(), apo.Normaliser()
    agent.value_norm.var.fill_(1)  # so that the critic's outputs are the values
    rewards, obs = torch.tensor(rewards).float()[:, None], torch.tensor(obs).float()[:, None, None]
    agent.reward_size.update(rewards.abs())
    no = torch.zeros_like(rewards, dtype=torch.bool)
    rollout = apo.Rollout(obs[:-1], obs[:-1], obs[1:], obs[1:], rewards * 0, rewards, no, no, ~no, ~no)
    _, floor = apo.price_endings(agent, obs[0], args)
    batch = apo.estimate(agent, rollout, rewards * 0, floor, progress, epoch, args)
    return agent, batch.advantages.tolist(), agent.value_norm.inverse(batch.returns).tolist()


def test_targets_equal_a_hand_computed_table():
    agent, advantages, returns = estimate_by_hand([0, 0, 6], [1, 2, 3, 4])
    # The rate is 2 and the bias 2. The deltas are -1, -1 and 5.
    assert advantages == pytest.approx([-0.25, 1.5, 5]) and returns == pytest.approx([0.25, 3, 7.5])
    estimate_by_hand([0, 0, 18], [0, 0, 0, 0], epoch=3, agent=agent)
    assert (agent.reward_rate.mean, agent.value_bias.mean) == (2, 2)  # A batch moves them only once.
    estimate_by_hand([0, 0, 18], [0, 0, 0, 0], agent=agent)
    assert (agent.reward_rate.mean, agent.value_bias.mean) == (4, 1)


@pytest.mark.parametrize(("flags", "floor"), [({}, -340), (dict(reset_cost=5), -205), (dict(reset_cost=-5), -200)])
def test_a_trap_is_valued_no_lower_than_the_floor(flags, floor):
    _, advantages, returns = estimate_by_hand([2, 2], [50, 50, -950], gae_lambda=0, nu=0, **flags)
    assert returns == pytest.approx([50, 50 + floor], abs=1e-3) and advantages == [0, -1000]


@pytest.mark.parametrize(("rewards", "lam"), [([-1, 1], 0.5), ([1, 3], 0.875), ([99, 101], 0.99995), ([0, 0], 1)])
def test_actors_lambda_decays_with_the_noise(rewards, lam):
    _, advantages, _ = estimate_by_hand(rewards, [0, 0, 0], progress=1, gae_lambda=1, lambda_decay=0.5)
    delta = (rewards[1] - rewards[0]) / 2
    assert advantages == pytest.approx([-delta + lam * delta, delta], abs=1e-6)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=10), st.floats(0.01, 1))
def test_moving_average_equals_its_closed_form(means, alpha):
    average = apo.MovingAverage(alpha)
    for mean in means:
        average.update(torch.tensor([mean - 1, mean + 1]))
    weights = alpha * (1 - alpha) ** np.arange(len(means))[::-1]
    weights[0] /= alpha
    assert average.mean.item() == pytest.approx(weights @ means, abs=1e-3)


def test_resuming_keeps_the_averages(monkeypatch, tmp_path):
    args = toy_args("Cycle-v0", dict(pays=[1] * 32 + [0] * 32), apo, run_dir=tmp_path / "run", alpha=0.5, num_steps=16)
    args.eval_episodes, args.total_timesteps = 0, 256
    unfinished(monkeypatch, args, iterations=3, script=apo)
    assert checkpoint(args.run_dir)["agent"]["reward_rate.mean"] == 0.5
    assert [row["charts/reward_rate"] for row in rows(apo.train(args))] == [1, 1, 0.5, 0.75]


@pytest.mark.slow
def test_a_seed_fixes_the_weights():
    first, again, other = (
        apo.train(apo.Args(env_id="Hopper-v4", seed=seed, total_timesteps=256, **SMALL)) for seed in (1, 1, 2)
    )
    assert same_weights(first, again) and not same_weights(first, other)


def test_ratio_is_one_before_the_first_update():
    run = learn("Steps-v0", dict(length=500), num_minibatches=1, update_epochs=1, total_timesteps=1000)
    assert max(abs(row["losses/old_approx_kl"]) for row in rows(run)) < 1e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(alpha=0), "--alpha: Input should be greater than 0"),
        (dict(reset_cost=5, continuing=False), "--reset-cost must be left out with --no-continuing"),
    ],
)
def test_bad_values_are_refused(flags, message):
    with pytest.raises(apo.UsageError, match=message):
        apo.Args(**flags)


def test_the_command_line_takes_a_negative_cost_which_replaces_the_steps():
    args = apo.parse_args([*toy_flags(num_steps=20, reset_steps=3), "--reset-cost", "-5"])
    with pytest.warns(UserWarning, match="--reset-steps has no effect with --reset-cost"):
        assert rate(apo.train(args)) == pytest.approx(2)


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_to_swim():
    run = apo.train(apo.Args(env_id="Swimmer-v4", total_timesteps=500_000, cuda=False, num_threads=1))
    assert np.mean(result(run)["eval_returns"]) > 250
