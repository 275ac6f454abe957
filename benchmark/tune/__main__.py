"""The command line of benchmark.tune."""

import contextlib
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import filelock
from tyro.conf import UseAppendAction, arg

from benchmark.common import cli
from benchmark.common.cli import FAILED, MAX_SEEDS, MAX_WORKERS, ToolError, whole
from benchmark.common.commands import candidate_commands
from benchmark.common.locks import locked
from benchmark.common.machine import count_cores
from benchmark.common.processes import caught_signals, signal_status
from benchmark.common.run_directories import env_source, hyperparameters, source_digest
from benchmark.report.references import Reference, ReferenceFlag, built_in_reference, parse_references
from benchmark.run.plan import PlannedRun, make_plan
from benchmark.run.workers import Workers
from benchmark.tune.confirmation import confirm
from benchmark.tune.search_space import Space, fit_to_script, parse_space

FIRST_TUNING_SEED = 101
Entries = Annotated[UseAppendAction[list[list[str]]], arg(metavar="FLAG=VALUES ...")]


@dataclass
class Flags:
    """Search a script's flags for one setting that does well on every environment. The same call again continues.

    python -m benchmark.tune --env-ids Hopper-v4 --search learning-rate=1e-4:1e-2:log num-minibatches=2,4,8

    Arguments after -- go to every run. Trials use seeds from 101. The winner and the defaults then run on seeds from 1.
    """

    env_ids: list[str]  # the environments
    search: Entries = field(default_factory=list)  # required; VALUES is LOW:HIGH, LOW:HIGH:log or A,B,C
    command: str | None = None  # the script and its fixed flags; if unset, the PPO script that fits each environment
    reference: ReferenceFlag = field(default_factory=list)  # the returns that count as 0 and 1 on an environment
    trials: Annotated[int, whole(1, 100_000)] = 20  # in all, counting those of earlier calls
    num_seeds: Annotated[int, whole(1, MAX_SEEDS)] = 2  # per environment in a trial
    final_seeds: Annotated[int, whole(1, FIRST_TUNING_SEED - 1)] = 3  # per environment in the final comparison
    workers: Annotated[int, whole(1, MAX_WORKERS)] = field(default_factory=count_cores)  # trials at a time
    out_dir: Path = Path("runs/tune")  # for the study and its runs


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


def study_settings(runs: list[PlannedRun], space: Space, references: dict[str, Reference]) -> dict[str, Any]:
    """What must not change while a study goes on. The study stores it under these names."""
    return {
        "--env-ids": list(references),
        "--search": {name: span[:3] if isinstance(span, tuple) else span for name, span in space.items()},
        "--num-seeds": len(runs) // len(references),
        "--reference": references,
        "script's source": sorted({source_digest(run.command.source) for run in runs}),
        **{f"source of {run.env_id}": source for run in runs if (source := env_source(run.config))},
        **{cli.as_flag(name): value for name, value in hyperparameters(runs[0].config).items()},
    }


def main(argv: list[str]) -> int:
    args, script_flags = cli.parse_flags_and_rest(Flags, argv, "tune")
    env_ids = list(dict.fromkeys(args.env_ids))
    space = parse_space([entry for entries in args.search for entry in entries])
    if not env_ids or not space:
        raise ToolError("give --env-ids and --search, as in --env-ids Hopper-v4 --search gae-lambda=0.8:1")
    references = choose_references(env_ids, parse_references(args.reference))
    commands = candidate_commands(args.command, script_flags)
    cli.require("tuning", "optuna")
    from benchmark.tune.study import ENDED, Search, describe, open_study

    with caught_signals() as signals, contextlib.ExitStack() as held:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + args.num_seeds)
        runs = make_plan(commands, env_ids, seeds, args.out_dir, args.workers, signals)
        templates = runs[: len(env_ids)]
        for run in reversed(templates):  # the first one's defaults decide which ranges are of whole numbers
            if not run.args:
                raise ToolError(f"{run.command.script.name} crashes on {run.env_id}. Run it alone to see why.")
            space = fit_to_script(space, hyperparameters({"args": run.args}), run.command.script.name)
        args.out_dir.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(locked(args.out_dir / "study.lock", wait=False))
        except filelock.Timeout:
            raise ToolError(f"another tuner is using {args.out_dir}. Stop it, or pass another --out-dir.") from None

        study = open_study(args.out_dir / "study.db", study_settings(runs, space, references))
        done = len(study.get_trials(states=ENDED))
        print(
            f"{args.trials} trials of {len(runs)} runs, {done} done | {args.workers} at a time | under {args.out_dir}"
        )
        workers = Workers(args.workers, signals)
        workers.each(Search(study, runs, space, references, args.out_dir, workers).run_trial, range(done, args.trials))
        if signals:
            print("Stopped. The same command continues the study.")
            return signal_status(signals[0])
        if not any(trial.state.name == "COMPLETE" for trial in study.trials):
            print("error: every trial failed. Narrow --search, or raise --trials.", file=sys.stderr)
            return FAILED
        print(f"\nBest is {describe(study.best_trial)}")
        winner, final_seeds = study.best_trial.user_attrs["flags"], range(1, args.final_seeds + 1)
        return confirm(winner, templates, references, final_seeds, workers, args.out_dir / "final")


if __name__ == "__main__":
    cli.run_tool(main)
