"""Evaluating while training, on another task, and stopping early."""

import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import ppo, result, rows, same_weights, toy_args, unfinished
from variants import NAMES, each, tiny_args

RETURN, SUCCESS = "eval/episodic_return", "eval/success_rate"


class Exam(toy_envs.Steps):
    """One step. In evaluation it pays the next of `marks`, which is a success from 10 on."""

    marks = iter(())

    def __init__(self, config=None):
        super().__init__(length=1)
        self.config = {"exam": False, "pay": 1} | (config or {})

    def step(self, action):
        *outcome, _ = super().step(action)
        outcome[1] = self.config["pay"] * (next(Exam.marks, 0) if self.config["exam"] else 1)
        return *outcome, {"is_success": outcome[1] >= 10}


class Dice(toy_envs.Steps):
    def reward(self, action):
        return random.random() + np.random.rand() + torch.rand(()).item() + self.np_random.random()


class OneSeat(toy_envs.Steps):
    is_taken = False

    def __init__(self):
        super().__init__()
        if OneSeat.is_taken:
            raise RuntimeError("the rig is in use")
        OneSeat.is_taken = True

    def close(self):
        OneSeat.is_taken = False


class OneRig(toy_envs.Steps):
    """All instances drive one clock."""

    t = property(lambda self: OneRig.clock, lambda self, t: setattr(OneRig, "clock", t))


for kind in (Exam, Dice, OneSeat, OneRig):
    gym.register(f"{kind.__name__}-v0", entry_point=kind, disable_env_checker=True)


def exam(monkeypatch, *marks, **flags):
    """Each evaluation is one episode, and the check at the start takes the first mark."""
    monkeypatch.setattr(Exam, "marks", iter([0, *marks]))
    flags = dict(eval_env_kwargs={"config": {"exam": True}}, eval_every=64, eval_episodes=1) | flags
    return toy_args(env_id="Exam-v0", run_dir=Path("run"), **flags)


def best_step(run):
    return torch.load(run / "checkpoints/best.pt", weights_only=True)["progress"]["global_step"]


@each("ppo_continuous", "dqn_discrete", slow=sorted({*NAMES} - {"ppo_continuous", "dqn_discrete"}))
def test_every_script_evaluates_and_stops(script):
    flags = dict(eval_every=100, eval_env_kwargs={"length": 7}, stop_at_return=7, total_timesteps=640, keep_every=500)
    run = script.train(tiny_args(script, **flags))
    log, done = rows(run), result(run)
    assert [(row["charts/episodic_return"], row.get(RETURN)) for row in log] == [(5, None), (5, 7)]
    assert (done["stopped_early"], done["global_step"], done["eval_returns"]) == (True, 128, [7, 7])
    assert {path.name for path in run.glob("checkpoints/*")} == {"128.pt", "best.pt"}
    assert script.evaluate(run / "checkpoints/best.pt", episodes=1) == [7]


@pytest.mark.parametrize("flags", [dict(env_id="Dice-v0"), dict(env_id="Pendulum-v1", num_threads=2)])
def test_a_seed_learns_the_same_with_and_without(flags):
    assert same_weights(ppo.train(toy_args(**flags)), ppo.train(toy_args(**flags, eval_every=64)))


def test_each_evaluation_plays_the_same_episodes_and_the_final_one_others():
    run = ppo.train(toy_args(env_id="Dice-v0", eval_every=64))
    [score] = {row[RETURN] for row in rows(run)}
    assert score != result(run)["eval_return"] and "stopped_early" not in result(run)


def test_its_time_is_left_out_of_wall_time():
    start = time.perf_counter()
    run = ppo.train(toy_args(eval_every=64, eval_episodes=1, eval_env_kwargs={"delay": 0.2, "length": 1}))
    assert result(run)["wall_time"] < time.perf_counter() - start - 6 * 0.2  # the check, four evaluations, the final


def test_the_best_policy_so_far_outlives_a_resume(monkeypatch):
    run = unfinished(monkeypatch, exam(monkeypatch, 3, 12), iterations=2)
    ppo.train(exam(monkeypatch, 11, 4))
    assert [(row[RETURN], row[SUCCESS]) for row in rows(run)] == [(3, 0), (12, 1), (11, 1), (4, 0)]
    assert best_step(run) == 128 and not list(run.glob(".*.pt"))


def test_a_target_that_is_never_reached(monkeypatch):
    run = ppo.train(exam(monkeypatch, 1, 2, 9, 3, stop_at_success=1.0))
    assert (result(run)["stopped_early"], result(run)["global_step"], best_step(run)) == (False, 256, 192)


def test_a_run_that_is_killed_after_its_stop_still_ends_as_stopped(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ppo.Run, "finish", lambda _: 1 / 0)
        patch.setattr(ppo.Run, "stop", lambda *_: None)  # as under SIGKILL, nothing more is saved
        ppo.train(exam(monkeypatch, 1, 10, stop_at_success=1.0))
    run = ppo.train(exam(monkeypatch, stop_at_success=1.0))
    assert (result(run)["stopped_early"], result(run)["global_step"], len(rows(run))) == (True, 128, 2)


def test_evaluations_kwargs_are_merged_at_every_depth(monkeypatch):
    run = ppo.train(exam(monkeypatch, 2, 2, 2, env_kwargs={"config": {"pay": 5}}, total_timesteps=64))
    assert rows(run)[0][RETURN] == result(run)["eval_return"] == 10
    assert ppo.evaluate(run, episodes=1, env_kwargs={"config": {"pay": 3}}) == [6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(stop_at_return=0.0), "Add --eval-every"),
        (dict(stop_at_success=0.5), "Add --eval-every"),
        (dict(eval_every=64, eval_episodes=0), "Make that 1 or more"),
        (dict(eval_env_kwargs={"colour": 1}), "--eval-env-kwargs .* takes no 'colour'"),
        (dict(env_id="Pendulum-v1", eval_env_kwargs={"colour": 1}), "--eval-env-kwargs .* refuses"),
        (dict(name="Target-v0", eval_env_kwargs={"low": [11, 0]}), "must not change the spaces"),
        (dict(env_id="OneSeat-v0", num_envs=1, eval_every=64), "the rig is in use.* Use --keep-every"),
        (dict(env_id="OneRig-v0", num_envs=1, eval_every=64), "share one simulator"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(flags, message):
    with pytest.raises(ValueError, match=message) as error:
        ppo.train(toy_args(**flags))
    assert error.value.exit_status == 2 and not Path("runs").exists() and not OneSeat.is_taken


def test_a_single_instance_of_an_ordinary_task_is_not_refused():
    assert RETURN in rows(ppo.train(toy_args(env_id="Dice-v0", num_envs=1, eval_every=16, total_timesteps=16)))[0]
