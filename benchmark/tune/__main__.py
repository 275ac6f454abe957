"""Search a script's flags for one setting that does well on every environment. The same call again continues.

  python -m benchmark.tune --env-ids Hopper-v4 Walker2d-v4 --command "python my_fork.py" --trials 30 \\
      --search learning-rate=1e-4:1e-2:log gae-lambda=0.8:1 num-minibatches=2,4,8 -- --total-timesteps 3e5

Arguments after -- go to every run. Trials use seeds from 101. The winner and the defaults then run on seeds from 1.
"""

import argparse
import contextlib
import difflib
import importlib.util
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from benchmark.common.cli import (
    FAILED,
    MAX_SEEDS,
    MAX_WORKERS,
    ToolError,
    as_flag,
    between,
    make_parser,
    parse_with_script_flags,
    run_tool,
)
from benchmark.common.commands import Command, candidate_commands
from benchmark.common.locks import locked
from benchmark.common.machine import Slot, count_cores, divide, list_gpus
from benchmark.common.processes import caught_signals, signal_status
from benchmark.common.run_directories import env_source, hyperparameters, source_digest
from benchmark.report.references import Reference, add_reference_flag, built_in_reference, parse_references
from benchmark.run.local import sweep
from benchmark.run.plan import PlannedRun, make_plan
from benchmark.tune.confirmation import final_table, plan_final_runs
from benchmark.tune.search_space import Range, Space, parse_space

FIRST_TUNING_SEED = 101


def parse_args(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser("tune", __doc__)
    add = parser.add_argument
    add("--env-ids", nargs="+", required=True, metavar="ID", help="the environments")
    add("--search", nargs="+", action="extend", required=True, metavar="FLAG=VALUES", help="LOW:HIGH[:log] or A,B,C")
    add("--command", help="the script and its fixed flags (default: the PPO script that fits each environment)")
    add("--trials", type=between(1, 100_000), default=20, help="in all, counting those of earlier calls (default: 20)")
    add("--num-seeds", type=between(1, MAX_SEEDS), default=2, help="per environment in a trial (default: 2)")
    add(
        "--final-seeds",
        type=between(1, MAX_SEEDS),
        default=3,
        help="per environment in the final comparison (default: 3)",
    )
    add(
        "--workers",
        type=between(1, MAX_WORKERS),
        default=count_cores(),
        help="trials at a time (default: one per core)",
    )
    add("--out-dir", type=Path, default=Path("runs/tune"), help="for the study and its runs (default: runs/tune)")
    add_reference_flag(parser)
    args, script_flags = parse_with_script_flags(parser, argv)
    if args.final_seeds >= FIRST_TUNING_SEED:
        parser.error(f"--final-seeds must be below {FIRST_TUNING_SEED}, where the tuning seeds begin.")
    return args, script_flags


def choose_references(env_ids: list[str], given: dict[str, Reference]) -> dict[str, Reference]:
    if unused := sorted(given.keys() - set(env_ids)):
        raise ToolError(f"--reference names {unused[0]}, which is not among --env-ids. Check its spelling.")
    references = {}
    for env_id in env_ids:
        reference = given.get(env_id) or built_in_reference(env_id)
        if reference is None and len(env_ids) > 1:
            raise ToolError(
                f"scores of {env_id} cannot be weighed against the others'. "
                f"Add --reference {shlex.quote(env_id)} LOW HIGH, with a bad return and a good one."
            )
        references[env_id] = reference or Reference(low=0.0, high=1.0)  # which leaves a return as it is
    return references


def check_names(space: Space, run: PlannedRun) -> None:
    script = run.command.script.name
    if not run.args:
        raise ToolError(f"{script} crashes on {run.env_id}. Run it alone to see why.")
    known = hyperparameters(run.args)
    for name in space:
        if name not in known:
            message = f"{script} has no hyperparameter {name.replace('_', '-')}."
            if similar := difflib.get_close_matches(name, known, n=1):
                message += f" Did you mean {similar[0].replace('_', '-')}?"
            raise ToolError(message)


def whole_flags(space: Space, defaults: dict[str, Any]) -> set[str]:
    """The flags whose ranges are of whole numbers, to judge by their ends and the script's defaults."""
    whole = set()
    for name, span in space.items():
        if isinstance(span, Range):
            if isinstance(defaults[name], bool | str | dict | list):
                raise ToolError(f"{name.replace('_', '-')} is not a number. Give it choices, as FLAG=A,B,C.")
            if isinstance(defaults[name], int) and span.low.is_integer() and span.high.is_integer():
                whole.add(name)
    return whole


def study_settings(
    runs: list[PlannedRun], space: Space, references: dict[str, Reference], num_seeds: int
) -> dict[str, Any]:
    """What must not change while a study goes on. The study stores it under these names."""
    settings: dict[str, Any] = {
        "--env-ids": list(references),
        "--search": space,
        "--num-seeds": num_seeds,
        "--reference": references,
        "script's source": sorted({source_digest(run.command.source) for run in runs}),
    }
    for run in runs:
        if source := env_source(run.config):
            settings[f"source of {run.env_id}"] = source
    return settings | {as_flag(name): value for name, value in hyperparameters(runs[0].args).items()}


@contextlib.contextmanager
def only_tuner_in(out_dir: Path) -> Iterator[None]:
    out_dir.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(out_dir / "study.lock", wait=False))
        except filelock.Timeout:
            raise ToolError(f"another tuner is using {out_dir}. Stop it, or pass another --out-dir.") from None
        yield


def describe(trial: Any) -> str:
    if "error" in trial.user_attrs:
        outcome = f"failed ({trial.user_attrs['error']})"
    elif trial.state.name == "COMPLETE":
        outcome = f"score {trial.value:.3f}"
    else:
        outcome = "pruned"
    return f"trial {trial.number}: {outcome} | {shlex.join(trial.user_attrs['flags'])}"


def command_to_type(command: Command, flags: list[str]) -> str:
    script = command.script
    if script.is_relative_to(Path.cwd()):
        script = script.relative_to(Path.cwd())
    return shlex.join([*command.portable_launcher, str(script), *command.flags, *flags])


def confirm(
    winning_flags: list[str],
    runs: list[PlannedRun],
    references: dict[str, Reference],
    args: argparse.Namespace,
    slots: list[Slot],
    signals: list[int],
) -> int:
    seeds = range(1, args.final_seeds + 1)
    final_runs = plan_final_runs(runs, winning_flags, seeds, args.out_dir)
    print(f"\nRunning the winner and the defaults on seeds 1 to {args.final_seeds} ...", flush=True)
    statuses = sweep(final_runs["defaults"] + final_runs["winner"], slots, lambda run: run.command.variables, signals)
    if signals:
        return signal_status(signals[0])
    print("\n" + final_table(final_runs, references, seeds).markdown())
    failed = [status for status in statuses if status.error]
    for status in failed:
        print(f"FAILED {status.run.dir}: {status.error}")
    print("To train with the winner:")
    for line in dict.fromkeys(command_to_type(run.command, winning_flags) for run in runs):
        print(f"  {line}")
    return FAILED if failed else 0


def main(argv: list[str]) -> int:
    args, script_flags = parse_args(argv)
    env_ids = list(dict.fromkeys(args.env_ids))
    space = parse_space(args.search)
    references = choose_references(env_ids, parse_references(args.reference))
    commands = candidate_commands(args.command, script_flags)
    if not importlib.util.find_spec("optuna"):
        raise ToolError("tuning needs Optuna. Install it: pip install optuna")
    from benchmark.tune.study import ENDED, Search

    slots = divide(count_cores(), list_gpus(), args.workers)
    with caught_signals() as signals:
        print(f"Checking {', '.join(env_ids)} ...", flush=True)
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + args.num_seeds)
        runs = make_plan(commands, env_ids, seeds, args.out_dir, min(args.workers, count_cores()), signals)
        for run in runs:
            check_names(space, run)
        search = Search(runs, space, whole_flags(space, runs[0].args), references, args.out_dir)
        with only_tuner_in(args.out_dir):
            study = search.open(study_settings(runs, space, references, args.num_seeds))
            done = len(study.get_trials(states=ENDED))
            print(
                f"{args.trials} trials of {len(runs)} runs, {done} done | {len(slots)} at a time | under {args.out_dir}"
            )
            for trial in search.optimise(study, args.trials, slots, signals):
                print(describe(trial), flush=True)
            if signals:
                print("Stopped. The same command continues the study.")
                return signal_status(signals[0])
            if not any(trial.state.name == "COMPLETE" for trial in study.trials):
                print("error: every trial failed. Narrow --search, or raise --trials.", file=sys.stderr)
                return FAILED
            print(f"\nBest is {describe(study.best_trial)}")
            return confirm(study.best_trial.user_attrs["flags"], runs, references, args, slots, signals)


if __name__ == "__main__":
    run_tool(main)
