"""Copies of an ordinary Gymnasium environment, stepped one after another in this process."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from benchmark.adapters.checks import OLD_INTERFACE, as_reward, check_wrappers, layers_of, stack
from benchmark.adapters.errors import UsageError
from benchmark.adapters.info import Info, RowInfo, snapshot
from benchmark.adapters.masks import MASK, could_be_masked
from benchmark.adapters.trees import take_rows

SAMPLE = 16  # copies, from whose memory that of the rest is foreseen


class Checked(gym.Wrapper[Any, Any, Any, Any]):
    """One environment, whose outputs are checked and put in one form."""

    def __init__(self, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any], as_is: bool) -> None:
        super().__init__(gym.make(spec, **kwargs))
        try:
            if not as_is:
                check_wrappers(self.env)
        except UsageError:
            self.env.close()
            raise
        could_mask = could_be_masked(self.observation_space, self.action_space)
        self.has_masks = not as_is and could_mask and self.has("action_masks")
        limits = [x._max_episode_steps for x in layers_of(self.env) if isinstance(x, gym.wrappers.TimeLimit)]
        self.time_limit = min(limits, default=None)

    def has(self, method: str) -> bool:
        return self.env.has_wrapper_attr(method) and callable(self.env.get_wrapper_attr(method))

    def invoke(self, method: str, *inputs: Any) -> Any:
        return self.env.get_wrapper_attr(method)(*inputs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result: Any = self.env.reset(seed=seed)  # a vector environment's options are its own
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(OLD_INTERFACE)
        return result[0], self.keep(result[1])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, (float, int)) else as_reward(reward)
        return obs, reward, bool(terminated), bool(truncated), self.keep(info)

    def keep(self, info: dict[str, Any]) -> dict[str, Any]:
        info = info | {MASK: self.invoke("action_masks")} if self.has_masks else info
        return snapshot(info) if info else {}


class Copies:
    """A backend of `Pool`. `start` and `restart` return observations and an `Info`, of the rows that they reset."""

    can_cut = True

    def __init__(self, make: Callable[[], Checked], count: int) -> None:
        self.envs: list[Checked] = []
        with contextlib.ExitStack() as self.cleanup:
            for index in range(count):
                self.envs.append(self.cleanup.enter_context(contextlib.closing(make())))
                if index == 0:  # the first also pays for imports
                    used = psutil.Process().memory_info().rss
                if index == SAMPLE:
                    check_memory((psutil.Process().memory_info().rss - used) / SAMPLE * (count - SAMPLE), count)
            self.cleanup = self.cleanup.pop_all()
        first, self.num_envs = self.envs[0], count
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.time_limit, self.metadata = first.time_limit, first.metadata

    @property
    def real(self) -> np.ndarray:
        return np.ones(self.num_envs, bool)

    def start(self, seeds: list[int]) -> tuple[Any, Info]:
        obs, infos = zip(*(env.reset(seed=seed) for env, seed in zip(self.envs, seeds)))
        return stack(self.observation_space, obs), RowInfo(infos)

    def restart(self, ids: np.ndarray) -> tuple[Any, Info]:
        obs, infos = zip(*(self.envs[i].reset() for i in ids))
        return stack(self.observation_space, obs), RowInfo(infos)

    def step(self, actions: Any) -> tuple[Any, ...]:
        rows = actions if isinstance(actions, np.ndarray) else [take_rows(actions, i) for i in range(self.num_envs)]
        obs, rewards, terminated, truncated, infos = zip(*[env.step(x) for env, x in zip(self.envs, rows)])
        outcome, info = (np.array(rewards, float), np.array(terminated), np.array(truncated)), RowInfo(infos)
        return stack(self.observation_space, obs), *outcome, info, info

    def has(self, method: str) -> bool:
        return self.envs[0].has(method)

    def call(self, method: str, *inputs: Any) -> Any:
        return [env.invoke(method, *inputs) for env in self.envs]

    def call_first(self, method: str, *inputs: Any) -> Any:
        return self.envs[0].invoke(method, *inputs)

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        self.cleanup.close()


def check_memory(needed: float, count: int) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise UsageError(
            f"{count:,} copies of the environment would take {needed / 2**30:,.0f} GiB, and {free / 2**30:,.0f} GiB "
            "are free. Lower --num-envs."
        )
