"""The off-policy scripts learn the same whatever the units of the reward."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, replay_args, result, rows, unfinished
from hypothesis import given, strategies as st

from algos import ddpg_continuous as ddpg, dqn_atari as dqn, sac_continuous as sac, sac_her as her


class Echo(toy_envs.Steps):
    """One step, which shows a number and costs `price` times the action's distance from it."""

    def __init__(self, price):
        super().__init__(length=1)
        self.price = price

    def observe(self):
        if self.t == 0:
            self.number = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.number

    def reward(self, action):
        return -self.price * abs(float(action[0] - self.number[0]))


class PricedDot(toy_envs.Dot):
    def __init__(self, price):
        super().__init__(shape=(42, 42))
        self.price = price

    def reward(self, action):
        return -self.price * float(action != self.side)


class PricedLine(toy_envs.Line):
    def __init__(self, price):
        super().__init__()
        self.price = price

    def compute_reward(self, *goals):
        return self.price * super().compute_reward(*goals)


TASKS = {sac: Echo, ddpg: Echo, her: PricedLine, dqn: PricedDot}
for task in (Echo, PricedDot, PricedLine):
    gym.register(f"Unit{task.__name__}-v0", entry_point=task, disable_env_checker=True)


def priced(script, price, **overrides):
    return replay_args(script, "", dict(price=price), env_id=f"Unit{TASKS[script].__name__}-v0", **overrides)


@given(st.floats(1e-20, 1e20), st.sampled_from([-1, 1]))
def test_the_largest_reward_gets_the_nearest_ordinary_size(largest, sign):
    unit = sac.RewardUnit([])
    unit.see(np.array([0, sign * largest, largest / 7]))
    unit.see(np.array([]))
    assert largest / unit.refresh() == pytest.approx(np.clip(largest, 1, 30))
    assert (unit.refresh() == 1) == (1 <= largest <= 30)


def test_values_keep_their_meaning_when_a_larger_reward_comes():
    value = torch.nn.Parameter(torch.tensor(8.0))
    unit, seen = sac.RewardUnit([value]), []
    for reward in (0, 1e-40, 0.125, 0.5, 0.25, 20, 60):
        unit.see(np.array([reward]))
        seen.append((unit.refresh(), value.item()))
    assert seen == [(1, 8), (1, 8), (0.125, 8), (0.5, 2), (0.5, 2), (1, 1), (2, 0.5)]


@pytest.mark.parametrize("script", TASKS, ids=["sac", "ddpg", "her", "dqn"])
@pytest.mark.parametrize("price", [2.0**-20, pytest.param(2.0**10, marks=pytest.mark.slow)])
def test_a_change_of_units_changes_no_weight(script, price):
    """Powers of two round nothing. The logged values are in the task's units."""
    short = dict(total_timesteps=64, eval_episodes=0)
    run, other = script.train(priced(script, price, **short)), script.train(priced(script, 8 * price, **short))
    torch.testing.assert_close(checkpoint(run)["agent"], checkpoint(other)["agent"], atol=0, rtol=0)
    for name in ("charts/reward_unit", "losses/q_values" if script is dqn else "losses/qf1_values"):
        assert rows(other)[-1][name] == 8 * rows(run)[-1][name] != 0


@pytest.mark.parametrize("script", [sac, her], ids=["sac", "her"])
@pytest.mark.parametrize("autotune", [True, False])
def test_the_temperature_keeps_its_meaning_when_a_larger_reward_comes(script, autotune, monkeypatch):
    """Nothing is learned, and across a restart too, so alpha stays the same in the task's own units."""
    args = priced(script, 64.0, run_dir=Path("run"), total_timesteps=160, q_lr=0.0, autotune=autotune, eval_episodes=0)
    see, calls = script.RewardUnit.see, itertools.count()
    monkeypatch.setattr(
        script.RewardUnit, "see", lambda unit, _: see(unit, np.array([300 * 100 ** (next(calls) > 28)]))
    )
    unfinished(monkeypatch, args, iterations=4, script=script)
    log = [row for row in rows(script.train(args)) if "losses/alpha" in row]
    assert (log[0]["charts/reward_unit"], log[-1]["charts/reward_unit"]) == (10, 1000)
    assert [row["losses/alpha"] * row["charts/reward_unit"] for row in log] == pytest.approx([2] * len(log), rel=1e-5)


def test_dqn_brings_every_largest_reward_to_one():
    assert rows(dqn.train(priced(dqn, 5.0, total_timesteps=64, eval_episodes=0)))[-1]["charts/reward_unit"] == 5


def test_a_resumed_run_remembers_the_largest_reward(monkeypatch):
    args = priced(sac, 1e3, run_dir=Path("run"), total_timesteps=96, eval_episodes=0)
    before = checkpoint(unfinished(monkeypatch, args, script=sac))["reward_unit"]
    monkeypatch.setattr(Echo, "reward", lambda *_: 1.0)
    assert checkpoint(sac.train(args))["reward_unit"] == before and before["largest"] > 1000


@pytest.mark.slow
@pytest.mark.parametrize("script", [sac, ddpg, dqn], ids=["sac", "ddpg", "dqn"])
@pytest.mark.parametrize("price", [1e-6, 1e3])
def test_it_learns_in_any_units(script, price):
    """A blind policy pays half the price."""
    budget = dict(total_timesteps=640, train_frequency=8.0) if script is dqn else dict(total_timesteps=2400)
    run = script.train(priced(script, price, eval_episodes=30, **budget))
    assert np.mean(result(run)["eval_returns"]) / price > -0.15
