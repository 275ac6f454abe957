"""The command line of benchmark.speed."""

import importlib.util
import math
import platform
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

from benchmark.common.cli import MAX_STEPS, ToolError, as_flag, parse_flags_and_rest, run_tool, whole
from benchmark.common.commands import Command
from benchmark.common.files import write_whole
from benchmark.common.machine import count_cores
from benchmark.common.processes import exiting_on_signals
from benchmark.common.run_directories import read_config, read_metrics
from benchmark.common.scripts import ALGOS
from benchmark.common.tables import Number
from benchmark.common.traits import read_traits
from benchmark.run.plan import ask_script
from benchmark.speed.contenders import CONTENDERS, RACERS, USUAL, peer_words, usual_racers
from benchmark.speed.peers.published import TASKS
from benchmark.speed.race import (
    PATIENCE,
    RECENT_EPISODES,
    RECENT_OFF_POLICY,
    Finishes,
    finish_table,
    race_table,
    run_to_score,
)
from benchmark.speed.rates import Timings, execute, read_timing, round_table, speed_table

MIN_BATCHES = 4  # that any contender runs, its warm-up included
ROUNDS, STEPS, RACE_SEEDS = 5, 150_000, 3
OTHERS = [name for name in CONTENDERS if name not in ("script", "baseline")]


@dataclass
class Flags:
    """A script's steps per second, or its time to a score, against other libraries. Run it on an idle machine.

    python -m benchmark.speed -- --cuda False

    python -m benchmark.speed --script my_fork.py --baseline algos/ppo_continuous.py --against envpool

    python -m benchmark.speed --env-id HalfCheetah-v4 --to-score 4000

    Arguments after -- go to the script, and the peers copy them. In a race, the peers keep their own settings.
    """

    script: Path = ALGOS / "ppo_continuous.py"  # what to time
    baseline: Path | None = None  # a second script to time with the same arguments, such as a fork's original
    env_id: str = "HalfCheetah-v4"  # the environment
    to_score: float | None = None  # race to this training return, instead of timing steps
    against: Annotated[list[str] | None, arg(metavar=f"[{' '.join(OTHERS)}]")] = None  # if unset, the usual ones
    rounds: Annotated[int | None, whole(1, 1000)] = None  # if unset 5, or in a race 3, on seeds from 1
    steps: Annotated[int | None, whole(1, MAX_STEPS)] = None  # per round, if unset 150,000; slower peers take fewer
    csv: Path | None = None  # also write every round's figures to this file

    @property
    def scripts(self) -> dict[str, Path]:
        return {name: path for name, path in (("script", self.script), ("baseline", self.baseline)) if path}


def check_flags(args: Flags, script_flags: list[str]) -> None:
    for name, path in args.scripts.items():
        if not path.is_file():
            raise ToolError(f"there is no script at {path}. Check --{name}.")
    others = [name for name in OTHERS if args.to_score is None or name in RACERS]
    if unknown := [name for name in args.against or [] if name not in others]:
        verb = "be timed" if args.to_score is None else "race"
        raise ToolError(f"{unknown[0]} cannot {verb}. --against takes {', '.join(others)}.")
    if args.to_score is None:
        return
    if not math.isfinite(args.to_score):
        raise ToolError(f"--to-score must be a finite number, not {args.to_score}.")
    if args.steps:
        raise ToolError("a race has no --steps. To change the script's budget, pass --total-timesteps after --.")
    if any(word.partition("=")[0] == "--seed" for word in script_flags):
        raise ToolError("a race runs on seeds 1 to --rounds. Remove --seed.")


def installed_contenders(args: Flags) -> list[str]:
    """One that was asked for by name is never left out in silence."""
    usual = USUAL if args.to_score is None else usual_racers(args.env_id, read_traits(args.script))
    names = [*args.scripts, *dict.fromkeys(usual if args.against is None else args.against)]
    if missing := [name for name in names if not importlib.util.find_spec(CONTENDERS[name].needs)]:
        advice = f"{', '.join(missing)}: not installed. They need the peers extra: pip install -e '.[peers]'"
        if args.against:
            raise ToolError(advice)
        print(f"Skipping {advice}")
    return [name for name in names if name not in missing]


def train_one_batch(script: Path, flags: list[str], run_dir: Path) -> dict[str, Any]:
    """That checks the flags, and the config that it returns tells what they amount to."""
    execute([str(script), *flags, "--total-timesteps=1", f"--run-dir={run_dir}"], run_dir)
    return read_config(run_dir)


def chosen(config: dict[str, Any]) -> list[str]:
    """The flags that a script chose itself. One that fits --num-envs to its budget records it beside its flags."""
    return [*config.get("derived", ()), *{"num_envs"} & config.keys()]


def derived_flags(script: Path, flags: list[str], env_id: str) -> list[str]:
    """What the script chooses for its real budget. A timed run is shorter, and would choose something else."""
    config = ask_script(Command([sys.executable], script.absolute(), script.read_bytes(), flags), env_id, signals=[])
    if isinstance(config, str):
        raise ToolError(f"{script.name} refuses: {config}")
    return [f"{as_flag(name)}={config['args'][name]}" for name in chosen(config)]


def time_steps(names: list[str], args: Flags, flags: list[str], sample: Path) -> None:
    """`sample` is a run of the script, for the peers to copy. The rounds' runs go beside it."""
    settings, traits = read_config(sample)["args"], read_traits(args.script)
    unfit = [name for name in names if not CONTENDERS[name].matches(traits, settings)]
    if unfit and args.against:
        raise ToolError(f"{unfit[0]} cannot do what {args.script.name} does. Remove it from --against.")
    if "learning_starts" in settings:  # the steps before it cost next to nothing, so they must be warm-up
        flags = [*flags, f"--learning-starts={settings['batch_size']}"]
    starts = {name: [str(path), *flags, *read_traits(path).speed_flags] for name, path in args.scripts.items()}
    if chosen(read_config(sample)):
        for name, path in args.scripts.items():
            starts[name] += derived_flags(path, flags, settings["env_id"])
        sample = sample.with_name("derived")
        train_one_batch(args.script, starts["script"][1:], sample)
    batch_size = read_metrics(sample)[0]["global_step"]
    timings: Timings = {name: [] for name in names if name not in unfit}
    for number in range(1, (args.rounds or ROUNDS) + 1):
        for name in timings if number % 2 else reversed(timings):  # alternating, so that drift favours nobody
            contender, out_dir = CONTENDERS[name], sample.parent / f"round-{number}" / name
            steps = max(
                int((args.steps or STEPS) * contender.share), MIN_BATCHES * (contender.batch_size or batch_size)
            )
            if contender.flags is None:
                words = peer_words(name, sample, steps, out_dir)
            else:
                start = starts.get(name, starts["script"])
                words = [*start, *contender.flags, f"--total-timesteps={steps}", f"--run-dir={out_dir}"]
            usage = execute(words, out_dir)
            timings[name].append(read_timing(read_metrics(out_dir), usage))
            print(f"round {number}, {name}: {timings[name][-1].steps_per_second:,.0f} steps/s", flush=True)
    print("\n" + speed_table(timings).markdown())
    if args.csv:
        write_whole(args.csv, round_table(timings).csv().encode())


def race(names: list[str], args: Flags, flags: list[str], sample: Path, score: float) -> None:
    env_id = read_config(sample)["args"]["env_id"]
    peers = [name for name in names if name not in args.scripts]
    if peers and env_id not in TASKS:
        raise ToolError(
            f"the race has published settings of {' and '.join(peers)} for {', '.join(TASKS)}, but not for {env_id}. "
            "Pass --against with no names to race without them."
        )
    # Every racer trains for a batch first, so that a fault shows at once and all start from a warm disk cache.
    if args.baseline:
        train_one_batch(args.baseline, flags, sample.parent / "baseline")
    for name in peers:
        execute(peer_words(f"race:{name}", sample, 1, sample.parent / name), sample.parent / name)

    finishes: Finishes = {name: [] for name in names}
    episodes = RECENT_OFF_POLICY if read_traits(args.script).off_policy else RECENT_EPISODES
    for seed in range(1, (args.rounds or RACE_SEEDS) + 1):
        folder = sample.parent / f"seed-{seed}"
        for name in names:  # the script first, since its time limits the others'
            if name in peers:
                words = peer_words(f"race:{name}", folder / "script", MAX_STEPS, folder / name)
            else:
                words = [str(args.scripts[name]), *flags, f"--seed={seed}", f"--run-dir={folder / name}"]
            limit = math.inf if name == "script" else PATIENCE * finishes["script"][-1].seconds
            finish = run_to_score(words, folder / name, score, limit, episodes)
            finishes[name].append(finish)
            progress = f"{finish.steps:,} steps, return {Number(finish.training_return, ',.1f')}"
            print(f"seed {seed}, {name}: {finish.outcome} after {finish.seconds:.1f} s, {progress}", flush=True)
            if args.csv:  # now, in case a later one fails
                write_whole(args.csv, finish_table(finishes, env_id, score).csv().encode())
    print("\n" + race_table(finishes, env_id, score).markdown())


def main(argv: list[str]) -> int:
    args, script_flags = parse_flags_and_rest(Flags, argv, "speed")
    check_flags(args, script_flags)
    names = installed_contenders(args)
    flags = [f"--env-id={args.env_id}", *script_flags, "--eval-episodes=0"]
    with exiting_on_signals(), tempfile.TemporaryDirectory() as scratch:
        sample = Path(scratch, "script")
        config = train_one_batch(args.script, flags, sample)
        cores = f"{config['threads']} of {count_cores()} cores"
        print(f"{config['args']['env_id']} | {config['device']}, {cores} | {platform.platform()}")
        if args.to_score is None:
            time_steps(names, args, flags, sample)
        else:
            race(names, args, flags, sample, args.to_score)
    return 0


if __name__ == "__main__":
    run_tool(main)
