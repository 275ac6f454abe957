"""Run seeds x environments. The same call again skips finished runs and resumes interrupted ones.

  python -m benchmark.run --env-ids HalfCheetah-v4 Hopper-v4 --num-seeds 3
  python -m benchmark.run --env-ids Hopper-v4 --command "python my_fork.py" -- --total-timesteps 3e5
  python -m benchmark.run --env-ids Hopper-v4 --launcher slurm --cpus 4 --time 2h

Arguments after -- go to every run.
"""

import argparse
import shlex
import sys
from pathlib import Path

from benchmark.common.cli import (
    FAILED,
    MAX_SEED,
    MAX_SEEDS,
    MAX_WORKERS,
    add_switch,
    between,
    make_parser,
    parse_with_script_flags,
    run_tool,
)
from benchmark.common.commands import candidate_commands
from benchmark.common.locks import in_use
from benchmark.common.machine import count_cores, divide, list_gpus
from benchmark.common.processes import caught_signals, signal_status
from benchmark.report.score_tables import score_table
from benchmark.report.scores import collect_scores
from benchmark.run import kubernetes, local, slurm
from benchmark.run.plan import PlannedRun, Variables, make_plan
from benchmark.run.resources import add_cluster_flags, memory_warnings, read_resources
from benchmark.run.status import RunStatus
from benchmark.run.tracking import git_commit, settle_tracking, wandb_is_set_up, wandb_variables


def parse_args(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser("run", __doc__)
    add = parser.add_argument
    add("--env-ids", nargs="+", required=True, metavar="ID", help="the environments")
    add("--command", help="the script and its flags (default: the PPO script that fits each environment)")
    add("--num-seeds", type=between(1, MAX_SEEDS), default=3, help="seeds per environment (default: 3)")
    add("--start-seed", type=between(0, MAX_SEED), default=1, help="the first seed (default: 1)")
    add("--workers", type=between(1, MAX_SEEDS), help="runs at a time (default: one per core, or all on a cluster)")
    add("--out-dir", type=Path, default=Path("runs/benchmark"), help="where the runs go (default: runs/benchmark)")
    add_switch(parser, "track", None, "log to W&B (default: if there is a login, or WANDB_MODE=offline)")
    add_switch(parser, "dry-run", False, "check and print the plan, and train nothing")
    add_cluster_flags(parser)
    args, script_flags = parse_with_script_flags(parser, argv)
    if args.launcher == "local" and (args.workers or 0) > MAX_WORKERS:
        parser.error(f"--workers must be at most {MAX_WORKERS:,} on one machine, not {args.workers}.")
    return args, script_flags


def summarise(statuses: list[RunStatus], out_dir: Path, advice: str) -> None:
    scores, notes = collect_scores([status.run.dir for status in statuses if status.state == "finished"])
    for status in statuses:
        if status.state == "failed":
            notes.append(f"FAILED {status.run.name}: {status.error} ({status.run.log})")
        elif status.state == "waiting":
            notes.append(f"{status.run.name} is still training, in a process that an earlier command started.")
    if any(status.state != "finished" for status in statuses):
        notes.append(advice)
    if scores:
        notes.append(f"For curves and statistics: python -m benchmark.report {shlex.quote(str(out_dir))}")
    print("", *notes, sep="\n")
    if scores:
        print("\n" + score_table(scores).markdown())


def exit_status(statuses: list[RunStatus]) -> int:
    return FAILED if any(status.state == "failed" for status in statuses) else 0


def next_action(run: PlannedRun) -> str:
    if run.finished:
        return "fail" if run.fault() else "skip"
    if in_use(run.dir):
        return "wait"
    return "resume" if (run.dir / "checkpoint.pt").exists() else "start"


def run_here(runs: list[PlannedRun], args: argparse.Namespace, variables: Variables) -> int:
    cores = count_cores()
    unfinished = sum(not run.finished for run in runs)
    slots = divide(cores, list_gpus(), workers=max(1, min(args.workers or cores, unfinished)))
    print(
        f"{len(runs)} runs, {unfinished} to do | {len(slots)} at a time on {cores} cores | under {args.out_dir}",
        flush=True,
    )
    if args.dry_run:
        threads = min(slot.threads for slot in slots)
        for run in runs:
            print(f"{next_action(run):6} {shlex.join(run.words(threads))}")
        return 0
    with caught_signals() as signals:
        statuses = local.sweep(runs, slots, variables, signals)
    summarise(statuses, args.out_dir, "The same command resumes what is unfinished.")
    sys.stdout.flush()
    if signals:
        return signal_status(signals[0])
    return exit_status(statuses)


def main(argv: list[str]) -> int:
    args, script_flags = parse_args(argv)
    resources = read_resources(args)
    commands = candidate_commands(args.command, script_flags)
    if args.launcher == "slurm":
        slurm.require_slurm()
    elif args.launcher == "kubernetes":
        kubernetes.check_flags(args)
    env_ids = list(dict.fromkeys(args.env_ids))
    seeds = range(args.start_seed, args.start_seed + args.num_seeds)
    cores = count_cores()
    with caught_signals() as signals:
        print(f"Checking {', '.join(env_ids)} ...", flush=True)
        runs = make_plan(commands, env_ids, seeds, args.out_dir, min(args.workers or cores, cores), signals)
    if args.launcher != "local":
        for warning in memory_warnings(runs, resources):
            print(f"warning: {warning}", file=sys.stderr)
    commit = git_commit(commands[0].script)

    if args.launcher == "kubernetes":  # this machine's W&B login and import path are of no use to a pod
        print(settle_tracking(args.track, commands, lambda: bool(args.wandb_secret), "there is no --wandb-secret"))
        kubernetes.launch(runs, args, resources, lambda run: wandb_variables(run, commit))
        return 0

    def variables(run: PlannedRun) -> dict[str, str]:
        return run.command.variables | wandb_variables(run, commit)

    print(settle_tracking(args.track, commands, wandb_is_set_up, "W&B is not set up: run `wandb login`"))
    if not args.dry_run:
        unfinished_experiments = {run.experiment_dir: run.command for run in runs if not run.finished}
        for folder, command in unfinished_experiments.items():
            command.freeze(folder)
    if args.launcher == "slurm":
        statuses = slurm.launch(runs, args, resources, variables)
        summarise(statuses, args.out_dir, "The same command shows the state again, and submits only what is missing.")
        return exit_status(statuses)
    return run_here(runs, args, variables)


if __name__ == "__main__":
    run_tool(main)
