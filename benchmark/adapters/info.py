"""A step's `info` as a Mapping of arrays over the rows. An entry is batched only when it is read.

Where only some rows have an entry, the others get NaN, or 0 if their step was no transition.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

SUCCESS_KEYS = "is_success", "success", "solved"
MUTABLE = dict, np.ndarray, list
HIDDEN = "_", "final_info", "final_obs"  # how the names of a vector environment's own entries begin


def snapshot(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy that the simulator's next step or reset cannot change."""
    entries = dict(info)
    for key, value in entries.items():
        if isinstance(value, MUTABLE):
            entries[key] = snapshot(value) if isinstance(value, dict) else value.copy()
    return entries


def as_column(values: Sequence[Any], real: np.ndarray) -> np.ndarray:
    """Numbers of one shape as an array, and anything else as an array of objects. None means missing."""
    present = [x is not None for x in values]
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        given = np.stack([x.tolist() if hasattr(x, "detach") else x for x in values if x is not None] or [np.nan])
        if given.dtype.kind in "biuf":
            if all(present):
                return given
            column = np.full((len(values), *given.shape[1:]), np.nan)
            column[~real], column[present] = 0, given
            return column
    return np.fromiter(values, object, len(values))


class Info(Mapping[str, Any]):
    """What the two layouts share. `real` tells which rows made a transition."""

    names: Collection[Any]
    real: np.ndarray
    tells_success = False  # an earlier step did. Some tasks tell only of a success, so silence is then a failure.

    def column(self, key: str) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(key for key in self.names if isinstance(key, str) and not key.startswith(HIDDEN)))

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def __contains__(self, key: object) -> bool:
        return key in self.names

    def __getitem__(self, key: str) -> Any:
        if key not in self.names:
            raise KeyError(f"the environment's info has no {key!r} at this step. It has {list(self)}.")
        column = self.column(key)
        if isinstance(column, Info):
            return column
        return column if column.ndim > 1 and column[0].size != 1 else np.resize(column, len(self.real))

    def get(self, key: str, default: Any = None) -> Any:
        """A success comes as a bool for each row, or not at all if the entry is anything else."""
        if key not in SUCCESS_KEYS:
            return self[key] if key in self.names else default
        if key not in self.names:
            return np.zeros_like(self.real) if self.tells_success and default is None else default
        column = self.column(key)
        if isinstance(column, Info) or column.dtype.kind not in "biuf" or column.shape[:1] != self.real.shape:
            return default
        return (column != 0).ravel() & (column == column).ravel() if column.size == len(column) else default


class RowInfo(Info):
    """From a dict for each row."""

    def __init__(self, rows: Sequence[Mapping[Any, Any]], real: np.ndarray | None = None) -> None:
        self.rows, self.names = rows, set[Any]().union(*rows)
        self.real = np.ones(len(rows), bool) if real is None else real

    def column(self, key: str) -> Any:
        values = [row.get(key) for row in self.rows]
        if any(isinstance(x, Mapping) for x in values):
            return RowInfo([x if isinstance(x, Mapping) else {} for x in values], self.real)
        return as_column(values, self.real)


class BatchInfo(Info):
    """From a vector environment, whose `_KEY` says which rows have KEY. `final` replaces the rows that have `ended`."""

    def __init__(self, entries: Mapping[Any, Any], real: np.ndarray, final: Any = None, ended: Any = False) -> None:
        self.entries, self.real, self.ended = entries, real, ended
        if isinstance(final, list | tuple | np.ndarray):
            final = RowInfo([x or {} for x in final], real)
        self.final = BatchInfo(final, real) if isinstance(final, dict) else final
        self.names = {*entries, *(self.final.names if self.final is not None else ())}

    def column(self, key: str) -> Any:
        value: Any = self.entries.get(key)
        last: Any = self.final.column(key) if self.final is not None and key in self.final else None
        if isinstance(value, Mapping) or isinstance(last, Info):
            return BatchInfo(value or {}, self.real, last, self.ended)
        is_loose = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)
        if is_loose and len(value) == len(self.real):
            value = RowInfo([{key: x} for x in value], self.real).column(key)
        if isinstance(value, Info):
            return value
        column = np.full(np.shape(last), np.nan) if value is None else np.array(value)
        if column.shape[:1] != self.real.shape or column.dtype.kind not in "biuf":
            return column
        shape = (-1,) + (1,) * (column.ndim - 1)
        has_it = np.asarray(self.entries.get(f"_{key}", True)) | np.zeros_like(self.real)
        if last is None and self.final is not None:
            has_it &= ~self.ended  # what those rows have is their next episode's
        if not (has_it | self.ended if last is not None else has_it).all():
            column = np.where(has_it.reshape(shape), column, np.where(self.real, np.nan, 0).reshape(shape))
        return column if last is None else np.where(self.ended.reshape(shape), last, column)
