"""PettingZoo's parallel API as a vector environment with a row for each agent, so that all agents share one policy."""

import contextlib
import copy
import math
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from benchmark.adapters.common import find_maker, refusal, stack

EXAMPLE = "mpe2.simple_spread_v4:parallel_env"


def shared_space(world: Any, kind: str) -> gym.Space[Any]:
    spaces = {agent: getattr(world, kind)(agent) for agent in world.possible_agents}
    first, space = next(iter(spaces.items()))
    if others := [agent for agent in spaces if spaces[agent] != space]:
        raise refusal(
            f"one policy plays all agents, but the {kind} of {first} is {space}, and that of {others[0]} is "
            f"{spaces[others[0]]}. Make them equal in a wrapper, such as SuperSuit's padding."
        )
    return space


class ParallelAgents(gym.vector.VectorEnv[Any, Any, Any]):
    """As many copies of the task as fill `num_envs` rows. A copy starts again once all its rows have ended.

    A row spends the step after its end on a reset, which is no transition. Until its agent is back in play it reports
    an end at every step, so none of those steps is a transition either.
    """

    def __init__(self, num_envs: int, make: str | None = None, **kwargs: Any) -> None:
        maker = find_maker(make, EXAMPLE, extra="pettingzoo")
        with contextlib.ExitStack() as self.cleanup:
            first = self.cleanup.enter_context(contextlib.closing(maker(**kwargs)))
            if hasattr(first, "agent_iter") or not hasattr(first, "possible_agents"):
                raise refusal(f"{make} must return an environment of PettingZoo's parallel API, as {EXAMPLE} does.")
            self.single_observation_space = shared_space(first, "observation_space")
            self.single_action_space = shared_space(first, "action_space")
            self.agents = list(first.possible_agents)
            more = math.ceil(num_envs / len(self.agents)) - 1
            self.worlds = [first] + [
                self.cleanup.enter_context(contextlib.closing(maker(**kwargs))) for _ in range(more)
            ]
            self.cleanup = self.cleanup.pop_all()
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # For each copy, its agents' rows. The last copy may have agents without one.
        rows = range(num_envs)
        self.rows = [dict(zip(self.agents, rows[start:])) for start in rows[:: len(self.agents)]]
        self.spare_actions = copy.deepcopy(self.single_action_space)
        self.obs: list[Any] = [None] * num_envs
        self.playing = np.zeros(num_envs, bool)
        self.spare_obs: dict[Any, Any] = {}  # the last copy's latest observations

    def start(self, index: int, seed: int | None = None) -> None:
        world = self.worlds[index]
        obs, _ = world.reset(seed=seed)
        if absent := [agent for agent in self.agents if agent not in world.agents]:
            raise refusal(f"{absent[0]} is not in play after a reset. Use a task in which no agent joins later.")
        for agent, row in self.rows[index].items():
            self.obs[row], self.playing[row] = obs[agent], True
        self.spare_obs = obs if world is self.worlds[-1] else self.spare_obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if spare := -self.num_envs % len(self.agents):
            warnings.warn(
                f"With {self.num_envs} rows, {spare} of one copy's {len(self.agents)} agents act at random, which "
                f"changes the others' returns. Pass multiples of {len(self.agents)} as --num-envs and --eval-episodes.",
                stacklevel=1,
            )
        self.spare_actions.seed(int(self.np_random.integers(2**31)))
        for index in range(len(self.worlds)):
            self.start(index, seed=int(self.np_random.integers(2**31)))
        return stack(self.single_observation_space, self.obs), {}

    def spare_action(self, agent: Any) -> Any:
        obs = self.spare_obs[agent]
        if isinstance(obs, dict) and "action_mask" in obs and isinstance(self.spare_actions, gym.spaces.Discrete):
            return self.spare_actions.sample(mask=(np.asarray(obs["action_mask"]) != 0).astype(np.int8))
        return self.spare_actions.sample()

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rewards, terminated, truncated = np.zeros(self.num_envs), ~self.playing, np.zeros(self.num_envs, bool)
        info: dict[str, Any] = {}
        for index, (world, rows) in enumerate(zip(self.worlds, self.rows)):
            live = {agent: row for agent, row in rows.items() if self.playing[row]}
            if not live:
                self.start(index)
                terminated[list(rows.values())] = False
                continue
            moves = {
                agent: actions[rows[agent]] if agent in rows else self.spare_action(agent) for agent in world.agents
            }
            obs, paid, ended, cut, infos = world.step(moves)
            self.spare_obs = obs if world is self.worlds[-1] else self.spare_obs
            for agent, row in live.items():
                self.obs[row], rewards[row] = obs[agent], paid[agent]
                terminated[row], truncated[row] = ended[agent], cut[agent]
                self.playing[row] = not (ended[agent] or cut[agent])
                for key, value in infos.get(agent, {}).items():
                    if isinstance(value, int | float | np.number | np.bool_):
                        info = self._add_info(info, {key: float(value)}, row)
        return stack(self.single_observation_space, self.obs), rewards, terminated, truncated, info

    def render(self) -> Any:
        return (self.worlds[0].render(),)

    def close_extras(self, **kwargs: Any) -> None:
        self.cleanup.close()
