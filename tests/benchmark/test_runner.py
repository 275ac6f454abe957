"""benchmark.run, with real child processes."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from helpers import SCRIPT, SUPPORT, checkpoint, python, result, rows, start, toy_flags, wait_for, wandb_records
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from benchmark.common.cli import ToolError
from benchmark.common.commands import Command, candidate_commands, parse_command
from benchmark.common.machine import divide
from benchmark.common.processes import last_error
from benchmark.common.run_directories import FinishedRun, digest, source_digest
from benchmark.run import __main__ as run
from benchmark.run import local, plan
from benchmark.run.status import RunStatus
from benchmark.run.tracking import git_commit

TINY = toy_flags(env_id=None, run_dir=None, num_threads=None)


@pytest.fixture
def fork():
    """A script that the runner has never seen. It keeps the contract, and starts in no time."""
    return Path(shutil.copy(SUPPORT / "contract_script.py", "my fork.py"))


def call(capsys, *words, flags=""):
    status = run.main(["--command", f"python 'my fork.py' {flags}", "--track", "False", *words])
    return status, capsys.readouterr().out


def run_dirs():
    return sorted(path.parent for path in Path("runs/benchmark").rglob("config.json") if "wandb" not in path.parts)


def config(run_dir):
    return json.loads((run_dir / "config.json").read_text())


def test_default_command_trains_and_logs_each_run_to_wandb():
    status, output = python("-m", "benchmark.run", "--env-ids", "toy_envs:ns/Toy-v0", "--num-seeds", 2, "--", *TINY)
    assert status == 0 and "Logging to W&B" in output, output
    assert [(config(d)["args"]["seed"], result(d)["train_return"]) for d in run_dirs()] == [(1, 5), (2, 5)]
    assert "| toy_envs:ns/Toy-v0 | ppo_continuous |     2 |   256 | 5.000 ± 0.000 |" in output
    files = Path("runs").rglob("*.wandb")
    first, second = (record.run for path in files for record in wandb_records(path) if record.HasField("run"))
    assert first.run_id != second.run_id and first.run_group == second.run_group == run_dirs()[0].parts[2]
    assert list(first.tags) == list(filter(None, [git_commit(SCRIPT)]))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_ctrl_c_saves_every_child_and_the_same_call_resumes():
    flags = [*TINY, "--total-timesteps=2560", '--env-kwargs={"delay": 0.001}']
    words = ["-m", "benchmark.run", "--env-ids", "toy_envs:Steps-v0", "--num-seeds=2", "--workers=2", "--no-track"]
    runner = start(*words, "--", *flags)
    wait_for(lambda: sum(log.stat().st_size > 1500 for log in Path().rglob("metrics.jsonl")) == 2, runner)
    children = psutil.Process(runner.pid).children(recursive=True)
    runner.send_signal(signal.SIGINT)
    assert runner.wait(timeout=10) == 130 and len(children) == 2 and not any(c.is_running() for c in children)
    assert [0 < checkpoint(d)["progress"]["global_step"] < 2560 for d in run_dirs()] == [True, True]

    assert python(*words, "--", *flags)[0] == 0
    for run_dir in run_dirs():
        assert [row["global_step"] for row in rows(run_dir)] == list(range(64, 2561, 64))
        assert (run_dir / "output.log").read_text().count("resuming at step") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_ends_a_child_that_ignores_it(fork):
    runner = start("-m", "benchmark.run", "--env-ids=Deaf", "--workers=1", "--no-track", f"--command='{fork}'")
    wait_for(run_dirs, runner)
    [child] = psutil.Process(runner.pid).children()
    runner.terminate()
    assert runner.wait(timeout=15) == 143 and not child.is_running() and len(run_dirs()) == 1


def test_the_same_call_skips_what_is_done_and_adds_what_is_new(fork, capsys):
    call(capsys, "--env-ids", "A", "--num-seeds", "2", flags="--gain 2")
    logs = {d: (d / "output.log").read_text() for d in run_dirs()}
    status, output = call(capsys, "--env-ids", "A", "B", "--num-seeds", "3", "--", "--gain=2.0", "--cuda", "False")
    assert status == 0 and "6 runs, 4 to do" in output and output.count("4.000 ± 2.000") == 4
    assert len(run_dirs()) == 6 and all((d / "output.log").read_text() == log == "trained\n" for d, log in logs.items())


def test_an_edit_or_another_hyperparameter_is_another_experiment(fork, capsys):
    words = ["--env-ids", "A", "--num-seeds", "1", "--start-seed", "7"]
    call(capsys, *words)
    assert "14.00" in call(capsys, *words, flags="--gain 2")[1]
    fork.write_text(fork.read_text().replace("args.gain * args.seed", "args.gain * args.seed + 100"))
    output = call(capsys, *words)[1]
    assert "107.0" in output and "7.000" not in output
    assert sorted(result(d)["train_return"] for d in run_dirs()) == [7, 14, 107]


def test_editing_the_script_cannot_change_queued_runs(fork, capsys, monkeypatch):
    launch = local.Child
    monkeypatch.setattr(local, "Child", lambda *args: fork.write_text("raise SystemExit(9)") and launch(*args))
    assert call(capsys, "--env-ids", "A", "--num-seeds", "2", "--workers", "1")[0] == 0
    assert [result(d)["train_return"] for d in run_dirs()] == [1, 2]


def test_a_failed_run_spares_the_others(fork, capsys):
    status, output = call(capsys, "--env-ids", "Crash", "Silent", "Early", "A", "--num-seeds", "1")
    assert status == 1
    assert "FAILED Crash seed 1: ZeroDivisionError: division by zero" in output
    assert "FAILED Silent seed 1: it exited without writing result.json" in output
    assert "FAILED Early seed 1: RuntimeError: no licence" in output
    assert [path.parts[-3] for path in Path("runs").rglob("result.json")] == ["A"]


def test_a_wrong_id_starts_nothing():
    status, output = python("-m", "benchmark.run", "--env-ids", "Pendulum-v1", "Hoper-v4", "--", *TINY)
    assert status == 2 and "Hoper-v4: there is no environment 'Hoper-v4'. Did you mean Hopper-v4" in output
    assert not Path("runs").exists()


def test_each_environment_goes_to_the_first_script_that_takes_it(fork):
    commands = [parse_command(f"'{fork}' --refuse {env_id}", []) for env_id in "AB"]
    runs = plan.make_plan(commands, ["A", "B"], range(1), Path("out"), 2, [])
    assert [planned.command for planned in runs] == commands[::-1]


def test_the_default_script_fits_the_action_space():
    env_ids = ["CartPole-v1", "Pendulum-v1", "benchmark.example_envs:CameraReach-v0"]
    runs = plan.make_plan(candidate_commands(None, []), env_ids, range(1), Path("out"), 2, [])
    assert [planned.command.script.stem for planned in runs] == ["ppo_discrete", "ppo_continuous", "ppo_multimodal"]


def test_a_refusal_comes_from_the_script_that_fits():
    """One script sends the environment to another, whose own reason is the one to show."""
    commands = candidate_commands(None, ["--num-steps=1e9"])
    with pytest.raises(ToolError, match="CartPole-v1: a rollout would take"):
        plan.make_plan(commands, ["CartPole-v1"], range(1), Path("out"), 2, [])


def test_dry_run_prints_the_plan_and_writes_nothing(fork, capsys):
    status, output = call(capsys, "--env-ids", "A", "B", "--start-seed", "5", "--num-seeds", "2", "--dry-run")
    planned = [shlex.split(line)[-3:-1] for line in output.splitlines() if line.startswith("start ")]
    assert status == 0 and planned == [[f"--env-id={e}", f"--seed={s}"] for s in (5, 6) for e in "AB"]
    assert not Path("runs").exists()


def test_text_never_meets_a_shell_and_the_machine_is_divided(fork, capsys, monkeypatch):
    monkeypatch.setattr(run, "count_cores", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    name = "../$(touch hacked); [red]x"
    call(capsys, "--env-ids", "a/b", "a:b", "--num-seeds", "1", "--", "--exp-name", name)
    configs = [config(d) for d in run_dirs()]
    assert [(c["args"]["exp_name"], c["args"]["num_threads"]) for c in configs] == [(name, 1)] * 2
    assert {c["gpus"] for c in configs} == {"3", "5"} and not Path("hacked").exists()


def test_without_wandb_set_up_logs_stay_local(fork, tmp_path):
    env = dict(WANDB_MODE=None, WANDB_API_KEY=None, NETRC=str(tmp_path / "none"), WANDB_BASE_URL="http://127.0.0.1:9")
    output = python("-m", "benchmark.run", "--env-ids=A", "--num-seeds=1", f"--command='{fork}'", env=env)[1]
    assert output.count("Logs stay local") == 1 and config(*run_dirs())["args"]["track"] == "False"


def test_the_base_install_is_enough_for_all_but_the_report(fork):
    """In this process, importing any of the extras fails."""
    program = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "matplotlib", "optuna", "submitit", "stable_baselines3", "rl_games"]))
from benchmark import check, evaluate, peers, report, run, speed, tune
run.main(["--env-ids=A", "--num-seeds=2", "--no-track", "--command='my fork.py'"])
report.main(["runs"])
"""
    output = python("-c", program)[1]
    assert "1.500 ± 0.707" in output and "Install it: pip install matplotlib scipy" in output, output


def test_track_false_overrules_the_command(fork, capsys):
    call(capsys, "--env-ids", "A", "--num-seeds", "1", flags="--track")
    assert config(*run_dirs())["args"]["track"] == "False"


def test_git_commit_is_the_scripts_repository(fork):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for words in (["init"], ["commit", "--allow-empty", "-m", "x"], ["rev-parse", "HEAD"]):
        commit = subprocess.run(git + words, check=True, capture_output=True, text=True).stdout
    assert git_commit(fork.absolute()) == commit[:12]


@given(st.integers(1, 64), st.integers(0, 8), st.integers(1, 12))
def test_all_cores_and_gpus_are_shared_out(cores, gpu_count, workers):
    gpus = [str(i) for i in range(gpu_count)]
    slots = divide(cores, gpus, workers)
    assert sum(slot.threads for slot in slots) == max(cores, workers)
    given_out = [gpu for slot in slots for gpu in slot.gpus]
    assert set(given_out) == set(gpus) and len(given_out) == (max(gpu_count, workers) if gpus else 0)


@given(st.lists(st.text(st.characters(exclude_characters="\\", exclude_categories=["Cs"])).map("x{}".format)))
def test_quoted_flags_arrive_as_written(flags):
    command = parse_command(shlex.join(["python", "-m", "algos.ppo_continuous", *flags]), ["--last"])
    assert (command.launcher, command.script, command.flags) == ([sys.executable], SCRIPT, [*flags, "--last"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("python missing.py", "no script at missing.py"),
        ("python -m no.such", "no module 'no.such'"),
        ("echo hello", "names no script"),
        ("python 'my fork.py", "Check its quotes"),
        ("A=1 python 'my fork.py'", "not run by a shell"),
        ("python 'my fork.py' --seed=3", "give the runner --start-seed"),
    ],
)
def test_bad_commands(text, message, fork):
    with pytest.raises(ToolError, match=message):
        parse_command(text, [])


def test_the_error_in_a_usage_box_is_read_whole():
    output = python(SCRIPT, "--num-minibatches=100000", "--num-envs=2", "--num-steps=3")[1]
    assert last_error(output).endswith("--num-minibatches must be at most --num-envs x --num-steps, 6, not 100000.")


def test_live_table_keeps_running_runs_in_view(fork):
    budget = {"total_timesteps": 200}
    runs = [plan.PlannedRun(parse_command(f"'{fork}'", []), Path("x"), "[red]Env", seed, budget) for seed in range(50)]
    statuses = [RunStatus(planned) for planned in runs]
    runs[40].dir.mkdir(parents=True)
    (runs[40].dir / "metrics.jsonl").write_text(
        '{"global_step": 10, "charts/episodic_return": 12.5}\n{"global_step": 50}\n{"global_st'
    )
    statuses[40].state = "running"
    statuses[40].refresh()
    console = Console(record=True)
    console.print(local.draw(statuses, height=10))
    lines = console.export_text().splitlines()
    assert lines[1].split() == ["[red]Env", "40", "running", "25%", "12.5"] and len(lines) <= 10


def test_an_edit_to_the_environment_is_another_experiment(fork, capsys):
    for reward, seeds in ((1, 1), (2, 2)):
        Path("env.py").write_text(f"REWARD = {reward}")
        output = call(capsys, "--env-ids", "env:A", f"--num-seeds={seeds}")[1]
    assert "2 runs, 2 to do" in output and len(run_dirs()) == 3 and len({d.parts[2] for d in run_dirs()}) == 2


def test_an_edit_to_the_environment_during_a_sweep_fails_the_runs_that_it_reaches(fork, capsys, monkeypatch):
    launch = local.Child
    Path("env.py").write_text("REWARD = 1")
    monkeypatch.setattr(local, "Child", lambda *args: Path("env.py").write_text("REWARD = 2") and launch(*args))
    status, output = call(capsys, "--env-ids", "env:A", "--num-seeds=1")
    assert status == 1 and "FAILED env:A seed 1: the environment was edited" in output


def test_the_source_of_init_from_is_part_of_the_experiment(monkeypatch):
    def planned(origin, **args):
        config = {"args": {"exp_name": "a", "env_id": "A", "seed": 1, **args}} | ({"origin": origin} if origin else {})
        monkeypatch.setattr(plan, "ask_script", lambda *_: {"A": plan.Answer(config, None)})
        return plan.make_plan([parse_command(f"'{SCRIPT}'", [])], ["A"], range(1), Path("out"), 1, [])[0]

    assert planned(None).dir == planned(None, init_from=None, keep_every=5, log_info=["x"]).dir
    first, replaced = (planned({"sha256": letter * 64}, init_from="source") for letter in "ab")
    assert len({planned(None).dir, first.dir, replaced.dir}) == 3

    stored = [FinishedRun(first.dir, run.config, "", 1, 1.0, None, None) for run in (first, replaced)]
    assert stored[0].experiment != stored[1].experiment
    monkeypatch.setattr(plan, "read_run", lambda _: stored[1])
    assert "the source of --init-from changed" in first.fault() and not replaced.fault()


def test_a_script_that_records_no_environment_keeps_its_folder_and_is_named(fork, capsys):
    [planned] = plan.make_plan([parse_command(f"'{fork}'", [])], ["env:A"], range(1), Path("out"), 1, [])
    identity = digest({"refuse": None, "total_timesteps": 10, "gain": 1.0}, source_digest(fork.read_bytes()))
    assert planned.experiment_dir.name.endswith(f"-{identity}")
    assert "my fork.py does not record the source of env:A" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["result.json", "metrics.jsonl"])
def test_a_damaged_run_is_a_failure_and_is_left_alone(name, fork, capsys):
    call(capsys, "--env-ids", "A", "--num-seeds=2")
    path = run_dirs()[0] / name
    path.write_text('{"global_st')
    status, output = call(capsys, "--env-ids", "A", "--num-seeds=2")
    assert status == 1 and f"FAILED A seed 1: {name} is " in output and f"delete {path.parent}" in output
    assert path.read_text() == '{"global_st'


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("orphan_dies", [False, True])
def test_after_the_runner_is_killed_a_rerun_waits_or_takes_over(orphan_dies, fork, capsys):
    words = ["--env-ids=Held", "--num-seeds=1"]
    runner = start("-m", "benchmark.run", *words, "--no-track", f"--command='{fork}'")
    wait_for(run_dirs, runner)
    [orphan] = psutil.Process(runner.pid).children()
    runner.kill()
    runner.wait()
    signals = []

    def release():
        if orphan_dies:
            orphan.kill()
        Path("go").touch()

    runs = plan.make_plan([parse_command(f"'{fork}'", [])], ["Held"], range(1, 2), Path("runs/benchmark"), 1, signals)
    threading.Timer(1, release).start()
    [status] = local.sweep(runs, divide(1, [], 1), lambda _: {}, signals)
    output = capsys.readouterr().out
    assert status.state == "finished" and "seed 1: waiting" in output and ("seed 1: running" in output) == orphan_dies
    assert runs[0].log.read_text() == "trained\n"


def test_a_refusal_that_quotes_an_array_is_read_whole():
    output = "warning: old\nerror: it has Box([[0 1]\n [2 3]], 9) and Discrete(2): use ppo_discrete.py.\n"
    assert last_error(output) == "it has Box([[0 1] [2 3]], 9) and Discrete(2): use ppo_discrete.py."


@pytest.mark.parametrize(
    ("refusals", "shown"),
    [
        (["use c.py", "use c.py", "too large"], "too large"),
        (["use b.py", "too large", "use b.py"], "too large"),
        (["no script takes those", "nor this", "nor that"], "no script takes those"),
    ],
)
def test_the_refusal_shown_is_that_of_the_script_that_the_others_name(refusals, shown, monkeypatch):
    commands = [Command([], Path(name), b"", []) for name in ("a.py", "b.py", "c.py")]
    answers = iter(refusals)
    monkeypatch.setattr(plan, "ask_script", lambda *_: {"E": plan.Answer({}, next(answers))})
    with pytest.raises(ToolError, match=f"E: {shown}$"):
        plan.assign_commands(commands, ["E"], 1, [])
