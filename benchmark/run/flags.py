"""The flags of benchmark.run, and the ways to write a size or a time."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import UseAppendAction, arg

from benchmark.common.cli import MAX_SEED, MAX_SEEDS, MAX_WORKERS, ToolError, as_flag, read_with, whole

MEGABYTES_PER_UNIT = {"M": 1, "G": 1024, "T": 1024**2}
MINUTES_PER_UNIT = {"": 1, "m": 1, "h": 60, "d": 24 * 60}
MAX_MEGABYTES = 100 * MEGABYTES_PER_UNIT["T"]
MAX_MINUTES = 365 * MINUTES_PER_UNIT["d"]
# The flags that only a cluster takes.
CLUSTER_FLAGS = {
    "slurm": ["cpus", "memory", "gpus", "time", "partition", "sbatch"],
    "kubernetes": ["cpus", "memory", "gpus", "image", "volume_claim", "wandb_secret", "retries"],
}


def megabytes(text: str) -> int:
    size = 0
    if match := re.fullmatch(r"(?P<amount>\d{1,18}(\.\d+)?) ?(?P<unit>[MGT])(i?B|i)?", text.strip(), re.IGNORECASE):
        size = round(float(match["amount"]) * MEGABYTES_PER_UNIT[match["unit"].upper()])
    if not 1 <= size <= MAX_MEGABYTES:
        raise ValueError(f"must be a size up to 100T with its unit, such as 500M or 4G, not {text}")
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
        raise ValueError(f"must be a minute to a year, written as 90, 90m, 1.5h or 01:30:00, not {text}")
    return total


def word(text: str) -> str:
    if not re.fullmatch(r"\S+", text):
        raise ValueError(f"must be one word, not {text!r}")
    return text


def sbatch_option(text: str) -> tuple[str, str | bool]:
    """A name and its value, which is True for an option that takes none."""
    match = re.fullmatch(r"-{0,2}(?P<name>[a-z][a-z_-]*)(=(?P<value>.+))?", text)
    if not match:
        raise ValueError(f"must be NAME=VALUE on one line, such as account=lab, not {text!r}")
    return match["name"].replace("-", "_"), match["value"] or True


Name = Annotated[str | None, read_with(word, "NAME")]
Size = Annotated[int, read_with(megabytes, "SIZE"), arg(help_behavior_hint="(default: 4G)")]
Options = UseAppendAction[list[Annotated[Any, read_with(sbatch_option, "NAME=VALUE")]]]


@dataclass
class Flags:
    """Run seeds x environments. The same call again skips finished runs and resumes interrupted ones.

    python -m benchmark.run --env-ids HalfCheetah-v4 Hopper-v4 --num-seeds 3

    python -m benchmark.run --env-ids Hopper-v4 --command "python my_fork.py" -- --total-timesteps 3e5

    Arguments after -- go to every run.
    """

    env_ids: list[str]  # the environments
    command: str | None = None  # the script and its flags; if unset, the PPO script that fits each environment
    num_seeds: Annotated[int, whole(1, MAX_SEEDS)] = 3  # seeds per environment
    start_seed: Annotated[int, whole(0, MAX_SEED)] = 1  # the first seed
    workers: Annotated[int | None, whole(1, MAX_SEEDS)] = None  # runs at a time; if unset, one per core, or all
    out_dir: Path = Path("runs/benchmark")  # where the runs go
    track: bool | None = None  # log to W&B; if unset, when there is a login or WANDB_MODE=offline
    dry_run: bool = False  # check and print the plan, and train nothing

    launcher: Literal["local", "slurm", "kubernetes"] = "local"  # where the runs train
    cpus: Annotated[int, whole(1, 4096)] = 2  # clusters: cores per run
    memory: Size = 4096  # clusters: memory per run, such as 500M or 16G
    gpus: Annotated[int, whole(0, 1024)] = 0  # clusters: GPUs per run
    time: Annotated[int, read_with(minutes, "TIME")] = 60  # slurm: minutes, or as in 2h, until a run is requeued
    partition: Name = None  # slurm: if unset, the cluster's default
    sbatch: Options = field(default_factory=list)  # slurm: any other option
    image: Name = None  # kubernetes: an image with the script's packages
    volume_claim: Name = None  # kubernetes: the claim that holds the run directories
    wandb_secret: Name = None  # kubernetes: a Secret with WANDB_API_KEY
    retries: Annotated[int, whole(0, 1000)] = 3  # kubernetes: per run

    def __post_init__(self) -> None:
        self.env_ids = list(dict.fromkeys(self.env_ids))
        if not self.env_ids:
            raise ToolError("--env-ids names no environment. Give one or more, such as Hopper-v4.")
        if self.launcher == "local" and (self.workers or 0) > MAX_WORKERS:
            raise ToolError(f"--workers must be at most {MAX_WORKERS:,} on one machine, not {self.workers}.")
        for name, value in vars(self).items():
            launchers = [launcher for launcher, names in CLUSTER_FLAGS.items() if name in names]
            if launchers and self.launcher not in launchers and value != getattr(Flags, name, []):
                raise ToolError(
                    f"{as_flag(name)} does nothing here. Remove it, or add --launcher {' or '.join(launchers)}."
                )
