"""Real observations from a run's environment, and their names as inputs of the exported file."""

import contextlib
import copy
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from benchmark.common.cli import ToolError

MAX_STEPS = 256
MAX_EPISODES = 16  # each opens the environment again
ACTIONS, MEMORY, NEXT_MEMORY = "actions", "memory", "next_memory"  # the file's other names

Policy = Callable[..., Any]


def map_entries(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply a function to each array of nested Dict and Tuple observations, keeping the nesting."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: map_entries(function, *(obs[key] for obs in observations)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_entries(function, *parts) for parts in zip(*observations))
    return function(*observations)


def entries(obs: Any, path: tuple[Any, ...]) -> list[tuple[str, np.ndarray]]:
    if not isinstance(obs, Mapping | tuple):
        return [(".".join(map(str, path)), obs)]
    parts = obs.items() if isinstance(obs, Mapping) else enumerate(obs)
    return [entry for key, part in parts for entry in entries(part, (*path, key))]


def as_inputs(obs: Any) -> dict[str, np.ndarray]:
    """The arrays of an observation by the names of the file's inputs, in the order of `map_entries`."""
    found = entries(obs, () if isinstance(obs, Mapping) else ("obs",))
    names = [f"obs.{name}" if name in (ACTIONS, MEMORY, NEXT_MEMORY, "") else name for name, _ in found]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ToolError(f"two entries of the observation would both be the input {min(repeated)!r}. Rename one.")
    return {name: array for name, (_, array) in zip(names, found)}


def without(obs: Any, hidden: list[str], prefix: str = "") -> Any:
    """Drop the Dict entries with these dotted names."""
    if isinstance(obs, Mapping):
        kept = [key for key in obs if f"{prefix}{key}" not in hidden]
        return {key: without(obs[key], hidden, f"{prefix}{key}.") for key in kept}
    if isinstance(obs, tuple):
        return tuple(without(part, hidden, f"{prefix}{i}.") for i, part in enumerate(obs))
    return obs


@dataclass
class Recording:
    """Consecutive steps of one environment. Every array is [steps, ...]."""

    obs: Any
    starts: np.ndarray  # true at an episode's first step
    actions: np.ndarray  # as they were sampled

    def observations(self, steps: np.ndarray) -> Any:
        """Those of these steps, as a batch."""
        return map_entries(lambda array: array[steps], self.obs)


class EnoughSteps(BaseException):
    """Ends an evaluation early."""


def record(script: ModuleType, saved: Path, critic_only: list[str]) -> Recording:
    """Listen in on the script's `evaluate`, which knows how to open the environment. Sampling visits more states."""
    policy = script.load_policy(saved, deterministic=False)
    steps: list[tuple[Any, ...]] = []

    def listen(obs: Any, episode_start: np.ndarray) -> np.ndarray:
        if len(steps) == MAX_STEPS:
            raise EnoughSteps
        actions = policy(obs, episode_start)
        steps.append(copy.deepcopy((without(obs, critic_only), episode_start, actions)))  # arrays may be reused
        return actions

    with (
        mock.patch.object(script, "load_policy", return_value=listen),
        contextlib.redirect_stderr(io.StringIO()),  # each episode's success rate
        contextlib.chdir(Path.cwd()),  # and back there, should the environment move
        contextlib.suppress(EnoughSteps),
    ):
        for seed in range(MAX_EPISODES):
            script.evaluate(saved, episodes=1, seed=seed, deterministic=False)
    if not steps:
        raise ToolError("the script's evaluate never calls the policy of its load_policy. Make it do so.")
    return Recording(*map_entries(lambda *rows: np.concatenate(rows), *steps))
