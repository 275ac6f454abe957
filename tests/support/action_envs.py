"""Tasks of one step that pay in full only if every part of the action is right. They raise on a malformed action."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

# By name: the actions, and the best one for each of the two cues.
PARTS = {
    "integers": (Box(np.array([-1, 5]), np.array([1, 8]), dtype=np.int16), [[-1, 8], [1, 6]]),
    "discrete": (
        Dict(gear=Discrete(3, start=1), more=Tuple([MultiBinary(2), Box(4, 6, (1,), np.int32)])),
        [dict(gear=1, more=([0, 1], [6])), dict(gear=3, more=([1, 0], [4]))],
    ),
    "floats": (
        Dict(arm=Box(-1, 1, (2,)), grip=Box(10, 12, (1,))),
        [dict(arm=[-0.6, 0.6], grip=[10.4]), dict(arm=[0.6, -0.6], grip=[11.6])],
    ),
    "mixed": (
        Dict(arm=Box(10, 12, (2,)), tool=Tuple([Discrete(3, start=-1), Discrete(2)])),
        [dict(arm=[10.4, 11.6], tool=(-1, 1)), dict(arm=[11.6, 10.4], tool=(1, 0))],
    ),
}


def numbers(action):
    if isinstance(action, dict | tuple):
        parts = [action[key] for key in sorted(action)] if isinstance(action, dict) else action
        return np.concatenate([numbers(part) for part in parts])
    return np.ravel(action).astype(float)


class Parts(gym.Env):
    """The return is minus the distance from the best action, summed over its numbers. Ignoring a cue costs 0.6."""

    observation_space = Discrete(2)

    def __init__(self, kind):
        self.action_space, self.best = PARTS[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.cue, -abs(numbers(action) - numbers(self.best[self.cue])).sum(), True, False, {}


class Cells(gym.Env):
    """Two of 3 x 4 cells are free, and the later one pays 1. A mask for each part could not tell them apart."""

    action_space = Box(np.array([0, 10]), np.array([2, 13]), dtype=np.int32)
    observation_space = Dict(action_mask=MultiBinary([3, 4]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = np.sort(self.np_random.choice([0, 3, 6, 9], 2, replace=False))
        self.obs = {"action_mask": np.isin(np.arange(12), self.free).astype(np.int8).reshape(3, 4)}
        return self.obs, {}

    def step(self, action):
        cell = 4 * action[0] + action[1] - 10
        assert self.action_space.contains(action) and cell in self.free, action
        return self.obs, float(cell == self.free[1]), True, False, {}


class Opening(gym.Env):
    """Playing 1, 0, 0 blind pays 3, so it takes a memory that starts afresh."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([self.np_random.uniform(-1, 1)]), {}

    def step(self, action):
        self.steps += 1
        obs = np.float32([self.np_random.uniform(-1, 1)])
        return obs, float(action == (self.steps == 1)), self.steps == 3, False, {}


for task in (Parts, Cells, Opening):
    gym.register(f"{task.__name__}-v0", entry_point=task, disable_env_checker=True)
