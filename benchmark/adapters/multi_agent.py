"""PettingZoo's parallel API as a vector environment with a row for each agent, so that all agents share one policy."""

import contextlib
import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from benchmark.adapters.checks import stack
from benchmark.adapters.errors import UsageError
from benchmark.adapters.info import RowInfo, snapshot
from benchmark.adapters.registry import find_maker
from benchmark.adapters.trees import take_rows
from benchmark.adapters.vector import round_up_envs

EXAMPLE = "mpe2.simple_spread_v4:parallel_env"


def shared_space(world: Any, kind: str) -> gym.Space[Any]:
    spaces = {agent: getattr(world, kind)(agent) for agent in world.possible_agents}
    first, space = next(iter(spaces.items()))
    if others := [agent for agent in spaces if spaces[agent] != space]:
        raise UsageError(
            f"one policy plays all agents, but the {kind} of {first} is {space}, and that of {others[0]} is "
            f"{spaces[others[0]]}. Make them equal in a wrapper, such as SuperSuit's padding."
        )
    return space


class ParallelAgents(gym.vector.VectorEnv[Any, Any, Any]):
    """As many copies of the task as fill `num_envs` rows. A copy starts again once all its agents have ended.

    A row spends the step after its end on a reset, which is no transition. Until its agent is back in play it reports
    an end at every step, so none of those steps is a transition either. An agent may return before its copy ends, so
    only that end is `game_over`. After `fit_to_run` every agent has a row. Without it the rest act at random.
    """

    has_lives = True

    def __init__(self, num_envs: int, make: str | None = None, **kwargs: Any) -> None:
        self.closed = True  # until it is whole, since Gymnasium 1.1 also closes what a refusal left half made
        maker = find_maker(make, EXAMPLE)
        with contextlib.ExitStack() as self.cleanup:
            first = self.cleanup.enter_context(contextlib.closing(maker(**kwargs)))
            if hasattr(first, "agent_iter") or not hasattr(first, "possible_agents"):
                raise UsageError(f"{make} must return an environment of PettingZoo's parallel API, as {EXAMPLE} does.")
            self.single_observation_space = shared_space(first, "observation_space")
            self.single_action_space = shared_space(first, "action_space")
            self.agents, self.worlds = list(first.possible_agents), [first]
            for _ in range(math.ceil(num_envs / len(self.agents)) - 1):
                self.worlds.append(self.cleanup.enter_context(contextlib.closing(maker(**kwargs))))
            self.cleanup, self.closed = self.cleanup.pop_all(), False
        self.metadata = dict(getattr(first, "metadata", {}), autoreset_mode=gym.vector.AutoresetMode.NEXT_STEP)
        self.spare_actions = copy.deepcopy(self.single_action_space)
        self.resize(num_envs)

    def resize(self, count: int) -> None:
        self.num_envs, rows = count, range(count)
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.rows = [dict(zip(self.agents, rows[start:])) for start in rows[:: len(self.agents)]]  # for each copy
        self.obs: list[Any] = [None] * count
        self.infos: list[dict[str, Any]] = [{}] * count
        self.playing, self.has_score, self.owed = np.zeros(count, bool), np.zeros(count, bool), np.zeros(count)

    def fit_to_run(self, args: Any, as_is: bool) -> None:
        size = len(self.agents)
        round_up_envs(args, math.ceil(args.num_envs / size) * size, f"whole teams of {size}")
        self.resize(len(self.worlds) * size)

    def start(self, index: int, seed: int | None = None) -> None:
        world = self.worlds[index]
        obs, infos = world.reset(seed=seed)
        if absent := [agent for agent in self.agents if agent not in world.agents]:
            raise UsageError(f"{absent[0]} is not in play after a reset. Use a task in which all agents are.")
        for agent, row in self.rows[index].items():
            self.obs[row], self.infos[row] = obs[agent], snapshot(infos.get(agent, {}))
            self.playing[row], self.has_score[row], self.owed[row] = True, False, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.spare_actions.seed(int(self.np_random.integers(2**31)))
        for index in range(len(self.worlds)):
            self.start(index, seed=int(self.np_random.integers(2**31)))
        return stack(self.single_observation_space, self.obs), RowInfo(list(self.infos))

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        real, self.game_over = self.playing.copy(), np.zeros(self.num_envs, bool)
        rewards, terminated, truncated = np.zeros(self.num_envs), ~real, np.zeros(self.num_envs, bool)
        for index, (world, rows) in enumerate(zip(self.worlds, self.rows)):
            team = list(rows.values())
            if not real[team].any():
                self.start(index)
                terminated[team] = False
                continue
            moves = {x: take_rows(actions, rows[x]) if x in rows else self.spare_actions.sample() for x in world.agents}
            obs, paid, ended, cut, infos = world.step(moves)
            for agent, row in rows.items():
                self.owed[row] += paid.get(agent, 0)  # what it earns as it returns goes to its next transition
                is_over = ended.get(agent, False) or cut.get(agent, False)
                if real[row]:
                    rewards[row], self.owed[row] = self.owed[row], 0
                if real[row] or (agent in world.agents and agent in obs and not is_over):
                    self.obs[row], self.infos[row] = obs[agent], snapshot(infos.get(agent, {}))
                    terminated[row], truncated[row], self.playing[row] = ended[agent], cut[agent], not is_over
            self.game_over[team] = not self.playing[team].any()
        self.game_over &= self.has_score | real
        self.has_score = (self.has_score | real) & ~self.game_over & ~truncated  # a time limit closes a score too
        info = RowInfo(list(self.infos), real)
        return stack(self.single_observation_space, self.obs), rewards, terminated, truncated, info

    def methods(self, name: str) -> list[Any]:
        tasks = [x if hasattr(x, name) else getattr(x, "unwrapped", x) for x in self.worlds]
        return [getattr(task, name) for task in tasks if hasattr(task, name)]

    def render(self) -> Any:
        return (self.worlds[0].render(),)

    def close_extras(self, **kwargs: Any) -> None:
        self.cleanup.close()
