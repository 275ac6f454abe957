"""The origin of observations that lie far from 0.

A script measures such a number from its very first reading. Were that a wild one, float32 would round all later
readings to the same value. So where a first reading is far from 0, the median of several takes its place.
"""

import copy
from typing import Any

import numpy as np
import optree

FAR = 1000  # as in a script's `Spaces.encode`
FURTHER_RESETS = 4


def median_row(*batches: np.ndarray) -> np.ndarray:
    """A batch of one. Each number in it is a real reading, so it lies in its space."""
    rows = np.sort(np.concatenate(batches), axis=0)
    return rows[[len(rows) // 2]]


def choose_origin(envs: Any, unset: Any) -> None:
    if all(np.abs(part.astype(float)).max(initial=0) <= FAR for part in optree.tree_leaves(envs.raw_obs)):
        return
    readings = [envs.raw_obs]
    for _ in range(FURTHER_RESETS if getattr(envs.pool, "can_cut", False) else 0):  # there may be only one instance
        envs.raw_obs, envs.info = envs.pool.reset(np.arange(len(envs.obs)))
        readings.append(envs.raw_obs)
    envs.spaces.obs_origin = unset
    envs.spaces.read(optree.tree_map(median_row, *readings))
    envs.obs = envs.spaces.read(envs.raw_obs)


def attach(run: Any, script: Any) -> None:
    unset, is_due = copy.copy(run.spaces.obs_origin), False

    def begin() -> None:
        nonlocal is_due
        is_due = not run.spaces.obs_origin  # a checkpoint or --init-from would have brought one

    def choose_once(envs: Any) -> None:
        nonlocal is_due
        if is_due:
            choose_origin(envs, unset)
        is_due = False

    run.listeners["start"].append(begin)
    run.listeners["envs"].append(choose_once)
