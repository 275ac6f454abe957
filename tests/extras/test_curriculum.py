"""--curriculum: which environments are called, when, and with what."""

from pathlib import Path

import pytest
import toy_envs
from helpers import ppo, result, rows, toy_args, unfinished
from variants import NAMES, each, slow_cases, tiny_args


@pytest.fixture
def lessons(monkeypatch):
    """Every toy gets a method that notes its rows, and makes each step pay 1 + progress."""
    seen = []

    def teach(env, row):
        seen.append(row)
        env.reward = lambda action: 1 + row["progress"]

    monkeypatch.setattr(toy_envs.Steps, "teach", teach, raising=False)
    return seen


def test_each_environment_sees_each_row_also_over_a_resume(lessons, monkeypatch):
    args = toy_args(curriculum="teach", eval_every=128, run_dir=Path("run"))
    unfinished(monkeypatch, args)
    log = rows(ppo.train(args))
    first, second, *rest = (row | {"progress": row["global_step"] / 256} for row in log)
    expected = [{"global_step": 0, "progress": 0}, first, second, second, *rest]
    assert lessons == [row for row in expected for _ in range(4)] and second["eval/episodic_return"] == 5


@pytest.mark.parametrize("subprocess_envs", [False, *slow_cases(True)])
def test_training_changes_and_evaluation_does_not(subprocess_envs, lessons):
    flags = dict(curriculum="teach", eval_every=64, subprocess_envs=subprocess_envs)
    run = ppo.train(toy_args(env_kwargs={"length": 4}, **flags))
    assert [row["charts/episodic_return"] for row in rows(run)] == [4, 5, 6, 7]
    assert {row["eval/episodic_return"] for row in rows(run)} == {4} == {*result(run)["eval_returns"]}


@pytest.mark.slow
def test_new_workers_get_the_lesson_before_a_resumed_run_plays(lessons, monkeypatch):
    args = toy_args(env_kwargs={"length": 4}, curriculum="teach", subprocess_envs=True, run_dir=Path("run"))
    unfinished(monkeypatch, args)
    assert [row["charts/episodic_return"] for row in rows(ppo.train(args))] == [4, 5, 6, 7]


@each(slow=NAMES)
def test_every_script_teaches(script, lessons):
    script.train(tiny_args(script, curriculum="teach", total_timesteps=128))
    assert sorted({row["progress"] for row in lessons})[:2] == [0, 0.5]


def test_a_batch_that_gets_no_row_still_moves_the_progress(lessons, monkeypatch):
    args = toy_args(curriculum="teach", num_envs=1, num_steps=2, total_timesteps=8000, run_dir=Path("run"))
    unfinished(monkeypatch, args, iterations=4)
    assert [row["global_step"] for row in lessons] == [0, 2, 2, 6, 6]
    assert [row["progress"] * 8000 for row in lessons] == pytest.approx([0, 2, 4, 6, 8])


@pytest.mark.parametrize(
    ("env_id", "message"), [("toy_envs:Steps-v0", "no method 'teach'"), ("Pendulum-v1", "envpool")]
)
def test_a_missing_method_is_refused_at_the_start(env_id, message):
    with pytest.raises(ValueError, match=message):
        ppo.train(toy_args(env_id=env_id, curriculum="teach"))
    assert not Path("runs").exists()
