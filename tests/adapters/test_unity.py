"""The Unity adapter, against the real mlagents-envs in a second Python. Unity itself takes no part.

UNITY_PYTHON names that Python, as in .ci/run.
"""

import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import SCRIPT, SUPPORT, checkpoint, result, start, toy_args, toy_flags, unfinished, wait_for
from variants import each, kind_of, tiny_args

from algos import ppo_continuous, ppo_discrete, ppo_multimodal
from benchmark.adapters import skip_waits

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
    envs = script.Envs(args, script.read_spaces(args), list(range(args.num_envs)))
    skip_waits(envs)
    return closing(envs)


@needs_package
@pytest.mark.parametrize("discrete", [False, True])
def test_it_connects_to_the_real_package(discrete):
    """The mock's agents all observe 1, 2, 3 and earn 1."""
    script = ppo_discrete if discrete else ppo_continuous
    task = {"python": PYTHON, "make": "unity_scenes:mocked", "discrete_action": discrete}
    with open_envs(unity_args(task, script, num_envs=2), script) as envs:
        assert envs.pool.single_action_space.shape == (2,)
        step = envs.step(np.zeros((2, 2), envs.pool.single_action_space.dtype))
    assert step.next_obs.tolist() == [[1] * 5 * discrete + [1, 2, 3]] * 2 and step.rewards.tolist() == [1, 1]


@needs_package
@pytest.mark.parametrize("respawn", [pytest.param(False, marks=pytest.mark.slow), True])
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
    assert envs.tally["steps"] == 80 and 80 / 5 <= envs.tally["episodes"] <= 80 / 3


@needs_package
def test_a_wait_is_no_transition_and_the_action_that_was_sent_is_recorded():
    """A decision earns 1 if its action is on the cue's side. The actions are random, also while an agent waits."""
    random, decisions = np.random.default_rng(0), 0
    with open_envs(unity_args(walkers(periods=[2, 3, 5, 2], respawn=True, delay=3), num_envs=2)) as envs:
        for _ in range(100):
            obs, actions = envs.obs, random.uniform(-1, 1, (4, 1)).astype(np.float32)
            step = envs.step(envs.spaces.to_bounds(actions))
            assert np.array_equal(step.rewards, (actions[:, 0] * obs[:, 0] > 0) & step.real)
            assert np.array_equal(step.next_obs[:, 1], obs[:, 1] + step.real) and step.done.all()
            assert {game["episodic_length"] for game in envs.ended.values()} <= {3, 4, 5}
            decisions += step.real.sum()
        assert envs.tally["steps"] == decisions < 200
        with pytest.raises(ValueError, match=r"do not come from envs.spaces.to_bounds"):
            envs.step(np.zeros((4, 1), np.float32))


@needs_package
def test_actions_of_both_kinds_reach_the_scene():
    with open_envs(unity_args(walkers(make="unity_scenes:Hybrids"), ppo_multimodal), ppo_multimodal) as envs:
        assert envs.step(np.array([[0, 0.5], [1, 0.5], [2, -1], [2, 1]])).rewards.tolist() == [0.5, 1.5, 1, 3]


@needs_package
def test_a_script_that_cannot_skip_waits_is_refused_at_the_start():
    with pytest.raises(ValueError, match=r"decide at different times.*one decision period"):
        ppo_multimodal.train(unity_args(walkers(periods=[1, 2, 1, 1]), ppo_multimodal, run_dir=Path("run")))
    assert not Path("run").exists()


@needs_package
@pytest.mark.slow
def test_ppo_learns_with_a_mask_resumes_and_evaluates(monkeypatch):
    settings = dict(total_timesteps=1500, learning_rate=1e-2, eval_episodes=4, run_dir=Path("run"))
    args = unity_args(walkers(discrete=True), ppo_discrete, **settings)
    unfinished(monkeypatch, args, script=ppo_discrete)
    assert sorted(result(ppo_discrete.train(args))["eval_returns"]) == [3, 3, 4, 5]


@needs_package
@each(slow=["ppo_continuous", "avg_ppo_continuous", "a2c_continuous", "sac_continuous", "dqn_discrete"])
def test_agents_that_decide_at_different_times_are_learned(script):
    scene = walkers(periods=[1, 2, 2, 3], delay=1, discrete=kind_of(script) == "discrete")
    own = dict(train_frequency=4.0, hidden_size=32) if script.TRAITS.get("off_policy") else dict(learning_rate=1e-2)
    args = tiny_args(script, env_id=UNITY, env_kwargs=scene, total_timesteps=2000, eval_episodes=4, **own)
    assert sorted(result(script.train(args))["eval_returns"]) == [3, 3, 4, 5]


@needs_package
def test_a_scene_that_dies_ends_the_run_with_its_checkpoint():
    with pytest.raises(RuntimeError, match=r"scene has stopped \(its process ended with SIGKILL\)"):
        ppo_continuous.train(unity_args(walkers(die_at=120), run_dir=Path("run"), total_timesteps=640))
    assert checkpoint("run")["progress"]["global_step"] == 448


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
    with pytest.raises(ValueError, match=message):
        ppo_continuous.train(unity_args(task))
