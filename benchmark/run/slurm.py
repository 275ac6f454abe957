"""Sending runs to Slurm as a job array, through submitit, and reading their state."""

import contextlib
import getpass
import json
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmark.common.cli import ToolError, require
from benchmark.common.locks import locked
from benchmark.common.processes import (
    GRACE_SECONDS,
    Child,
    caught_signals,
    last_error,
    logged_error,
    python_path,
    signal_status,
    stop_all,
)
from benchmark.common.scripts import ALGOS
from benchmark.common.tables import Table
from benchmark.run.flags import Flags
from benchmark.run.plan import PlannedRun
from benchmark.run.sweep import COLUMNS, RunStatus

RECORD = "slurm.json"  # in a run's directory: the job that was last submitted for it
MAX_TIMEOUTS = 100  # after which a run is no longer requeued
MAX_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
WARNING_SECONDS = 90  # before the time limit, for the run to save; at most a quarter of the limit
REQUEUE_SECONDS = 10  # of those, for the request to requeue


@contextlib.contextmanager
def time_limit_signal(how: int) -> Iterator[None]:
    """Block or unblock SIGUSR2, by which Slurm warns of the time limit. One that comes while it is blocked waits."""
    previous = signal.pthread_sigmask(how, [signal.SIGUSR2])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@dataclass
class Task:
    """What a node executes for one run. Queued jobs hold it as a pickle, so its module, name and fields must stay."""

    words: list[str]
    log: Path
    variables: dict[str, str]
    save_seconds: float  # how long the script may take to save
    child: Child | None = None

    def __call__(self) -> None:
        # Slurm may send its warning to every descendant, and it would kill a launcher or a worker.
        # They all inherit the block. So only this process hears it, and `checkpoint` then has the script save.
        with caught_signals() as signals, time_limit_signal(signal.SIG_BLOCK):
            self.child = Child(self.words, self.log, self.variables)
            while self.child.process.poll() is None and not signals:
                with time_limit_signal(signal.SIG_UNBLOCK):
                    time.sleep(0.2)
            stop_all([self.child], self.save_seconds)
            # SIGTERM may begin a preemption's grace time, and Slurm requeues only a job that it has to kill.
            while signals and self.child.process.returncode:
                with time_limit_signal(signal.SIG_UNBLOCK):
                    time.sleep(1)
        if self.child.process.returncode in (signal_status(signal.SIGUSR2), -signal.SIGUSR2):
            signal.raise_signal(signal.SIGUSR2)  # a launcher lifted the block, and the script heard the warning first
        if self.child.process.returncode:
            raise RuntimeError(self.child.error())

    def checkpoint(self) -> Any:
        """submitit calls this shortly before the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.child:
            stop_all([self.child], self.save_seconds)
        return DelayedSubmission(replace(self, child=None))


def require_slurm() -> None:
    require("--launcher slurm", "submitit")
    if missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
        raise ToolError(f"there is no {missing[0]} here. Run this on the cluster's login node.")


def queued_jobs() -> dict[str, str]:
    """The state of each job that Slurm still holds. Unlike sacct, squeue needs no accounting database."""
    words = ["squeue", "--noheader", "--array", "--all", f"--user={getpass.getuser()}", "--format=%i %T"]
    answer = subprocess.run(words, capture_output=True, text=True)
    if answer.returncode:
        raise ToolError(f"squeue failed ({last_error(answer.stderr)}), so nothing was submitted. Try again.")
    return {job_id: state.lower() for job_id, state in map(str.split, answer.stdout.splitlines())}


def job_id(run: PlannedRun) -> str:
    """Empty for a run that was never submitted."""
    try:
        return str(json.loads((run.dir / RECORD).read_bytes())["job_id"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def why_it_ended(run: PlannedRun) -> str:
    """For a run that was submitted, is no longer queued, and has not finished."""
    if not run.log.exists():
        return "it never started"
    return logged_error(run.log) or "it left no output"


def submit(runs: list[PlannedRun], folder: Path, args: Flags) -> list[str]:
    import submitit

    warning_seconds = min(WARNING_SECONDS, args.time * 60 // 4)
    save_seconds = max(GRACE_SECONDS, warning_seconds - REQUEUE_SECONDS)
    import_path = python_path(ALGOS.parent)["PYTHONPATH"]  # the node imports Task
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="briskrl",
        cpus_per_task=args.cpus,
        mem=f"{args.memory}M",
        gpus_per_node=args.gpus or None,
        time=args.time,
        partition=args.partition,
        array_parallelism=args.workers or len(runs),
        signal_delay_s=warning_seconds,
        stderr_to_stdout=True,
        wckey=None,
        setup=[
            f"export PYTHONPATH={shlex.quote(import_path)}",
            # From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and binds the run to one core.
            'export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
        ],
        additional_parameters={"requeue": True, **dict(args.sbatch)},
    )
    threads = {"OMP_NUM_THREADS": str(args.cpus)}
    tasks = [Task(run.words(args.cpus), run.log, run.variables | threads, save_seconds) for run in runs]
    try:
        jobs = executor.submit_array(tasks)
    except submitit.core.utils.FailedJobError as error:
        raise ToolError(f"Slurm refused the job. Check the cluster flags. {str(error).strip()}") from error
    return [job.job_id for job in jobs]


def launch(runs: list[PlannedRun], args: Flags) -> list[RunStatus]:
    """Submit the runs that are neither finished nor queued, and print the state of all."""
    folder = (args.out_dir / "slurm").absolute()
    if "%" in str(folder):
        raise ToolError(f"Slurm would read the % in {folder} as a pattern. Pass another --out-dir.")
    if not args.dry_run:
        folder.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext() if args.dry_run else locked(folder / ".lock", wait=True):
        queue = queued_jobs()  # first: a job that ends in between then shows as finished, not as missing
        statuses = [RunStatus(run, queue.get(job_id(run), "missing")) for run in runs]
        missing = [status for status in statuses if status.state == "missing"]
        notes = []
        for status in missing:
            if number := job_id(status.run):
                notes.append(f"Job {number} ({status.run.name}) ended unfinished: {why_it_ended(status.run)}")
        if len(missing) > MAX_ARRAY:
            notes.append(f"An array holds {MAX_ARRAY} runs. The same command submits the rest.")
        if missing and not args.dry_run:
            for status, number in zip(missing, submit([each.run for each in missing[:MAX_ARRAY]], folder, args)):
                status.state = "submitted"
                status.run.dir.mkdir(parents=True, exist_ok=True)
                (status.run.dir / RECORD).write_text(json.dumps({"job_id": number}))
    table = Table([*COLUMNS, "job"], [[*status.row(), job_id(status.run)] for status in statuses])
    print("\n" + table.markdown(), *notes, sep="\n")
    return statuses
