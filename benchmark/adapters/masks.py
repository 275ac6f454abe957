"""Action masks, from wherever a task keeps them, as the entry "action_mask" of a Dict observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, Tuple

from benchmark.adapters.actions import is_float, list_choices
from benchmark.adapters.errors import UsageError
from benchmark.adapters.info import Info, RowInfo
from benchmark.adapters.trees import leaves_of

MASK = "action_mask"


def could_be_masked(observations: Any, actions: Any) -> bool:
    """Whether some actions are discrete, and the observation has no mask yet."""
    return not all(map(is_float, leaves_of(actions))) and not (
        isinstance(observations, Dict) and MASK in observations.spaces
    )


def count_choices(actions: Any) -> int:
    return sum(int(list_choices(leaf)[1].sum()) for leaf in leaves_of(actions) if not is_float(leaf))


def space_with_mask(observations: Any, size: int) -> Dict:
    entries = observations.spaces if isinstance(observations, Dict) else {"observation": observations}
    return Dict([(MASK, MultiBinary(size)), *entries.items()])


def with_mask(obs: Any, masks: np.ndarray) -> dict[str, Any]:
    return {MASK: masks.astype(np.int8), **(obs if isinstance(obs, Mapping) else {"observation": obs})}


def flatten_mask(mask: Any, actions: Any) -> np.ndarray:
    """One environment's mask. It may be flat already, or have a part for each part of the actions."""
    if isinstance(mask, Mapping) and isinstance(actions, Dict):
        parts = [flatten_mask(mask.get(key), part) for key, part in actions.spaces.items()]
    elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        spaces = actions.spaces if isinstance(actions, Tuple) else [actions] * len(mask)
        parts = [flatten_mask(*pair) for pair in zip(mask, spaces)]
    else:
        parts = [np.ones(count_choices(actions)) if mask is None else np.ravel(mask)]
    return np.concatenate(parts)


def read_masks(info: Info, actions: Any, size: int) -> np.ndarray:
    """As [rows, size]. A row that has none, as is usual after an episode's last step, may take any action."""
    if MASK not in info:
        return np.ones((len(info.real), size), bool)
    masks = None if isinstance(info, RowInfo) else info[MASK]
    if masks is None or isinstance(masks, Info) or masks.dtype == object:
        rows = [row.get(MASK) for row in info.rows] if isinstance(info, RowInfo) else list_rows(masks)
        masks = [flatten_mask(mask, actions) for mask in rows]
    if wrong := {np.size(mask) for mask in (masks if isinstance(masks, list) else masks[:1])} - {size}:
        raise UsageError(f"the action mask must have an entry for each choice, {size} in all, not {wrong.pop()}.")
    return np.reshape(masks, (-1, size)) != 0


def list_rows(column: Any) -> list[Any]:
    if not isinstance(column, Info):
        return list(column)
    return [dict(zip(column, row)) for row in zip(*map(list_rows, column.values()))]


class BoardGame:
    """An envpool pool that has `legal_action_mask` in its `info`."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.single_observation_space = space_with_mask(pool.single_observation_space, int(pool.single_action_space.n))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    def reset(self, *ids: np.ndarray) -> tuple[Any, Any]:
        obs, info = self.pool.reset(*ids)
        return with_mask(obs, info["legal_action_mask"]), info

    def step(self, *inputs: np.ndarray) -> tuple[Any, ...]:
        obs, *outcome, info = self.pool.step(*inputs)
        return with_mask(obs, info["legal_action_mask"]), *outcome, info


def adapt_board_game(pool: Any) -> BoardGame:
    if pool.config["max_num_players"] > 1:
        raise UsageError("the task has several players. Wrap it as a Gymnasium environment for one.")
    return BoardGame(pool)
