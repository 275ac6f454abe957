"""Real observations from a run's environment, and the names of the exported file's inputs and outputs."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import optree

from benchmark.adapters.actions import split
from benchmark.common.cli import ToolError

STEPS = 256
ACTIONS, MEMORY, NEXT_MEMORY = "actions", "memory", "next_memory"


def name_parts(nested: Any, name: str) -> dict[str, Any]:
    """The arrays of nested Dicts and Tuples, as NAME.KEY and NAME.0."""
    if not isinstance(nested, Mapping | tuple):
        return {name: nested}
    parts = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
    return {inner: x for key, part in parts for inner, x in name_parts(part, f"{name}.{key}").items()}


@dataclass
class Recording:
    """Consecutive steps of one environment. Every array is [steps, ...]."""

    obs: Any
    starts: np.ndarray  # true at an episode's first step
    actions: dict[str, np.ndarray]  # as they were sampled, by the names of the file's outputs
    entries: list[Any]  # of an observation, those that the policy takes

    def observations(self, steps: np.ndarray) -> Any:
        return optree.tree_map(lambda array: array[steps], self.obs)

    def inputs(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        """The observations of these steps, by the names of the file's inputs, in the order of `entries`."""
        obs, inputs = self.observations(steps), {}
        for entry in self.entries:
            name = ".".join(map(str, entry.keys if isinstance(obs, Mapping) else ["obs", *entry.keys]))
            name = f"obs.{name}" if name in (*self.actions, ACTIONS, MEMORY, NEXT_MEMORY, "") else name
            if name in inputs:
                raise ToolError(f"two entries of the observation would both be the input {name!r}. Rename one.")
            inputs[name] = entry.find(obs)
        return inputs


def record(script: ModuleType, saved: Path) -> Recording:
    """Play the environment of the run's evaluations. Sampled actions visit more states than the likeliest do."""
    config, checkpoint = script.load_run(saved)
    args, policy = config["args"], script.load_policy(saved, deterministic=False)
    args = replace(args, env_kwargs=script.laid_over(args.env_kwargs, args.eval_env_kwargs))
    if (now := script.read_spaces(args)) != checkpoint["spaces"]:
        raise script.UsageError(f"it was trained on {checkpoint['spaces']}, not on {now}. Restore the environment.")
    script.seed_globals(args.seed, "export")
    steps: list[Any] = []
    with contextlib.closing(script.Envs(args, checkpoint["spaces"], [0])) as envs:
        starts: Any = np.ones(len(envs.obs), bool)
        for _ in range(STEPS):
            actions = inspect.unwrap(policy)(envs.raw_obs, starts)  # a pool takes them flat
            batch: Any = envs.raw_obs, starts, actions
            steps.append(optree.tree_map(lambda rows: np.array(rows[0]), batch))
            was_real, step = envs.real, envs.step(actions)
            starts = step.done | (starts & ~was_real)
    obs, starts, actions = optree.tree_map(lambda *rows: np.stack(rows), *steps)
    return Recording(obs, starts, name_actions(actions, checkpoint["spaces"]), script.load_module(saved).entries)


def name_actions(flat: Any, spaces: Any) -> dict[str, Any]:
    """A pool's actions, an array or a tensor, as the file's outputs."""
    return name_parts(split(flat, spaces.action_form) if spaces.action_form else flat, ACTIONS)
