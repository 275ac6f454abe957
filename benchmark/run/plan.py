"""From commands, environments and seeds to a plan: one checked, frozen training run for each environment and seed."""

import hashlib
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmark.common.cli import BAD_INPUT, ToolError
from benchmark.common.commands import Command
from benchmark.common.machine import count_cores, free_megabytes, list_gpus
from benchmark.common.processes import Child, signal_status
from benchmark.common.run_directories import (
    UnusableRunError,
    digest,
    env_source,
    hyperparameters,
    initial_weights,
    read_args,
    read_config,
    read_run,
    source_digest,
)

MAX_FOLDER_NAME = 80  # characters
POLL_SECONDS = 0.05
START_MEGABYTES = 2048  # of a GPU's memory, generously, for a script that has yet to train


@dataclass
class PlannedRun:
    command: Command
    experiment_dir: Path
    env_id: str
    seed: int
    config: dict[str, Any] = field(default_factory=dict)  # from a trial start; empty if the script crashes at once
    variables: dict[str, str] = field(default_factory=dict)  # to add to its environment

    @property
    def args(self) -> dict[str, Any]:
        return self.config.get("args", {})

    @property
    def dir(self) -> Path:
        return self.experiment_dir / folder_name(self.env_id) / f"seed-{self.seed}"

    @property
    def log(self) -> Path:
        return self.dir / "output.log"

    @property
    def finished(self) -> bool:
        return (self.dir / "result.json").exists()

    def fault(self) -> str:
        """Why a finished run's result cannot be used, and the way out. Empty if it can."""
        try:
            config = read_run(self.dir).config
        except UnusableRunError as reason:
            return f"{reason}. Restore it, or delete {self.dir} to train again"
        if self.config and env_source(config) != env_source(self.config):
            return f"the environment was edited before this run began. Delete {self.dir}, which holds another task"
        if self.config and initial_weights(config) != initial_weights(self.config):
            return f"the source of --init-from changed before this run began. Delete {self.dir} to train again"
        return ""

    @property
    def name(self) -> str:
        return f"{self.env_id} seed {self.seed}"

    def words(self, threads: int, *defaults: str) -> list[str]:
        """The command line. The user's flags follow the thread count and the `defaults`, so they win."""
        script = str((self.experiment_dir / self.command.script.name).absolute())
        own = [f"--env-id={self.env_id}", f"--seed={self.seed}", f"--run-dir={self.dir}"]
        return [*self.command.launcher, script, f"--num-threads={threads}", *defaults, *self.command.flags, *own]

    def with_flags(self, flags: list[str], experiment_dir: Path) -> "PlannedRun":
        """The same environment and seed in another experiment."""
        command = replace(self.command, flags=self.command.flags + flags)
        return replace(self, command=command, experiment_dir=experiment_dir)


def folder_name(text: str) -> str:
    """Safe on any file system. Text that had to change gets a digest, so that a/b and a:b stay apart."""
    safe = re.sub(r"[^\w.-]+", "_", text).strip(".-")[:MAX_FOLDER_NAME]
    if safe and safe == text:
        return text
    return f"{safe}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:6]}"


def ask_script(command: Command, env_id: str, signals: list[int]) -> dict[str, Any] | str:
    """Start the script, and kill it once it has written its config. Return that, or its refusal.

    If it crashes, the config is empty, and its runs report the error.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run_dir = Path(scratch, "run")
        own = [f"--env-id={env_id}", f"--run-dir={run_dir}", "--track=False", "--compile=False"]
        words = [*command.launcher, str(command.freeze(Path(scratch))), *command.flags, *own]
        child = Child(words, run_dir / "output.log", command.variables)
        try:
            while child.process.poll() is None and not read_args(run_dir) and not signals:
                time.sleep(POLL_SECONDS)
        finally:
            child.stop(force=True)
        if child.process.wait() == BAD_INPUT:
            return child.error()
        return read_config(run_dir) if read_args(run_dir) else {}


def choose_command(commands: list[Command], env_id: str, signals: list[int]) -> tuple[Command, dict[str, Any]] | str:
    """The first command that takes the environment, and the config that it wrote. Or else the refusal to show."""
    refusal = ""
    for command in commands:
        if signals:
            break
        answer = ask_script(command, env_id, signals)
        if not isinstance(answer, str):
            return command, answer
        if not refusal or command.script.name in refusal:  # the first one, unless that only points to this script
            refusal = answer
    return refusal


def make_plan(
    commands: list[Command], env_ids: list[str], seeds: range, out_dir: Path, workers: int, signals: list[int]
) -> list[PlannedRun]:
    """Nothing is written under `out_dir`."""
    print(f"Checking {', '.join(env_ids)} ...", flush=True)
    room = [max(1, free_megabytes(gpu) // START_MEGABYTES) for gpu in list_gpus()[:1]]
    with ThreadPoolExecutor(min(workers, count_cores(), *room)) as pool:
        answers = list(pool.map(lambda env_id: choose_command(commands, env_id, signals), env_ids))
    if signals:
        raise SystemExit(signal_status(signals[0]))
    templates, refusals = [], []
    for env_id, answer in zip(env_ids, answers):
        if isinstance(answer, str):
            refusals.append(f"\n  {env_id}: {answer}")
            continue
        command, config = answer
        sources = filter(None, [source_digest(command.source), env_source(config), initial_weights(config)])
        identity = digest(hyperparameters(config) or command.flags, *sources)
        name = folder_name(config.get("args", {}).get("exp_name") or command.script.stem)
        templates.append(PlannedRun(command, out_dir / f"{name}-{identity}", env_id, 0, config, command.variables))
    if refusals:
        raise ToolError("nothing was started, because the script refuses:" + "".join(refusals))
    # Seeds are outermost, so that a sweep cut short covers every environment.
    return [replace(template, seed=seed) for seed in seeds for template in templates]
