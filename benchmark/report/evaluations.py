"""What it takes to put the evaluations of several runs in one curve: the same conditions, and the same steps."""

import json
import math
from typing import Any, NamedTuple

from benchmark.common.run_directories import FinishedRun, is_number


class Evaluation(NamedTuple):
    """How a run's evaluation episodes were played."""

    episodes: int | None
    seed: int | None
    deterministic: bool
    env_kwargs: dict[str, Any]
    env_source: str | None

    @property
    def conditions(self) -> str:
        """What decides the expected return. Scores under other conditions measure something else."""
        words = ["deterministic" if self.deterministic else "sampled"]
        if self.env_kwargs:
            words.append(f"with {json.dumps(self.env_kwargs, sort_keys=True, ensure_ascii=False)}")
        if self.env_source:
            words.append(f"on source {self.env_source}")
        return " ".join(words)

    @property
    def command(self) -> str:
        """The conditions, and what only decides the noise."""
        seed = "the run's seed" if self.seed is None else f"seed {self.seed}"
        return f"{self.episodes} episodes from {seed}, {self.conditions}"


def describe_evaluation(run: FinishedRun, row: dict[str, Any]) -> Evaluation:
    """From any row of a run's evaluations. Only those of benchmark.evaluate have settings of their own."""
    settings = row.get("settings")
    if not isinstance(settings, dict):
        settings = {"episodes": run.args.get("eval_episodes")}
    return Evaluation(
        episodes=settings.get("episodes"),
        seed=settings.get("seed"),
        deterministic=settings.get("deterministic", True),
        env_kwargs=(run.args.get("eval_env_kwargs") or {}) | (settings.get("env_kwargs") or {}),
        env_source=row.get("env_source"),
    )


def occasion(run: FinishedRun, step: float) -> float:
    """The multiple of --keep-every for which the policy of this step was kept, or infinity for the last policy."""
    if step >= run.steps:
        return math.inf
    interval = run.args.get("keep_every")
    return step // interval * interval if interval and is_number(interval) else step


def shared_policies(kept: list[tuple[FinishedRun, list[float]]]) -> list[list[int]]:
    """For each run and its kept steps, the positions of those policies that have a counterpart in every other run.

    An asynchronous script reaches each multiple of --keep-every at a slightly different step in every run.
    """
    occasions = [[occasion(run, step) for step in steps] for run, steps in kept]
    shared = sorted(set.intersection(*map(set, occasions)))
    return [[own.index(each) for each in shared] for own in occasions]
