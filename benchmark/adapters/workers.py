"""Copies of an ordinary Gymnasium environment, each in a process of its own."""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark.adapters.checks import stack
from benchmark.adapters.copies import Checked
from benchmark.adapters.errors import RunError, UsageError
from benchmark.adapters.info import Info, RowInfo
from benchmark.adapters.trees import take_rows

CLOSING_SECONDS = 2  # that workers have after an error or a signal, before they are killed


def pack(value: Any) -> Any:
    """What can cross to another process. Of anything else, such as a lock or a window, only its name does."""
    try:
        pickle.dumps(value)
        return value
    except Exception:
        return {key: pack(part) for key, part in value.items()} if isinstance(value, dict) else repr(value)


class Remote(gym.Wrapper[Any, Any, Any, Any]):
    """What a worker runs. Its `info` crosses as one object, since Gymnasium fails on an entry that changes its type."""

    def __init__(self, make: Callable[[], Checked], parent: int, index: int) -> None:
        self.index = index
        if os.getpid() != parent:  # a daemon may not start processes. To its parent it stays one, and ends with it.
            multiprocessing.current_process().daemon = False
        super().__init__(make())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # or all workers would draw the same numbers
            number = random.Random(repr((seed, "worker"))).randrange(2**31)
            random.seed(number)
            np.random.seed(number)
            if "torch" in sys.modules:
                sys.modules["torch"].manual_seed(number)
        return self.send(lambda: self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self.send(lambda: self.env.step(action))

    def send(self, method: Callable[[], Any]) -> Any:
        obs, *outcome, info = self.run(method)
        stack(self.observation_space, [obs])  # to check it, since shared memory would cast it in silence
        return obs, *outcome, {"whole": (pack(info),)} if info else {}

    def run(self, method: Callable[[], Any]) -> Any:
        try:
            return method()
        except (UsageError, RunError):
            raise
        except Exception as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error  # the original may not pickle

    def invoke(self, method: str, *inputs: Any) -> Any:
        return pack(self.run(lambda: self.env.get_wrapper_attr("invoke")(method, *inputs)))

    def try_first(self, method: str, *inputs: Any) -> Any:
        """An error is returned, since one that is raised ends the worker."""
        try:
            return pack(self.env.get_wrapper_attr("invoke")(method, *inputs)) if self.index == 0 else None
        except Exception as error:
            return error if pack(error) is error else RuntimeError(repr(error))


class Workers:
    """A backend of `Pool`, like `Copies`."""

    can_cut = True

    def __init__(self, make: Callable[[], Checked], count: int) -> None:
        self.num_envs, self.processes = count, []
        with self.watched():
            makers = [functools.partial(Remote, make, os.getpid(), index) for index in range(count)]
            self.env = gym.vector.AsyncVectorEnv(makers, autoreset_mode="Disabled")
            self.processes, self.time_limit = self.env.processes, self.env.get_attr("time_limit")[0]
        self.observation_space, self.action_space = self.env.single_observation_space, self.env.single_action_space
        self.metadata = self.env.metadata

    @property
    def real(self) -> np.ndarray:
        return np.ones(self.num_envs, bool)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Say how a worker died."""
        try:
            yield
        except (EOFError, ConnectionError):
            if self.processes:
                multiprocessing.connection.wait([process.sentinel for process in self.processes], timeout=2)
                time.sleep(0.1)  # a process closes its files just before it can be reaped
            codes = {process.exitcode for process in self.processes if process.exitcode is not None}
            cause = ", ".join(signal.Signals(-code).name if code < 0 else f"exit status {code}" for code in codes)
            raise RunError(
                f"an environment's process ended ({cause or 'see its output above'}). Try --no-subprocess-envs."
            ) from None

    def unpack(self, info: dict[str, Any], ids: Any) -> Info:
        whole = info.get("whole", [None] * self.num_envs)
        return RowInfo([whole[i][0] if whole[i] else {} for i in ids])

    def start(self, seeds: list[int]) -> tuple[Any, Info]:
        with self.watched():
            obs, info = self.env.reset(seed=list(seeds))
        return obs, self.unpack(info, range(self.num_envs))

    def restart(self, ids: np.ndarray) -> tuple[Any, Info]:
        with self.watched():
            obs, info = self.env.reset(options={"reset_mask": np.bincount(ids, minlength=self.num_envs) > 0})
        return take_rows(obs, ids), self.unpack(info, ids)

    def step(self, actions: Any) -> tuple[Any, ...]:
        with self.watched():
            *outcome, packed = self.env.step(actions)
        info = self.unpack(packed, range(self.num_envs))
        return *outcome, info, info

    def has(self, method: str) -> bool:
        with self.watched():
            return self.env.call("has", method)[0]

    def call(self, method: str, *inputs: Any) -> Any:
        with self.watched():
            return self.env.call("invoke", method, *inputs)

    def call_first(self, method: str, *inputs: Any) -> Any:
        with self.watched():
            result = self.env.call("try_first", method, *inputs)[0]
        if isinstance(result, Exception):
            raise result
        return result

    def render(self) -> Any:
        return self.call_first("render")

    def close(self) -> None:
        try:
            if sys.exception() is None:  # or a worker may be dead, or in the middle of a slow step
                self.env.close()
        finally:
            self.env.closed = True
            for process in self.processes:
                process.terminate()
            deadline = time.perf_counter() + CLOSING_SECONDS
            for process in self.processes:
                process.join(max(0, deadline - time.perf_counter()))
                process.kill()
