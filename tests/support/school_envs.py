"""An image task for --curriculum, --log-info and the early stops."""

import gymnasium as gym
from toy_envs import Screen


class School(Screen):
    """Its episodes pay 5, and its `info` tells the progress that the curriculum last showed it."""

    progress = -1.0

    def learn(self, row):
        self.progress = row["progress"]

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"lesson": {"progress": self.progress}}


gym.register("School-v0", entry_point=School, disable_env_checker=True)
