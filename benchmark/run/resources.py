"""What the two cluster launchers share: the resources that one run asks for, and their flags."""

import argparse
import math
import re
from dataclasses import dataclass

from benchmark.common.cli import ToolError, as_flag, between
from benchmark.run.plan import PlannedRun

MEGABYTES_PER_UNIT = {"M": 1, "G": 1024, "T": 1024**2}
MINUTES_PER_UNIT = {"": 1, "m": 1, "h": 60, "d": 24 * 60}
DEFAULT_CPUS = 2
DEFAULT_MEGABYTES = 4096
MAX_MEGABYTES = 100 * MEGABYTES_PER_UNIT["T"]
MAX_MINUTES = 365 * MINUTES_PER_UNIT["d"]
SCRIPT_MEGABYTES = 1024  # roughly what a run needs besides its replay buffer
# The launchers that take each flag.
LAUNCHERS = {
    "cpus": ["slurm", "kubernetes"],
    "memory": ["slurm", "kubernetes"],
    "gpus": ["slurm", "kubernetes"],
    "time": ["slurm"],
    "partition": ["slurm"],
    "sbatch": ["slurm"],
    "image": ["kubernetes"],
    "volume_claim": ["kubernetes"],
    "wandb_secret": ["kubernetes"],
    "retries": ["kubernetes"],
}


def megabytes(text: str) -> int:
    size = 0
    if match := re.fullmatch(r"(?P<amount>\d{1,18}(\.\d+)?) ?(?P<unit>[MGT])(i?B|i)?", text.strip(), re.IGNORECASE):
        size = round(float(match["amount"]) * MEGABYTES_PER_UNIT[match["unit"].upper()])
    if not 1 <= size <= MAX_MEGABYTES:
        raise argparse.ArgumentTypeError(f"must be a size up to 100T with its unit, such as 500M or 4G, not {text}")
    return size


def minutes(text: str) -> int:
    """Slurm reads 1:30 as a minute and a half, and most people as 90 minutes, so that form is refused."""
    total = 0
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text.strip()):
        days, hours, whole, seconds = (int(part or 0) for part in match.groups())
        total = days * MINUTES_PER_UNIT["d"] + hours * MINUTES_PER_UNIT["h"] + whole + math.ceil(seconds / 60)
    elif match := re.fullmatch(r"(?P<amount>\d{1,18}(\.\d+)?)(?P<unit>[mhd]?)", text.strip(), re.IGNORECASE):
        total = round(float(match["amount"]) * MINUTES_PER_UNIT[match["unit"].lower()])
    if not 1 <= total <= MAX_MINUTES:
        raise argparse.ArgumentTypeError(
            f"must be a minute to a year, written as 90, 90m, 1.5h or 01:30:00, not {text}"
        )
    return total


def word(text: str) -> str:
    if not re.fullmatch(r"\S+", text):
        raise argparse.ArgumentTypeError(f"must be one word, not {text!r}")
    return text


def sbatch_option(text: str) -> tuple[str, str | bool]:
    """A name and its value, which is True for an option that takes none."""
    match = re.fullmatch(r"-{0,2}(?P<name>[a-z][a-z_-]*)(=(?P<value>.+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE on one line, such as account=lab, not {text!r}")
    return match["name"].replace("-", "_"), match["value"] or True


@dataclass
class Resources:
    cpus: int
    megabytes: int
    gpus: int
    at_once: int | None


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """Their defaults are None, so that a flag which the launcher would ignore can be noticed."""
    add = parser.add_argument_group("clusters").add_argument
    add("--launcher", choices=["local", "slurm", "kubernetes"], default="local", help="default: local")
    add("--cpus", type=between(1, 4096), help="cores per run (default: 2)")
    add("--memory", type=megabytes, metavar="SIZE", help="per run (default: 4G)")
    add("--gpus", type=between(0, 1024), help="per run (default: 0)")
    add("--time", type=minutes, help="slurm: before a run saves and is requeued (default: 1h)")
    add("--partition", type=word, help="slurm: default: the cluster's")
    add("--sbatch", type=sbatch_option, action="append", metavar="NAME=VALUE", help="slurm: any other option")
    add("--image", type=word, help="kubernetes: an image with the script's packages")
    add("--volume-claim", type=word, metavar="NAME", help="kubernetes: holds the run directories")
    add("--wandb-secret", type=word, metavar="NAME", help="kubernetes: a Secret with WANDB_API_KEY")
    add("--retries", type=between(0, 1000), help="kubernetes: per run (default: 3)")


def replay_megabytes(run: PlannedRun) -> float:
    """A replay buffer of Atari frames keeps one frame a step, and 5% more. 0 for a run that has no such buffer."""
    protocol = run.config.get("atari_protocol") or {}
    frame_bytes = protocol.get("img_height", 0) * protocol.get("img_width", 0)
    return 1.05 * run.args.get("buffer_size", 0) * frame_bytes / 2**20


def memory_warnings(runs: list[PlannedRun], resources: Resources) -> list[str]:
    """The script checks its memory only where it runs, which may be hours from now."""
    replay = max(map(replay_megabytes, runs))
    if not replay or replay + SCRIPT_MEGABYTES <= resources.megabytes:
        return []
    return [
        f"the replay buffer needs {replay / 1024:.1f}G, and a run gets {resources.megabytes / 1024:.1f}G in all. "
        f"Pass --memory {math.ceil((replay + SCRIPT_MEGABYTES) / 1024)}G, or lower --buffer-size."
    ]


def read_resources(args: argparse.Namespace) -> Resources:
    for name, launchers in LAUNCHERS.items():
        if getattr(args, name) is not None and args.launcher not in launchers:
            fix = f"Remove it, or add --launcher {' or '.join(launchers)}."
            raise ToolError(f"{as_flag(name)} does nothing here. {fix}")
    return Resources(
        cpus=args.cpus or DEFAULT_CPUS,
        megabytes=args.memory or DEFAULT_MEGABYTES,
        gpus=args.gpus or 0,
        at_once=args.workers,
    )
