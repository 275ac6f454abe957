"""Did an edit break a script? Train it on tiny environments whose right behaviour is known, and see.

  python -m benchmark.check my_fork.py
  python -m benchmark.check my_fork.py --only time-limits --out-dir probes -- --my-flag 3

Arguments after -- go to the script. The exit status is 1 if a probe fails.
"""

import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmark.check.probes import PROBES, FaultError, UnjudgedError
from benchmark.check.script_under_test import RunFailedError, ScriptUnderTest
from benchmark.common.cli import (
    FAILED,
    MAX_SEED,
    MAX_WORKERS,
    ToolError,
    between,
    make_parser,
    parse_with_script_flags,
    run_tool,
)
from benchmark.common.commands import Command
from benchmark.common.machine import count_cores
from benchmark.common.processes import exiting_on_signals, stop_all

OWN_FLAGS = ("--env-id", "--env-kwargs", "--seed", "--run-dir", "--total-timesteps")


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
        return Verdict(
            "FAIL", f"its policy or run directory cannot be used: {type(error).__name__}: {error}", blocks=name
        )


def examine(script: ScriptUnderTest, only: list[str] | None, workers: int) -> dict[str, Verdict]:
    """Run the probes that fit, and print each verdict in order."""
    chosen = only or [name for name, probe in PROBES.items() if probe.fits(script)]
    names = [name for name in PROBES if name in chosen]  # so that each follows those that it needs
    futures: dict[str, Future[Verdict]] = {}
    with ThreadPoolExecutor(workers) as pool:
        try:
            pool.submit(script.find_spaces).result()
            print(script.describe() + "\n")
            for name in names:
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
    parser = make_parser("check", __doc__)
    add = parser.add_argument
    add("script", type=Path, metavar="SCRIPT")
    add("--only", nargs="+", choices=list(PROBES), metavar="PROBE", help=f"some of: {', '.join(PROBES)}")
    add("--seed", type=between(0, MAX_SEED), default=1, help="default: 1")
    add("--patience", type=between(1, 1000), default=1, help="multiplies the training, for a slow learner (default: 1)")
    add("--workers", type=between(1, MAX_WORKERS), default=count_cores(), help="runs at a time (default: one per core)")
    add("--out-dir", type=Path, help="a new folder in which to keep the probes' run directories")
    args, script_flags = parse_with_script_flags(parser, argv)
    if not args.script.is_file():
        raise ToolError(f"there is no script at {args.script}. Check the path.")
    command = Command([sys.executable], args.script.absolute(), args.script.read_bytes(), script_flags)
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
