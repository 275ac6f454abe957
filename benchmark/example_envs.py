"""Small tasks that need two senses, or a memory. Importing this module registers them.

python -m algos.ppo_multimodal --env-id benchmark.example_envs:CameraReach-v0 --total-timesteps 3e4
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

SIDE = 48  # of the camera's image
TOLERANCE = 0.4  # on each axis. Corners are 1 apart, so no point is this near to two.


def draw_corner(random: np.random.Generator) -> np.ndarray:
    return (random.random(2) < 0.5).astype(np.float32) - 0.5


def is_near(point: np.ndarray, target: np.ndarray) -> bool:
    return bool(np.abs(point - target).max() < TOLERANCE)


class CameraReach(gym.Env[Any, Any]):
    """Each step puts a hand and a target on random corners of a square, and pays 1 for moving the one to the other.

    The camera shows only the target, and the joints only the hand. Given either, four moves are equally likely to be
    right, and no action is near two of them. So one input alone averages at most 4 of an episode's 16 points.
    """

    observation_space = Dict(camera=Box(0, 255, (SIDE, SIDE, 3), np.uint8), joints=Box(-1, 1, (2,)))
    action_space = Box(-1.5, 1.5, (2,))

    def deal(self) -> dict[str, np.ndarray]:
        self.hand, self.target = draw_corner(self.np_random), draw_corner(self.np_random)
        image = np.full((SIDE, SIDE, 3), 60, np.uint8)
        row, column = (SIDE / 2 * (1 + self.target)).astype(int) + self.np_random.integers(-6, 1, 2)
        image[row : row + 6, column : column + 6] = 230, 40, 40
        return {"camera": image, "joints": self.hand}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.deal(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(is_near(self.hand + action, self.target))
        return self.deal(), reward, False, False, {}


class Homing(gym.Env[Any, Any]):
    """The first observation shows a corner of a square. The fifth action earns 1 if it points there.

    That action's observation is the same for all four corners, so a policy with no memory averages at most 0.25.
    """

    LENGTH = 5
    observation_space = Box(-1, 1, (3,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.target = 0, draw_corner(self.np_random)
        return np.array([*self.target, 0], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        is_over = self.time == self.LENGTH
        reward = float(is_over and is_near(action, self.target))
        return np.array([0, 0, self.time / self.LENGTH], np.float32), reward, is_over, False, {}


def pendulum_without_velocity(**kwargs: Any) -> gym.Env[Any, Any]:
    """Gymnasium's Pendulum-v1, with only the cosine and the sine of its angle."""
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1", **kwargs), lambda obs: obs[:2], Box(-1, 1, (2,)))


gym.register("CameraReach-v0", entry_point=f"{__name__}:CameraReach", max_episode_steps=16)
gym.register("Homing-v0", entry_point=f"{__name__}:Homing")
gym.register("PendulumNoVelocity-v0", entry_point=pendulum_without_velocity)
