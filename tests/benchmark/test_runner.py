"""benchmark.run, with real child processes."""

import json
import re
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
from hypothesis import given, strategies as st
from rich.console import Console

from benchmark.common.cli import ToolError
from benchmark.common.commands import parse_command
from benchmark.common.machine import divide
from benchmark.common.processes import last_error
from benchmark.report import __main__ as report
from benchmark.run import __main__ as run, plan, sweep, workers
from benchmark.run.tracking import git_commit

TINY = toy_flags(env_id=None, run_dir=None, num_threads=None)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(workers, "POLL_SECONDS", 0.02)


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


@pytest.mark.slow
def test_default_command_trains_and_logs_each_run_to_wandb():
    status, output = python("-m", "benchmark.run", "--env-ids", "toy_envs:ns/Toy-v0", "--num-seeds", 2, "--", *TINY)
    assert status == 0 and "Logging to W&B" in output, output
    assert [(config(d)["args"]["seed"], result(d)["train_return"]) for d in run_dirs()] == [(1, 5), (2, 5)]
    assert "| toy_envs:ns/Toy-v0 | ppo_continuous | 2 | 256 | 5.000 ± 0.000 |" in " ".join(output.split())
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
        first, second = re.findall(r"steps ([\d,]+) to 2,560", (run_dir / "output.log").read_text())
        assert first == "0" != second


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
    launch = workers.Child
    monkeypatch.setattr(workers, "Child", lambda *args: fork.write_text("raise SystemExit(9)") and launch(*args))
    assert call(capsys, "--env-ids", "A", "--num-seeds", "2", "--workers", "1")[0] == 0
    assert [result(d)["train_return"] for d in run_dirs()] == [1, 2]


def test_a_failed_run_spares_the_others(fork, capsys):
    status, output = call(capsys, "--env-ids", "Crash", "Silent", "Early", "A", "--num-seeds", "1")
    assert status == 1
    assert "FAILED Crash seed 1: ZeroDivisionError: division by zero" in output
    assert "FAILED Silent seed 1: it exited without writing result.json" in output
    assert "FAILED Early seed 1: RuntimeError: no licence" in output
    assert [path.parts[-3] for path in Path("runs").rglob("result.json")] == ["A"]


@pytest.mark.slow
def test_a_wrong_id_starts_nothing():
    with pytest.raises(ToolError, match=r"Hoper-v4: .*Hopper-v4"):
        run.main(["--env-ids", "Pendulum-v1", "Hoper-v4", "--command", f"python '{SCRIPT}'"])
    assert not Path("runs").exists()


@pytest.mark.long
def test_the_default_script_fits_the_action_space(capsys):
    env_ids = ["CartPole-v1", "Pendulum-v1", "benchmark.example_envs:CameraReach-v0"]
    run.main(["--env-ids", *env_ids, "--num-seeds=1", "--dry-run", "--no-track"])
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("start ")]
    assert [Path(words[2]).stem for words in lines] == ["ppo_discrete", "ppo_continuous", "ppo_multimodal"]


@pytest.mark.parametrize(
    ("refusals", "outcome"),
    [
        (["use c.py", "use c.py", None], "c.py"),
        (["use b.py", None, None], "b.py"),
        (["use c.py", "use c.py", "too large"], "A: too large"),
        (["use b.py", "too large", "use b.py"], "A: too large"),
        (["no script takes those", "nor this", "nor that"], "A: no script takes those"),
    ],
)
def test_the_first_script_that_does_not_refuse_trains_or_the_one_that_fits_explains(
    refusals, outcome, fork, monkeypatch
):
    scripts = [Path(f"{name}.py") for name in "abc"]
    for script, refusal in zip(scripts, refusals):
        script.write_text(f"print('error: {refusal}'); exit(2)" if refusal else fork.read_text())
    monkeypatch.setattr("benchmark.common.commands.PPO_SCRIPTS", scripts)
    words = ["--env-ids=A", "--num-seeds=1", "--no-track"]
    if None in refusals:
        assert run.main(words) == 0 and [path.name for path in Path("runs").glob("*/*/*.py")] == [outcome]
    else:
        with pytest.raises(ToolError, match=f"{outcome}$"):
            run.main(words)
        assert not Path("runs").exists()


def test_dry_run_prints_the_plan_and_writes_nothing(fork, capsys):
    status, output = call(capsys, "--env-ids", "A", "B", "--start-seed", "5", "--num-seeds", "2", "--dry-run")
    planned = [shlex.split(line)[-3:-1] for line in output.splitlines() if line.startswith("start ")]
    assert status == 0 and planned == [[f"--env-id={e}", f"--seed={s}"] for s in (5, 6) for e in "AB"]
    assert not Path("runs").exists()


def test_text_never_meets_a_shell_and_the_machine_is_divided(fork, capsys, monkeypatch):
    monkeypatch.setattr(workers, "count_cores", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    name = "../$(touch hacked); [red]x"
    call(capsys, "--env-ids", "a/b", "a:b", "--num-seeds", "1", "--workers=2", "--", "--exp-name", name)
    configs = [config(d) for d in run_dirs()]
    assert [(c["args"]["exp_name"], c["args"]["num_threads"]) for c in configs] == [(name, 1)] * 2
    assert {c["gpus"] for c in configs} == {"3", "5"} and not Path("hacked").exists()


@pytest.mark.slow
def test_without_wandb_set_up_logs_stay_local(fork, tmp_path):
    env = dict(WANDB_MODE=None, WANDB_API_KEY=None, NETRC=str(tmp_path / "none"), WANDB_BASE_URL="http://127.0.0.1:9")
    output = python("-m", "benchmark.run", "--env-ids=A", "--num-seeds=1", f"--command='{fork}'", env=env)[1]
    assert output.count("Logs stay local") == 1 and config(*run_dirs())["args"]["track"] == "False"


def test_the_base_install_is_enough_for_all_but_the_report(fork):
    """In this process, importing any of the extras fails."""
    program = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "matplotlib", "optuna", "submitit", "stable_baselines3", "rl_games"]))
from benchmark.report import __main__ as report
from benchmark.run import __main__ as run
import benchmark.speed.__main__, benchmark.tune.__main__, benchmark.sync
assert "torch" not in sys.modules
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


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("╭─ Error ─╮\n│ --x must │\n│ be 1 │\n│ ──────── │\n│ See --help │\n╰─────────╯\n", "--x must be 1"),
        ("warning: old\nerror: it has Box([[0 1]\n [2 3]], 9): use b.py.\n", "it has Box([[0 1] [2 3]], 9): use b.py."),
        ("Traceback:\n  line 1\nos.BadError: no\nwandb: done\n", "os.BadError: no"),
    ],
)
def test_an_error_is_read_whole(output, error):
    assert last_error(output) == error


def test_live_table_keeps_running_runs_in_view(fork):
    budget = {"args": {"total_timesteps": 200}}
    runs = [plan.PlannedRun(parse_command(f"'{fork}'", []), Path("x"), "[red]Env", seed, budget) for seed in range(50)]
    statuses = [sweep.RunStatus(planned) for planned in runs]
    runs[40].dir.mkdir(parents=True)
    (runs[40].dir / "metrics.jsonl").write_text(
        '{"global_step": 10, "charts/episodic_return": 12.5}\n{"global_step": 50}\n{"global_st'
    )
    statuses[40].state = "running"
    statuses[40].refresh()
    console = Console(record=True)
    console.print(sweep.draw(statuses, height=10))
    lines = console.export_text().splitlines()
    assert lines[1].split() == ["[red]Env", "40", "running", "25%", "12.5"] and len(lines) <= 10


def test_an_edit_to_the_environment_is_another_experiment(fork, capsys):
    for reward, seeds in ((1, 1), (2, 2)):
        Path("env.py").write_text(f"REWARD = {reward}")
        output = call(capsys, "--env-ids", "env:A", f"--num-seeds={seeds}")[1]
    assert "2 runs, 2 to do" in output and len(run_dirs()) == 3 and len({d.parts[2] for d in run_dirs()}) == 2


def test_an_edit_to_the_environment_during_a_sweep_fails_the_runs_that_it_reaches(fork, capsys, monkeypatch):
    launch = workers.Child
    Path("env.py").write_text("REWARD = 1")
    monkeypatch.setattr(workers, "Child", lambda *args: Path("env.py").write_text("REWARD = 2") and launch(*args))
    status, output = call(capsys, "--env-ids", "env:A", "--num-seeds=1")
    assert status == 1 and "FAILED env:A seed 1: the environment was edited" in output


@pytest.mark.slow
def test_an_edit_to_the_module_that_make_names_is_another_experiment(capsys, monkeypatch):
    pytest.importorskip("mpe2")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    script = f"python '{SCRIPT.with_name('ppo_discrete.py')}'"
    words = ["--env-ids=benchmark.adapters:PettingZoo-v0", "--num-seeds=1", "--no-track", "--dry-run"]
    plans = []
    for cycles in (5, 6):
        make = f"lambda: simple_v3.parallel_env(max_cycles={cycles})"
        Path("mine.py").write_text(f"from mpe2 import simple_v3\nmake = {make}\n")
        run.main([*words, "--command", script, "--", '--env-kwargs={"make": "mine:make"}'])
        plans.append(capsys.readouterr().out.rpartition("--run-dir=")[2])
    assert plans[0] != plans[1]


def test_the_source_of_init_from_is_part_of_the_experiment(fork, capsys, monkeypatch):
    fork.write_text(fork.read_text().replace('"gpus":', '"origin": {"sha256": Path("weights").read_text()}, "gpus":'))
    for content in "ab":
        Path("weights").write_text(content)
        assert "1 runs, 1 to do" in call(capsys, "--env-ids=A", "--num-seeds=1")[1]
    report.main(["runs"])
    assert len({line.split(",")[1] for line in Path("runs/seeds.csv").read_text().splitlines()[1:]}) == 2

    launch = workers.Child
    monkeypatch.setattr(workers, "Child", lambda *args: Path("weights").write_text("c") and launch(*args))
    status, output = call(capsys, "--env-ids=A", "--num-seeds=2")
    assert status == 1 and "FAILED A seed 2: the source of --init-from changed" in output


def test_what_a_script_derives_from_each_task_does_not_split_the_experiment(fork, capsys):
    output = call(capsys, "--env-ids", "Long10", "Long100", "--num-seeds=1")[1]
    assert [config(d)["args"]["gamma"] for d in run_dirs()] == [0.9, 0.99]
    assert len({d.parts[2] for d in run_dirs()}) == 1 and "gamma" not in output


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
def test_after_the_runner_is_killed_a_rerun_waits_or_takes_over(orphan_dies, fork, capsys, monkeypatch):
    words = ["--env-ids=Held", "--num-seeds=1"]
    runner = start("-m", "benchmark.run", *words, "--no-track", f"--command='{fork}'")
    wait_for(run_dirs, runner)
    [orphan] = psutil.Process(runner.pid).children()
    runner.kill()
    runner.wait()

    def release():
        if orphan_dies and not Path("go").exists():
            orphan.kill()
        Path("go").touch()

    in_use = workers.in_use
    monkeypatch.setattr(
        workers, "in_use", lambda run_dir: in_use(run_dir) and not threading.Timer(0.1, release).start()
    )
    status, output = call(capsys, *words)
    assert status == 0 and "seed 1: waiting" in output and ("seed 1: running" in output) == orphan_dies
    assert (run_dirs()[0] / "output.log").read_text() == "trained\n"
