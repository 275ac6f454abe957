"""Habits of an environment that would otherwise give a wrong result, or a traceback that does not name the cause."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark.adapters.errors import RunError, UsageError
from benchmark.adapters.trees import parts_of

DISCRETE = gym.spaces.Discrete, gym.spaces.MultiDiscrete
OLD_INTERFACE = (
    "the environment has the interface of the old Gym. Derive it from gymnasium.Env, let reset(self, *, seed=None, "
    "options=None) return (obs, info), and let step return (obs, reward, terminated, truncated, info). Or wrap it in "
    "shimmy's GymV21CompatibilityV0."
)
OLD_SYMPTOMS = re.compile(r"reset\(\) got an unexpected .* '(seed|options)'|expected 5, got 4|inherit from .*gymnasium")
FOR_THE_LEARNER = {  # wrappers by name, since Gymnasium, its vector environments and other libraries each have theirs
    "NormalizeObservation": "its statistics would not be saved with the policy",
    "NormalizeReward": "returns would be logged in its units",
    "ClipReward": "returns would be logged in its units",
    "ClipRewardEnv": "returns would be logged in its units",
    "EpisodicLifeEnv": "each life would be logged as a game",
}


def layers_of(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the task, or to the first task of a vector environment."""
    while env is not None:
        yield env
        if isinstance(env, gym.vector.SyncVectorEnv):
            env = env.envs[0]
        else:
            env = env.env if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else None


def check_wrappers(env: Any) -> None:
    """Refuse wrappers that are meant for the learner. The script would take their output for the task's own."""
    reasons, changes_rewards = {}, ""
    for layer in layers_of(env):
        name = type(layer).__name__
        for kind in FOR_THE_LEARNER.keys() & {x.__name__ for x in type(layer).__mro__}:
            reasons[name] = FOR_THE_LEARNER[kind]
        if isinstance(layer, gym.RewardWrapper | gym.vector.VectorRewardWrapper):
            changes_rewards = name
        if changes_rewards and name == "RecordEpisodeStatistics":  # which marks the rewards that are the task's own
            reasons[changes_rewards] = FOR_THE_LEARNER["NormalizeReward"]
    if reasons:
        faults = " and ".join(f"{name} ({reason})" for name, reason in reasons.items())
        raise UsageError(f"leave out {faults}. The script standardises observations and rewards by itself.")


def stack(space: Any, rows: Sequence[Any]) -> Any:
    """Single observations as a fresh batch. One that does not fit its space is neither cast nor broadcast."""
    if (parts := parts_of(space)) is not None:
        batches = {key: stack(part, [row[key] for row in rows]) for key, part in parts.items()}
        return tuple(batches.values()) if isinstance(space, gym.spaces.Tuple) else batches
    try:
        batch = np.array(rows)
    except ValueError:  # their shapes differ
        batch = np.array([next(row for row in rows if np.shape(row) != space.shape)])
    if batch.shape[1:] != space.shape or not np.can_cast(batch.dtype, space.dtype, "same_kind"):
        raise RunError(
            f"the environment declares observations as {space.dtype} {space.shape}, but returns {batch.dtype} "
            f"{batch.shape[1:]}. Correct its observation_space."
        )
    return batch.astype(space.dtype, copy=False)


def check_ranges(obs: Any, space: Any, rows: Any, name: str = "") -> None:
    """One-hot encoding would turn a discrete observation outside its space into zeros. `obs` is a batch."""
    if (parts := parts_of(space)) is not None:
        for key, part in parts.items():
            check_ranges(obs[key], part, rows, f"{name}[{key!r}]")
    elif isinstance(space, DISCRETE):
        low, high = space.start, space.start + (space.nvec if space.shape else space.n) - 1  # type: ignore[union-attr]
        if (outside := (obs[rows] < low) | (obs[rows] > high)).any():
            value = obs[rows][np.argwhere(outside)[0, 0]]
            raise RunError(f"the observation{name} is {value}, outside its space {space}. Correct observation_space.")


def as_reward(reward: Any) -> float:
    if (reward := np.asarray(reward)).size != 1:
        raise RunError(f"a reward must be one number, not {reward}. Sum its parts in a wrapper.")
    return reward.item()
