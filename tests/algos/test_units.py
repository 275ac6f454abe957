"""The on-policy scripts learn the same in any units, and what a fork would trip over in their updates."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, result, rows, unfinished
from hypothesis import given, strategies as st
from variants import each, has_flag, kind_of, tiny_args, where

from algos import ppo_continuous as ppo

OTHERS = ["avg_ppo_continuous", "a2c_continuous", "acktr_continuous", "ppo_multimodal"]
OTHERS += ["ppo_atari", "ppo_atari_lstm", "ppo_atari_multigpu"]


def dial(script, task, **flags):
    task = task | dict(kind=kind_of(script))
    return tiny_args(script, env_id="awkward_envs:Dial-v0", env_kwargs=task, eval_episodes=8, **flags)


def mean_miss(run, price=1.0):
    """1 for a policy that ignores the gauge."""
    return -np.mean(result(run)["eval_returns"]) / price


@each("ppo_continuous", "ppo_discrete", slow=OTHERS)
def test_the_rewards_unit_changes_no_weight(script):
    """Powers of 2, so that not even the rounding differs."""
    price = 2.0**-30
    plain, scaled = (checkpoint(script.train(dial(script, dict(price=x))))["agent"] for x in (1.0, price))
    weights = [name for name in plain if name.endswith("weight") and plain[name].ndim]
    torch.testing.assert_close([scaled[name] for name in weights], [plain[name] for name in weights])
    assert scaled["value_norm.mean"] / price == plain["value_norm.mean"] != 0


@pytest.mark.slow
@where(lambda script: script.TRAITS.get("asynchronous"))
def test_the_asynchronous_scripts_learn_from_tiny_rewards(script):
    assert mean_miss(script.train(dial(script, dict(price=1e-9), total_timesteps=2048)), price=1e-9) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [dict(zero=1e9), dict(unit=1e-7), dict(unit=1e7), dict(price=1e-6), dict(price=1e6)], ids=str
)
def test_it_learns_in_any_units(task):
    run = ppo.train(dial(ppo, task, total_timesteps=1280))
    assert mean_miss(run, task.get("price", 1)) < 0.3


def test_a_resumed_run_keeps_the_origin_of_its_observations(monkeypatch):
    args = dial(ppo, dict(zero=1e9, unit=1e6), run_dir=Path("run"), total_timesteps=640)
    for _ in range(4):
        origin = checkpoint(unfinished(monkeypatch, args, iterations=1))["spaces"]["obs_origin"]
        mean = checkpoint("run")["agent"]["obs_norm.mean"][0]
        assert abs(origin[0] - 1e9) == 1e6 and origin[1] == 0 and abs(origin[0] + mean - 1e9) < 3e5


@pytest.mark.parametrize("idle", [0.0, 1.0, 1e6])
def test_a_sensor_that_never_moved_is_ignored(idle):
    run = ppo.train(dial(ppo, dict(idle=idle)))
    assert ppo.evaluate(run, episodes=8, env_kwargs=dict(idle=idle + 0.001)) == result(run)["eval_returns"]


@given(st.floats(-1e6, 1e6, width=32), st.integers(1, 300), st.integers(1, 5))
def test_rounding_does_not_make_a_constant_vary(constant, size, batches):
    normaliser = ppo.Normaliser(1)
    for _ in range(batches):
        normaliser.update(torch.full((size, 1), constant))
    assert normaliser(torch.tensor([constant + 1])).item() == pytest.approx(0, abs=1e-15)


@each("ppo_continuous", "ppo_multimodal", slow=["ppo_discrete", "avg_ppo_continuous", *OTHERS[4:]])
def test_no_value_is_clipped_before_the_first_step(script, monkeypatch):
    loss, seen = script.ppo_loss, []

    def spy(*inputs):
        args = inputs[-1]
        args.clip_vloss = False
        unclipped = loss(*inputs)[1]["value_loss"].item()
        args.clip_vloss = True
        seen.append((loss(*inputs)[1]["value_loss"].item(), unclipped))
        return loss(*inputs)

    monkeypatch.setattr(script, "ppo_loss", spy)
    own = dict(norm_pixels=False) if has_flag(script, "norm_pixels") else {}
    script.train(tiny_args(script, clip_vloss=True, clip_coef=1e-4, update_epochs=1, num_minibatches=1, **own))
    assert len(seen) == 4 and all(clipped == pytest.approx(unclipped, rel=1e-4) for clipped, unclipped in seen)


@where(lambda script: hasattr(script, "FlatAdam"))
def test_the_usual_backward_and_step_take_adams_steps(script):
    layer = torch.nn.Linear(1, 1)
    optimizer, start = script.FlatAdam(layer, 0.1, 10.0), layer.bias.item()
    for _ in range(2):
        layer(torch.zeros(1)).backward()
        assert optimizer.step() == 1  # the gradient's norm, so the one before was used up
    assert layer.bias.item() == pytest.approx(start - 0.2, abs=1e-4)


def test_without_rewards_nothing_becomes_nan():
    run = ppo.train(dial(ppo, dict(price=0.0)))
    assert all(value is not None for row in rows(run) for value in row.values()) and mean_miss(run) == 0


@each("avg_ppo_continuous", "a2c_continuous", "acktr_continuous", "ppo_multimodal")
def test_without_rewards_the_entropy_bonus_raises_the_noise_only_by_half(script):
    """Unchecked, each of these would multiply it by more than 3."""
    flags = dict(init_noise=0.4, ent_coef=0.1, anneal_lr=False, total_timesteps=40 * 64)
    flags |= (
        {} if has_flag(script, "critic_kl") else dict(learning_rate=0.03 if has_flag(script, "critic_steps") else 0.01)
    )
    flags |= dict(noise_decay=0) if has_flag(script, "noise_decay") else {}
    weights = checkpoint(script.train(dial(script, dict(price=0.0), **flags)))["agent"]
    [log_std] = [x for name, x in weights.items() if name.endswith("log_std")]
    assert 0.6 <= log_std.exp().norm() < 0.9
