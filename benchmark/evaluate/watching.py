"""--watch: show the policy in a window, and score each new checkpoint, until the run finishes."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmark.common.cli import ToolError
from benchmark.common.files import write_whole
from benchmark.common.processes import exiting_on_signals
from benchmark.common.run_directories import EVALUATIONS, UnusableRunError, read_rows
from benchmark.common.scripts import load_script, script_of
from benchmark.evaluate import window
from benchmark.evaluate.episodes import Settings, describe
from benchmark.extras.video import start_child

POLL_SECONDS = 0.5
Scorer = Callable[[Any, Path], dict[str, Any]]  # from a script and a policy to its scores


def score_newest(script: Any, run_dir: Path, settings: Settings, score: Scorer) -> None:
    """Evaluate a private copy, so that the step and the weights belong together, and add a row to the log."""
    log = run_dir / EVALUATIONS
    try:
        rows = list(read_rows(log)) if log.exists() else []
    except UnusableRunError as reason:
        raise ToolError(f"{reason}. Repair it, or move it out of {run_dir}.") from None
    if rows and rows[-1].get("settings") != settings._asdict():
        raise ToolError(f"{log} was made with {rows[-1].get('settings')}. Pass the same, or move that file away.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config.json", "script.py", "checkpoint.pt"):
            shutil.copyfile(run_dir / name, Path(scratch, name))
        row = score(script, Path(scratch)) | {"settings": settings._asdict()}
        progress = torch.load(Path(scratch, "checkpoint.pt"), map_location="cpu", weights_only=True)["progress"]
    row = {name: progress[name] for name in ("global_step", "wall_time")} | row
    rows = [old for old in rows if old["global_step"] < row["global_step"]] + [row]
    write_whole(log, "".join(json.dumps(row) + "\n" for row in rows).encode())
    print(f"step {row['global_step']:,}: {describe(row, settings.deterministic)}", flush=True)


def watch(run_dir: Path, policy: Path, settings: Settings, score: Scorer) -> int:
    """`policy` is the run directory, or a kept policy, which is only shown."""
    checkpoint, scored_at = run_dir / "checkpoint.pt", None
    print(f"Watching {run_dir} until it finishes. Ctrl-C stops.", flush=True)
    while policy == run_dir and not (checkpoint.exists() or (run_dir / "result.json").exists()):
        time.sleep(POLL_SECONDS)
    script, viewer = load_script(script_of(run_dir)), None
    has_display = sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    with contextlib.ExitStack() as cleanup:
        if has_display and hasattr(script, "load_module"):
            cleanup.enter_context(exiting_on_signals())  # so that the window goes too
            options = settings._asdict() | {"run_dir": run_dir.absolute()}
            viewer = cleanup.enter_context(start_child(window.show, script, policy.absolute(), options))
            cleanup.callback(viewer.terminate)
        else:
            cause = "this is a fork from an earlier release" if has_display else "there is no display"
            print(f"warning: no window, since {cause}. To see the policy, use --video.", file=sys.stderr)
        is_finished = policy != run_dir
        while not is_finished:
            is_finished = (run_dir / "result.json").exists()  # first, so that the last checkpoint is not missed
            if checkpoint.exists() and scored_at != (saved_at := checkpoint.stat().st_mtime_ns):
                try:
                    score_newest(script, run_dir, settings, score)
                except ToolError as reason:
                    if not viewer:
                        raise
                    print(f"warning: not scored: {reason}", file=sys.stderr)
                scored_at = saved_at
            time.sleep(POLL_SECONDS)
        return int(bool(viewer and viewer.wait()))
