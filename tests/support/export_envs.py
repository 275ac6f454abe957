"""Environments with every kind of space that a policy can be exported for. This imports neither torch nor the project.

`Sampled` shows samples of its observation space, and pays the sum of the action unless it has goals.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

EPISODE_STEPS = 12
FAR = 1e9  # float32 cannot tell FAR from FAR + 1
VECTOR, TORQUE = Box(-3, 5, (3,)), Box(-2, 2, (1,))


def image(*shape):
    return Box(0, 255, shape, np.uint8)


SPACES = {
    "vector": (VECTOR, TORQUE),
    "choice": (VECTOR, Discrete(3, start=-1)),
    "nested": (
        Dict(
            actions=Box(-1, 1, (2, 2)),  # the name of the output
            clock=Box(FAR, FAR + 1, (1,), np.float64),
            linear=Discrete(3, start=5),  # the name of a value inside the graph
            arm=Dict(joints=Tuple([VECTOR, MultiDiscrete([2, 3], start=[1, -1])]), touch=MultiBinary(2)),
        ),
        Box(np.array([[-1e-6, 100], [0, -np.inf]]), np.array([[1e-6, 101], [np.inf, np.inf]]), dtype=np.float64),
    ),
    "far": (Box(FAR, FAR + 1, (2,), np.float64), TORQUE),
    "tiny": (Box(1e-9, 2e-9, (1,)), Box(1e-9, 3e-9, (1,))),
    "scalar": (Box(-1, 1, ()), Box(0, 1, (), np.float16)),
    "tuple": (Tuple([Discrete(4), Box(0, 9, (2,), np.int16), Box(0, 1, (2,), bool)]), MultiBinary([2, 2])),
    "cell": (Discrete(16), MultiDiscrete([[2, 3], [4, 2]], np.int16, start=[[0, -1], [7, 0]])),
    "masked": (Dict(action_mask=MultiBinary(4), dials=VECTOR), Discrete(4, start=10)),
    "goals": (Dict(observation=VECTOR, achieved_goal=TORQUE, desired_goal=TORQUE), TORQUE),
    "senses": (
        Dict(
            board=Box(0, 2, (4, 5), np.int8),
            cameras=Dict(depth=Box(0, 9, (50, 50)), left=image(3, 60, 50)),
            gear=Discrete(3),
            joints=VECTOR,
        ),
        TORQUE,
    ),
    "joint": (Dict(action_mask=MultiBinary([2, 3]), dials=VECTOR), MultiDiscrete([2, 3])),
    "floats": (VECTOR, Dict(arm=Box(-1, 1, (2,)), grip=Box(0, 1, (), np.float64))),
    "mixed": (VECTOR, Tuple([Discrete(3, start=4), Dict(push=TORQUE, keys=MultiBinary(2))])),
    "stack": (image(4, 42, 42), Discrete(4)),
    "large": (image(4, 84, 84), Discrete(4)),
    "colour": (image(60, 100, 3), Discrete(3, start=2)),
    "grey": (image(20, 30), Discrete(3)),
    "colour_stack": (image(2, 50, 42, 3), Discrete(3)),
}


class Sampled(gym.Env):
    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        obs = self.observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"].flat[self.np_random.integers(4)] = 1
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        obs = self.observe()
        has_goals = isinstance(obs, dict) and "desired_goal" in obs
        total = (
            gym.spaces.flatten(self.action_space, action).sum() if self.action_space.shape is None else np.sum(action)
        )
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}) if has_goals else total
        return obs, float(reward), False, self.steps == EPISODE_STEPS, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


gym.register("Sampled-v0", entry_point=Sampled, disable_env_checker=True)
