"""The command line of benchmark.evaluate."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from tyro.conf import Positional

from benchmark.common.cli import MAX_SEED, ToolError, parse_flags, read_with, run_tool, whole
from benchmark.common.files import write_whole
from benchmark.common.kept_policies import KEPT_SCORES, best_row, pick_policy, read_kept_scores
from benchmark.common.scripts import load_script, script_of
from benchmark.evaluate.all_kept import SELECTION_SEED, evaluate_all
from benchmark.evaluate.episodes import Settings, describe, play
from benchmark.evaluate.gif import write_gif
from benchmark.evaluate.watching import watch


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise ValueError(f"""must be a JSON object such as '{{"g": 9.8}}', not {text}""") from None


Json = Annotated[dict[str, Any] | None, read_with(json_object, "JSON")]


@dataclass
class Flags:
    """Evaluate a run's checkpoint, finished or not. This executes the run directory's script.py.

    python -m benchmark.evaluate RUN_DIR --episodes 100 --video policy.gif

    python -m benchmark.evaluate RUN_DIR --watch

    python -m benchmark.evaluate RUN_DIR_OR_SWEEP --all
    """

    run_dir: Positional[Path]  # with --all, also a folder that holds runs at any depth
    episodes: Annotated[int, whole(1, 1_000_000)] = 10  # how many
    seed: Annotated[int | None, whole(0, MAX_SEED)] = None  # of the episodes; if unset the run's, or with --all 1000000
    env_kwargs: Json = None  # laid over the run's own --env-kwargs and --eval-env-kwargs
    video: Path | None = None  # record the first episode, as .mp4 or .gif
    deterministic: bool = True  # take the most likely action; False samples
    watch: bool = False  # play in real time in a window, and score each new checkpoint, until the run finishes
    all: bool = False  # score every policy that --keep-every kept, and choose the best
    checkpoint: Annotated[str | None, read_with(str, "best|STEP")] = None  # a kept policy, in place of the latest


def seed_for_best(run_dir: Path, given: int | None) -> int | None:
    """By default, one that played no part in choosing the best policy."""
    best = best_row(read_kept_scores(run_dir)) if (run_dir / KEPT_SCORES).exists() else {}
    if given is not None and given == best.get("settings", {}).get("seed", SELECTION_SEED):
        advice = "so its score there is too high. Leave out --seed for a fair one."
        print(f"warning: the best policy was chosen on --seed {given}, {advice}", file=sys.stderr)
    return best.get("fresh_seed") if given is None else given


def main(argv: list[str]) -> int:
    flags = parse_flags(Flags, argv, "evaluate")
    run_dir, video, status = flags.run_dir, flags.video, 0
    if flags.all and (flags.watch or flags.checkpoint is not None or video):
        raise ToolError(
            "--watch, --checkpoint and --video are for one policy. Run --all first, then --checkpoint best."
        )
    if video and video.suffix.lower() not in (".mp4", ".gif"):
        raise ToolError(f"--video must end in .mp4 or .gif, not {video.name}")
    torch.set_num_threads(1)  # leave the cores to a training run
    settings = Settings(flags.episodes, flags.seed, flags.deterministic, flags.env_kwargs or None)
    if flags.all:
        evaluate_all(run_dir, settings)
        return 0
    policy = pick_policy(run_dir, flags.checkpoint, will_wait=flags.watch and not (run_dir / "result.json").exists())
    if flags.checkpoint == "best":
        settings = settings._replace(seed=seed_for_best(run_dir, flags.seed))

    def score(script: Any, path: Path) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            film = Path(scratch, "video.mp4")
            scores = play(script, path, settings, video and film, shown_as=policy)
            if video and video.suffix.lower() == ".gif":
                write_gif(film, film := film.with_suffix(".gif"))
            if video:
                write_whole(video, film.read_bytes())
        return scores

    if flags.watch:
        status = watch(run_dir, policy, settings, score)
    if not flags.watch or policy != run_dir:
        scores = score(load_script(script_of(run_dir)), policy)
        print("episodes:", *(f"{x:.2f}" for x in scores["returns"]))
        print(describe(scores, flags.deterministic))
    if policy != run_dir:
        print(f"policy: {policy}")
    if video:
        print(f"video: {video}")
    return status


if __name__ == "__main__":
    run_tool(main)
