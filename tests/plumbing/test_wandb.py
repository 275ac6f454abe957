"""What reaches the W&B service: the real client against the mock server of wandb_server.py."""

import json
import os
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import wandb
from helpers import config, result, rows, toy_args, toy_flags, unfinished
from variants import slow_cases
from wandb_server import DEFAULT_ENTITY, WandbServer

from algos import ppo_continuous as ppo

DEFAULT_NAME = "toy_envs:Steps-v0__ppo_continuous__1"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    wandb.teardown()  # the client reads its variables once, until this is called
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with WandbServer() as server:
        set_variables(monkeypatch, server.variables(tmp_path / ".wandb"))
        yield server
        server.answering = True
        wandb.teardown()
    assert not server.strays


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def tracked(run_dir="run", **overrides):
    return toy_args(run_dir=Path(run_dir), track=True, **overrides)


def stored(server, run_dir="run"):
    """The server's one run with the id in config.json."""
    [run] = (run for run in server.runs.values() if run.id == config(run_dir)["wandb_id"])
    return run


def assert_whole_history(run, run_dir="run"):
    """Every row of metrics.jsonl once and in order, and then the final scores."""
    assert [row["global_step"] for row in run.history] == [64, 128, 192, 256, 256]
    assert [row["_step"] for row in run.history] == [0, 1, 2, 3, 4]  # W&B's own count, which must not start again
    *logged, final = run.history
    for theirs, ours in zip(logged, rows(run_dir), strict=True):
        assert {name: theirs.get(name) for name in ours} == ours
    assert final["train_return"] == final["eval_return"] == run.summary["eval_return"] == 5


def upload_as_advised(printed, server, tmp_path):
    """Give a shell the command that the script printed, in another folder and with a key for `wandb login`."""
    [advice] = {line.partition("To upload later: ")[2] for line in printed.splitlines() if "To upload later" in line}
    (elsewhere := tmp_path / "elsewhere").mkdir(exist_ok=True)
    env = os.environ | server.variables(tmp_path / ".wandb") | {"PATH": sysconfig.get_path("scripts")}
    env.pop("WANDB_MODE", None)
    subprocess.run(advice, shell=True, env=env, cwd=elsewhere, stdin=subprocess.DEVNULL, timeout=120, check=True)


def test_an_online_run_sends_its_config_rows_scores_and_source(server, capsys):
    Path("run").mkdir()
    Path("run/private.py").write_text("# The user's own file.")
    ppo.train(tracked(gamma=0.5))
    [run] = server.runs.values()
    assert run is stored(server) and (run.entity, run.project) == (DEFAULT_ENTITY, "briskrl")
    assert (run.fields["displayName"], run.fields["groupName"]) == (DEFAULT_NAME, "ppo_continuous")
    assert (run.config["gamma"], run.config["backend"]) == (0.5, "gymnasium")
    assert_whole_history(run)
    assert run.exit_codes == [0]
    source = {name: content for name, content in server.uploads.items() if name.startswith("artifact/")}
    assert source == {"artifact/script.py": ppo.SOURCE}
    assert wandb.run is None and "W&B" not in capsys.readouterr().out


def test_an_online_resume_continues_the_same_run(server, monkeypatch):
    unfinished(monkeypatch, args := tracked())
    assert [row["global_step"] for row in stored(server).history] == [64, 128]
    ppo.train(replace(args, eval_episodes=3))
    [run] = server.runs.values()
    assert_whole_history(run)
    assert run.exit_codes == [1, 0] and run.config["eval_episodes"] == 3


@pytest.mark.slow
def test_the_advised_sync_uploads_a_resumed_offline_run_whole(server, monkeypatch, capsys, tmp_path):
    run_dir = "-my run's [1] $HOME"
    monkeypatch.delenv("WANDB_API_KEY")
    for _ in range(2):
        unfinished(monkeypatch, tracked(run_dir), iterations=1)
    ppo.train(tracked(run_dir))
    wandb.teardown()
    assert not server.runs
    upload_as_advised(capsys.readouterr().out, server, tmp_path)
    [run] = server.runs.values()
    assert_whole_history(run, run_dir)
    assert run.exit_codes == [1, 1, 0]


@pytest.mark.slow
def test_a_killed_offline_start_does_not_keep_later_ones_from_the_server(server, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    unfinished(monkeypatch, tracked())
    wandb.teardown()
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    os.truncate(log, 7)  # the header, which is all that SIGKILL leaves of a short run
    ppo.train(tracked())
    wandb.teardown()
    upload_as_advised(capsys.readouterr().out, server, tmp_path)
    assert [row["global_step"] for row in stored(server).history] == [192, 256, 256]


@pytest.mark.slow
@pytest.mark.parametrize("first_mode", ["online", "offline"])
def test_a_sync_adds_to_what_the_server_has_already(first_mode, server, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("WANDB_MODE", first_mode)
    unfinished(monkeypatch, tracked())
    wandb.teardown()
    if first_mode == "offline":
        upload_as_advised(capsys.readouterr().out, server, tmp_path)
    assert len(stored(server).history) == 2
    monkeypatch.setenv("WANDB_MODE", "offline")
    ppo.train(tracked())
    wandb.teardown()
    upload_as_advised(capsys.readouterr().out, server, tmp_path)
    assert_whole_history(stored(server))


def assert_left_alone(theirs, server):
    """The caller's run has logged {"mine": 1}. It must still be open, and hold nothing of ours."""
    assert wandb.run is theirs
    wandb.log({"mine": 2})
    theirs.finish()
    [run] = (run for run in server.runs.values() if run.id == theirs.id)
    assert [{name: row[name] for name in row if name[0] != "_"} for row in run.history] == [{"mine": 1}, {"mine": 2}]
    assert "gamma" not in run.config and run.exit_codes == [0]


@pytest.mark.parametrize("variables", [{"WANDB_RUN_ID": "theirs"}, *slow_cases({})], ids=str)
def test_a_run_that_the_caller_has_open_is_left_alone(variables, server, monkeypatch):
    set_variables(monkeypatch, variables)
    theirs = wandb.init(project="outer")
    theirs.log({"mine": 1})
    ppo.train(tracked())
    assert_left_alone(theirs, server)
    assert_whole_history(stored(server))


@pytest.mark.slow
def test_the_callers_run_in_a_wandb_sweep_is_left_alone(server, monkeypatch):
    """In a sweep, W&B gives every run of the process the trial's id."""
    set_variables(monkeypatch, {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_PROJECT": "outer"})
    theirs = wandb.init()
    theirs.log({"mine": 1})
    assert result(ppo.train(tracked()))["global_step"] == 256
    assert_left_alone(theirs, server)


@pytest.mark.slow
def test_a_sweep_that_runs_the_script_gets_the_log_in_its_trial(server, monkeypatch):
    """An agent gives a trial's values in a file and as flags, where a dict is written as Python writes it."""
    values = {"gamma": 0.5, "env_kwargs": {"length": 4, "clock": False}}
    Path("trial.yaml").write_text(json.dumps({name: {"value": value} for name, value in values.items()}))
    variables = dict(SWEEP_ID="sweep", RUN_ID="trial", PROJECT="outer", SWEEP_PARAM_PATH=os.path.abspath("trial.yaml"))
    set_variables(monkeypatch, {f"WANDB_{name}": value for name, value in variables.items()})
    ppo.train(ppo.parse_args([*toy_flags(track=True), *(f"--{name}={value}" for name, value in values.items())]))
    [run] = server.runs.values()
    assert (run.id, run.project, run.config["env_kwargs"]) == ("trial", "outer", values["env_kwargs"])
    assert [row["global_step"] for row in run.history] == [64, 128, 192, 256, 256] and run.summary["eval_return"] == 4


@pytest.mark.slow
def test_beside_the_callers_offline_run_it_logs_offline(server, monkeypatch, capsys, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY")
    with wandb.init(mode="offline"):
        ppo.train(tracked())
    wandb.teardown()
    assert not server.runs
    upload_as_advised(capsys.readouterr().out, server, tmp_path)
    assert_whole_history(stored(server))


VARIABLES = dict(WANDB_ENTITY="team", WANDB_PROJECT="project", WANDB_NAME="name", WANDB_RUN_GROUP="group")
FLAGS = dict(wandb_entity="other-team", wandb_project_name="other-project")


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        (VARIABLES, {}, ("team", "project", "name", "group")),
        pytest.param(VARIABLES, FLAGS, ("other-team", "other-project", "name", "group"), marks=pytest.mark.slow),
        pytest.param(
            dict.fromkeys(VARIABLES, ""),
            {},
            (DEFAULT_ENTITY, "briskrl", DEFAULT_NAME, "ppo_continuous"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["variables", "flags", "empty"],
)
def test_wandbs_variables_are_honoured_and_flags_win(variables, flags, expected, server, monkeypatch):
    set_variables(monkeypatch, variables)
    ppo.train(tracked(**flags))
    run = stored(server)
    assert (run.entity, run.project, run.fields.get("displayName"), run.fields.get("groupName")) == expected


@pytest.mark.slow
def test_rows_arrive_even_if_the_source_cannot_be_staged(server, monkeypatch):
    """As on a cluster whose home directories are read-only."""
    Path("file").touch()
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("file/data").absolute()))
    ppo.train(tracked())
    assert_whole_history(stored(server))


@pytest.mark.slow
def test_after_a_failure_to_log_the_run_is_still_closed(server, monkeypatch):
    """Or it would keep its id, and a resume in this process could not log."""
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="W&B failed"):
        patch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
        unfinished(monkeypatch, tracked())
    ppo.train(tracked())
    assert [row["global_step"] for row in stored(server).history] == [192, 256, 256]


@pytest.mark.slow
def test_a_server_that_goes_away_neither_ends_nor_hangs_training(server, monkeypatch):
    settings, log = wandb.Settings, ppo.Run.log

    def impatient(**values):
        return settings(**values | {"finish_timeout": values["finish_timeout"] / 30})

    def log_in_an_outage(*inputs):
        server.answering = False
        log(*inputs)

    monkeypatch.setattr(wandb, "Settings", impatient)
    monkeypatch.setattr(ppo.Run, "log", log_in_an_outage)
    assert result(ppo.train(tracked()))["eval_returns"] == [5, 5]
    wandb.teardown()  # as at the exit of the process
    assert len(rows("run")) == 4 and not stored(server).history


@pytest.mark.slow
def test_a_server_that_is_away_at_the_start_does_not_end_training(server, monkeypatch):
    server.answering = False
    set_variables(monkeypatch, {"WANDB_INIT_TIMEOUT": "1", "WANDB_HTTP_TIMEOUT": "1"})
    with pytest.warns(UserWarning, match="W&B failed"):
        assert result(ppo.train(tracked()))["eval_returns"] == [5, 5]
    wandb.teardown()
    assert len(rows("run")) == 4 and not server.runs
