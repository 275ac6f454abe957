"""Reading run directories. Nothing here executes a script or needs torch."""

import contextlib
import hashlib
import json
import math
import os
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from benchmark.common.cli import ToolError

# Flags that say where and how a run is executed or logged. Every other one defines what is learned.
EXECUTION_FLAGS = {
    *"cuda compile torch_deterministic num_threads subprocess_envs run_dir save_model checkpoint_seconds".split(),
    *"keep_every eval_every eval_episodes capture_video log_info".split(),
    *"exp_name track wandb_project_name wandb_entity tensorboard".split(),
}
TARGET_FLAGS = {"stop_at_return", "stop_at_success"}  # with one of them, the evaluations decide where a run ends
FORMATS = (1, 2)
RETURN = "charts/episodic_return"
EPISODES = "charts/episodes"  # how many episodes a row of the log stands for
EVALUATIONS = "evaluations.jsonl"  # written by benchmark.evaluate --watch
TAIL_BYTES = 65536  # of metrics.jsonl, in which to look for the latest return


class UnusableRunError(Exception):
    """A run that is unfinished or damaged. The message says how."""


def has_target(args: dict[str, Any]) -> bool:
    return any(args.get(name) is not None for name in TARGET_FLAGS)


def hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    """What the runs of one experiment have in common, which excludes values that the script derived from the task."""
    args = config.get("args", {})
    ignored = EXECUTION_FLAGS | {"env_id", "seed", *config.get("derived", ())}
    if not args.get("init_from"):
        ignored.add("init_from")
    if has_target(args):
        ignored -= {"eval_every", "eval_episodes"}
    return {name: value for name, value in args.items() if name not in ignored}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


def source_digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:8]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a log. A last line without its newline is still being written, or never was, and is skipped.

    A metric that is null was not finite. It is left out of its row, as if it had not been logged.
    """
    with path.open("rb") as log:
        for number, line in enumerate(log, 1):
            try:
                row = json.loads(line)
                if not (is_number(row["global_step"]) and is_number(row["wall_time"])):
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                if line.strip() and log.read().strip():
                    raise UnusableRunError(f"line {number} of {path.name} is damaged") from None
            else:
                yield {name: value for name, value in row.items() if value is not None}


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    return list(read_rows(run_dir / "metrics.jsonl"))


def read_config(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "config.json").read_bytes())


def read_result(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "result.json").read_bytes())


def read_args(run_dir: Path) -> dict[str, Any]:
    """The script's arguments, or nothing if it has not written them yet."""
    try:
        return dict(read_config(run_dir)["args"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def env_source(config: dict[str, Any]) -> str | None:
    """A digest of the environment's module. None for a built-in environment, or if the script records none."""
    return str(config.get("env_source_sha256") or "")[:8] or None


def initial_weights(config: dict[str, Any]) -> str | None:
    """A digest of the file that --init-from read, since one path may hold other weights later."""
    origin = config.get("origin")
    return str(origin.get("sha256"))[:8] if isinstance(origin, dict) else None


class Progress(NamedTuple):
    step: int
    episode_return: float | None


def latest_progress(run_dir: Path) -> Progress:
    """The last step and episode return in a log that may be missing, long or still growing."""
    step = 0
    try:
        with (run_dir / "metrics.jsonl").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            lines = log.readlines()
    except OSError:
        return Progress(step, None)
    for line in reversed(lines):
        try:
            row = json.loads(line)
            step = step or int(row["global_step"])
            return Progress(step, float(row[RETURN]))
        except (ValueError, KeyError, TypeError, OverflowError):
            continue
    return Progress(step, None)


class Experiment(NamedTuple):
    name: str
    digest: str  # of the settings and the source


class FinishedRun(BaseModel):
    dir: Path
    config: dict[str, Any]
    source: str  # a digest of script.py
    steps: int = Field(alias="global_step")  # this and the rest are from result.json
    wall_time: FiniteFloat
    train_return: FiniteFloat | None
    eval_returns: list[FiniteFloat]
    stopped_early: bool = False  # it reached its target, after `steps`

    @property
    def eval_return(self) -> float | None:
        return statistics.fmean(self.eval_returns) if self.eval_returns else None

    @property
    def args(self) -> dict[str, Any]:
        return self.config["args"]

    @property
    def seed(self) -> int:
        return self.args["seed"]

    @property
    def name(self) -> str:
        return str(self.args.get("exp_name") or "unnamed")

    @property
    def task(self) -> str:
        """The environment. With other arguments it is another task, and its scores are kept apart."""
        if kwargs := self.args.get("env_kwargs"):
            return f"{self.args['env_id']} {json.dumps(kwargs, sort_keys=True, ensure_ascii=False)}"
        return self.args["env_id"]

    @property
    def game(self) -> str:
        """The environment's id, or for an Atari game the one name that all its ids share."""
        protocol = self.config.get("atari_protocol")
        if isinstance(protocol, dict) and protocol.get("task_id"):
            return str(protocol["task_id"])
        return self.args["env_id"]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in hyperparameters(self.config).items() if name != "env_kwargs"}

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.name, digest(self.settings, *filter(None, [self.source, initial_weights(self.config)])))


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Blame the file of that name for whatever is wrong with the data read in this block."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        raise UnusableRunError(f"{name} is missing or damaged") from None


def check_log_is_whole(run_dir: Path, steps: int) -> None:
    if latest_progress(run_dir).step >= steps:  # which reads only the end
        return
    try:
        last = max((row["global_step"] for row in read_rows(run_dir / "metrics.jsonl")), default=0)
    except OSError:
        raise UnusableRunError("metrics.jsonl is missing") from None
    if last < steps:
        raise UnusableRunError(f"metrics.jsonl is damaged: it stops at step {last:,} of {steps:,}")


def read_run(run_dir: Path) -> FinishedRun:
    with reading("config.json"):
        config = read_config(run_dir)
        if config["format"] not in FORMATS:
            raise UnusableRunError(f"its format is {config['format']}, which needs a newer BriskRL")
        args = config["args"]
        if not (isinstance(args["env_id"], str) and isinstance(args["seed"], int)):
            raise ValueError
        if not (run_dir / "result.json").exists():
            raise UnusableRunError(f"unfinished, at {latest_progress(run_dir).step / args['total_timesteps']:.0%}")
    with reading("script.py"):
        source = source_digest((run_dir / "script.py").read_bytes())
    with reading("result.json"):
        run = FinishedRun.model_validate(read_result(run_dir) | {"dir": run_dir, "config": config, "source": source})
    check_log_is_whole(run_dir, run.steps)
    return run


def find_run_dirs(roots: Iterable[Path]) -> list[Path]:
    """Every run directory at or below the roots, once each. One that holds only its log counts too."""
    found = []
    seen: set[Path] = set()
    for root in roots:
        if not root.is_dir():
            raise ToolError(f"{root} is not a directory. Pass a run directory, or a folder that holds some.")
        for folder, children, files in os.walk(root, followlinks=True):
            path = Path(folder).resolve()
            if path in seen:  # through a link, or another root
                children.clear()
                continue
            seen.add(path)
            children.sort()
            if "metrics.jsonl" in files or "output.log" in files or ("config.json" in files and "script.py" in files):
                found.append(Path(folder))
                if "wandb" in children:  # W&B keeps an output.log of its own
                    children.remove("wandb")
    return found
