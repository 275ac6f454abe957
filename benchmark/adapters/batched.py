"""A batched simulator that exchanges torch or JAX arrays, on any device, as a vector environment of NumPy arrays."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from benchmark.adapters.common import find_maker, refusal

try:
    from array_api_compat import array_namespace, device, is_array_api_obj
    from gymnasium.wrappers.array_conversion import array_conversion
except ImportError as error:
    raise gym.error.DependencyNotInstalled(f"{error}. Install the extra: pip install -e '.[batched]'") from error


def to_numpy(value: Any) -> Any:
    """Copies, since a simulator reuses its buffers. Gymnasium's conversion alone fails on text in `info`."""
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    return np.array(array_conversion(value, np)) if is_array_api_obj(value) and not np.isscalar(value) else value


def first_array(obs: Any) -> Any:
    if isinstance(obs, Mapping | tuple):
        return first_array(next(iter(obs.values() if isinstance(obs, Mapping) else obs)))
    return obs


def find_autoreset_mode(simulator: Any, given: str | None) -> AutoresetMode:
    """A wrong guess would train on steps across a reset, so there is no default."""
    mode = given or getattr(simulator, "metadata", {}).get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise refusal(
            f'the simulator\'s autoreset mode is {mode!r}. Add "autoreset_mode" to --env-kwargs: "SameStep" if the '
            'step that ends an episode returns the next first observation, or "NextStep" if the following step does.'
        ) from None


class BatchedArrays(gym.vector.VectorEnv[Any, Any, Any]):
    """Actions go to the library and the device that the observations came from."""

    def __init__(
        self, num_envs: int, make: str | None = None, autoreset_mode: str | None = None, **kwargs: Any
    ) -> None:
        maker = find_maker(make, "my_module:make", extra="batched")
        with contextlib.ExitStack() as self.cleanup:
            self.simulator = self.cleanup.enter_context(contextlib.closing(maker(num_envs=num_envs, **kwargs)))
            self.metadata = {"autoreset_mode": find_autoreset_mode(self.simulator, autoreset_mode)}
            self.single_observation_space = self.attribute("single_observation_space")
            self.single_action_space = self.attribute("single_action_space")
            if (count := self.attribute("num_envs")) != num_envs:
                raise refusal(f"{make} was asked for {num_envs} environments, and made {count}. Pass num_envs on.")
            self.cleanup = self.cleanup.pop_all()
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def attribute(self, name: str) -> Any:
        try:
            is_wrapped = isinstance(self.simulator, gym.Wrapper)
            return self.simulator.get_wrapper_attr(name) if is_wrapped else getattr(self.simulator, name)
        except AttributeError:
            raise refusal(f"the simulator has no {name}, as a vector environment must. Add it in a wrapper.") from None

    def to_simulator(self, array: np.ndarray) -> Any:
        return array_conversion(np.array(array), self.library, self.device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            obs, info = self.simulator.reset(options=options | {"reset_mask": self.to_simulator(options["reset_mask"])})
        else:
            obs, info = self.simulator.reset(seed=seed)
        self.library, self.device = array_namespace(first_array(obs)), device(first_array(obs))
        self.obs = to_numpy(obs)
        return self.obs, to_numpy(info)

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        before = self.obs
        self.obs, rewards, terminated, truncated, info = to_numpy(
            tuple(self.simulator.step(self.to_simulator(actions)))
        )
        rewards, terminated, truncated = (np.reshape(x, self.num_envs) for x in (rewards, terminated, truncated))
        if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP and np.logical_or(terminated, truncated).any():
            info["final_obs"] = self.last_observations(info, before, is_needed=bool(truncated.any()))
        return self.obs, rewards, terminated.astype(bool), truncated.astype(bool), info

    def last_observations(self, info: dict[str, Any], before: Any, is_needed: bool) -> Any:
        """One for each row, as Gymnasium has them. Other simulators give a batch, or nothing."""
        final = info.get("final_obs", info.get("final_observation"))
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            return [*map(to_numpy, final)]
        if final is None and is_needed:
            message = "The simulator gives no final_obs, so a time limit bootstraps from the observation before it."
            warnings.warn(message, stacklevel=1)
        return list(iterate(self.observation_space, before if final is None else final))

    def render(self) -> Any:
        frames = to_numpy(self.simulator.render())
        return (frames,) if np.ndim(frames) == 3 else frames  # one picture may show all the environments

    def close_extras(self, **kwargs: Any) -> None:
        self.cleanup.close()
