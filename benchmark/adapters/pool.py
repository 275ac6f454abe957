"""envpool's interface, as far as the scripts use it, for any Gymnasium environment."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmark.adapters import masks
from benchmark.adapters.actions import flatten_space, split
from benchmark.adapters.checks import DISCRETE, OLD_INTERFACE, OLD_SYMPTOMS, check_ranges
from benchmark.adapters.errors import RunError, UsageError
from benchmark.adapters.info import SUCCESS_KEYS, Info
from benchmark.adapters.trees import NUMERIC, leaves_of, take_rows

NO_LIMIT = 2**31 - 1
SIGNAL_STATUSES = [128 + x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2")]


class Pool:
    """Guards a `backend`, which is a `Copies`, a `Workers` or a `Vector`, and shows its spaces as scripts want them.

    `step` returns an episode's true last observation, and `reset(ids)` then the next episode's first. `real` tells
    whether the coming step is a transition for each row. One that is not pays 0, and ends nothing.
    """

    def __init__(self, open_backend: Any, seeds: list[int], as_is: bool) -> None:
        self.folder, self.lock, self.seeds = os.getcwd(), threading.RLock(), seeds
        self.backend: Any = None
        self.is_closed, self.tells_success, self.mask_size = False, False, 0
        self.first: tuple[Any, Info] | None = None  # a reset that has been made, and not yet asked for
        with self.guarded():
            self.backend = open_backend()
            observations, self.own_actions = self.backend.observation_space, self.backend.action_space
            if not all(isinstance(leaf, NUMERIC) for leaf in leaves_of(observations)):
                advice = "In a wrapper, drop any text, and whatever else has no fixed shape."
                raise UsageError(f"no script takes the observations {observations}. {advice}")
            self.single_observation_space, self.single_action_space = observations, flatten_space(self.own_actions)
            self.form = vars(self.single_action_space).get("form")
            self.config = {"max_episode_steps": self.backend.time_limit or NO_LIMIT}
            self.checks_ranges = not as_is and any(isinstance(leaf, DISCRETE) for leaf in leaves_of(observations))
            self.reads_masks = not as_is and masks.could_be_masked(observations, self.own_actions)
            if self.reads_masks:  # only a reset shows whether there is one
                self.first = self.backend.start(seeds)
                if masks.MASK in self.first[1]:
                    self.mask_size = masks.count_choices(self.own_actions)
                    self.single_observation_space = masks.space_with_mask(observations, self.mask_size)

    def __getattr__(self, name: str) -> Any:
        """`real`, `num_envs`, `can_cut`, `metadata`, and whatever else only some backends have."""
        return getattr(vars(self).get("backend"), name)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong closes the pool, and gets a clear message if there is one."""
        try:
            with self.lock:
                yield
        except BaseException as error:
            self.close()
            if isinstance(error, SystemExit) and error.code not in SIGNAL_STATUSES:
                advice = "To end an episode, return terminated or truncated."
                raise RunError(f"the environment called sys.exit({error.code!r}). {advice}") from error
            if isinstance(error, Exception) and OLD_SYMPTOMS.search(str(error)):
                raise UsageError(OLD_INTERFACE) from error
            raise

    def show(self, obs: Any, info: Info, matters: Any = slice(None)) -> Any:
        if self.checks_ranges:
            check_ranges(obs, self.backend.observation_space, matters)
        if self.mask_size:
            return masks.with_mask(obs, masks.read_masks(info, self.own_actions, self.mask_size))
        if self.reads_masks and masks.MASK in info:
            raise UsageError('info["action_mask"] came from a step, but not from the first reset. Give it there too.')
        return obs

    def reset(self, ids: np.ndarray | None = None) -> tuple[Any, Info]:
        with self.guarded():
            first, self.first = self.first, None
            obs, info = (first or self.backend.start(self.seeds)) if ids is None else self.backend.restart(ids)
            obs = self.show(obs, info)
            return (obs if ids is None or len(ids) == len(info.real) else take_rows(obs, ids)), info

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        with self.guarded():
            own_actions = split(actions, self.form) if self.form else actions
            obs, rewards, terminated, truncated, info, about_obs = self.backend.step(own_actions)
            info.tells_success = self.tells_success
            if not self.tells_success and info.names:
                self.tells_success = any(info.get(key) is not None for key in SUCCESS_KEYS)
            return self.show(obs, about_obs, matters=~terminated), rewards, terminated, truncated, info

    def find(self, method: str) -> Callable[..., Any]:
        """A method of the first environment. Its errors leave the pool open."""
        if not self.backend.has(method):
            raise AttributeError(f"the environment has no method {method!r}")
        return functools.partial(self.backend.call_first, method)

    def call(self, method: str, *inputs: Any) -> list[Any]:
        """Call a method of each environment. Another thread may be stepping them."""
        with self.guarded():
            if not self.backend.has(method):
                raise UsageError(f"the environment has no method {method!r}. Add it, or correct the name.")
            return list(self.backend.call(method, *inputs))

    def render(self) -> Any:
        """A picture of the first environment."""
        with self.lock:
            return self.backend.render()

    def close(self) -> None:
        was_closed, self.is_closed = self.is_closed, True
        if not was_closed:
            try:
                if self.backend is not None:
                    self.backend.close()
            finally:
                os.chdir(self.folder)
