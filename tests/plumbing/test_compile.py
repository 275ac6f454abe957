"""The compiled path on a CPU, and on a GPU where there is one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, pixel_args, replay_args, result, toy_args, unfinished

from algos import (
    a2c_continuous as a2c,
    acer_continuous,
    acktr_continuous,
    avg_ppo_continuous as apo,
    ddpg_continuous,
    dqn_atari,
    dqn_discrete,
    ppo_atari,
    ppo_atari_lstm,
    ppo_continuous as ppo,
    ppo_discrete as discrete,
    ppo_multimodal,
    sac_continuous,
)

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
compiler = pytest.mark.skipif(not any(map(shutil.which, ["g++", "clang++", "cl"])), reason="needs a C++ compiler")


def devices(on_a_cpu):
    return pytest.mark.parametrize(
        "cuda", [pytest.param(False, marks=[compiler, on_a_cpu]), pytest.param(True, marks=gpu)]
    )


@devices(pytest.mark.long)
@pytest.mark.parametrize("script", [ppo, apo, discrete, a2c], ids=["ppo", "apo", "discrete", "a2c"])
def test_compiled_training_matches_eager(script, cuda):
    task = ("Masked-v0", dict(parts=2)) if script is discrete else ("Target-v0", {})
    eager, compiled = (script.train(toy_args(*task, script, cuda=cuda, compile=on)) for on in (False, True))
    torch.testing.assert_close(checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=1e-3, rtol=1e-3)


@devices(pytest.mark.long)
@pytest.mark.parametrize("script", [ppo_atari, ppo_atari_lstm], ids=["stacked", "lstm"])
def test_compiled_training_on_pixels_matches_eager(script, cuda):
    """Time limits make the rollout keep a compiled function's outputs across calls."""
    task = script, "Screen-v0", dict(ending="truncated")
    settings = dict(cuda=cuda, mixed_precision=False, learning_rate=1e-5)
    eager, compiled = (script.train(pixel_args(*task, compile=on, **settings)) for on in (False, True))
    torch.testing.assert_close(checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=1e-2, rtol=1e-2)


@gpu
@pytest.mark.parametrize("script", [ppo_atari, ppo_atari_lstm], ids=["stacked", "lstm"])
def test_the_whole_fast_path_learns_from_pixels(script):
    """Pinned transfers, mixed precision and CUDA graphs together."""
    args = pixel_args(script, "Dot-v0", dict(shape=[42, 42]), cuda=True, total_timesteps=2048, eval_episodes=20)
    assert result(script.train(args))["eval_returns"] == [10] * 20


@devices(pytest.mark.slow)
def test_a_compiled_graph_replays_neither_noise_nor_learning_rate(cuda, monkeypatch):
    actions, weights, update = [], [], ppo.update

    def spy(loss_fn, optimizer, batch, args):
        if len(actions) >= 4:  # by now any graph has been captured
            optimizer.param_groups[0]["lr"] = 0.0
        metrics = update(loss_fn, optimizer, batch, args)
        actions.append(batch.actions.cpu())
        weights.append(optimizer.flat.clone())
        return metrics

    monkeypatch.setattr(ppo, "update", spy)
    settings = dict(init_noise=2**0.5, noise_decay=0, update_epochs=1, total_timesteps=1280)
    ppo.train(toy_args("Target-v0", cuda=cuda, compile=True, **settings))
    samples = torch.cat(actions[4:])
    assert samples.std(0).tolist() == pytest.approx([1, 1], abs=0.1) and len(samples.unique(dim=0)) == 1024
    assert not torch.equal(weights[2], weights[3]) and torch.equal(weights[3], weights[-1])


@gpu
def test_minibatches_stay_on_the_gpu_and_never_wait_for_it(monkeypatch):
    step, loss, seen = ppo.PolicyOptimizer.step, ppo.ppo_loss, []

    def strict_loss(agent, batch, args):
        seen.extend(column.device.type for column in batch)
        torch.cuda.set_sync_debug_mode("error")
        return loss(agent, batch, args)

    def strict_step(optimizer):
        try:
            return step(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(ppo, "ppo_loss", strict_loss)
    monkeypatch.setattr(ppo.PolicyOptimizer, "step", strict_step)
    ppo.train(toy_args(cuda=True, compile=False))
    assert set(seen) == {"cuda"}


@gpu
@pytest.mark.parametrize("first_on_gpu", [False, True])
def test_a_run_resumes_on_another_device(first_on_gpu, monkeypatch):
    settings = dict(run_dir=Path("run"), total_timesteps=6400, learning_rate=3e-3, init_noise=0.4)
    unfinished(monkeypatch, toy_args("Target-v0", cuda=first_on_gpu, **settings))
    run = ppo.train(toy_args("Target-v0", cuda=not first_on_gpu, **settings))
    assert result(run)["global_step"] == 6400
    assert ppo.load_policy(run)(np.zeros((1, 1)))[0] == pytest.approx([11.5, 0], abs=0.15)


@devices(pytest.mark.long)
@pytest.mark.parametrize(
    ("script", "task", "own"),
    [
        (sac_continuous, "Target-v0", dict(policy_frequency=8.0)),
        (ddpg_continuous, "Target-v0", dict(td3=True)),
        (dqn_atari, "Screen-v0", dict(learning_rate=1e-5)),
        (dqn_discrete, "Masked-v0", dict(learning_rate=1e-5)),
    ],
    ids=["sac", "td3", "dqn", "dqn-vectors"],
)
def test_compiled_off_policy_training_matches_eager(script, task, own, cuda):
    settings = dict(cuda=cuda, total_timesteps=96, **own)
    settings |= dict(mixed_precision=False) if hasattr(script.Args, "mixed_precision") else {}
    eager, compiled = (script.train(replay_args(script, task, compile=on, **settings)) for on in (False, True))
    torch.testing.assert_close(checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=2e-3, rtol=2e-3)


@devices(pytest.mark.long)
@pytest.mark.parametrize(
    ("script", "own"),
    [(acktr_continuous, {}), (acer_continuous, {}), (ppo_multimodal, dict(memory_size=8, sequence_length=2))],
    ids=["acktr", "acer", "multimodal"],
)
def test_other_compiled_training_matches_eager(script, own, cuda):
    task = "Steps-v0", dict(ending="truncated"), script
    eager, compiled = (script.train(toy_args(*task, cuda=cuda, compile=on, **own)) for on in (False, True))
    torch.testing.assert_close(checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=1e-2, rtol=1e-2)
