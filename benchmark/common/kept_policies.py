"""The policies that --keep-every leaves in a run directory, and their scores. Nothing here needs torch."""

import hashlib
import re
import shlex
from pathlib import Path
from typing import Any

from benchmark.common.cli import ToolError
from benchmark.common.run_directories import UnusableRunError, is_number, read_rows

KEPT_FOLDER = "checkpoints"
KEPT_SCORES = "kept_scores.jsonl"  # a row for each kept policy, written by benchmark.evaluate --all
BEST = "best.pt"
EVAL_RETURN = "eval/episodic_return"
EVAL_SUCCESS = "eval/success_rate"
MAX_STEPS_LISTED = 12


def kept_policies(run_dir: Path) -> dict[int, Path]:
    """By step, in rising order."""
    paths = (run_dir / KEPT_FOLDER).glob("*.pt")
    return dict(sorted((int(path.stem), path) for path in paths if re.fullmatch("[0-9]+", path.stem)))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_kept_scores(run_dir: Path) -> list[dict[str, Any]]:
    """The rows of the latest --all. They must cover the policies that are there now; deleted ones keep their row."""
    command = f"python -m benchmark.evaluate {shlex.quote(str(run_dir))} --all"
    try:
        rows = list(read_rows(run_dir / KEPT_SCORES))
    except FileNotFoundError:
        raise UnusableRunError(f"its kept policies have no scores yet. Run: {command}") from None
    except UnusableRunError:
        rows = []
    if not rows or not all(is_number(row.get(EVAL_RETURN)) and isinstance(row.get("settings"), dict) for row in rows):
        raise UnusableRunError(f"{KEPT_SCORES} is damaged. Run: {command}")
    scored = {row["global_step"]: row.get("sha256") for row in rows}
    for step, path in kept_policies(run_dir).items():
        if scored.get(step) != file_digest(path):
            raise UnusableRunError(f"{path.name} is newer than the scores in {KEPT_SCORES}. Run again: {command}")
    return rows


def best_row(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The highest mean return. Of several, the one that was trained longest."""
    return max(rows, key=lambda row: (row[EVAL_RETURN], row["global_step"]))


def pick_policy(run_dir: Path, checkpoint: str | None, will_wait: bool = False) -> Path:
    """What to give `load_policy` for `best`, a step, or None: the latest, which must exist unless we `will_wait`."""
    if checkpoint is None:
        if not will_wait and not (run_dir / "checkpoint.pt").exists():
            advice = "Pass the directory of one run that has saved, or wait for its first save."
            raise ToolError(f"there is no checkpoint.pt in {run_dir}. {advice}")
        return run_dir
    policies, best = kept_policies(run_dir), run_dir / KEPT_FOLDER / BEST
    if checkpoint == "best" and best.exists() and not (run_dir / KEPT_SCORES).exists():
        return best  # that of --eval-every
    if not policies:
        raise ToolError(
            f"there are no kept policies in {run_dir / KEPT_FOLDER}. Pass the directory of one run that was trained "
            "with --keep-every, or leave out --checkpoint to use the latest checkpoint."
        )
    if checkpoint == "best":
        try:
            step = best_row(read_kept_scores(run_dir))["global_step"]
        except UnusableRunError as reason:
            raise ToolError(f"the best policy of {run_dir} is not known: {reason}") from None
        if step not in policies:
            raise ToolError(
                f"the best policy of {run_dir}, that of step {step}, has been deleted. "
                "To choose among the others, run benchmark.evaluate with --all again."
            )
        return policies[step]
    try:
        wanted = float(checkpoint)
    except ValueError:
        raise ToolError(f"--checkpoint must be best or a step, not {checkpoint!r}.") from None
    if wanted not in policies:
        nearest = sorted(sorted(policies, key=lambda step: abs(step - wanted))[:MAX_STEPS_LISTED])
        raise ToolError(
            f"{run_dir} kept no policy at step {checkpoint}. The nearest steps are {', '.join(map(str, nearest))}."
        )
    return policies[int(wanted)]
