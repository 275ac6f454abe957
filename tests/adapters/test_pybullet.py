"""PyBullet, which envpool does not have, through the Gymnasium path."""

import importlib.util
from pathlib import Path

import pytest
from helpers import SCRIPT, config, python, result, toy_flags

from algos import ppo_continuous as ppo


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pybullet_envs_gymnasium"), reason="needs the pybullet extra")
def test_trains_films_and_repeats_its_evaluation():
    task = dict(env_id="pybullet_envs_gymnasium:AntBulletEnv-v0", env_kwargs={"max_episode_steps": 20})
    status, output = python(SCRIPT, *toy_flags(capture_video=True, **task))
    assert status == 0, output
    assert config("run")["backend"] == "gymnasium" and ppo.load_module("run").spaces.obs_size == 28
    assert 5 < result("run")["train_return"] < 25  # it is paid 1 for each step that it stays up, less its costs
    assert ppo.evaluate("run", episodes=2) == pytest.approx(result("run")["eval_returns"])
    assert Path("run/video.mp4").stat().st_size > 1000
