"""Small tasks in the interfaces of PettingZoo and of batched torch simulators."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete


class Relay:
    """PettingZoo's parallel API. Agent i lasts i + 2 steps, observes (i, the step), and earns i + 1 a step."""

    open_count = 0

    def __init__(self, agents=3, unequal=False):
        self.possible_agents, self.unequal = [f"agent_{i}" for i in range(agents)], unequal
        Relay.open_count += 1

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(3 if self.unequal and agent == "agent_1" else 2)

    def observe(self):
        return {agent: np.array([int(agent[-1]), self.t], np.float32) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        obs, rewards = self.observe(), {agent: int(agent[-1]) + 1 for agent in self.agents}
        ended = {agent: self.t == int(agent[-1]) + 2 for agent in self.agents}
        infos = {agent: {"is_success": agent == "agent_0", "note": "text"} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return obs, rewards, ended, dict.fromkeys(ended, False), infos

    def close(self):
        Relay.open_count -= 1


class TorchRows:
    """Resets within the step, in one reused tensor. Row i is cut after i + 2 steps, and earns its action."""

    single_observation_space, single_action_space = Box(0, 99, (1,)), Box(-1, 1, (1,))

    def __init__(self, num_envs, final="final_observation", device="cpu"):
        self.num_envs, self.final = num_envs, final
        self.t, self.lengths = torch.zeros(num_envs, 1, device=device), torch.arange(num_envs, device=device) + 2

    def reset(self, seed=None):
        return self.t.zero_(), {"note": "text"}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.t.device
        self.t += 1
        cut = self.t[:, 0] == self.lengths
        info = {"note": "text", "log": {"effort": actions.abs().mean()}, self.final: self.t.clone()}
        self.t[cut] = 0
        return self.t, actions[:, 0], torch.zeros_like(cut), cut, info

    def close(self):
        pass
