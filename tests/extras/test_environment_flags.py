"""What a run says of its environment: an edit to its source, and a flag that it has no use for."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import config, ppo, toy_args, unfinished


def test_a_resume_warns_of_an_edit_to_the_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    source = Path("edited_task.py")
    source.write_text("import gymnasium, toy_envs\ngymnasium.register('Edited-v0', entry_point=toy_envs.Steps)\n")
    args = toy_args(env_id="edited_task:Edited-v0", run_dir=Path("run"))
    first = config(unfinished(monkeypatch, args))["env_source_sha256"]
    source.write_text(source.read_text() + "# another reward\n")
    with pytest.warns(UserWarning, match="The environment was edited after run began"):
        assert config(ppo.train(args))["env_source_sha256"] == first
    del sys.modules["edited_task"], gym.registry["Edited-v0"]


def test_envpool_has_no_use_for_subprocesses():
    with pytest.warns(UserWarning, match="--subprocess-envs has no effect"):
        ppo.train(toy_args(env_id="Pendulum-v1", subprocess_envs=True, total_timesteps=64, eval_episodes=0))
