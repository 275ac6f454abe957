"""--capture-video and --tensorboard."""

import ctypes.util
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import toy_envs
import wandb
from helpers import SCRIPT, ppo, python, result, same_weights, toy_args, toy_flags, unfinished
from variants import NAMES, each, tiny_args

SHORT_CHEETAH = dict(env_id="HalfCheetah-v4", env_kwargs={"max_episode_steps": 5})


def frames(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], float)


def test_tensorboard_gets_each_row_once_over_a_resume(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    args = toy_args(tensorboard=True, eval_every=128, run_dir=Path("run"))
    unfinished(monkeypatch, args)
    events = EventAccumulator(str(ppo.train(args))).Reload()
    logged = {name: [(x.step, x.value) for x in events.Scalars(name)] for name in events.Tags()["scalars"]}
    assert logged["charts/episodic_return"] == [(64, 5), (128, 5), (192, 5), (256, 5)]
    assert logged["eval/episodic_return"] == [(128, 5), (256, 5)] and logged["eval_return"] == [(256, 5)]


def test_without_tensorboard_the_run_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        ppo.train(toy_args(tensorboard=True))
    assert not Path("runs").exists()


@each("ppo_continuous", slow=[name for name in NAMES if name != "ppo_continuous"])
def test_video_shows_the_first_episode(script):
    run = script.train(tiny_args(script, capture_video=True, total_timesteps=64))
    assert frames(run / "video.mp4").mean(axis=(1, 2, 3)) == pytest.approx([0, 40, 80, 120, 160], abs=4)


def test_video_is_of_the_evaluations_task_and_needs_no_checkpoint():
    run = ppo.train(toy_args(capture_video=True, eval_env_kwargs={"length": 3}, save_model=False, eval_episodes=0))
    assert len(frames(run / "video.mp4")) == 3


def test_envpools_own_pictures():
    run = ppo.train(toy_args(env_id="Pendulum-v1", total_timesteps=64, eval_episodes=0))
    assert len(ppo.evaluate(run, episodes=2, video="a.mp4", env_kwargs={"max_episode_steps": 7}, seed=3)) == 2
    assert len(film := frames("a.mp4")) == 7 and np.abs(film[-1] - film[0]).mean() > 0.1


def test_a_failed_video_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr(toy_envs.Steps, "render", lambda self: None)
    with pytest.warns(UserWarning, match="No video: .* must support render_mode='rgb_array'"):
        run = ppo.train(toy_args(capture_video=True))
    assert result(run)["eval_returns"] == [5, 5] and not list(run.glob("video*"))


@pytest.mark.slow
def test_wandb_gets_the_video():
    run = ppo.train(toy_args(capture_video=True, track=True))
    wandb.teardown()
    [video] = run.glob("wandb/offline-run-*/files/media/videos/*.mp4")
    assert video.read_bytes() == (run / "video.mp4").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "linux" and not ctypes.util.find_library("EGL"), reason="needs OpenGL")
@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "gymnasium:HalfCheetah-v5"])
def test_mujoco_video_moves_and_changes_nothing(env_id):
    flags = SHORT_CHEETAH | dict(env_id=env_id)
    status, output = python(SCRIPT, *toy_flags(**flags, capture_video=True), env=dict(DISPLAY=None, MUJOCO_GL=None))
    assert status == 0, output
    film, plain = frames("run/video.mp4"), ppo.train(toy_args(**flags))
    assert len(film) == 5 and film[0].std() > 10 and np.abs(film[-1] - film[0]).mean() > 0.1
    assert same_weights("run", plain) and result("run")["eval_returns"] == result(plain)["eval_returns"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="EGL is how Linux renders")
def test_without_gl_the_run_finishes_and_says_what_to_install(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "no-driver.json")
    with pytest.warns(UserWarning, match="No video: .*apt install libegl1"):
        run = ppo.train(toy_args(**SHORT_CHEETAH, capture_video=True))
    assert len(result(run)["eval_returns"]) == 2 and not (run / "video.mp4").exists()
