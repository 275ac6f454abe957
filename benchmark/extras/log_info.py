"""--log-info: the means of entries of the environment's `info`."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmark.adapters.errors import UsageError

PATIENCE = 1000  # steps of a first episode after which a key that has not come is reported


def numbers_in(entry: Any, name: str, count: int) -> Iterator[tuple[str, np.ndarray]]:
    """An entry as a number for each of `count` rows, where None is NaN. A dict gives those of its children."""
    if isinstance(entry, Mapping):
        for child in entry:
            with contextlib.suppress(UsageError):  # such as a label among the numbers
                yield from numbers_in(entry[child], f"{name}.{child}", count)
        return
    try:
        numbers = np.broadcast_to(np.asarray(entry, float).ravel(), count)
    except (TypeError, ValueError):
        advice = "Remove the key, or turn the entry into a number in a wrapper."
        raise UsageError(f"--log-info {name} needs one number a step, not {entry!r:.80}. {advice}") from None
    yield name, numbers


def describe_unknown(keys: Sequence[str], seen: Any) -> str:
    unknown = ", ".join(key for key in keys if key not in seen)
    return unknown and f"--log-info {unknown}: the environment's info has had no such entry. It has {sorted(seen)}."


def count_info(envs: Any, keys: Sequence[str]) -> None:
    """Add each step's entries to `envs.tally`, so that they reach the log with their batch."""
    advance, seen, patience = envs.step, set[str](), PATIENCE

    def counting(*inputs: Any) -> Any:
        nonlocal patience
        step = advance(*inputs)
        for key in filter(envs.info.__contains__, keys):
            for name, numbers in numbers_in(envs.info[key], key, len(step.real)):
                counted = numbers[step.real & np.isfinite(numbers)]
                envs.tally.update({f"info/{name}": float(counted.sum()), f"steps with info/{name}": len(counted)})
        if patience:  # an entry may be rare, so one that the first episode lacks gets only a warning
            seen.update(map(str, envs.info))
            patience = 0 if envs.tally["episodes"] else patience - 1
            if not patience and (unknown := describe_unknown(keys, seen)):
                warnings.warn(unknown, stacklevel=1)
        return step

    envs.step = counting


def attach(run: Any, script: Any) -> None:
    keys = list(dict.fromkeys(run.args.log_info))
    if script.envpool_task(run.args):  # its entries are the same at every step
        with contextlib.closing(script.make_pool(run.args, [0])) as pool:
            info = pool.reset()[1]
        if unknown := describe_unknown(keys, info):
            raise UsageError(unknown)
        for key in keys:
            list(numbers_in(info[key], key, 1))

    def add_means(row: dict[str, Any]) -> None:
        sums = run.unlogged
        row.update({name: sums[name] / steps for name in sums if (steps := sums[f"steps with {name}"])})

    run.listeners["envs"].append(lambda envs: count_info(envs, keys))
    run.listeners["batch"].append(add_means)
