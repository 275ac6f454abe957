"""Whether the runs of a sweep log to Weights & Biases, and with which group and tags."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmark.common.commands import Command
from benchmark.run.plan import PlannedRun


def wandb_is_set_up() -> bool:
    try:
        import wandb

        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
        return mode in ("offline", "dryrun") or (mode != "disabled" and wandb.login(prompt=False, verify=False))
    except Exception:  # a broken W&B set-up is no reason to lose a night's runs
        return False


def settle_tracking(track: bool | None, commands: list[Command], is_set_up: Callable[[], bool], if_not: str) -> str:
    """Add the --track flag that the runs need, and return a line that says where the logs go."""
    if track is None and commands[0].mentions("--track"):
        return "W&B: as the command's --track says."
    reason = "--track is off"
    if track is None:
        track, reason = is_set_up(), if_not
    for command in commands:
        command.flags = [*command.flags, f"--track={track}"]
    return "Logging to W&B, each run under its experiment's group." if track else f"Logs stay local ({reason})."


def git_commit(script: Path) -> str | None:
    """Of the repository that holds the script, or else the one that we are in."""
    for folder in (script.parent, Path.cwd()):
        try:
            words = ["git", "-C", str(folder), "rev-parse", "--short=12", "HEAD"]
            return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            continue
    return None


def wandb_variables(run: PlannedRun, commit: str | None) -> dict[str, str]:
    """The experiment is the group, and the commit joins the user's own tags."""
    variables = {"WANDB_RUN_GROUP": run.experiment_dir.name}
    if tags := [tag for tag in (os.environ.get("WANDB_TAGS"), commit) if tag]:
        variables["WANDB_TAGS"] = ",".join(tags)
    return variables
