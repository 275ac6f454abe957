"""A script's steps per second, or its time to a score, against other libraries. Run it on an idle machine.

  python -m benchmark.speed -- --cuda False
  python -m benchmark.speed --script algos/ppo_atari.py --env-id Pong-v5 --steps 3e4
  python -m benchmark.speed --script my_fork.py --baseline algos/ppo_continuous.py --against envpool
  python -m benchmark.speed --env-id HalfCheetah-v4 --to-score 4000

Arguments after -- go to the script, and the peers copy them. In a race to a score, the peers keep their own settings.
"""

import argparse
import importlib.util
import math
import platform
import tempfile
from pathlib import Path
from typing import Any

from benchmark.common.cli import MAX_STEPS, ToolError, between, make_parser, parse_with_script_flags, run_tool
from benchmark.common.machine import count_cores
from benchmark.common.processes import exiting_on_signals
from benchmark.common.run_directories import read_config, read_metrics
from benchmark.common.scripts import ALGOS
from benchmark.common.tables import Number, Table
from benchmark.common.traits import Traits, declared_traits, guess_traits, read_traits
from benchmark.speed.contenders import CONTENDERS, RACERS, USUAL, usual_racers
from benchmark.speed.measurement import execute, read_timing
from benchmark.speed.peers.published import TASKS
from benchmark.speed.race import PATIENCE, run_to_score
from benchmark.speed.race_tables import Finishes, finish_table, race_table
from benchmark.speed.speed_tables import Timings, round_table, speed_table

MIN_BATCHES = 4  # that any contender runs, its warm-up included
ROUNDS = 5
STEPS = 150_000  # in a round
RACE_SEEDS = 3


def parse_args(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser("speed", __doc__)
    add = parser.add_argument
    others = [name for name in CONTENDERS if name not in ("script", "baseline")]
    add("--script", type=Path, default=ALGOS / "ppo_continuous.py", help="what to time (default: ppo_continuous.py)")
    add("--baseline", type=Path, help="a second script to time with the same arguments, such as a fork's original")
    add("--env-id", default="HalfCheetah-v4", help="default: HalfCheetah-v4")
    add("--to-score", type=float, metavar="RETURN", help="race to this training return, instead of timing steps")
    usual = f"{', '.join(USUAL)}; in a race, of rl_games and sb3 (sb3-envpool on Humanoid-v4)"
    add("--against", nargs="*", choices=others, help=f"default: those installed of {usual}")
    add("--rounds", type=between(1, 1000), help=f"default: {ROUNDS}; in a race {RACE_SEEDS}, on seeds from 1")
    add("--steps", type=between(1, MAX_STEPS), help=f"per round; slower peers take fewer (default: {STEPS})")
    add("--csv", type=Path, metavar="FILE", help="also write every round's figures")
    args, script_flags = parse_with_script_flags(parser, argv)
    if args.to_score is None:
        args.rounds, args.steps = args.rounds or ROUNDS, args.steps or STEPS
    else:
        args.rounds = args.rounds or RACE_SEEDS
        check_race(args, script_flags)
    return args, script_flags


def check_race(args: argparse.Namespace, script_flags: list[str]) -> None:
    if not math.isfinite(args.to_score):
        raise ToolError(f"--to-score must be a finite number, not {args.to_score}.")
    if args.steps:
        raise ToolError("a race has no --steps. To change the script's budget, pass --total-timesteps after --.")
    if any(word.partition("=")[0] == "--seed" for word in script_flags):
        raise ToolError("a race runs on seeds 1 to --rounds. Remove --seed.")
    for name in args.against or []:
        if name not in RACERS:
            peers = ", ".join(name for name, racer in RACERS.items() if racer.peer)
            raise ToolError(f"{name} cannot race. With --to-score, --against takes {peers}.")


def installed_contenders(args: argparse.Namespace) -> list[str]:
    """One that was asked for by name is never left out in silence."""
    names = ["script", "baseline"] if args.baseline else ["script"]
    usual = USUAL if args.to_score is None else usual_racers(args.env_id)
    names += dict.fromkeys(usual if args.against is None else args.against)
    missing = [name for name in names if not importlib.util.find_spec(CONTENDERS[name].needs)]
    if missing:
        advice = f"{', '.join(missing)}: not installed. They need the peers extra: pip install -e '.[peers]'"
        if args.against:
            raise ToolError(advice)
        print(f"Skipping {advice}")
    return [name for name in names if name not in missing]


def matching_contenders(
    names: list[str], args: argparse.Namespace, traits: Traits, script_args: dict[str, Any]
) -> list[str]:
    unfit = [name for name in names if not CONTENDERS[name].matches(traits, script_args)]
    if unfit and args.against:
        raise ToolError(f"{unfit[0]} cannot do what {args.script.name} does. Remove it from --against.")
    return [name for name in names if name not in unfit]


def train_one_batch(script: Path, flags: list[str], run_dir: Path) -> dict[str, Any]:
    """That checks the flags, and the config that it returns tells what they amount to."""
    execute([str(script), *flags, "--total-timesteps=1", f"--run-dir={run_dir}"], run_dir)
    return read_config(run_dir)


def peer_words(name: str, sample: Path, steps: int, out_dir: Path) -> list[str]:
    return ["-m", "benchmark.speed.peers", name, str(sample), str(steps), str(out_dir)]


def print_machine(config: dict[str, Any], env_id: str) -> None:
    print(f"{env_id} | {config['device']}, {config['threads']} of {count_cores()} cores | {platform.platform()}")


def write_csv(table: Table, path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(table.csv(), newline="")


def time_rounds(
    names: list[str], args: argparse.Namespace, script_words: list[str], baseline_words: list[str], sample: Path
) -> Timings:
    """`sample` is a run of the script, for the peers to copy. The rounds' runs go beside it."""
    timings: Timings = {name: [] for name in names}
    batch_size = read_metrics(sample)[0]["global_step"]
    for number in range(1, args.rounds + 1):
        for name in names if number % 2 else reversed(names):  # alternating, so that drift favours nobody
            contender = CONTENDERS[name]
            out_dir = sample.parent / f"round-{number}" / name
            steps = max(int(args.steps * contender.share), MIN_BATCHES * (contender.batch_size or batch_size))
            if contender.flags is None:
                words = peer_words(name, sample, steps, out_dir)
            else:
                start = baseline_words if name == "baseline" else script_words
                words = [*start, *contender.flags, f"--total-timesteps={steps}", f"--run-dir={out_dir}"]
            usage = execute(words, out_dir)
            timing = read_timing(read_metrics(out_dir), usage)
            timings[name].append(timing)
            print(f"round {number}, {name}: {timing.steps_per_second:,.0f} steps/s", flush=True)
    return timings


def time_steps(names: list[str], args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    sample = scratch / "script"
    config = train_one_batch(args.script, flags, sample)
    traits = read_traits(args.script, config["args"])
    names = matching_contenders(names, args, traits, config["args"])
    if "learning_starts" in config["args"]:  # the steps before it cost next to nothing, so they must be warm-up
        flags = [*flags, f"--learning-starts={config['args']['batch_size']}"]
    script_words = [str(args.script), *flags, *traits.speed_flags]
    baseline_words = []
    if args.baseline:
        baseline_traits = declared_traits(args.baseline)
        if baseline_traits is None:  # only a run tells which flags it has
            baseline_traits = guess_traits(train_one_batch(args.baseline, flags, scratch / "baseline")["args"])
        baseline_words = [str(args.baseline), *flags, *baseline_traits.speed_flags]
    print_machine(config, args.env_id)
    timings = time_rounds(names, args, script_words, baseline_words, sample)
    print("\n" + speed_table(timings).markdown())
    write_csv(round_table(timings), args.csv)


def rehearse(names: list[str], args: argparse.Namespace, flags: list[str], scratch: Path) -> dict[str, Any]:
    """Train every racer for a batch, so that a fault shows at once and all start from a warm disk cache."""
    config = train_one_batch(args.script, flags, scratch / "script")
    env_id = config["args"]["env_id"]
    peers = {name: peer for name in names if (peer := RACERS[name].peer)}
    if peers and env_id not in TASKS:
        raise ToolError(
            f"the race has published settings of {' and '.join(peers)} for {', '.join(TASKS)}, but not for {env_id}. "
            "Pass --against with no names to race without them."
        )
    if args.baseline:
        train_one_batch(args.baseline, flags, scratch / "baseline")
    for name, peer in peers.items():
        execute(peer_words(peer, scratch / "script", 1, scratch / name), scratch / name)
    return config


def race(names: list[str], args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    config = rehearse(names, args, flags, scratch)
    env_id = config["args"]["env_id"]
    print_machine(config, env_id)
    finishes: Finishes = {name: [] for name in names}
    for seed in range(1, args.rounds + 1):
        folder = scratch / f"seed-{seed}"
        for name in names:  # the script first, since its time limits the others'
            if peer := RACERS[name].peer:
                words = peer_words(peer, folder / "script", MAX_STEPS, folder / name)
            else:
                script = args.script if name == "script" else args.baseline
                words = [str(script), *flags, f"--seed={seed}", f"--run-dir={folder / name}"]
            limit = math.inf if name == "script" else PATIENCE * finishes["script"][-1].seconds
            finish = run_to_score(words, folder / name, args.to_score, limit)
            finishes[name].append(finish)
            progress = f"{finish.steps:,} steps, return {Number(finish.training_return, ',.1f')}"
            print(f"seed {seed}, {name}: {finish.outcome} after {finish.seconds:.1f} s, {progress}", flush=True)
            write_csv(finish_table(finishes, env_id, args.to_score), args.csv)  # now, in case a later one fails
    print("\n" + race_table(finishes, env_id, args.to_score).markdown())


def main(argv: list[str]) -> int:
    args, script_flags = parse_args(argv)
    for flag, path in (("--script", args.script), ("--baseline", args.baseline)):
        if path and not path.is_file():
            raise ToolError(f"there is no script at {path}. Check {flag}.")
    names = installed_contenders(args)

    flags = [f"--env-id={args.env_id}", *script_flags, "--eval-episodes=0"]
    measure = time_steps if args.to_score is None else race
    with exiting_on_signals(), tempfile.TemporaryDirectory() as scratch:
        measure(names, args, flags, Path(scratch))
    return 0


if __name__ == "__main__":
    run_tool(main)
