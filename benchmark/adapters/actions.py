"""A Dict or a Tuple of actions as one flat array, the discrete parts first and then the floats.

A *form* is plain data that leads back: {"dict": [[key, form], ...]}, {"tuple": [form, ...]}, or for one array
{"start": its first column, "shape": [...], "dtype": name}.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from benchmark.adapters.errors import UsageError
from benchmark.adapters.trees import NUMERIC, leaves_of, parts_of, take_rows

MAX_CHOICES = 2**16  # of one integer. A wider range is a way to write "no limit".


def is_float(space: Any) -> bool:
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)


def list_choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each number of a discrete space, its lowest value and how many values it has."""
    if isinstance(space, MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    if isinstance(space, Discrete | MultiDiscrete):
        return np.ravel(space.start), np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
    counts = space.high.astype(float).ravel() - space.low.ravel() + 1
    if counts.max() > MAX_CHOICES:
        raise UsageError(f"the actions {space} are integers without narrow bounds. Bound them, or make them floats.")
    return space.low.astype(int).ravel(), counts.astype(int)


def flatten_space(space: Any) -> Any:
    """The space that a script sees. That of a Dict or a Tuple has the attribute `form`."""
    leaves = leaves_of(space)
    if not leaves or not all(isinstance(leaf, NUMERIC) for leaf in leaves):
        raise UsageError(f"no script takes the actions {space}. In a wrapper, make them numbers of a fixed shape.")
    if parts_of(space) is None:
        return space
    floats, discrete = [x for x in leaves if is_float(x)], [x for x in leaves if not is_float(x)]
    flat: list[Any] = []
    if discrete:
        lowest, counts = (np.concatenate(column) for column in zip(*map(list_choices, discrete)))
        flat.append(MultiDiscrete(counts, start=lowest))
    if floats:
        low, high = np.concatenate([x.low.ravel() for x in floats]), np.concatenate([x.high.ravel() for x in floats])
        flat.append(Box(low, high, dtype=low.dtype.type))
    starts = {False: 0, True: sum(math.prod(x.shape) for x in discrete)}  # the next free column, by `is_float`

    def describe(part: Any) -> dict[str, Any]:
        if isinstance(part, Dict):
            return {"dict": [[key, describe(x)] for key, x in part.spaces.items()]}
        if isinstance(part, Tuple):
            return {"tuple": [describe(x) for x in part.spaces]}
        start = starts[is_float(part)]
        starts[is_float(part)] += math.prod(part.shape)
        return {"start": start, "shape": [int(size) for size in part.shape], "dtype": part.dtype.name}

    shown: Any = flat[0] if len(flat) == 1 else Tuple(flat)
    shown.form = describe(space)
    return shown


def split(actions: Any, form: dict[str, Any]) -> Any:
    """A batch of flat actions, a NumPy array or a torch tensor, as nested dicts and tuples of batches."""
    if "dict" in form:
        return {key: split(actions, part) for key, part in form["dict"]}
    if "tuple" in form:
        return tuple(split(actions, part) for part in form["tuple"])
    part = actions[:, form["start"] : form["start"] + math.prod(form["shape"])].reshape(-1, *form["shape"])
    if isinstance(part, np.ndarray):
        return part.astype(form["dtype"])
    import torch

    return part.to(getattr(torch, form["dtype"]))


def in_own_form(policy: Callable[..., np.ndarray], form: dict[str, Any]) -> Callable[..., Any]:
    """A loaded policy whose actions are what the environment's `step` takes, or a batch of those."""

    @functools.wraps(policy)
    def own_policy(*inputs: Any, **options: Any) -> Any:
        actions = policy(*inputs, **options)
        return split(actions, form) if actions.ndim > 1 else take_rows(split(actions[None], form), 0)

    return own_policy
