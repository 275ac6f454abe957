"""FlashSAC's maths, and that it learns whatever the units and the kind of task."""

import copy
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, config, load_agent, replay_args, result, rows, unfinished
from hypothesis import given, strategies as st
from torch import nn

from algos import flash_sac_continuous as flash

NORMS = nn.BatchNorm1d, nn.LayerNorm
ATOMS = torch.linspace(-5, 5, 101)


class Needle(toy_envs.Steps):
    """Three steps. The last pays 1 if all three actions were above 0.3, which random ones are once in 23 times."""

    def __init__(self):
        super().__init__(length=3)

    def reward(self, action):
        self.hits = (self.t > 1 and self.hits) + int(action[0] > 0.3)
        return float(self.hits == 3)


gym.register("Needle-v0", entry_point=Needle, disable_env_checker=True)


def args_for(name="Steps-v0", env_kwargs=None, **overrides):
    return replay_args(flash, name, env_kwargs, **dict(hidden_size=32, mixed_precision=False) | overrides)


def dial(task, **overrides):
    return args_for(env_id="awkward_envs:Dial-v0", env_kwargs=task, eval_episodes=8, **overrides)


def step_of(rewards, terminated, done, real=None):
    real = np.ones(len(rewards), bool) if real is None else np.array(real)
    return flash.Step(np.full((len(rewards), 1), 9.0), np.array(rewards), np.array(terminated), np.array(done), real)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.0, {50: 1}), (0.125, {51: 0.75, 52: 0.25}), (-5.0, {0: 1}), (5.0, {100: 1}), (70.0, {100: 1})],
)
def test_a_value_is_shared_between_the_atoms_around_it(value, expected):
    probs = flash.project(torch.full((1, 101), 1 / 101), torch.full((1, 101), value))[0]
    assert probs.tolist() == pytest.approx([expected.get(i, 0) for i in range(101)], abs=1e-4)


@given(st.integers(0, 2**31), st.floats(-1, 1), st.floats(0, 0.8))
def test_the_projection_keeps_the_mass_and_the_mean(seed, reward, discount):
    probs = torch.randn(3, 101, generator=torch.Generator().manual_seed(seed)).mul(3).softmax(-1)
    projected = flash.project(probs, (reward + discount * ATOMS).expand(3, -1))
    assert projected.min() >= 0 and projected.sum(-1).tolist() == pytest.approx([1] * 3, abs=1e-5)
    assert (projected @ ATOMS).tolist() == pytest.approx((reward + discount * probs @ ATOMS).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("terminated", "pessimism", "next_value"), [(True, 1, 0), (False, 1, 2), (False, 0.5, 2.25), (False, 0, 2.5)]
)
@pytest.mark.parametrize("sure_of", [(80, 70), (70, 80)], ids=str)
def test_only_a_termination_drops_the_critics_value(terminated, pessimism, next_value, sure_of):
    """The target critics are sure of 3 and of 2, and the last step of an episode pays 1."""
    args, expected = args_for(gamma=0.5, alpha=1e-12, pessimism=pessimism), 1 + 0.5 * next_value
    agent = flash.Agent(args, flash.read_spaces(args))
    target = copy.deepcopy(agent.critics)
    for critic, atom in zip(target, sure_of):
        critic.head.bias.data[atom] = 1000
    step = step_of([1.0, 1.0], [terminated] * 2, [True] * 2)
    stored = flash.look_ahead({}, np.zeros((2, 1)), np.zeros((2, 1)), step, args.gamma, 3)
    batch = flash.Transitions(**{name: torch.tensor(column).float() for name, column in stored.items()})
    assert flash.critic_loss(agent, target, batch, torch.zeros(2, 1))["target_values"].item() == pytest.approx(expected)


def test_n_step_returns_stop_at_an_episodes_end_and_skip_steps_that_are_not_real():
    pending, stored = {}, []
    steps = [(1, False, False, True), (99, False, False, False), (2, False, False, True), (4, False, True, True)]
    for t, (reward, terminated, done, real) in enumerate([*steps, (8, True, True, True)]):
        step = step_of([reward], [terminated], [done], [real])
        new = flash.look_ahead(pending, np.full((1, 1), t), np.zeros((1, 1)), step, gamma=0.5, n_step=2)
        stored += zip(new["obs"][:, 0], new["returns"], new["discounts"])
    assert stored == [(0, 1 + 2 / 2, 0.25), (2, 2 + 4 / 2, 0.25), (3, 4, 0.5), (4, 8, 0)]


def stored_discounts(run):
    return np.concatenate([np.load(path)["discounts"] for path in sorted(run.glob("replay/steps/*.npz"))]).tolist()


@pytest.mark.parametrize(
    ("ending", "n_step", "first", "later"),
    [
        ("truncated", None, [0.5] * 4, [0.5] * 4),
        ("terminated", None, [0.5, 0.5, 0.5, 0], [0.125, 0, 0, 0]),
        ("terminated", 1, [0.5, 0.5, 0.5, 0], [0.5, 0.5, 0.5, 0]),
        ("truncated", 2, [0.25, 0.25, 0.25, 0.5], [0.25, 0.25, 0.25, 0.5]),
    ],
)
def test_targets_look_three_steps_ahead_after_a_termination_and_a_resume(ending, n_step, first, later, monkeypatch):
    flags = dict(gamma=0.5, n_step=n_step, num_envs=1, total_timesteps=96, run_dir=Path("run"))
    args = args_for(env_kwargs=dict(length=4, ending=ending), **flags)
    unfinished(monkeypatch, args, script=flash)
    assert stored_discounts(flash.train(args)) == first + 23 * later


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_critics_other_rows_count_only_in_batch_statistics(batch_norm):
    args = args_for(batch_norm=batch_norm)
    critic, inputs = flash.Agent(args, flash.read_spaces(args)).critics[0], torch.randn(16, 2)
    half = critic(inputs, slice(8, None))
    torch.testing.assert_close(half, critic(inputs)[8:])
    assert torch.allclose(half, critic(inputs[8:]), atol=1e-5) != batch_norm


@pytest.mark.parametrize(
    ("preset", "taus", "sigmas"), [("cpu", (0.02, 0.09), (0.2, 0.2 * 0.3**0.5)), ("paper", (0.01, 0.01), (0.2, 0.2))]
)
def test_tau_and_sigma_at_the_start_and_half_way(preset, taus, sigmas, monkeypatch):
    seen_taus, seen_sigmas, actor_loss = [], [], flash.actor_loss
    monkeypatch.setattr(flash, "soft_update", lambda _, __, tau: seen_taus.append(tau))
    monkeypatch.setattr(flash, "actor_loss", lambda *x: seen_sigmas.append(x[-1].item()) or actor_loss(*x))
    schedule = dict(num_envs=2, learning_starts=0, train_frequency=1, total_timesteps=32, n_step=1)
    flash.train(args_for(env_kwargs=dict(length=99), preset=preset, target_sigma=0.2, **schedule))
    assert seen_taus[::16] == pytest.approx(taus) and seen_sigmas[::8] == pytest.approx(sigmas)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_weights_have_their_lengths_after_training(batch_norm):
    args = args_for("Target-v0", learning_rate=0.05, num_blocks=2, batch_norm=batch_norm)
    agent, start = load_agent(flash.train(args), flash), flash.Agent(args, flash.read_spaces(args))
    assert not torch.equal(agent.actor.norm.weight, start.actor.norm.weight)
    sizes = [x.weight.norm(dim=1) for x in agent.modules() if isinstance(x, nn.Linear)]
    sizes += [(x.weight**2 + x.bias**2).mean()[None] for x in agent.modules() if isinstance(x, NORMS)]
    sizes += [(x.weight**2).mean()[None] for x in agent.modules() if isinstance(x, nn.RMSNorm)]
    assert len(sizes) == 3 * (6 + 4 + 1) and (torch.cat(sizes) - 1).abs().max() < 1e-5


def test_an_action_does_not_depend_on_the_rest_of_its_batch():
    policy = flash.load_policy(flash.train(args_for(env_id="Pendulum-v1", eval_episodes=0)))
    obs = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    actions = policy(obs)
    assert np.ptp(actions) > 0.01 and np.stack([policy(row) for row in obs]) == pytest.approx(actions, abs=1e-5)


def test_the_actors_loss_reaches_no_critic_and_moves_alpha_towards_the_target_entropy():
    args = args_for()
    agent = flash.Agent(args, flash.read_spaces(args))
    batch = flash.Transitions(*torch.randn(3, 64, 1), torch.zeros(64), torch.zeros(64))
    parts = flash.actor_loss(agent, batch, torch.randn(64, 1), torch.tensor(0.4))
    (parts["actor_loss"] + parts["alpha_loss"]).backward()
    assert all(p.grad is None for p in agent.critics.parameters()) and agent.actor.embed.weight.grad.any()
    target = 0.5 * math.log(2 * math.pi * math.e * 0.16)
    assert agent.log_alpha.grad.item() == pytest.approx(parts["entropy"].item() - target)


def test_noise_is_held_for_k_steps_with_chances_of_one_over_k_squared():
    np.random.seed(0)
    noises = flash.held_noise(2, 3, 50)
    series = torch.stack([next(noises) for _ in range(400)])
    holds = torch.cat([row.unique_consecutive(return_counts=True)[1][:-1] for row in series[:, :, 0].T])
    assert (holds.bincount()[1:] / len(holds)).tolist() == pytest.approx([36 / 49, 9 / 49, 4 / 49], abs=0.015)
    assert series.std().item() == pytest.approx(1, abs=0.03) and len(series[0].unique()) == 100


@pytest.mark.parametrize(("terminated", "largest"), [(True, 1 + 0.9 + 0.81), (False, 10)], ids=["ended", "time limit"])
def test_the_largest_value_fits_on_the_atoms(terminated, largest):
    """Episodes of three steps that each pay 1."""
    scale = flash.ReturnScale(args_for(gamma=0.9, num_envs=1))
    for t in range(1, 3000):
        scale.see(step_of([1.0], [terminated and t % 3 == 0], [t % 3 == 0]))
    assert scale.unit() == pytest.approx(max(largest / 5, np.std([1, 1.9, 2.71]) * terminated), rel=1e-3)


@pytest.mark.parametrize("price", [2.0**-20, 2.0**10])
def test_the_rewards_unit_changes_no_weight(price):
    plain, scaled = flash.train(dial({})), flash.train(dial(dict(price=price)))
    torch.testing.assert_close(checkpoint(scaled)["agent"], checkpoint(plain)["agent"], atol=0, rtol=0)
    assert rows(scaled)[-1]["charts/reward_unit"] == price * rows(plain)[-1]["charts/reward_unit"]


def test_a_resumed_run_has_its_replay_and_its_unit(monkeypatch):
    args = args_for(env_kwargs=dict(length=1), run_dir=Path("run"), total_timesteps=128)
    before = checkpoint(unfinished(monkeypatch, args, script=flash))
    monkeypatch.setattr(toy_envs.Steps, "reward", lambda *_: 0.0)
    after = checkpoint(flash.train(args))
    assert (before["steps"]["count"], after["steps"]) == (64, {"first": 0, "count": 128})
    assert rows("run")[-1]["charts/reward_unit"] == 0.5  # the spread of 64 ones and 64 zeros


def test_only_the_critics_see_a_hidden_entry():
    run = flash.train(args_for("Cue-v0", critic_only=["cue"], total_timesteps=64))
    agent, obs = load_agent(run, flash), toy_envs.Cue().reset(seed=0)[0]
    assert (agent.actor.embed.in_features, agent.critics[0].embed.in_features) == (5, 5 + 3 + 1)
    policy = flash.load_policy(run)
    assert policy({"more": obs["more"]}) == policy(obs | {"cue": 1}) == policy(obs | {"cue": 0})


def test_the_papers_preset_has_its_size_and_a_flag_wins_over_it():
    args = flash.Args(preset="paper", env_id="Pendulum-v1", num_envs=2)
    agent = flash.Agent(args, flash.read_spaces(args))
    assert [tuple(block[0].weight.shape) for block in agent.critics[1].blocks] == [(1024, 256)] * 2
    assert [tuple(block[0].weight.shape) for block in agent.actor.blocks] == [(512, 128)] * 2
    assert (args.batch_size, args.train_frequency, args.learning_rate, args.num_envs) == (512, 1, 3e-4, 2)
    assert isinstance(agent.critics[0].blocks[0][1], nn.BatchNorm1d) and (args.pessimism, args.n_step) == (1, 1)


@pytest.mark.parametrize(
    ("flags", "gamma", "sigma"),
    [
        (dict(env_id="Reacher-v4"), 0.95, 0.22),
        (dict(env_id="Pendulum-v1"), 0.975, 0.22),
        (dict(env_id="Humanoid-v4"), 0.99, 0.1334),
        (dict(env_id="Reacher-v4", preset="paper"), 0.99, 0.15),
        (dict(env_id="Reacher-v4", gamma=0.0, target_sigma=0.3), 0, 0.3),
    ],
    ids=str,
)
def test_gamma_and_the_entropy_fit_the_task_unless_they_are_given(flags, gamma, sigma):
    args = flash.Args(**flags, total_timesteps=8, hidden_size=8, buffer_size=100, eval_episodes=0, cuda=False)
    given_args, recorded = copy.copy(args), config(flash.train(args))
    assert (recorded["args"]["gamma"], recorded["args"]["target_sigma"]) == pytest.approx((gamma, sigma), abs=1e-4)
    assert recorded.get("derived") == (["gamma", "target_sigma"] if len(flags) == 1 else None)
    assert args == given_args  # so that the same Args can train on another task


@pytest.mark.slow
@pytest.mark.parametrize("task", [dict(price=1e-6), dict(price=1e3), dict(unit=1e-7), dict(zero=1e9)], ids=str)
def test_it_learns_in_any_units(task):
    """A policy that ignores the gauge misses by 1."""
    assert result(flash.train(dial(task, total_timesteps=3200)))["eval_return"] / task.get("price", 1) > -0.2


@pytest.mark.slow
@pytest.mark.parametrize("size", [{}, dict(num_blocks=2, batch_norm=True)], ids=str)
def test_it_learns_with_constant_observations(size, monkeypatch):
    monkeypatch.setattr(toy_envs.Target, "observe", lambda _: np.ones(1, np.float32))
    run = flash.train(args_for("Target-v0", total_timesteps=3200, **size))
    assert result(run)["eval_return"] > -0.3  # the middle of the bounds costs 1.25


@pytest.mark.slow
def test_it_learns_from_sparse_rewards():
    assert (
        result(flash.train(args_for(env_id="Needle-v0", learning_starts=600, total_timesteps=3200)))["eval_return"] == 1
    )


@pytest.mark.long
@pytest.mark.learning
def test_it_swings_the_pendulum_up():
    run = flash.train(flash.Args(env_id="Pendulum-v1", total_timesteps=15_000, num_threads=1, cuda=False))
    assert result(run)["eval_return"] > -300 and config(run)["args"]["preset"] == "cpu"
