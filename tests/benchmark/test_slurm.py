"""--launcher slurm. The tests marked `cluster` need a real Slurm: run them through .ci/with-slurm."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import SUPPORT, checkpoint, python, result, rows, toy_flags, wait_for
from hypothesis import given, strategies as st

from benchmark.common.cli import ToolError
from benchmark.run import __main__ as run, flags, slurm


def real_slurm(test):
    """These tests share one queue, so they take turns."""
    needs = pytest.mark.skipif(not os.environ.get("BRISKRL_TEST_SLURM"), reason="needs .ci/with-slurm")
    return pytest.mark.cluster(pytest.mark.xdist_group("slurm")(needs(test)))


@given(st.integers(0, 30), st.integers(0, 23), st.integers(1, 59))
def test_every_way_to_write_a_time_agrees(days, hours, whole):
    total = 1440 * days + 60 * hours + whole
    forms = [
        f"{total}",
        f"{total}m",
        f"{total / 60:.4f}h",
        f"{days}-{hours}:{whole:02}:00",
        f"{total // 60}:{whole:02}:00",
    ]
    assert [flags.minutes(form) for form in forms] == [total] * 5


def test_sizes():
    assert [flags.megabytes(text) for text in ("500M", "4G", "4gb", "1.5Gi", "1 TiB")] == [
        500,
        4096,
        4096,
        1536,
        2**20,
    ]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(flags.minutes, text) for text in ("1:30", "0", "-5", "soon", "")]
    + [(flags.megabytes, text) for text in ("4", "0G", "4K", "-1G")]
    + [(flags.sbatch_option, "comment=a\nb"), (flags.word, "a\nb")],
)
def test_unclear_resources_are_refused(parse, text):
    with pytest.raises(ValueError, match="must be"):
        parse(text)


def test_a_flag_of_another_launcher_is_refused():
    with pytest.raises(ToolError, match=r"--partition does nothing here. Remove it, or add --launcher slurm"):
        run.main(["--env-ids", "Hopper-v4", "--partition", "gpu"])


def test_a_machine_without_slurm_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ToolError, match="no sbatch here"):
        run.main(["--env-ids", "Hopper-v4", "--launcher", "slurm"])


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """sbatch keeps what it is given and answers with the next number, and squeue prints the file `queue`."""
    programs = dict(
        sbatch='cp "$1" job.sh; echo >> count; echo "Submitted batch job $(wc -l < count)"', squeue="cat queue", srun=""
    )
    for name, body in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    Path("queue").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    shutil.copy(SUPPORT / "contract_script.py", "fork.py")
    return ["--launcher", "slurm", "--command", "python fork.py", "--no-track", "--env-ids", "A"]


def sbatch_options():
    return {line.removeprefix("#SBATCH --") for line in Path("job.sh").read_text().splitlines()}


def test_resources_reach_sbatch(mock_slurm):
    wishes = "--cpus 3 --memory 1.5G --gpus 2 --time 2h --partition big --workers 2 --sbatch account=lab"
    run.main([*mock_slurm, *wishes.split()])
    expected = "cpus-per-task=3 mem=1536M gpus-per-node=2 time=120 partition=big array=0-2%2 account=lab requeue"
    assert {*expected.split()} <= sbatch_options()
    run.main([*mock_slurm, "--gpus", "0"])
    assert not any(option.startswith("gpu") for option in sbatch_options())


def test_only_what_is_missing_is_submitted(mock_slurm, capsys):
    run.main([*mock_slurm, "--dry-run"])
    assert not Path("runs").exists() and not Path("count").exists()
    run.main(mock_slurm)
    first, _, third = submitted = sorted(Path("runs").glob("*/*/A/seed-*"))
    assert python("fork.py", "--env-id=A", f"--run-dir={first}")[0] == 0
    Path("queue").write_text("1_1 RUNNING\n7 PENDING\n")
    (third / "output.log").write_text("error: out of luck\n")
    capsys.readouterr()
    run.main([*mock_slurm, "--num-seeds", "4"])
    output = capsys.readouterr().out
    assert [line.split("|")[3].strip() for line in output.splitlines() if line.startswith("| A")][:4] == [
        *("finished", "running", "submitted", "submitted")
    ]
    assert "Job 1_2 (A seed 3) ended unfinished: out of luck" in output
    assert [json.loads((run_dir / slurm.RECORD).read_text())["job_id"] for run_dir in submitted] == [
        "1_0",
        "1_1",
        "2_0",
    ]

    Path("queue").unlink()
    with pytest.raises(ToolError, match=r"squeue failed .* nothing was submitted"):
        run.main(mock_slurm)


def test_srun_gets_the_cores_of_the_allocation(mock_slurm):
    run.main([*mock_slurm, "--cpus=3"])
    Path("srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK"\n')
    job = subprocess.run(["bash", "job.sh"], env=os.environ | {"SLURM_CPUS_PER_TASK": "3"}, capture_output=True)
    assert job.stdout == b"3\n"


def test_a_damaged_result_fails_the_command(mock_slurm, capsys):
    run.main(mock_slurm)
    (min(Path("runs").glob("*/*/A/seed-*")) / "result.json").write_text("{")
    assert run.main(mock_slurm) == 1 and "FAILED A seed 1: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("steps", "memory", "warns"), [(10**6, "4G", True), (10**6, "8G", False), (10**5, "4G", False)]
)
def test_a_replay_buffer_that_outgrows_the_memory_gets_a_warning(steps, memory, warns, mock_slurm, capsys):
    atari = f"config.update(atari_protocol=dict(img_height=84, img_width=84), args=dict(buffer_size={steps}))\n"
    Path("fork.py").write_text(Path("fork.py").read_text().replace('(run / "config', atari + '(run / "config'))
    run.main([*mock_slurm, "--dry-run", "--memory", memory])
    warning = capsys.readouterr().err
    assert ("6.9G" in warning and "--memory 8G" in warning) if warns else not warning


# It saves on SIGTERM, and may hear SIGUSR2 in spite of the block. A trial start ends at once.
SAVER = """
import pathlib, signal, sys, time
if "--compile=False" in sys.argv:
    sys.exit()
def save(number, _):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.3)
    pathlib.Path("saved").touch()
    sys.exit(128 + number)
signal.signal(signal.SIGTERM, save)
if "hears" in sys.argv:
    signal.signal(signal.SIGUSR2, save)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
pathlib.Path("ready").touch()
time.sleep(60)
"""


@pytest.mark.parametrize(("kind", "task_is_told"), [("deaf", True), ("hears", True), ("hears", False)])
def test_the_time_limit_saves_and_requeues_whoever_gets_the_signal(kind, task_is_told, mock_slurm):
    """submitit's own process runs the task, as on a node."""
    Path("scontrol").write_text('#!/bin/sh\ntest -e saved && echo "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)
    Path("fork.py").write_text(SAVER)
    run.main([*mock_slurm, "--num-seeds=1", "--out-dir=.", "--", kind])
    number = "1"
    variables = os.environ | {"SLURM_JOB_ID": number, "SUBMITIT_EXECUTOR": "slurm"}
    node = subprocess.Popen([sys.executable, "-m", "submitit.core._submit", "slurm"], env=variables)
    wait_for(Path("ready").exists, node)
    for process in psutil.Process(node.pid).children() + ([node] if task_is_told else []):
        process.send_signal(signal.SIGUSR2)
    node.wait(20)
    assert Path("requeued").read_text() == f"requeue {number}\n"
    assert pickle.loads(Path(f"slurm/{number}_submitted.pkl").read_bytes()).function.save_seconds == 80


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, [path.read_text() for path in Path().rglob("*.out")]
        time.sleep(0.5)


def launch(*words, steps):
    flags = toy_flags(env_id=None, run_dir=None, num_threads=None, env_kwargs={"delay": 0.005}, total_timesteps=steps)
    common = ["--launcher=slurm", "--cpus=1", "--memory=1G", "--no-track", "--out-dir=my runs; $HOME"]
    status, output = python("-m", "benchmark.run", "--env-ids", "toy_envs:ns/Toy-v0", *common, *words, "--", *flags)
    assert status == 0, output
    return output


def run_dirs():
    return sorted(path.parent for path in Path().rglob(slurm.RECORD))


def assert_resumed_whole(run_dir, steps):
    assert [row["global_step"] for row in rows(run_dir)] == [*range(64, steps + 1, 64)]
    assert re.search(r"steps [1-9][\d,]* to", (run_dir / "output.log").read_text())
    assert result(run_dir)["train_return"] == 5


@real_slurm
def test_a_requeued_run_saves_and_resumes():
    assert launch("--num-seeds=2", "--workers=1", steps=3840).count("| submitted") == 2
    first, second = run_dirs()
    eventually(lambda: (first / "metrics.jsonl").exists() and (first / "metrics.jsonl").stat().st_size > 2000)
    number = json.loads((first / slurm.RECORD).read_text())["job_id"]
    assert sorted(slurm.queued_jobs().values()) == ["pending", "running"]  # the cap holds, with a core to spare
    subprocess.run(["scontrol", "requeue", number], check=True)
    eventually((first / "checkpoint.pt").exists, 20)  # the periodic one would take a minute
    assert 0 < checkpoint(first)["progress"]["global_step"] < 3840
    assert "| submitted" not in launch("--num-seeds=2", "--workers=1", steps=3840)

    eventually(lambda: not slurm.queued_jobs())
    assert_resumed_whole(first, 3840)
    assert json.loads((first / slurm.RECORD).read_text())["job_id"] == number and result(second)["global_step"] == 3840
    output = launch("--num-seeds=3", steps=3840)
    assert (output.count("| finished"), output.count("| submitted")) == (2, 1)
    subprocess.run(["scancel", *slurm.queued_jobs()], check=True)
    eventually(lambda: not slurm.queued_jobs())


@real_slurm
def test_a_preempted_run_saves_and_resumes():
    launch("--num-seeds=1", steps=3840)
    [run_dir] = run_dirs()
    eventually(lambda: (run_dir / "metrics.jsonl").exists() and (run_dir / "metrics.jsonl").stat().st_size > 2000)
    subprocess.run(["sbatch", "--partition=urgent", "--cpus-per-task=2", "--mem=1G", "--wrap=true"], check=True)
    eventually(lambda: not slurm.queued_jobs())
    assert_resumed_whole(run_dir, 3840)


@real_slurm
def test_a_run_outlives_its_time_limit():
    """The steps alone take 128 seconds."""
    launch("--num-seeds=1", "--time=2", steps=25_600)
    eventually(lambda: not slurm.queued_jobs(), 400)
    assert_resumed_whole(*run_dirs(), 25_600)
    assert "Requeued job" in "".join(path.read_text() for path in Path().rglob("*.out"))


@real_slurm
def test_a_refusal_by_slurm_is_passed_on():
    words = ["--env-ids", "toy_envs:Steps-v0", "--launcher=slurm", "--partition=nowhere"]
    status, output = python("-m", "benchmark.run", *words)
    assert status == 2 and "Slurm refused" in output and "nowhere" in output and not run_dirs()
