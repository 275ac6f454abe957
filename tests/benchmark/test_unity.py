"""The Unity adapter, against the real mlagents-envs in a second Python. Unity itself takes no part.

UNITY_PYTHON names that Python, as in .ci/run.
"""

import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import SCRIPT, SUPPORT, checkpoint, result, start, toy_args, toy_flags, unfinished, wait_for

from algos import ppo_continuous, ppo_discrete

UNITY, PYTHON = "benchmark.adapters:Unity-v0", os.getenv("UNITY_PYTHON")
needs_package = pytest.mark.skipif(not PYTHON, reason="needs UNITY_PYTHON, a Python with mlagents-envs")


@pytest.fixture(autouse=True)
def leaves_no_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    yield
    assert [pid for pid in scene_pids() if is_running(pid)] == []


def scene_pids():
    return [*map(int, Path("pids").read_text().split())] if Path("pids").exists() else []


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def walkers(**scene):
    return {"python": PYTHON, "make": "unity_scenes:Walkers", "pids": "pids"} | scene


def unity_args(task, script=ppo_continuous, **overrides):
    return toy_args(env_kwargs=task, script=script, env_id=UNITY, **overrides)


def open_envs(args, script=ppo_continuous):
    return script.Envs(args, script.read_spaces(args), list(range(args.num_envs)))


@needs_package
@pytest.mark.parametrize("discrete", [False, True])
def test_it_connects_to_the_real_package(discrete):
    """The mock's agents all observe 1, 2, 3 and earn 1."""
    script = ppo_discrete if discrete else ppo_continuous
    task = {"python": PYTHON, "make": "unity_scenes:mocked", "discrete_action": discrete}
    with open_envs(unity_args(task, script, num_envs=2), script) as envs:
        assert envs.env.single_action_space.shape == (2,)
        step = envs.step(np.zeros((2, 2), envs.env.single_action_space.dtype))
    assert step.next_obs.tolist() == [[1] * 5 * discrete + [1, 2, 3]] * 2 and step.rewards.tolist() == [1, 1]


@needs_package
@pytest.mark.parametrize("respawn", [False, True])
def test_agents_in_step_give_exact_transitions(respawn):
    with open_envs(unity_args(walkers(respawn=respawn))) as envs:
        for _ in range(20):
            obs = envs.obs
            step = envs.step(obs[:, :1] * [[1], [1], [-1], [1]])
            assert step.rewards.tolist() == [1, 1, 0, 1] and np.array_equal(step.next_obs[:, 1], obs[:, 1] + 1)
            assert not envs.obs[step.done, 1].any()
            assert (
                step.terminated[step.next_obs[:, 1] == 5].all() and not step.terminated[step.next_obs[:, 1] == 4].any()
            )
    assert {length for _, _, length in envs.episodes} == {3, 4, 5}


@needs_package
@pytest.mark.parametrize("num_envs", [2, 4])
def test_agents_out_of_step_get_their_own_actions_and_whole_returns(num_envs):
    """Only the action for the latest cue earns anything, so a late or a repeated one would lose points."""
    args = unity_args(walkers(periods=[2, 3, 5, 2], respawn=True, delay=3), num_envs=num_envs)
    with open_envs(args) as envs, pytest.warns(UserWarning, match="decide at different times"):
        steps = [envs.step(envs.obs[:, :1]) for _ in range(100)]
    decisions = np.concatenate([step.next_obs[step.done, 1] for step in steps])
    assert [score for _, score, _ in envs.episodes] == decisions.tolist() and len(decisions) > 8


@needs_package
@pytest.mark.filterwarnings("ignore:The agents decide at different times")
@pytest.mark.parametrize(
    "scene",
    [dict(discrete=True), pytest.param(dict(periods=[1, 2, 2, 3], delay=1), marks=pytest.mark.slow)],
    ids=["masked", "out-of-step"],
)
def test_ppo_learns_resumes_and_evaluates(scene, monkeypatch):
    script = ppo_discrete if scene.get("discrete") else ppo_continuous
    settings = dict(total_timesteps=2000 if scene.get("discrete") else 8000, learning_rate=1e-2, eval_episodes=4)
    args = unity_args(walkers(**scene), script, run_dir=Path("run"), **settings)
    unfinished(monkeypatch, args, script=script)
    assert sorted(result(script.train(args))["eval_returns"]) == [3, 3, 4, 5]


@needs_package
def test_a_scene_that_dies_ends_the_run_with_its_checkpoint():
    with pytest.raises(ppo_continuous.RunError, match=r"scene has stopped \(its process ended with SIGKILL\)"):
        ppo_continuous.train(unity_args(walkers(die_at=40), run_dir=Path("run")))
    assert checkpoint("run")["progress"]["global_step"] == 128


@needs_package
@pytest.mark.slow
def test_a_scene_closes_when_its_trainer_is_killed():
    process = start(SCRIPT, *toy_flags(env_id=UNITY, env_kwargs=walkers(), total_timesteps=10**8))
    wait_for(lambda: len(scene_pids()) == 2, process)
    child = psutil.Process(scene_pids()[1])
    process.kill()
    process.communicate(timeout=20)  # which returns once the child has closed its output too
    psutil.wait_procs([child], timeout=3)
    assert not is_running(child.pid)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({}, "must name a Python with mlagents-envs"),
        ({"python": "./no such python"}, "cannot start the Python './no such python'"),
        ({"python": sys.executable}, "No module named 'mlagents_envs'.*must have mlagents-envs"),
        pytest.param(walkers(behavior="Runner"), r"the scene has \['Walker\?team=0'\]", marks=needs_package),
        pytest.param(walkers(periods=[1, 2], respawn=True), "has 2 agents.*Pass --num-envs 2", marks=needs_package),
        pytest.param(walkers(speed=3), "cannot start.*'speed'.*Check --env-kwargs", marks=needs_package),
    ],
)
def test_refusals(task, message):
    with pytest.raises(ppo_continuous.UsageError, match=message):
        ppo_continuous.train(unity_args(task))
