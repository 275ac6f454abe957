"""A copy of a script does the main job where the project cannot be imported, and says what else needs the project."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import wandb
from helpers import SCRIPT, result, rows, unfinished
from variants import each, every_script, failure, kind_of, name_of, tiny_args, tiny_flags

TASKS = dict(continuous="Pendulum-v1", discrete="CartPole-v1", images="Pong-v5", goals="FetchReach-v4")


@pytest.fixture
def alone(script, monkeypatch):
    """A copy of the script, with `benchmark` and `algos` gone."""
    kind_of(script)  # which needs the project, and is remembered
    for name in [name for name in sys.modules if name.partition(".")[0] in ("benchmark", "algos")]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("benchmark", "benchmark.adapters", "benchmark.extras"):
        monkeypatch.setitem(sys.modules, name, None)
    spec = importlib.util.spec_from_file_location("my_fork", shutil.copy(script.__file__, "my_fork.py"))
    monkeypatch.setitem(sys.modules, "my_fork", copy := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(copy)
    return copy


@every_script
def test_it_trains_on_envpool_stops_resumes_and_evaluates(script, alone, monkeypatch):
    task = dict(
        env_id=TASKS[kind_of(script)], env_kwargs={"max_episode_steps": 8}, track=script.__file__ == str(SCRIPT)
    )
    args = alone.Args(**vars(tiny_args(script, run_dir=Path("run"), total_timesteps=128, **task)))
    unfinished(monkeypatch, args, 1, alone)
    run = alone.train(args)
    wandb.teardown()
    assert [row["global_step"] for row in rows(run)] == [64, 128], name_of(script)
    assert alone.evaluate(run, episodes=2) == result(run)["eval_returns"]
    assert bool(list(run.glob("wandb/offline-run-*/*.wandb"))) == args.track


@each("ppo_continuous")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(env_id="gymnasium:Pendulum-v1"), "gymnasium:Pendulum-v1 is not an envpool id, so it"),
        (dict(keep_every=64), "--keep-every"),
        (dict(capture_video=True), "--capture-video"),
        (dict(compile=True), "--compile"),
    ],
)
def test_anything_else_gets_one_line_that_says_what_to_install(script, alone, flags, cause, monkeypatch, capsys):
    status, message = failure(alone, tiny_flags(script, **dict(env_id="Pendulum-v1") | flags), monkeypatch, capsys)
    assert status == 2 and message.startswith(f"error: {cause} needs BriskRL") and message.endswith("pip install .")
    assert not Path("run").exists()
