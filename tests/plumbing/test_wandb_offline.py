"""W&B through its real client, offline."""

import json
import socket
from pathlib import Path

import pytest
import wandb
from helpers import SCRIPT, python, result, rows, toy_args, toy_flags, unfinished, wandb_records

from algos import ppo_continuous as ppo


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def history(records):
    items = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]


def test_wandb_gets_config_metrics_source_and_video_under_one_id(monkeypatch):
    args = toy_args(run_dir=Path("run"), track=True, capture_video=True, wandb_project_name="mine", gamma=0.5)
    unfinished(monkeypatch, args)
    wandb.teardown()
    [first] = Path("run/wandb").glob("offline-run-*")
    first = first.rename(first.with_name("offline-run-0"))  # folders are named by the second
    ppo.train(args)
    wandb.teardown()
    before, after = (wandb_records(path) for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")))

    [run], [resumed] = ([record.run for record in part if record.HasField("run")] for part in (before, after))
    assert run.run_id == resumed.run_id and run.project == "mine"
    assert {item.key: item.value_json for item in run.config.update}["gamma"] == "0.5"
    *logged, final = (row for row in history(before + after) if "wall_time" in row or "eval_return" in row)
    assert [{name: row[name] for name in ours} for row, ours in zip(logged, rows("run"), strict=True)] == rows("run")
    assert final["eval_return"] == 5
    [video] = Path("run/wandb").glob("offline-run-*/files/media/videos/*.mp4")
    assert video.read_bytes() == Path("run/video.mp4").read_bytes()
    [code] = (record.artifact for record in before if record.HasField("artifact") and record.artifact.type == "code")
    assert [(entry.path, entry.size) for entry in code.manifest.contents] == [("script.py", len(ppo.SOURCE))]


@pytest.mark.slow
def test_without_a_login_it_logs_offline(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:  # it stands in for W&B, and never answers
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        env = dict(WANDB_MODE=None, WANDB_API_KEY=None, NETRC=str(tmp_path / "none"), WANDB_BASE_URL=url)
        status, output = python(SCRIPT, *toy_flags(track=True), env=env)
    assert status == 0 and "W&B is offline" in output
    [path] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert [row["global_step"] for row in history(wandb_records(path))] == [64, 128, 192, 256, 256]


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_tracking_failure_does_not_end_training(broken, monkeypatch):
    monkeypatch.setattr(broken, lambda *args, **kwargs: 1 / 0)
    with pytest.warns(UserWarning, match="W&B failed"):
        assert result(ppo.train(toy_args(track=True)))["global_step"] == 256
