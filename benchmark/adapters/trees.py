"""Dict and Tuple spaces, and the nested arrays that belong to them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

NUMERIC = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


def parts_of(space: Any) -> dict[Any, Any] | None:
    """The spaces in a Dict by key, or in a Tuple by index. None for any other space."""
    if isinstance(space, NUMERIC):
        return None
    if isinstance(space, gym.spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, gym.spaces.Dict) else None


def leaves_of(space: Any) -> list[Any]:
    parts = parts_of(space)
    return [space] if parts is None else [leaf for part in parts.values() for leaf in leaves_of(part)]


def map_arrays(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the arrays that lie at the same place in each of some nested dicts and tuples."""
    if isinstance(first, dict):
        return {key: map_arrays(function, part, *(x[key] for x in others)) for key, part in first.items()}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(first, *others))
    return function(first, *others)


def take_rows(batch: Any, rows: Any) -> Any:
    return map_arrays(lambda array: array[rows], batch)
