"""From commands, environments and seeds to a plan: one checked, frozen training run for each environment and seed."""

import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmark.common.cli import BAD_INPUT, ToolError
from benchmark.common.commands import Command
from benchmark.common.processes import Child, signal_status, stop_all
from benchmark.common.run_directories import (
    ENV_SOURCE,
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


@dataclass
class PlannedRun:
    command: Command
    experiment_dir: Path
    env_id: str
    seed: int
    args: dict[str, Any] = field(default_factory=dict)  # what the flags amount to; empty if the script crashes at once
    config: dict[str, Any] = field(default_factory=dict)  # the whole config.json of that trial start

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


Variables = Callable[[PlannedRun], dict[str, str]]  # gives the environment variables to add for a run


def folder_name(text: str) -> str:
    """Safe on any file system. Text that had to change gets a digest, so that a/b and a:b stay apart."""
    safe = re.sub(r"[^\w.-]+", "_", text).strip(".-")[:MAX_FOLDER_NAME]
    if safe and safe == text:
        return text
    return f"{safe}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:6]}"


@dataclass
class Answer:
    """What a script says to an environment and some flags. If it crashes it says nothing, and its runs report that."""

    config: dict[str, Any]
    refusal: str | None


def ask_script(command: Command, env_ids: list[str], signals: list[int]) -> dict[str, Answer]:
    """Start the script on each environment, and stop it once it has written its config."""
    answers = {}
    with tempfile.TemporaryDirectory() as scratch:
        script = command.freeze(Path(scratch))
        run_dirs = {env_id: Path(scratch, str(i)) for i, env_id in enumerate(env_ids)}
        children: dict[str, Child] = {}
        try:
            for env_id, run_dir in run_dirs.items():
                own = [f"--env-id={env_id}", f"--run-dir={run_dir}", "--track=False", "--compile=False"]
                words = [*command.launcher, str(script), *command.flags, *own]
                children[env_id] = Child(words, run_dir / "output.log", command.variables)
            while children and not signals:
                time.sleep(POLL_SECONDS)
                for env_id, child in list(children.items()):
                    status = child.process.poll()
                    config = read_config(run_dirs[env_id]) if read_args(run_dirs[env_id]) else {}
                    if config or status is not None:
                        answers[env_id] = Answer(config, refusal=child.error() if status == BAD_INPUT else None)
                        child.stop(force=True)
                        child.process.wait()
                        del children[env_id]
        finally:
            stop_all(children.values())
    if signals:
        raise SystemExit(signal_status(signals[0]))
    return answers


def assign_commands(
    commands: list[Command], env_ids: list[str], workers: int, signals: list[int]
) -> dict[str, tuple[Command, dict[str, Any]]]:
    """For each environment, the first command that takes it, and the config that it wrote."""
    accepted: dict[str, tuple[Command, dict[str, Any]]] = {}
    refusals: dict[str, str] = {}
    for command in commands:
        waiting = [env_id for env_id in env_ids if env_id not in accepted]
        for first in range(0, len(waiting), workers):
            for env_id, answer in ask_script(command, waiting[first : first + workers], signals).items():
                if answer.refusal is None:
                    accepted[env_id] = command, answer.config
                # The first refusal is the one to show, unless it only says that this script is the one to use.
                elif env_id not in refusals or command.script.name in refusals[env_id]:
                    refusals[env_id] = answer.refusal
    if refused := [f"\n  {env_id}: {refusals[env_id]}" for env_id in env_ids if env_id not in accepted]:
        raise ToolError("nothing was started, because the script refuses:" + "".join(refused))
    return accepted


def make_plan(
    commands: list[Command], env_ids: list[str], seeds: range, out_dir: Path, workers: int, signals: list[int]
) -> list[PlannedRun]:
    """Nothing is written under `out_dir`."""
    accepted = assign_commands(commands, env_ids, workers, signals)
    for env_id, (command, config) in accepted.items():
        if ":" in env_id and config and ENV_SOURCE not in config:
            print(
                f"warning: {command.script.name} does not record the source of {env_id}, so an edit to it would go "
                "unnoticed. After one, pass another --out-dir.",
                file=sys.stderr,
            )
    runs = []
    for seed in seeds:  # outermost, so that a sweep cut short covers every environment
        for env_id in env_ids:
            command, config = accepted[env_id]
            args = config.get("args", {})
            sources = filter(None, [source_digest(command.source), env_source(config), initial_weights(config)])
            identity = digest(hyperparameters(args) or command.flags, *sources)
            experiment = f"{folder_name(args.get('exp_name') or command.script.stem)}-{identity}"
            runs.append(PlannedRun(command, out_dir / experiment, env_id, seed, args, config))
    return runs
