"""Small tasks in the interfaces of PettingZoo and of batched torch simulators."""

from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete


class Relay:
    """PettingZoo's parallel API. Agent i lasts i + 2 steps, observes (i, the step), and earns i + 1 a step."""

    open_count = 0

    def __init__(self, agents=3, unequal=False, cut=False):
        self.cut = cut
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
        never = dict.fromkeys(ended, False)
        return obs, rewards, *((never, ended) if self.cut else (ended, never)), infos

    def close(self):
        Relay.open_count -= 1


class Team(Relay):
    """Each of 5 steps pays 0.1 for action 1, and 1 more if all take it. With `masked`, `info` forbids it."""

    def __init__(self, agents, masked=False):
        super().__init__(agents)
        self.info = {"action_mask": np.int8([1, 0])} if masked else {}

    def reset(self, seed=None, options=None):
        return super().reset()[0], dict.fromkeys(self.agents, self.info)

    def step(self, actions):
        self.t += 1
        rewards = {agent: all(actions.values()) + 0.1 * action for agent, action in actions.items()}
        obs, ended, cut, infos = self.observe(), *(dict.fromkeys(actions, x) for x in (self.t == 5, False, self.info))
        self.agents = self.agents if self.t < 5 else []
        return obs, rewards, ended, cut, infos


class Respawns(Relay):
    """Agent 1 earns 6. Agent 0 earns 2, dies, earns 0.5 as it returns a step later, and then 3."""

    def __init__(self):
        super().__init__(agents=2)

    def step(self, actions):
        self.t += 1
        rewards = dict.fromkeys(actions, 1.0) | ({"agent_0": 0.5} if self.t == 3 else {})
        ended = {agent: self.t == 6 or (agent, self.t) == ("agent_0", 2) for agent in rewards}
        self.agents = list(rewards)
        obs, self.agents = self.observe(), [agent for agent in rewards if not ended[agent]]
        return obs, rewards, ended, dict.fromkeys(rewards, False), {}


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


class Lab(TorchRows):
    """Like Isaac Lab and mjlab: it starts once, and has spaces of its own, two groups, and awkward tensors."""

    starts = 0
    single_observation_space = SimpleNamespace(
        spaces={name: SimpleNamespace(shape=(1,), low=-np.inf, high=np.inf) for name in ("policy", "critic")}
    )
    single_action_space = SimpleNamespace(shape=(1,), low=-1.0, high=1.0, dtype="float32")
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012

    def __init__(self, num_envs, restarts=False):
        if Lab.starts and not restarts:
            raise RuntimeError("the simulation exists already")
        Lab.starts += 1
        super().__init__(num_envs)
        self.bonus = 0

    def teach(self, row):
        self.bonus = 100

    def reset(self, seed=None):
        return {"policy": self.t.zero_(), "critic": -self.t}, {}

    def step(self, actions):
        t, _, terminated, cut, info = super().step(actions)
        last, weight = info[self.final], torch.ones((), requires_grad=True)
        extras = {"final_obs": {"policy": last, "critic": -last}, "success": (self.lengths == 2)[:, None]}
        extras["log"] = {"Episode_Reward/alive": 3 * weight, "speed": torch.tensor(0.5, dtype=torch.bfloat16)}
        return {"policy": t, "critic": -t}, torch.ones(self.num_envs).bfloat16() + self.bonus, terminated, cut, extras
