"""What is logged of the environment's info: the success rate, and --log-info."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import pixel_args, ppo, result, rows, toy_args
from variants import NAMES, each, slow_cases, tiny_args

from algos import appo_atari
from benchmark.extras import count_info


def tell(monkeypatch, info, kind=toy_envs.Steps):
    """Make a toy give `info(env)` at each step."""
    step = kind.step

    def telling(env, action):
        *outcome, own = step(env, action)
        return *outcome, own | info(env)

    monkeypatch.setattr(kind, "step", telling)


@each("ppo_continuous", slow=[name for name in NAMES if name != "ppo_continuous"])
def test_success_and_entries_reach_every_log(script, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tell(monkeypatch, lambda env: {"success": env.t == 5, "seven": 7, "text": "a"} | {"t": env.t} if env.t == 5 else {})
    run = script.train(tiny_args(script, log_info=["seven", "t"], tensorboard=True, total_timesteps=128))
    assert {(row["charts/success_rate"], row["info/seven"], row["info/t"]) for row in rows(run)} == {(1, 7, 5)}
    assert (result(run)["train_success_rate"], result(run)["eval_success_rate"]) == (1, 1)
    events = EventAccumulator(str(run)).Reload()
    scores = [events.Scalars(name)[-1].value for name in ("eval_return", "eval_success_rate", "info/seven")]
    assert scores == [5, 1, 7]


def test_a_task_that_tells_nothing_has_no_success_rate():
    run = ppo.train(toy_args(total_timesteps=64))
    assert not [name for name in rows(run)[0] | result(run) if "success" in name or "info" in name]


def test_an_episode_that_does_not_tell_has_failed(monkeypatch):
    """Each environment succeeds in its first episode only, and four episodes make a row."""

    def info(env):
        env.steps = getattr(env, "steps", 0) + 1
        return {"is_success": True} if env.steps == 4 else {}

    tell(monkeypatch, info)
    run = ppo.train(toy_args(env_kwargs={"length": 4}, total_timesteps=128))
    assert [row["charts/success_rate"] for row in rows(run)] == [0.25, 0]
    assert (result(run)["train_success_rate"], result(run)["eval_success_rate"]) == (0, 1)


@pytest.mark.parametrize("subprocess_envs", [False, *slow_cases(True)])
def test_an_entry_may_come_and_go_and_change_its_type(subprocess_envs, monkeypatch):
    values = {1: 1, 2: np.array([0.5]), 3: None, 4: np.nan, 5: True, 6: np.float32(3.5)}
    tell(monkeypatch, lambda env: {"t": env.t, "f": "text"} | ({"x": values[env.t]} if env.t in values else {}))
    args = toy_args(env_kwargs={"length": 8}, log_info=["x", "t", "typo"], subprocess_envs=subprocess_envs)
    with pytest.warns(UserWarning, match=r"--log-info typo: .* It has \['f', 't', 'x'\]"):
        run = ppo.train(args)
    assert {(row["info/x"], row["info/t"], "info/typo" in row) for row in rows(run)} == {(1.5, 4.5, False)}


@pytest.mark.filterwarnings("ignore:.*(ERROR|WARN)")
@pytest.mark.parametrize(
    ("value", "subprocess_envs"), [("fell", False), ([1, 2], False), pytest.param("fell", True, marks=pytest.mark.slow)]
)
def test_an_entry_that_is_no_number_is_named(value, subprocess_envs, monkeypatch):
    tell(monkeypatch, lambda env: {"x": value})
    with pytest.raises(ValueError, match="--log-info x needs one number a step, not"):
        ppo.train(toy_args(log_info=["x"], subprocess_envs=subprocess_envs))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environments_resets_are_left_out(mode, monkeypatch):
    """Row 0 has three episodes of two steps. The other row never has the entry."""

    def info(env):
        final = {"final_info": {"t": env.lengths, "_t": np.array([True, False])}} if mode == "SameStep" else {}
        return {"t": env.t[:, 0].copy(), "_t": np.array([True, False])} | final

    tell(monkeypatch, info, toy_envs.Vector)
    args = toy_args("Vector-v0", {"mode": mode}, log_info=["t"])
    with contextlib.closing(ppo.Envs(args, ppo.read_spaces(args), [0, 1])) as envs:
        count_info(envs, ["t"])
        for _ in range(9):
            envs.step(np.zeros((2, 1), np.float32))
            if envs.tally["steps with info/t"] == 6:
                break
        assert (envs.tally["info/t"], envs.tally["steps with info/t"]) == (9, 6)


def test_a_nested_dict_is_logged_by_child(monkeypatch):
    def info(env):
        return {"terms": {"t": env.t, "label": "a", "deep": {"two": 2}} | ({"last": 9} if env.t == 4 else {})}

    tell(monkeypatch, info)
    [row] = rows(ppo.train(toy_args(env_kwargs={"length": 4}, log_info=["terms"], total_timesteps=64)))
    logged = {name: x for name, x in row.items() if "info" in name}
    assert logged == {"info/terms.t": 2.5, "info/terms.deep.two": 2, "info/terms.last": 9}


def test_entries_stay_with_their_batch_when_the_next_is_played_meanwhile():
    args = toy_args(env_id="HalfCheetah-v4", log_info=["elapsed_step"], num_threads=2, eval_episodes=0)
    assert [row["info/elapsed_step"] for row in rows(ppo.train(args))] == [8.5, 24.5, 40.5, 56.5]


def test_envpools_entries_are_logged_and_checked_at_the_start():
    def train(*keys):
        flags = dict(env_id="HalfCheetah-v4", env_kwargs={"max_episode_steps": 8}, total_timesteps=64, stagger=False)
        return ppo.train(toy_args(**flags, log_info=[*keys], run_dir=Path("run")))

    with pytest.raises(ValueError, match=r"--log-info speed: .* 'x_velocity'"):
        train("reward_run", "speed")
    assert not Path("run").exists()
    [row] = rows(train("reward_run", "reward_ctrl", "elapsed_step"))
    assert row["info/reward_run"] + row["info/reward_ctrl"] == pytest.approx(row["charts/average_reward"], abs=1e-5)
    assert row["info/elapsed_step"] == 4.5


@pytest.mark.slow
def test_the_asynchronous_pools_entries_are_logged():
    args = pixel_args(appo_atari, "", env_id="Breakout-v5", log_info=["lives"], total_timesteps=64, eval_episodes=0)
    assert 4 < rows(appo_atari.train(args))[0]["info/lives"] <= 5
