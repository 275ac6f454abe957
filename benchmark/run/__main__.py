"""The command line of benchmark.run."""

import math
import shlex
import sys

from benchmark.common.cli import FAILED, parse_flags_and_rest, run_tool
from benchmark.common.commands import candidate_commands
from benchmark.common.locks import in_use
from benchmark.common.machine import count_cores
from benchmark.common.processes import caught_signals, signal_status
from benchmark.report.score_tables import score_table
from benchmark.report.scores import collect_scores
from benchmark.run import kubernetes, slurm
from benchmark.run.flags import Flags
from benchmark.run.plan import PlannedRun, make_plan
from benchmark.run.sweep import RunStatus, sweep
from benchmark.run.tracking import git_commit, settle_tracking, wandb_variables
from benchmark.run.workers import Workers

SCRIPT_MEGABYTES = 1024  # roughly what a run needs besides its replay buffer


def warn_of_replay_memory(runs: list[PlannedRun], megabytes: int) -> None:
    """The script checks its memory only where it runs, which may be hours from now."""

    def replay_megabytes(run: PlannedRun) -> float:
        """A replay buffer of Atari frames keeps one frame a step, and 5% more."""
        frame = run.config.get("atari_protocol") or {}
        return 1.05 * run.args.get("buffer_size", 0) * frame.get("img_height", 0) * frame.get("img_width", 0) / 2**20

    if (replay := max(map(replay_megabytes, runs))) and replay + SCRIPT_MEGABYTES > megabytes:
        print(
            f"warning: the replay buffer needs {replay / 1024:.1f}G, and a run gets {megabytes / 1024:.1f}G in all. "
            f"Pass --memory {math.ceil((replay + SCRIPT_MEGABYTES) / 1024)}G, or lower --buffer-size.",
            file=sys.stderr,
        )


def summarise(statuses: list[RunStatus], args: Flags, advice: str) -> int:
    """Print the failures and the scores, and return the exit status."""
    scores, notes = collect_scores([status.run.dir for status in statuses if status.state == "finished"])
    for status in statuses:
        if status.state == "failed":
            notes.append(f"FAILED {status.run.name}: {status.error} ({status.run.log})")
        elif status.state == "waiting":
            notes.append(f"{status.run.name} is still training, in a process that an earlier command started.")
    if any(status.state != "finished" for status in statuses):
        notes.append(advice)
    if scores:
        notes.append(f"For curves and statistics: python -m benchmark.report {shlex.quote(str(args.out_dir))}")
        notes.append("\n" + score_table(scores).markdown())
    print("", *notes, sep="\n", flush=True)
    return FAILED if any(status.state == "failed" for status in statuses) else 0


def next_action(run: PlannedRun) -> str:
    if run.finished:
        return "fail" if run.fault() else "skip"
    if in_use(run.dir):
        return "wait"
    return "resume" if (run.dir / "checkpoint.pt").exists() else "start"


def run_here(runs: list[PlannedRun], args: Flags) -> int:
    cores, to_do = count_cores(), sum(not run.finished for run in runs)
    with caught_signals() as signals:
        workers = Workers(max(1, min(args.workers or cores, to_do)), signals)
        at_once = f"{len(workers.slots)} at a time on {cores} cores"
        print(f"{len(runs)} runs, {to_do} to do | {at_once} | under {args.out_dir}", flush=True)
        if args.dry_run:
            for run in runs:
                print(f"{next_action(run):6} {shlex.join(run.words(workers.slots[-1].threads))}")
            return 0
        statuses = sweep(runs, workers)
    status = summarise(statuses, args, "The same command resumes what is unfinished.")
    return signal_status(signals[0]) if signals else status


def main(argv: list[str]) -> int:
    args, script_flags = parse_flags_and_rest(Flags, argv, "run")
    commands = candidate_commands(args.command, script_flags)
    if args.launcher == "slurm":
        slurm.require_slurm()
    elif args.launcher == "kubernetes":
        kubernetes.check_flags(args)
    seeds = range(args.start_seed, args.start_seed + args.num_seeds)
    with caught_signals() as signals:
        runs = make_plan(commands, args.env_ids, seeds, args.out_dir, args.workers or count_cores(), signals)
    if args.launcher != "local":
        warn_of_replay_memory(runs, args.memory)
    print(settle_tracking(args, commands))
    commit = git_commit(commands[0].script)
    for run in runs:  # this machine's import path is of no use to a pod
        run.variables = ({} if args.launcher == "kubernetes" else run.variables) | wandb_variables(run, commit)

    if args.launcher == "kubernetes":
        kubernetes.launch(runs, args)
        return 0
    if not args.dry_run:
        for folder, command in {run.experiment_dir: run.command for run in runs if not run.finished}.items():
            command.freeze(folder)
    if args.launcher == "slurm":
        advice = "The same command shows the state again, and submits only what is missing."
        return summarise(slurm.launch(runs, args), args, advice)
    return run_here(runs, args)


if __name__ == "__main__":
    run_tool(main)
