"""The command line of benchmark.check, and the order in which it runs the probes."""

import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from benchmark.check.probes import PROBES, FaultError, UnjudgedError
from benchmark.check.script_under_test import RunFailedError, ScriptUnderTest
from benchmark.common.cli import FAILED, MAX_SEED, MAX_WORKERS, ToolError, parse_flags_and_rest, run_tool, whole
from benchmark.common.commands import Command
from benchmark.common.machine import count_cores
from benchmark.common.processes import exiting_on_signals, stop_all
from benchmark.common.scripts import read_source

OWN_FLAGS = ("--env-id", "--env-kwargs", "--seed", "--run-dir", "--total-timesteps")


@dataclass
class Flags:
    """Did an edit break a script? Train it on tiny environments whose right behaviour is known, and see.

    python -m benchmark.check my_fork.py --only time-limits --out-dir probes -- --my-flag 3

    Arguments after -- go to the script. The exit status is 1 if a probe fails.
    """

    script: tyro.conf.Positional[Path]  # the file to examine
    only: Annotated[list[str], tyro.conf.arg(metavar="PROBE ...")] | None = None  # if unset, all that fit the script
    seed: Annotated[int, whole(0, MAX_SEED)] = 1  # of the training runs
    patience: Annotated[int, whole(1, 1000)] = 1  # multiplies the training, for a slow learner
    workers: Annotated[int, whole(1, MAX_WORKERS)] = field(default_factory=count_cores)  # runs at a time
    out_dir: Path | None = None  # a new folder in which to keep the probes' run directories


class Verdict(NamedTuple):
    outcome: str  # pass, FAIL or skip
    detail: str
    blocks: str | None = None  # the failed probe that keeps those that need this one from being judged


def judge(name: str, script: ScriptUnderTest, earlier: dict[str, Future[Verdict]]) -> Verdict:
    for need in PROBES[name].needs:
        if need in earlier and (cause := earlier[need].result().blocks):
            return Verdict("skip", f"it needs {cause} to pass", blocks=cause)
    try:
        return Verdict("pass", PROBES[name].run(script))
    except UnjudgedError as reason:
        return Verdict("skip", str(reason))
    except FaultError as diagnosis:
        return Verdict("FAIL", str(diagnosis), blocks=name)
    except RunFailedError as error:
        return Verdict("FAIL", f"the run failed: {error}", blocks=name)
    except Exception as error:  # raised by the script's own load_policy, or by a file that it should have written
        return Verdict("FAIL", f"its policy or its files cannot be used: {type(error).__name__}: {error}", blocks=name)


def examine(script: ScriptUnderTest, only: list[str] | None, workers: int) -> dict[str, Verdict]:
    """Run the probes that fit, and print each verdict in order."""
    futures: dict[str, Future[Verdict]] = {}
    with ThreadPoolExecutor(workers) as pool:
        try:
            pool.submit(script.find_spaces).result()
            print(script.describe() + "\n")
            for name, probe in PROBES.items():  # each follows those that it needs
                if name in only if only else probe.fits(script):
                    futures[name] = pool.submit(judge, name, script, dict(futures))
            for name, future in futures.items():
                verdict = future.result()
                print(f"{verdict.outcome:4}  {name:15}  {verdict.detail}", flush=True)
        finally:
            script.stopping = True
            pool.shutdown(wait=False, cancel_futures=True)
            stop_all(child for child in script.children if child.process.returncode is None)
    return {name: future.result() for name, future in futures.items()}


def main(argv: list[str]) -> int:
    args, script_flags = parse_flags_and_rest(Flags, argv, "check")
    if args.only == [] or {*(args.only or [])} - {*PROBES}:
        raise ToolError(f"--only takes some of these probes: {', '.join(PROBES)}.")
    command = Command([sys.executable], args.script.absolute(), read_source(args.script), script_flags)
    if taken := [flag for flag in OWN_FLAGS if command.mentions(flag)]:
        raise ToolError(f"each probe sets {taken[0]} itself. Remove it, and see --help for --seed and --patience.")
    if args.out_dir and args.out_dir.exists() and any(args.out_dir.iterdir()):
        raise ToolError(f"{args.out_dir} is not empty, and old runs would pass for new ones. Pass another --out-dir.")

    sys.path.insert(0, str(command.script.parent))  # for the modules that lie beside a fork
    with tempfile.TemporaryDirectory() as scratch, exiting_on_signals():
        script = ScriptUnderTest(command, (args.out_dir or Path(scratch)).absolute(), args.seed, args.patience)
        try:
            verdicts = examine(script, args.only, args.workers)
        except RunFailedError as error:
            print(f"FAIL  it cannot train one batch: {error}")
            return FAILED
    outcomes = [verdict.outcome for verdict in verdicts.values()]
    print(f"\n{outcomes.count('pass')} passed, {outcomes.count('FAIL')} failed, {outcomes.count('skip')} not judged")
    return FAILED if "FAIL" in outcomes else 0


if __name__ == "__main__":
    run_tool(main)
