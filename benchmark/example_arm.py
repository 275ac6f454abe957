"""A robot of one's own, as docs/guides/robot.md trains it. Importing this module registers it.

python -m algos.ppo_continuous --env-id benchmark.example_arm:Arm-v0 --total-timesteps 2e5
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

MODEL = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0" integrator="implicit"><flag contact="disable"/></option>
  <default>
    <joint axis="0 0 1" damping="0.6" armature="0.04"/>
    <geom type="capsule" size="0.018" rgba="0.9 0.5 0.1 1"/>
    <motor gear="2.5" ctrllimited="true" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <geom type="plane" size="1 1 1" pos="0 0 -0.05" rgba="0.7 0.8 0.9 1"/>
    <body name="goal" mocap="true"><geom type="sphere" size="0.04" rgba="0.1 0.7 0.2 0.6"/></body>
    <body><joint name="shoulder"/><geom fromto="0 0 0 0.25 0 0"/>
      <body pos="0.25 0 0"><joint name="elbow"/><geom fromto="0 0 0 0.2 0 0"/>
        <body name="load" pos="0.2 0 0"><geom type="sphere" size="0.025" rgba="0.2 0.2 0.2 1"/></body>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""
TOLERANCE = 0.04  # metres


class Arm(gym.Env[Any, Any]):
    """Two joints carry a load of unknown mass to a goal. `level`, from 0 to 1, sets how much the two vary."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 20}  # noqa: RUF012
    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, level: float = 1.0, render_mode: str | None = None) -> None:
        self.first_level, self.level, self.render_mode = level, level, render_mode
        self.model = mujoco.MjModel.from_xml_string(MODEL)
        self.data = mujoco.MjData(self.model)
        size = (1280, 720) if render_mode == "human" else (480, 480)  # a window also holds MuJoCo's menu
        self.renderer = MujocoRenderer(self.model, self.data, {"distance": 1.4, "elevation": -70}, *size)

    def raise_level(self, row: dict[str, float]) -> None:
        """For --curriculum: the full task is reached after a fifth of the budget."""
        self.level = min(1.0, self.first_level + 5 * row["progress"])

    def observe(self) -> np.ndarray:
        mujoco.mj_kinematics(self.model, self.data)
        miss = self.data.body("goal").xpos - self.data.body("load").xpos
        if self.render_mode == "human":
            self.render()
        return np.concatenate([np.cos(self.data.qpos), np.sin(self.data.qpos), self.data.qvel, miss[:2]])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        bearing, radius, mass = self.level * self.np_random.uniform(-1, 1, 3) * (2.0, 0.1, 0.2) + (0.7, 0.32, 0.3)
        self.data.qpos[1], self.model.body("load").mass = 1.5, mass
        self.data.mocap_pos[0, :2] = radius * np.cos(bearing), radius * np.sin(bearing)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, nstep=5)
        obs = self.observe()
        costs = {"distance": float(np.hypot(*obs[-2:])), "effort": 0.01 * float(action @ action)}
        info = {"is_success": costs["distance"] < TOLERANCE, "level": self.level, "costs": costs}
        return obs, -sum(costs.values()), False, False, info

    def render(self) -> Any:
        return self.renderer.render(self.render_mode)

    def close(self) -> None:
        self.renderer.close()


gym.register("Arm-v0", entry_point=f"{__name__}:Arm", max_episode_steps=40)
