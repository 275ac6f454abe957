"""What a fork, a scheduler or a file system may do to a run."""

import errno
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, result, rows
from variants import SCRIPTS, each, has_flag, name_of, tiny_args

from algos import ppo_continuous as ppo

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and flock")


def after_each_log(monkeypatch, action):
    log = ppo.Run.log
    monkeypatch.setattr(ppo.Run, "log", lambda *inputs: log(*inputs) or action())


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2"])
def test_a_closed_terminal_and_slurms_warning_save_the_run(name, monkeypatch):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    after_each_log(monkeypatch, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        ppo.train(tiny_args(ppo, run_dir=Path("run")))
    assert signal.signal(number, before) == signal.SIG_DFL and checkpoint("run")["progress"]["global_step"] == 64


def test_under_nohup_a_hang_up_is_ignored(monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after_each_log(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    try:
        assert result(ppo.train(tiny_args(ppo)))["global_step"] == 256
    finally:
        signal.signal(signal.SIGHUP, before)


@each("ppo_continuous", "sac_continuous")
def test_a_signal_during_a_save_is_no_full_disk(script, monkeypatch):
    save, signals = torch.save, [signal.SIGTERM]

    class Interrupted:
        """torch turns an exception from `write` into a RuntimeError of its own."""

        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if signals and self.file.tell() > 1000:
                signal.raise_signal(signals.pop())
            return self.file.write(data)

    def interrupted_save(x, file, **options):
        save(x, Interrupted(file) if hasattr(file, "name") else file, **options)

    monkeypatch.setattr(torch, "save", interrupted_save)
    with pytest.raises(SystemExit, match="143"):
        script.train(tiny_args(script, run_dir=Path("run"), checkpoint_seconds=0))
    assert checkpoint("run")["progress"]["global_step"] == 64


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_no_marker_can_outlive_a_killed_run(number, monkeypatch):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    Path("run").mkdir()
    Path("run/.lock").write_text("4242\nanother-node\n")
    with pytest.warns(UserWarning, match="has no locks"):
        assert result(ppo.train(tiny_args(ppo, run_dir=Path("run"))))["global_step"] == 256


def with_metrics(monkeypatch, script, extra):
    log = script.Run.log
    monkeypatch.setattr(script.Run, "log", lambda run, envs, metrics: log(run, envs, metrics | extra))


def test_a_forks_metrics_are_logged_as_numbers_or_null(monkeypatch):
    extra = {"tensor": torch.tensor(1.5, requires_grad=True), "numpy": np.float32(2.5), "count": np.int64(3)}
    with_metrics(monkeypatch, ppo, extra | {"losses/fit": float("nan"), "charts/best": -np.inf})
    row = rows(ppo.train(tiny_args(ppo)))[-1]
    assert [row[name] for name in (*extra, "losses/fit", "charts/best")] == [1.5, 2.5, 3, None, None]


@pytest.mark.parametrize("extra", [{"losses/extra_loss": torch.tensor(np.nan)}, {"losses/grad_norm": np.inf}], ids=str)
def test_a_non_finite_loss_stops_the_run(extra, monkeypatch):
    with_metrics(monkeypatch, ppo, extra)
    with pytest.raises(ppo.RunError, match=rf"non-finite loss.*\({next(iter(extra))}\). Lower the learning rate"):
        ppo.train(tiny_args(ppo))


def is_flushing():
    return torch.tensor(1e-30) * 1e-10 == 0


@pytest.mark.parametrize("callers", [False, True])
def test_subnormal_floats_are_flushed_in_every_thread_of_a_run_and_only_there(callers, monkeypatch):
    seen = []
    after_each_log(monkeypatch, lambda: seen.extend([is_flushing(), ThreadPoolExecutor().submit(is_flushing).result()]))
    torch.set_flush_denormal(callers)
    try:
        ppo.train(tiny_args(ppo))
        assert seen == [True] * 8 and is_flushing() == callers
    finally:
        torch.set_flush_denormal(False)


@each("ppo_continuous")
def test_a_gpu_without_triton_runs_eagerly_unless_compiling_was_asked_for(script, monkeypatch):
    def no_triton(*_, **__):
        raise RuntimeError("Cannot find a working triton installation.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "compile", no_triton)
    maybe_compile = script.maybe_compile
    with pytest.warns(UserWarning, match="working triton.*this run is not compiled"):
        assert maybe_compile(abs, script.Args()) is abs
    with pytest.raises(ValueError, match=r"Triton.*or pass --no-compile"):
        maybe_compile(abs, script.Args(compile=True))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("ppo_continuous", dict(wandb_entity="us"), "--wandb-entity has no effect without --track"),
        ("ppo_continuous", dict(save_model=False, checkpoint_seconds=1), "--checkpoint-seconds has no effect"),
        ("ppo_continuous", dict(env_id="Pendulum-v1", subprocess_envs=True), "--subprocess-envs has no effect"),
        ("avg_ppo_continuous", dict(reset_cost=1, reset_steps=1), "--reset-steps has no effect with --reset-cost"),
        ("ppo_atari", dict(norm_pixels=False, pixel_horizon=9), "--pixel-horizon has no effect"),
        ("appo_atari", dict(ppo_clip=False, clip_coef=0.5), "--clip-coef has no effect on the loss"),
        ("ga3c_atari", dict(adjust_seconds=1), "--adjust-seconds has no effect with --no-dynamic-workers"),
    ],
)
def test_a_flag_without_effect_is_named(name, flags, message):
    [script] = (script for script in SCRIPTS if name_of(script) == name and all(has_flag(script, x) for x in flags))
    with pytest.warns(UserWarning, match=message):
        script.train(tiny_args(script, total_timesteps=64, eval_episodes=0, **flags))
