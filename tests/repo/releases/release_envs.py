"""The environments of the stored runs. Those runs name them, so add new ones and never change these.

Each shows random numbers and pays for an action that matches them. The numbers are far from standardised, so a
policy that has lost its normaliser acts differently.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

EPISODE_STEPS = 5
CENTRE, SPREAD = np.array([10, -3, 0.5]), np.array([4, 0.2, 1])


class Steer(gym.Env):
    """Vectors in, two continuous actions with unequal bounds out."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(np.float32([-2, 1]), np.float32([2, 4]))

    def observe(self):
        return (CENTRE + SPREAD * self.cue).astype(np.float32)

    def reward(self, action):
        return -np.square(action - [0, 2.5] - self.cue[:2]).sum()

    def advance(self):
        self.cue = self.np_random.uniform(-1, 1, 3)
        return self.observe()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.advance(), {}

    def step(self, action):
        reward = float(self.reward(action))
        self.steps += 1
        return self.advance(), reward, False, self.steps == EPISODE_STEPS, {}


class Panel(Steer):
    """A Dict observation with a Discrete entry."""

    observation_space = Dict(dials=Steer.observation_space, switch=Discrete(2, start=1))

    def observe(self):
        return {"dials": super().observe(), "switch": 1 + int(self.cue[0] > 0)}


class Aim(Steer):
    """Goals: the action is what the step achieves."""

    goal = Box(-np.inf, np.inf, (2,))
    observation_space = Dict(observation=Steer.observation_space, achieved_goal=goal, desired_goal=goal)

    def observe(self):
        return {"observation": super().observe(), "achieved_goal": self.achieved, "desired_goal": self.desired}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.square(achieved_goal - desired_goal).sum(-1)

    def reward(self, action):
        self.achieved = np.array(action, np.float32)
        return self.compute_reward(self.achieved, self.desired, {})

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.achieved, self.desired = self.np_random.uniform([-1, 1.5], [1, 3.5], (2, 2)).astype(np.float32)
        return super().reset()


class Choose(Steer):
    """Discrete actions that start at 2. The best one names the largest number."""

    action_space = Discrete(3, start=2)

    def reward(self, action):
        return self.cue[action - 2]


class Masked(Steer):
    """A MultiDiscrete action, with one of its first three choices forbidden."""

    observation_space = Dict(a=Steer.observation_space, action_mask=MultiBinary(5))
    action_space = MultiDiscrete([3, 2])

    def observe(self):
        mask = np.ones(5, np.int8)
        mask[self.np_random.integers(3)] = 0
        return {"a": super().observe(), "action_mask": mask}

    def reward(self, action):
        return self.cue[action[0]] + self.cue[0] * action[1]


class Screen(Choose):
    """Two stacked frames of large tiles, which compress well. The first has a band for each number."""

    observation_space = Box(0, 255, (2, 42, 42), np.uint8)

    def observe(self):
        tiles = 30 + 20 * self.np_random.integers(4, size=(2, 3, 3))
        tiles[0] = (180 + 60 * self.cue)[:, None]
        return tiles.astype(np.uint8).repeat(14, 1).repeat(14, 2)


class Nested(Steer):
    """A Tuple that holds a Dict. One number is so far from 0 that float32 would round its changes away."""

    FAR = np.array([1e8, 0, 0])
    far, pair = Box(-np.inf, np.inf, (3,), np.float64), MultiDiscrete([2, 3], start=[-1, 4])
    observation_space = Tuple([Discrete(2, start=1), Dict(far=far, pair=pair), Box(-1, 1, (2, 1))])

    def observe(self):
        parts = {"far": self.FAR + super().observe(), "pair": np.array([int(self.cue[1] > 0) - 1, 4 + self.steps % 3])}
        return 1 + int(self.cue[0] > 0), parts, self.cue[:2, None].astype(np.float32)


class FarAim(Aim):
    """Goals, with an observation far from 0."""

    observation_space = Dict(observation=Nested.far, achieved_goal=Aim.goal, desired_goal=Aim.goal)

    def observe(self):
        return (obs := super().observe()) | {"observation": Nested.FAR + obs["observation"]}


class Cell(Choose):
    """A Discrete observation, which names the best action."""

    observation_space = Discrete(3, start=5)

    def observe(self):
        return 5 + int(self.cue.argmax())


class Hinted(Choose):
    """An action mask in `info`, which forbids the best action. It is paid for all the same."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": self.cue < self.cue.max()}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.cue < self.cue.max()}


class Rover(Steer):
    """A camera that is shrunk, a board, a vector far from 0, and an entry for the critic."""

    camera, board = Box(0, 255, (60, 60, 3), np.uint8), Box(0, 1, (2, 3, 3), np.int8)
    observation_space = Dict(aside=Box(-1, 1, (3,)), board=board, camera=camera, far=Nested.far)

    def observe(self):
        camera = np.broadcast_to((120 + 100 * self.cue).astype(np.uint8).repeat(20)[:, None, None], (60, 60, 3))
        board, far = self.np_random.integers(2, size=(2, 3, 3), dtype=np.int8), Nested.FAR + super().observe()
        return {"aside": self.cue.astype(np.float32), "board": board, "camera": camera.copy(), "far": far}


class Team:
    """Two agents that each play Choose, in PettingZoo's parallel API."""

    def __init__(self):
        self.possible_agents = self.agents = ["left", "right"]
        self.envs = {agent: Choose() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Choose.observation_space

    def action_space(self, agent):
        return Choose.action_space

    def reset(self, seed=None, options=None):
        self.agents, seeds = self.possible_agents, [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        obs = {agent: self.envs[agent].reset(seed=seed)[0] for agent, seed in zip(self.agents, seeds)}
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        columns = zip(*(self.envs[agent].step(actions[agent]) for agent in self.agents))
        obs, rewards, terminated, truncated, infos = (dict(zip(self.agents, column)) for column in columns)
        self.agents = [agent for agent in self.agents if not truncated[agent]]
        return obs, rewards, terminated, truncated, infos

    def close(self):
        pass


class Rows(gym.vector.SyncVectorEnv):
    """Steer as a batched simulator, which exchanges torch tensors."""

    def __init__(self, num_envs):
        super().__init__([Steer] * num_envs)

    def reset(self, *, seed=None, options=None):
        return torch.from_numpy(super().reset(seed=seed)[0]), {}

    def step(self, actions):
        return *map(torch.from_numpy, super().step(actions.numpy())[:4]), {}


for kind in (Steer, Panel, Aim, Choose, Masked, Screen, Nested, FarAim, Cell, Hinted, Rover):
    gym.register(f"Release{kind.__name__}-v0", entry_point=kind, disable_env_checker=True)
