"""The run directory: resuming, signals and failures."""

import contextlib
import errno
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from helpers import checkpoint, python, result, rows, start, unfinished, wait_for
from torch.optim.optimizer import register_optimizer_step_pre_hook
from variants import each, failure, has_flag, kind_of, tiny_args, tiny_flags
from whole_runs import assert_one_unbroken_run, files_in, updates_in

from algos import ppo_continuous as ppo, sac_continuous

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
once = each("ppo_continuous")
each_kind = each("ppo_continuous", "sac_continuous", "ppo_atari_multigpu")  # plain, with a replay buffer, with ranks
as_a_process = each(slow=["ppo_continuous", "sac_continuous"])
SLOW = dict(env_kwargs={"delay": 0.001}, total_timesteps=64 * 30)


@once
def test_two_starts_get_two_directories(script, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "the-same-second")
    args = tiny_args(script, total_timesteps=64)
    assert script.train(args) != script.train(args)


@each_kind
def test_without_save_model_it_still_evaluates_but_cannot_render_later(script):
    run = script.train(tiny_args(script, save_model=False))
    assert result(run)["eval_returns"] == [5, 5]
    with pytest.raises(script.UsageError, match="no checkpoint"):
        script.evaluate(run, video="clip.mp4")
    assert not Path("clip.mp4").exists()


def ends(process, seconds=10):
    """A killed process closes its pipes a moment before it is gone."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


@posix
@pytest.mark.parametrize(
    ("script", "stop"),
    [
        (ppo, "SIGTERM"),
        pytest.param(ppo, "SIGINT", marks=pytest.mark.slow),
        pytest.param(ppo, "SIGKILL", marks=pytest.mark.slow),
        pytest.param(sac_continuous, "SIGKILL", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_goes_on(script, stop):
    number = getattr(signal, stop)
    task = SLOW | (dict(env_id="toy_envs:ns/Toy-v0") if kind_of(script) == "continuous" else {})
    flags = tiny_flags(script, **task, checkpoint_seconds=0.4 if stop == "SIGKILL" else 999, subprocess_envs=True)
    process = start(script.__file__, *flags)
    sign = Path("run", "checkpoint.pt" if stop == "SIGKILL" else "metrics.jsonl")
    wait_for(lambda: sign.exists() and sign.stat().st_size > 1500, process)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    output = process.communicate(timeout=10)[0]
    assert process.returncode == (-9 if stop == "SIGKILL" else 128 + number) and "Traceback" not in output
    assert len(family) >= 4 and all(map(ends, family))
    kept = checkpoint("run")["progress"]["global_step"] // 64
    before = rows("run")[:kept]
    assert 0 < kept < 30 and not Path("run/result.json").exists()

    script.train(script.parse_args(tiny_flags(script, **task, num_threads=2, exp_name="renamed")))
    assert rows("run")[:kept] == before
    assert_one_unbroken_run(script, "run", 30)


@posix
@each(slow=["ppo_continuous", "ga3c_atari", "appo_atari"])
def test_a_signal_does_not_wait_for_a_slow_rollout_and_the_directory_is_locked(script):
    flags = tiny_flags(script, env_kwargs={"delay": 5})
    process = start(script.__file__, *flags)
    wait_for(Path("run/metrics.jsonl").exists, process)
    with pytest.raises(script.UsageError, match="in use by another run"):
        script.train(script.parse_args(flags))
    process.terminate()
    assert process.wait(timeout=10) == 143


@each_kind
def test_a_signal_during_the_update_saves_the_state_before_it(script):
    args, handler = tiny_args(script, run_dir=Path("run")), signal.getsignal(signal.SIGINT)
    in_first_batch = updates_in(64, args)

    def interrupt(optimizer, *_):
        if any(state["step"] >= in_first_batch + 2 for state in optimizer.state.values()):
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_pre_hook(interrupt), pytest.raises(SystemExit, match="130"):
        script.train(args)
    saved = checkpoint("run")
    assert (saved["optimizer"]["state"][0]["step"], saved["agent"]["obs_norm.count"]) == (in_first_batch, 64)
    if has_flag(script, "num_steps"):  # an on-policy update begins by counting the batch's returns
        assert saved["agent"]["value_norm.count"] == 64
    assert signal.getsignal(signal.SIGINT) is handler


@once
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(gamma=0.5), "--gamma was 0.99.*, now 0.5"),
        (dict(total_timesteps=512), "--total-timesteps was 256, now 512"),
        (dict(env_kwargs={"length": 3}), "--env-kwargs was"),
        ({}, "source differs"),
    ],
)
def test_a_different_run_is_refused(script, change, message, monkeypatch):
    run = unfinished(monkeypatch, tiny_args(script, run_dir=Path("run")), 1, script)
    before = files_in(run)
    monkeypatch.setattr(script, "SHA", script.SHA if change else "that of an edited script")
    with pytest.raises(script.UsageError, match=message + r".*run.script\.py"):
        script.train(tiny_args(script, run_dir=run, **change))
    assert files_in(run) == before


@each(slow=["ppo_continuous"])
def test_a_moved_run_resumes_from_its_own_script(script, monkeypatch):
    unfinished(monkeypatch, tiny_args(script, run_dir=Path("run")), script=script).rename("moved")
    status, output = python("moved/script.py", *tiny_flags(script, run_dir="moved"))
    assert status == 0 and "steps 128 to 256" in output
    assert_one_unbroken_run(script, "moved")


@once
def test_someone_elses_files_are_not_overwritten(script):
    Path("script.py").write_text("mine")
    with pytest.raises(script.UsageError, match=r"config\.json"):
        script.train(tiny_args(script, run_dir=Path()))
    assert Path("script.py").read_text() == "mine"


@once
@pytest.mark.parametrize("damage", ["cut", "empty", "flipped"])
def test_damaged_checkpoint_is_named_and_kept(script, damage, monkeypatch):
    args = tiny_args(script, run_dir=Path("run"))
    path = unfinished(monkeypatch, args, script=script) / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"cut": data[:5000], "empty": b"", "flipped": data}[damage])
    before = files_in("run")
    with pytest.raises(script.RunError, match=r"checkpoint\.pt is damaged"):
        script.train(args)
    assert files_in("run") == before and len(rows("run")) == 2


@each_kind
def test_full_disk_spares_the_last_checkpoint(script, monkeypatch):
    args = tiny_args(script, run_dir=Path("run"), checkpoint_seconds=0)
    good, save = (unfinished(monkeypatch, args, script=script) / "checkpoint.pt").read_bytes(), torch.save

    def no_space(state, file, **options):
        if not hasattr(file, "name"):  # in memory, for the other ranks
            return save(state, file, **options)
        file.write(b"the first bytes")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(script.RunError, match=r"No space left.*Free some disk space"):
        patch.setattr(torch, "save", no_space)
        script.train(args)
    assert Path("run/checkpoint.pt").read_bytes() == good and not list(Path("run").rglob("*.partial"))
    assert_one_unbroken_run(script, script.train(args))


DIES_WHILE_SAVING = """
import os, torch
import {} as script

def dying(state, file, save=torch.save, **options):
    if not hasattr(file, "name"):  # in memory, for the other ranks
        return save(state, file, **options)
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), 9)

torch.save = dying
script.main()
"""


@posix
@as_a_process
def test_sigkill_during_a_save_spares_the_last_checkpoint(script, monkeypatch):
    args = tiny_args(script, run_dir=Path("run"))
    good = (unfinished(monkeypatch, args, script=script) / "checkpoint.pt").read_bytes()
    assert python("-c", DIES_WHILE_SAVING.format(script.__name__), *tiny_flags(script))[0] == -9
    assert Path("run/checkpoint.pt").read_bytes() == good
    assert_one_unbroken_run(script, script.train(args))


def test_a_non_finite_loss_is_never_saved(monkeypatch, capsys):
    status, message = failure(ppo, tiny_flags(ppo, learning_rate=1e30, checkpoint_seconds=0), monkeypatch, capsys)
    assert status == 1 and "non-finite loss" in message and "Traceback" not in message
    assert not Path("run/checkpoint.pt").exists()


@each(slow=["ppo_continuous", "appo_atari"])
@pytest.mark.parametrize("subprocess_envs", [False, True])
def test_an_exception_in_the_environment_keeps_its_traceback(script, subprocess_envs):
    flags = tiny_flags(script, "faulty", subprocess_envs=subprocess_envs, checkpoint_seconds=0)
    status, output = python(script.__file__, *flags)
    assert status == 1 and 'toy_envs.py", line' in output and "ZeroDivisionError: the toy broke" in output
    assert not Path("run/result.json").exists()
    if not script.TRAITS.get("asynchronous"):  # there the environments run ahead of the learner
        assert checkpoint("run")["progress"]["global_step"] == 64


def test_a_million_steps_in_tiny_batches_keep_logs_small(capsys):
    args = tiny_args(ppo, total_timesteps=10**6, num_steps=4)
    spaces, metrics = ppo.read_spaces(args), rows(ppo.train(tiny_args(ppo)))[0]
    metrics = {name: value for name, value in metrics.items() if name.startswith(("losses", "charts/learning"))}
    tally = Counter(steps=40, episodes=1, episodic_return=1 / 3, episodic_length=7, average_reward=1 / 21)
    with ppo.Run(args, spaces, torch.device("cpu"), {"agent": torch.nn.Identity()}) as run:
        run.start()
        while run.global_step < run.total_steps:
            run.log(tally, metrics)
    assert (run.dir / "metrics.jsonl").stat().st_size < 2e6
    assert sum(row["charts/episodes"] for row in rows(run.dir)) == 10**6 / 40
    printed = capsys.readouterr().err
    assert len(printed) < 2000 and "return 0.3" in printed
