"""What both asynchronous scripts must do: end cleanly, keep true logs, resume and learn."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, config, pixel_args, result, rows, start, toy_flags, wait_for

from algos import appo_atari as appo, ga3c_atari as ga3c

both = pytest.mark.parametrize("script", [appo, ga3c], ids=["appo", "ga3c"])


def settings(script):
    """Batches of 64 steps."""
    return dict(min_batch_size=64) if script is ga3c else {}


def toy(script, name, env_kwargs=None, **overrides):
    return pixel_args(script, name, env_kwargs, **settings(script) | overrides)


def command(script, name, **overrides):
    return [script.__file__, *toy_flags(name, script, preset="cpu", **settings(script) | overrides)]


def has_rows(count):
    log = Path("run/metrics.jsonl")
    return lambda: log.exists() and log.read_text().count("\n") >= count


@pytest.mark.parametrize(
    ("script", "owner", "name"),
    [
        (appo, appo.Envs, "step"),
        (appo, appo.Agent, "act"),
        (appo, appo, "appo_loss"),
        (ga3c, ga3c.Envs, "step"),
        (ga3c, ga3c.Agent, "act"),
        (ga3c, ga3c, "ga3c_loss"),
        (ga3c, ga3c, "adjust"),
    ],
    ids=["simulator", "actor", "learner", "agent", "predictor", "trainer", "search"],
)
def test_an_exception_in_any_thread_ends_all_with_its_traceback(script, owner, name, monkeypatch):
    def broken(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(ZeroDivisionError) as caught:
        script.train(toy(script, "Screen-v0", total_timesteps=10**9))
    assert caught.traceback[-1].name == "broken"
    assert not {thread.name for thread in threading.enumerate()} & {"play", "predict", "learn", "search"}


@both
@pytest.mark.parametrize(
    ("number", "task"),
    [
        pytest.param(signal.SIGINT, dict(env_id="Pong-v5"), id="ctrl-c", marks=pytest.mark.long),
        pytest.param(
            signal.SIGTERM,
            dict(env_kwargs={"fault": "hang", "after": 300}),
            id="stuck-environment",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_signal_saves_and_leaves_nothing_running(script, number, task):
    words = command(script, "BrokenScreen-v0", total_timesteps=100_000, **task)
    process = start(*words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: has_rows(2)() and ("env_id" in task or Path("stuck").exists()), process, seconds=120)
    process.send_signal(number)
    output = process.communicate(timeout=30)[0]
    assert process.returncode == 128 + number and "Stopped. To resume" in output and "Traceback" not in output
    assert checkpoint("run")["progress"]["global_step"] >= 64
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@both
@pytest.mark.parametrize("batches", [2, pytest.param(4, marks=pytest.mark.slow)], ids=["half-way", "at-the-end"])
def test_resumes_with_its_schedule_and_statistics(script, batches, monkeypatch):
    args, log = toy(script, "Screen-v0", run_dir=Path("run"), learning_rate=1e-3), script.Run.log

    def interrupted(run, *inputs):
        log(run, *inputs)
        if run.global_step == 64 * batches:
            raise SystemExit(143)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(script.Run, "log", interrupted)
        script.train(args)
    rates = [row["charts/learning_rate"] for row in rows(script.train(args))]
    assert rates == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert checkpoint("run")["agent"]["obs_norm.count"] == result("run")["global_step"] == 256


@both
def test_logs_whole_games_under_the_standard_protocol(script):
    settings = dict(env_id="ALE/Breakout-v5", num_envs=2, total_timesteps=256, eval_episodes=0, log_info=["lives"])
    run = script.train(toy(script, "", {"max_episode_steps": 50}, **settings))
    games = [row for row in rows(run) if "charts/episodes" in row]
    assert {row["charts/episodic_length"] for row in games} == {50}
    assert 4 <= sum(row["charts/episodes"] for row in games) <= 5
    assert all(3 <= row["info/lives"] <= 5 for row in rows(run))
    standard = dict(frame_skip=4, stack_num=4, img_height=42, episodic_life=True, repeat_action_probability=0.25)
    assert standard.items() <= config(run)["atari_protocol"].items()


@both
@pytest.mark.parametrize("task", ["Screen-v0", pytest.param("Pong-v5", marks=pytest.mark.slow)])
def test_one_environment_is_enough(script, task):
    own = dict(num_minibatches=1) if script is appo else {}
    env_id = dict(env_id=task) if "Pong" in task else {}
    run = script.train(toy(script, task, num_envs=1, total_timesteps=64, eval_episodes=0, **own, **env_id))
    assert checkpoint(run)["agent"]["value_norm.count"] == 64


@both
def test_the_curriculum_the_logged_info_and_an_early_stop_reach_the_threads(script):
    """The agents play ahead of the log, so they may act on an earlier row's progress, but never on a later one's."""
    optional = dict(curriculum="learn", log_info=["lesson"], eval_every=640, stop_at_return=5, queue_size=1)
    before = threading.active_count()
    run = script.train(toy(script, "", env_id="school_envs:School-v0", total_timesteps=6400, **optional))
    seen = [row["info/lesson.progress"] for row in rows(run)]
    assert len(seen) == 10 and seen[0] == 0 and 0.04 <= seen[-1] <= 0.09 + 1e-9
    assert result(run)["stopped_early"] and result(run)["global_step"] == 640 and (run / "checkpoints/best.pt").exists()
    assert threading.active_count() <= before + 1  # tqdm's monitor


@both
def test_the_thread_that_learns_flushes_subnormal_floats(script, monkeypatch):
    seen, step = [], script.FlatAdam.step
    monkeypatch.setattr(script.FlatAdam, "step", lambda self: seen.append(torch.tensor(1e-30) * 1e-10) or step(self))
    script.train(toy(script, "Screen-v0", total_timesteps=64, eval_episodes=0))
    assert seen and not any(seen)


@both
def test_vectors_are_refused(script):
    with pytest.raises(script.UsageError, match=r"use ppo_discrete\.py"):
        script.train(script.Args(env_id="CartPole-v1"))


@pytest.mark.parametrize(
    ("script", "own"),
    [
        pytest.param(appo, {}, marks=pytest.mark.slow),
        pytest.param(appo, dict(ppo_clip=False), marks=pytest.mark.long),
        pytest.param(ga3c, dict(min_batch_size=32, num_steps=2), marks=pytest.mark.slow),
        pytest.param(appo, dict(compile=True, cuda=True), marks=pytest.mark.long),
        pytest.param(ga3c, dict(min_batch_size=32, num_steps=2, compile=True, cuda=True), marks=pytest.mark.long),
    ],
    ids=["appo", "impala", "ga3c", "appo-compiled", "ga3c-compiled"],
)
def test_learns_a_task_that_pays_only_on_its_terminal_step(script, own):
    """The compiled cases use a GPU if there is one."""
    args = toy(script, "Dot-v0", dict(shape=[42, 42]), total_timesteps=2048, eval_episodes=20, **own)
    assert result(script.train(args))["eval_returns"] == [10] * 20


@pytest.mark.learning
@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "steps", "floor"), [(appo, 200_000, -18), (ga3c, 450_000, -19)], ids=["appo", "ga3c"]
)
def test_defaults_learn_pong(script, steps, floor):
    """Random play scores below -20. The learning rate stays up, as it does early in a longer run."""
    args = script.Args(preset="cpu", total_timesteps=steps, anneal_lr=False, eval_episodes=0, cuda=False, num_threads=1)
    assert result(script.train(args))["train_return"] > floor
