"""Environments with the habits of real ones. `Awkward-v0` puts one habit on any toy of toy_envs.py."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import optree
import torch
import toy_envs
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Licensed(gym.Wrapper):
    """A process may have only one open at a time."""

    taken = False

    def __init__(self, env):
        assert not Licensed.taken, "no licence is free"
        Licensed.taken = True
        super().__init__(env)

    def close(self):
        Licensed.taken = False


class GlobalNoise(gym.RewardWrapper):
    def __init__(self, env, source):
        super().__init__(env)
        self.source = source

    def reward(self, _):
        return {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(())}[self.source]()


class Sloppy(gym.Wrapper):
    """Its info changes type and shape, its reward and flags are arrays, and it trusts any options that it gets."""

    def reset(self, *, seed=None, options=None):
        assert options is None
        return self.env.reset(seed=seed)[0], {"touching": np.zeros(self.np_random.integers(3))}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        info = {"touching": np.zeros(self.np_random.integers(3)), "leader": random.choice([None, 1, "red"])}
        return obs, np.array([reward]), np.array([terminated]), truncated, info | {"lock": threading.Lock()}


class Parent(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        simulator = multiprocessing.Process(target=os.getpid)
        simulator.start()
        simulator.join()


class Wanders(gym.Wrapper):
    def __init__(self, env, to, when):
        super().__init__(env)
        self.to = to
        if when == "made":
            os.chdir(to)

    def step(self, action):
        os.chdir(self.to)
        return self.env.step(action)


class Misdeclared(gym.Wrapper):
    def __init__(self, env, dtype="float32", size=1):
        super().__init__(env)
        self.observation_space = Box(0, 9, (size,), np.dtype(dtype).type)


class Teachable(gym.Wrapper):
    def set_level(self, level):
        self.level = level
        return os.getpid()

    def divide(self, by):
        return 6 / by

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.forces = getattr(self, "forces", np.zeros(2))
        self.forces += 1
        return *outcome, {"level": getattr(self, "level", 0), "forces": self.forces, "terms": {"t": self.unwrapped.t}}

    def reset(self, *, seed=None, options=None):
        if hasattr(self, "forces"):
            self.forces *= 0
        return self.env.reset(seed=seed)


class Breaks(gym.Wrapper):
    """Something happens at its 40th step, which is in a tiny run's third batch."""

    def __init__(self, env, how):
        super().__init__(env)
        self.how, self.steps = how, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            getattr(self, self.how)()
        return self.env.step(action)

    def exit(self):
        sys.exit(0)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def unpicklable(self):
        raise OSError("the arm is stuck", threading.Lock())

    def swallow(self):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            return

    def disguise(self):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ConnectionError("the simulator hung up") from error


HABITS = {kind.__name__: kind for kind in gym.Wrapper.__subclasses__() if kind.__module__ == __name__}
HABITS |= dict(
    GlobalNoise=GlobalNoise,
    NormalizeReward=lambda env: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(env)),
    NormalizeObservation=wrappers.NormalizeObservation,
    ClipReward=lambda env: wrappers.ClipReward(env, -1, 1),
    TransformReward=lambda env: wrappers.TransformReward(wrappers.RecordEpisodeStatistics(env), abs),
    Shaped=lambda env: wrappers.RecordEpisodeStatistics(wrappers.TransformReward(env, abs)),
    TwoRewards=lambda env: wrappers.TransformReward(env, lambda reward: np.array([reward, 0])),
)


def awkward(habit, toy="Steps-v0", **settings):
    return HABITS[habit](gym.registry[toy].entry_point(), **settings)


class Dial(toy_envs.Steps):
    """One step: turn the dial to the side that the gauge shows. It costs `price` times the miss.

    The gauge reads `zero + unit * side`, and a second sensor always reads `idle`.
    """

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, zero=0.0, unit=1.0, price=1.0, idle=1.0, kind="continuous"):
        super().__init__(length=1)
        self.zero, self.unit, self.price, self.idle, self.kind = zero, unit, price, idle, kind
        if kind != "continuous":
            self.action_space = Discrete(2)
        if kind == "images":
            self.observation_space = Box(0, 255, (42, 42), np.uint8)

    def observe(self):
        if self.t == 0:
            self.side = self.np_random.choice([-1, 1])
        if self.kind == "images":
            return np.kron([[self.side < 0, self.side > 0]], np.full((42, 21), 255)).astype(np.uint8)
        return np.array([self.zero + self.unit * self.side, self.idle])

    def reward(self, action):
        turn = action[0] if self.kind == "continuous" else 2 * action - 1
        return -self.price * abs(float(turn) - self.side)


class Cards(toy_envs.Steps):
    """A Tuple with a MultiDiscrete in it, and MultiBinary actions. It pays 1 for each switch that copies a card."""

    observation_space = Tuple([Box(0, 9, (1,)), MultiDiscrete([2, 2], start=[3, 3]), Discrete(2)])
    action_space = MultiBinary(2)

    def __init__(self):
        super().__init__(length=1)

    def observe(self):
        if self.t == 0:
            self.cards = self.np_random.integers(2, size=2)
        return np.zeros(1, np.float32), self.cards + 3, 0

    def reward(self, action):
        assert self.action_space.contains(action), action
        return float((action == self.cards).sum())


class Recorded(gym.Env):
    """Whatever spaces a test sets. It is only looked at."""

    observation_space = action_space = None

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Tempting(toy_envs.Steps):
    """Of three actions, the one that pays 1 is forbidden. It moves at each step, and `way` says how that is told."""

    action_space = Discrete(3)

    def __init__(self, way="info"):
        super().__init__()
        self.way = way
        if way == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.arange(3) != self.t % 3

    def reward(self, action):
        return float(action == (self.t - 1) % 3)

    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        masks = {"info": self.mask().astype(np.int8), "short": [1, 1]}
        return obs, {"action_mask": masks[self.way]} if self.way in masks else {}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"action_mask": self.mask()} if self.way != "method" and self.t < self.length else {}


def tempting_vector(num_envs, way="info", mode="NextStep", wrapper=None):
    env = gym.vector.SyncVectorEnv([lambda: Tempting(way)] * num_envs, autoreset_mode=mode)
    return getattr(wrappers.vector, wrapper)(env) if wrapper else env


class Levers(toy_envs.Steps):
    """One step with a Dict or a Tuple of actions. Each of two parts pays 1 for copying a cue of its own."""

    observation_space = Box(-1, 1, (2,))

    def __init__(self, kind):
        super().__init__(length=1)
        self.action_space = {
            "floats": Dict(arm=Box(-1, 1, (1, 1)), hand=Tuple([Box(-5, 5, (), np.float64)])),
            "discrete": Tuple([Discrete(2, start=-1), Dict(gear=Box(-1, 0, (1,), np.int32))]),
            "mixed": Dict(arm=Box(-1, 1, (1,)), gear=Discrete(2, start=-1)),
        }[kind]

    def observe(self):
        if self.t == 0:
            self.cues = self.np_random.choice([-1, 1], 2)
        return self.cues.astype(np.float32)

    def reward(self, action):
        parts = [np.ravel(part)[0] for part in optree.tree_leaves(action)]
        assert self.action_space.contains(optree.tree_map(np.asarray, action)), action
        return float(sum((part >= 0) == (cue > 0) for part, cue in zip(parts, self.cues)))


class Counts(toy_envs.Steps):
    """Shows its step as a discrete number, in a space of `size`."""

    def __init__(self, size, ending="terminated"):
        super().__init__(ending=ending)
        self.observation_space = Dict(step=Discrete(size))

    def observe(self):
        return {"step": self.t}


class Configured(toy_envs.Steps):
    def __init__(self, batch_size=1, seed=0, num_threads=0):
        super().__init__()
        self.pay = batch_size + seed + num_threads

    def reward(self, action):
        return self.pay


def old_gym(part):
    class OldReset(toy_envs.Steps):
        def reset(self):
            return np.zeros(1, np.float32)

    class BareReset(toy_envs.Steps):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0]

    class OldStep(toy_envs.Steps):
        def step(self, action):
            return np.zeros(1, np.float32), 1.0, True, {}

    return {"reset": OldReset, "bare": BareReset, "step": OldStep, "class": object}[part]()


def undeclared(num_envs):
    env = toy_envs.Vector(num_envs, "SameStep")
    env.metadata = {}
    return env


def editable(folder, pay):
    """Write a module with the environment `editable_env:Editable-v0`."""
    source = (
        f"import awkward_envs, gymnasium\ngymnasium.register('Editable-v0', lambda: awkward_envs.Dial(price={pay}))"
    )
    Path(folder, "editable_env.py").write_text(source)


gym.register("Undeclared-v0", vector_entry_point=undeclared)
gym.register("TemptingVector-v0", vector_entry_point=tempting_vector)
gym.register("Configured-v2", entry_point=Configured, kwargs={"batch_size": 2})
gym.register("OldGym-v0", entry_point=old_gym)
TASKS = {task.__name__: task for task in (Dial, Cards, Recorded, Tempting, Levers, Counts, Configured)}
for name, make in dict(Awkward=awkward, **TASKS).items():
    gym.register(f"{name}-v0", entry_point=make, disable_env_checker=True)
