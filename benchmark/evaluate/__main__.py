"""Evaluate a run's checkpoint, finished or not. This executes the run directory's script.py.

python -m benchmark.evaluate RUN_DIR --episodes 100
python -m benchmark.evaluate RUN_DIR --video policy.gif --env-kwargs '{"max_episode_steps": 200}'
python -m benchmark.evaluate RUN_DIR --watch
python -m benchmark.evaluate RUN_DIR_OR_SWEEP --all
python -m benchmark.evaluate RUN_DIR --checkpoint best
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark.common.cli import MAX_SEED, ToolError, add_switch, between, make_parser, run_tool
from benchmark.common.kept_policies import EVAL_RETURN, best_row, pick_policy, read_kept_scores
from benchmark.common.run_directories import EVALUATIONS, UnusableRunError, read_rows
from benchmark.common.scripts import load_script
from benchmark.evaluate.all_kept import SELECTION_SEED, evaluate_all
from benchmark.evaluate.episodes import Settings, describe, play

POLL_SECONDS = 0.5


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"""must be a JSON object such as '{{"g": 9.8}}', not {text}""") from None


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = make_parser("evaluate", __doc__)
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="with --all, also a folder that holds runs at any depth")
    add("--episodes", type=between(1, 1_000_000), default=10, help="how many (default: 10)")
    add(
        "--seed",
        type=between(0, MAX_SEED),
        help=f"for the environments and the sampling (default: the run's; with --all, {SELECTION_SEED})",
    )
    add("--env-kwargs", type=json_object, metavar="JSON", help="laid over the run's own")
    add("--video", type=Path, metavar="FILE", help="record the first episode, as .mp4 or .gif")
    add_switch(parser, "deterministic", True, "take the most likely action; False samples (default: True)")
    add_switch(parser, "watch", False, f"evaluate each new checkpoint into {EVALUATIONS}, until the run finishes")
    add("--all", action="store_true", help="score every policy that --keep-every kept, and choose the best")
    add("--checkpoint", metavar="best|STEP", help="evaluate this kept policy (default: the latest checkpoint)")
    args = parser.parse_args(argv)
    if sum([args.watch, args.all, args.checkpoint is not None]) > 1:
        parser.error("pass only one of --watch, --all and --checkpoint.")
    if args.all and args.video:
        parser.error("--video records one policy. Run --all first, and then --checkpoint best with --video.")
    if args.video and args.video.suffix.lower() not in (".mp4", ".gif"):
        parser.error(f"--video must end in .mp4 or .gif, not {args.video.name}")
    return args


def settings_of(args: argparse.Namespace) -> Settings:
    return Settings(args.episodes, args.seed, args.deterministic, args.env_kwargs)


def evaluate(script: Any, policy: Path, args: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        film = Path(scratch, "video.mp4") if args.video else None
        returns = play(script, policy, settings_of(args), film, shown_as=args.run_dir if args.watch else None)
        if film:
            args.video.parent.mkdir(parents=True, exist_ok=True)
            if args.video.suffix.lower() == ".gif":
                from benchmark.evaluate.gif import write_gif

                gif = film.with_suffix(".gif")
                write_gif(film, gif)
                film = gif
            shutil.copyfile(film, args.video)
    return returns


def evaluate_newest(script: Any, args: argparse.Namespace) -> None:
    """Evaluate a private copy, so that the step and the weights belong together, and append a row."""
    import torch

    log = args.run_dir / EVALUATIONS
    settings = settings_of(args)._asdict()
    try:
        rows = list(read_rows(log)) if log.exists() else []
    except UnusableRunError as reason:
        raise ToolError(f"{reason}. Repair it, or move it out of {args.run_dir}.") from None
    if rows and rows[-1].get("settings") != settings:
        raise ToolError(f"{log} was made with {rows[-1].get('settings')}. Pass the same, or move that file away.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config.json", "script.py", "checkpoint.pt"):
            shutil.copyfile(args.run_dir / name, Path(scratch, name))
        returns = evaluate(script, Path(scratch), args)
        progress = torch.load(Path(scratch, "checkpoint.pt"), map_location="cpu", weights_only=True)["progress"]
    row = {
        "global_step": progress["global_step"],
        "wall_time": progress["wall_time"],
        EVAL_RETURN: statistics.mean(returns),
        "returns": returns,
        "settings": settings,
    }
    rows = [old for old in rows if old["global_step"] < row["global_step"]] + [row]
    partial = log.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
    partial.replace(log)
    print(f"step {row['global_step']:,}: {describe(returns, args.deterministic)}", flush=True)


def watch(args: argparse.Namespace) -> None:
    checkpoint = args.run_dir / "checkpoint.pt"
    script = None  # loaded once the run has saved, since its directory may not exist yet
    evaluated_mtime = None
    print(f"Watching for checkpoints in {args.run_dir} until the run finishes. Ctrl-C stops.", flush=True)
    while True:
        finished = (args.run_dir / "result.json").exists()  # first, so that the last checkpoint is not missed
        if checkpoint.exists() and checkpoint.stat().st_mtime_ns != evaluated_mtime:
            evaluated_mtime = checkpoint.stat().st_mtime_ns
            script = script or load_script(args.run_dir / "script.py")
            evaluate_newest(script, args)
        if finished:
            return
        time.sleep(POLL_SECONDS)


def seed_for_best(run_dir: Path, given: int | None) -> int | None:
    """By default, one that played no part in choosing the best policy."""
    best = best_row(read_kept_scores(run_dir))
    if given is None:
        return best.get("fresh_seed")
    if given == best["settings"].get("seed"):
        advice = "so its score there is too high. Leave out --seed for a fair one."
        print(f"warning: the best policy was chosen on --seed {given}, {advice}", file=sys.stderr)
    return given


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    if args.all:
        evaluate_all(args.run_dir, settings_of(args))
        return 0
    policy = pick_policy(args.run_dir, args.checkpoint)
    if args.checkpoint == "best":
        args.seed = seed_for_best(args.run_dir, args.seed)
    live = args.watch and not (args.run_dir / "result.json").exists()
    if args.checkpoint is None and not live and not (args.run_dir / "checkpoint.pt").exists():
        raise ToolError(
            f"there is no checkpoint.pt in {args.run_dir}. Pass the directory of one run that has saved, "
            "or wait for its first save."
        )
    import torch

    torch.set_num_threads(1)  # leave the cores to the training run
    if args.watch:
        watch(args)
    else:
        returns = evaluate(load_script(args.run_dir / "script.py"), policy, args)
        print("episodes:", *(f"{x:.2f}" for x in returns))
        print(describe(returns, args.deterministic))
    if args.checkpoint is not None:
        print(f"policy: {policy}")
    if args.video:
        print(f"video: {args.video}")
    return 0


if __name__ == "__main__":
    run_tool(main)
