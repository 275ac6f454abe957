"""Whether the runs of a sweep log to Weights & Biases, and with which group and tags."""

import os
import subprocess
from pathlib import Path

from benchmark.common.commands import Command
from benchmark.run.flags import Flags
from benchmark.run.plan import PlannedRun


def wandb_is_set_up() -> bool:
    try:
        import wandb

        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
        return mode in ("offline", "dryrun") or (mode != "disabled" and wandb.login(prompt=False, verify=False))
    except Exception:  # a broken W&B set-up is no reason to lose a night's runs
        return False


def settle_tracking(args: Flags, commands: list[Command]) -> str:
    """Add the --track flag that the runs need, and return a line that says where the logs go."""
    if args.track is not None:
        track, reason = args.track, "--track is off"
    elif commands[0].mentions("--track"):
        return "W&B: as the command's --track says."
    elif args.launcher == "kubernetes":  # this machine's login is of no use to a pod
        track, reason = bool(args.wandb_secret), "there is no --wandb-secret"
    else:
        track, reason = wandb_is_set_up(), "W&B is not set up: run `wandb login`"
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
