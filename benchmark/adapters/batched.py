"""A batched simulator that exchanges torch or JAX arrays, on any device, as a vector environment of NumPy arrays."""

import atexit
import contextlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from benchmark.adapters.errors import UsageError
from benchmark.adapters.registry import find_maker
from benchmark.adapters.trees import map_arrays
from benchmark.adapters.vector import Rows, find_autoreset_mode

IDLE: dict[Any, Any] = {}  # simulators that are open and not in use, by what made them. Some cannot start twice.


@atexit.register
def close_idle() -> None:
    while IDLE:
        IDLE.popitem()[1].close()


def to_numpy(value: Any) -> Any:
    """Copies, since a simulator reuses its buffers. Text and whatever else is no array passes as it is."""
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    if hasattr(value, "detach"):  # torch
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy().copy()
    if not hasattr(value, "__dlpack__"):
        return value
    array = np.array(value.get() if hasattr(value, "get") else value)  # CuPy leaves its device only when told to
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def like(example: Any, array: np.ndarray) -> Any:
    """A copy of the array, in the library and on the device of the example."""
    if isinstance(example, Mapping | tuple):
        return like(next(iter(example.values() if isinstance(example, Mapping) else example)), array)
    if isinstance(example, np.ndarray):
        return array.copy()
    if hasattr(example, "detach"):
        return sys.modules["torch"].tensor(array, device=example.device)
    library = example.__array_namespace__() if hasattr(example, "__array_namespace__") else sys.modules["cupy"]
    return library.asarray(array.copy())


def to_gymnasium(space: Any) -> Any:
    """Some simulators have classes of their own, with the attributes of Gymnasium's."""
    if isinstance(space, gym.Space):
        return space
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return gym.spaces.Dict({key: to_gymnasium(part) for key, part in parts.items()})
    if isinstance(parts, tuple | list):
        return gym.spaces.Tuple(map(to_gymnasium, parts))
    if hasattr(space, "nvec"):
        return gym.spaces.MultiDiscrete(to_numpy(space.nvec))
    if hasattr(space, "n"):
        is_binary = type(space).__name__ == "MultiBinary"
        return gym.spaces.MultiBinary(space.n) if is_binary else gym.spaces.Discrete(int(space.n))
    if not hasattr(space, "shape"):
        raise UsageError(f"the simulator's space {space!r} has no shape. Give it a Gymnasium space in a wrapper.")
    dtype = getattr(space, "dtype", None) or "float32"
    kind = np.dtype(str(dtype).removeprefix("torch.") if not isinstance(dtype, type) else dtype)
    low, high = (to_numpy(getattr(space, name, x)) for name, x in (("low", -np.inf), ("high", np.inf)))
    low, high = (np.broadcast_to(x, tuple(space.shape)).astype(kind) for x in (low, high))
    return gym.spaces.Box(low, high, dtype=kind.type)


class BatchedArrays(gym.vector.VectorEnv[Any, Any, Any]):
    """Closing it leaves the simulator open, for the next instance that has the same arguments."""

    makers: ClassVar[set[Any]] = set()  # that have been called in this process
    curriculum: ClassVar[str | None] = None  # of the run that the idle simulators served
    example: Any  # an observation as the simulator gave it, which tells its library and device

    @classmethod
    def count_rows(cls, args: Any, count: int) -> int:
        """The run's full size, even to read the spaces or to evaluate, so that one simulator serves throughout."""
        if args.curriculum != cls.curriculum or (args.curriculum and args.eval_episodes):
            close_idle()  # evaluation must not inherit what a curriculum has set
        cls.curriculum = args.curriculum
        return max(count, args.num_envs)

    def __init__(
        self, num_envs: int, make: str | None = None, autoreset_mode: str | None = None, **kwargs: Any
    ) -> None:
        self.closed = True  # until it is whole, since Gymnasium 1.1 also closes what a refusal left half made
        maker = find_maker(make, "my_module:make")
        self.key = maker, num_envs, repr(sorted(kwargs.items()))
        if self.key not in IDLE:
            close_idle()
        try:
            self.simulator = IDLE.pop(self.key) if self.key in IDLE else maker(num_envs=num_envs, **kwargs)
        except (RuntimeError, AssertionError) as error:
            if maker not in self.makers:
                raise
            raise UsageError(
                f"{make} cannot start a second simulator ({error}). Leave out --eval-every and --eval-env-kwargs, "
                "pass --eval-episodes 0 with --curriculum, and run benchmark.evaluate afterwards."
            ) from error
        self.makers.add(maker)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.simulator.close)
            self.metadata = dict(getattr(self.simulator, "metadata", {}))
            self.metadata["autoreset_mode"] = find_autoreset_mode(self.simulator, autoreset_mode)
            self.single_observation_space = to_gymnasium(self.attribute("single_observation_space"))
            self.single_action_space = to_gymnasium(self.attribute("single_action_space"))
            if (count := self.attribute("num_envs")) != num_envs:
                raise UsageError(f"{make} was asked for {num_envs} environments, and made {count}. Pass num_envs on.")
            cleanup.pop_all()
        self.num_envs, self.closed = num_envs, False
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def attribute(self, name: str) -> Any:
        try:
            is_wrapped = isinstance(self.simulator, gym.Wrapper)
            return self.simulator.get_wrapper_attr(name) if is_wrapped else getattr(self.simulator, name)
        except AttributeError:
            raise UsageError(
                f"the simulator has no {name}, as a vector environment must. Add it in a wrapper."
            ) from None

    def fit_to_run(self, args: Any, as_is: bool) -> None:
        """Keep a group of observations named `critic` from the actor: by the script's flag, or else by dropping it."""
        groups = getattr(self.single_observation_space, "spaces", {})
        if as_is or not isinstance(groups, Mapping) or "critic" not in groups or len(groups) == 1:
            return
        if not hasattr(args, "critic_only"):
            self.single_observation_space = gym.spaces.Dict([x for x in groups.items() if x[0] != "critic"])
        elif "critic" not in args.critic_only:
            args.critic_only = [*args.critic_only, "critic"]

    def methods(self, name: str) -> list[Any]:
        try:
            method = self.attribute(name)
        except UsageError:
            return []
        return [lambda *inputs: to_numpy(method(*inputs))]

    def observation(self, obs: Any) -> Any:
        space = self.single_observation_space
        return to_numpy({key: obs[key] for key in space.spaces} if isinstance(space, gym.spaces.Dict) else obs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            obs, info = self.simulator.reset(
                options=options | {"reset_mask": like(self.example, options["reset_mask"])}
            )
        else:
            obs, info = self.simulator.reset(seed=seed)
        self.example, self.obs = obs, self.observation(obs)
        return self.obs, to_numpy(info)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, *outcome, info = self.simulator.step(map_arrays(lambda part: like(self.example, part), actions))
        before, self.obs, info = self.obs, self.observation(obs), to_numpy(info)
        rewards, terminated, truncated = (np.reshape(to_numpy(x), self.num_envs) for x in outcome)
        if isinstance(info.get("log"), dict):
            info = info["log"] | info
        if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP and np.logical_or(terminated, truncated).any():
            info["final_obs"] = self.last_observations(info, before, is_needed=bool(truncated.any()))
        return self.obs, rewards, terminated.astype(bool), truncated.astype(bool), info

    def last_observations(self, info: dict[str, Any], before: Any, is_needed: bool) -> Any:
        """Gymnasium has a list of them. Other simulators give a batch, or nothing."""
        final = info.get("final_obs", info.get("final_observation"))
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            return [*map(to_numpy, final)]
        if final is None and is_needed:
            message = "The simulator gives no final_obs, so a time limit bootstraps from the observation before it."
            warnings.warn(message, stacklevel=1)
        return Rows(before if final is None else final)

    def render(self) -> Any:
        frames = to_numpy(self.simulator.render())
        return frames if np.ndim(frames) == 4 else (frames,)  # one picture may show all the environments

    def close_extras(self, **kwargs: Any) -> None:
        if self.key in IDLE or isinstance(sys.exception(), Exception):  # it is a spare, or it may be broken
            self.simulator.close()
        else:
            IDLE[self.key] = self.simulator
