"""An environment that is a vector environment already, in any of the three autoreset modes."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from benchmark.adapters.checks import layers_of, stack
from benchmark.adapters.errors import UsageError
from benchmark.adapters.info import BatchInfo, Info, snapshot
from benchmark.adapters.masks import MASK, could_be_masked
from benchmark.adapters.trees import map_arrays, take_rows

BUILT_IN = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv


class Rows:
    """A batch of observations that can be indexed by row, as `info["final_obs"]` must, without being taken apart."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __getitem__(self, row: Any) -> Any:
        return take_rows(self.batch, row)


def find_autoreset_mode(env: Any, given: str | None) -> AutoresetMode:
    """A wrong guess would train on steps across a reset, so there is no default."""
    mode = given or getattr(env, "metadata", {}).get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UsageError(
            f'the vector environment\'s autoreset mode is {mode!r}. State it as metadata["autoreset_mode"], or add '
            '"autoreset_mode" to --env-kwargs: "SameStep" if the step that ends an episode returns the next first '
            'observation, "NextStep" if the following step does, or "Disabled" if it waits for a reset.'
        ) from None


def round_up_envs(args: Any, count: int, reason: str) -> None:
    """A script opens a pool to read its spaces before it sizes anything by --num-envs."""
    if count > args.num_envs:
        print(f"--num-envs {args.num_envs} is rounded up to {count}, for {reason}")
        args.num_envs = count


class Vector:
    """A backend of `Pool`. `start` and `restart` return the observations and the `Info` of all rows."""

    def __init__(self, env: Any, mode: AutoresetMode, time_limit: int | None, as_is: bool) -> None:
        self.env, self.mode, self.time_limit = env, mode, time_limit
        self.num_envs, self.metadata, self.can_cut = env.num_envs, env.metadata, mode == AutoresetMode.DISABLED
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.real, self.can_wait = np.ones(self.num_envs, bool), getattr(env, "can_wait", False)
        self.has_masks = not as_is and could_be_masked(self.observation_space, self.action_space)
        self.has_masks = self.has_masks and self.has("action_masks")

    def keep(self, obs: Any, info: Any, real: np.ndarray) -> None:
        """Copy what to act on next, since a simulator may reuse its arrays."""
        if not isinstance(info, Info):
            info = snapshot(info)
            if self.has_masks:
                masks = self.call("action_masks")
                info[MASK] = masks if len(masks) == self.num_envs else masks[0]
            info = BatchInfo(info, real)
        self.latest = map_arrays(np.array, obs), info

    def start(self, seeds: list[int]) -> tuple[Any, Info]:
        self.real = np.ones(self.num_envs, bool)
        obs, info = self.env.reset(seed=list(seeds) if isinstance(self.env, BUILT_IN) else seeds[0])
        self.keep(obs, info, self.real)
        return self.latest

    def restart(self, ids: np.ndarray) -> tuple[Any, Info]:
        if self.mode == AutoresetMode.DISABLED:
            obs, info = self.env.reset(options={"reset_mask": np.bincount(ids, minlength=self.num_envs) > 0})
            self.keep(obs, info, self.real)
        return self.latest

    def step(self, actions: Any) -> tuple[Any, ...]:
        obs, rewards, terminated, truncated, entries = self.env.step(actions)
        real, self.real = self.real, np.ones(self.num_envs, bool)
        if self.can_wait:  # in place: that an agent waits shows only during the step
            real &= self.env.has_decided
        terminated, truncated = np.asarray(terminated, bool).ravel(), np.asarray(truncated, bool).ravel()
        outcome = np.where(real, np.asarray(rewards).ravel(), 0), terminated & real, truncated & real
        ended = terminated | truncated
        if getattr(self.env, "has_lives", False):  # an agent's score may span several episodes
            self.game_over = self.env.game_over
        self.keep(obs, entries, real)
        obs, info = self.latest
        if self.mode == AutoresetMode.SAME_STEP and ended.any():
            obs = self.with_last_observations(obs, entries, np.flatnonzero(ended))
            info = BatchInfo(info.entries, real, entries.get("final_info"), ended)  # type: ignore[attr-defined]
        elif self.mode == AutoresetMode.NEXT_STEP and ended.all():  # the next step would only reset, so take it now
            first_obs, *_, entries = self.env.step(actions)
            self.keep(first_obs, entries, self.real)
            if not real.all():  # rows that had ended before get no `restart`, so they show their first observation now
                obs = map_arrays(lambda last, first: np.where(real, last.T, first.T).T, obs, self.latest[0])
                return obs, *outcome, info, self.latest[1]
        elif self.mode == AutoresetMode.NEXT_STEP:  # no way to reset some rows and hold the others still
            self.real = ~ended
        return obs, *outcome, info, info

    def with_last_observations(self, obs: Any, info: dict[str, Any], ids: np.ndarray) -> Any:
        if (final := info.get("final_obs")) is None:
            raise UsageError(
                'an environment that resets within the step must give the last observations as info["final_obs"]. '
                "Add them, or use benchmark.adapters:Batched-v0, which can do without."
            )
        if isinstance(final, Rows | dict) or getattr(final, "dtype", object) != np.dtype(object):
            rows = take_rows(final.batch if isinstance(final, Rows) else final, ids)
        else:
            rows = stack(self.observation_space, [final[i] for i in ids])
        obs = map_arrays(np.array, obs)
        map_arrays(lambda whole, part: whole.__setitem__(ids, part), obs, rows)
        return obs

    def methods(self, name: str) -> list[Any]:
        """The vector environment's own method, or else that of each task inside it."""
        for layer in layers_of(self.env):
            if callable(getattr(type(layer), name, None)):
                return [getattr(layer, name)]
            if isinstance(layer, gym.vector.SyncVectorEnv):
                return [env.get_wrapper_attr(name) for env in layer.envs if env.has_wrapper_attr(name)]
            if isinstance(layer, gym.vector.AsyncVectorEnv) and layer.call("has_wrapper_attr", name)[0]:
                return [functools.partial(layer.call, name)]
        return self.env.methods(name) if hasattr(self.env, "methods") else []

    def has(self, method: str) -> bool:
        return bool(self.methods(method))

    def call(self, method: str, *inputs: Any) -> Any:
        return [function(*inputs) for function in self.methods(method)]

    def call_first(self, method: str, *inputs: Any) -> Any:
        function = self.methods(method)[0]
        return function(*inputs)[0] if isinstance(function, functools.partial) else function(*inputs)

    def render(self) -> Any:
        return self.env.render()[0]

    def close(self) -> None:
        self.env.close()
