"""The agents of one Unity ML-Agents behavior as a vector environment, with a row for each."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space

from benchmark.adapters.checks import stack
from benchmark.adapters.errors import RunError, UsageError
from benchmark.adapters.unity_scene import INSTALL, Scene
from benchmark.adapters.vector import round_up_envs
from benchmark.adapters.waiting import check_can_wait

CENSUS_STEPS = 100  # of the scene, within which every agent must have asked for a decision
MAX_IDLE_STEPS = 100_000  # of the scene, in which no row asks for one
CENSUS: dict[str, tuple[int, bool]] = {}  # by a scene's settings: its number of agents, and whether they ever wait


def choose_behavior(behaviors: dict[str, Any], given: str | None) -> str:
    """Unity appends the team to a behavior's name, as in Walker?team=0."""
    names = [name for name in behaviors if given in (None, name, name.partition("?")[0])]
    if len(names) != 1:
        raise UsageError(
            f"one policy plays one behavior, and the scene has {sorted(behaviors)}. "
            'Name one as "behavior" in --env-kwargs.'
        )
    return names[0]


def make_spaces(spec: dict[str, Any]) -> tuple[gym.Space[Any], gym.Space[Any]]:
    branches, actions = spec["branches"], dict[str, Any]()
    entries: dict[str, Any] = {f"sensor_{i}": Box(-np.inf, np.inf, shape) for i, shape in enumerate(spec["shapes"])}
    if spec["continuous"]:
        actions["continuous"] = Box(-1, 1, (spec["continuous"],))
    if branches:
        actions["discrete"] = Discrete(branches[0]) if len(branches) == 1 else MultiDiscrete(branches)
        entries["action_mask"] = MultiBinary(sum(branches))
    if not actions:
        raise UsageError("the behavior has no actions. Give it some in its Behavior Parameters.")
    observations = Dict(entries) if len(entries) > 1 else next(iter(entries.values()))
    return observations, Dict(actions) if len(actions) > 1 else next(iter(actions.values()))


@dataclass
class Row:
    obs: Any = None  # what it shows: the latest on which its agent asked for a decision
    agent: int | None = None  # None from the end of an episode until an agent starts the next
    reward: float = 0.0  # not yet reported
    last_obs: Any = None  # of an episode whose end is not yet reported
    interrupted: bool = False
    is_acting: bool = False  # its agent has been sent an action, whose outcome is not yet reported
    has_asked: bool = False  # in the step under way


class UnityAgents(gym.vector.VectorEnv[Any, Any, Any]):
    """A step hands Unity the actions that it asked for, and runs the scene until some row's agent asks again.

    Unity cannot go on without those actions, so the step returns then. A row whose agent has not asked waits: it
    repeats its observation, pays 0, and ignores its next action. `has_decided` marks the rows for which the step
    completed a transition. An episode's end is reported once the row's next episode has begun.
    """

    can_wait = True
    scene: Scene | None = None

    def __init__(
        self,
        num_envs: int,
        python: str | None = None,
        behavior: str | None = None,
        time_scale: float = 20.0,
        make: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(python, str):
            raise UsageError(f'--env-kwargs must name a Python with mlagents-envs, as "python": "PATH". {INSTALL}')
        if "render_mode" in kwargs:
            raise UsageError("Unity scenes draw in their own window, and cannot be recorded here")
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.python, self.given_behavior = python, behavior
        self.settings = {"make": make, "time_scale": time_scale, "kwargs": kwargs}
        self.has_waits = False

    def fit_to_run(self, args: Any, as_is: bool) -> None:
        """Give every agent a row, since one without would get zeros as actions, and change what the others earn."""
        if (key := repr([self.python, self.given_behavior, self.settings])) not in CENSUS:
            self.launch(seed=0)
            self.row_of: dict[int, int] = {}  # by the agent's id
            self.ask("report")
            CENSUS[key] = self.count_agents(enough=math.inf), self.has_waits
        count, self.has_waits = CENSUS[key]
        self.check_count(count, args.num_envs)
        if self.has_waits and not as_is:
            check_can_wait(args)
        round_up_envs(args, count, "all agents of the scene")
        self.num_envs = count

    @property
    def is_waiting(self) -> np.ndarray:
        return np.array([row.is_acting for row in self.rows])

    def check_count(self, count: int, wanted: int) -> None:
        if count < wanted:
            raise UsageError(f"the scene has {count} agents of the behavior. Pass --num-envs {count}.")

    def launch(self, seed: int) -> None:
        self.close_extras()
        self.scene = Scene(self.python, self.settings | {"seed": seed})
        self.behavior = choose_behavior(self.scene.behaviors, self.given_behavior)
        self.single_observation_space, self.single_action_space = make_spaces(self.scene.behaviors[self.behavior])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def __getattr__(self, name: str) -> Any:
        """Unity takes its seed at the launch, so that waits for `reset`, unless the spaces are needed first."""
        if name.endswith(("observation_space", "action_space")) and self.scene is None:
            self.launch(seed=0)
        return super().__getattribute__(name)

    def ask(self, command: str, actions: Any = None) -> dict[str, Any]:
        """Agents that have no row, or all if there are no `actions`, get zeros, as they do from Unity by default."""
        assert self.scene is not None
        moves = {}
        if command == "step":
            spec = self.scene.behaviors[self.behavior]
            moves["continuous"] = np.zeros((len(self.asking), spec["continuous"]), np.float32)
            moves["discrete"] = np.zeros((len(self.asking), len(spec["branches"])), np.int32)
        if actions is not None:
            parts = (
                actions if isinstance(actions, dict) else {"discrete" if spec["branches"] else "continuous": actions}
            )
            for position, agent in enumerate(self.asking):
                for kind in parts if agent in self.row_of else ():
                    moves[kind][position] = parts[kind][self.row_of[agent]]
        report = self.scene.ask(command, self.behavior, moves)
        self.asking: list[int] = report["asking"]["ids"]
        return report

    def count_agents(self, enough: float) -> int:
        """An agent may come back from an ending under a new id."""
        in_play, most, fewest = set(self.asking), 0, math.inf
        for _ in range(CENSUS_STEPS):
            if (most := max(most, len(in_play))) >= enough:
                break
            fewest, report = min(fewest, len(self.asking) or fewest), self.ask("step")
            in_play = in_play - set(report["ended"]["ids"]) | set(self.asking)
        self.has_waits |= fewest < most
        return most

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        fresh = seed is not None or self.scene is None
        if fresh:
            self.launch(seed or 0)
        self.rows = [Row() for _ in range(self.num_envs)]
        self.row_of = {}
        self.spares: set[int] = set()  # agents in the middle of an episode that no row follows
        report = self.ask("report" if fresh else "reset")
        if len(self.asking) < self.num_envs:
            self.check_count(self.count_agents(enough=self.num_envs), self.num_envs)
            report = self.ask("reset")
        self.follow(report)
        self.run_until_asked()
        first = next(row.obs for row in self.rows if row.obs is not None)
        for row in self.rows:  # an agent that has yet to ask has no observation of its own
            row.obs = first if row.obs is None else row.obs
        return stack(self.single_observation_space, [row.obs for row in self.rows]), {}

    def observation(self, steps: dict[str, Any], position: int) -> Any:
        space = self.single_observation_space
        if not isinstance(space, Dict):
            return steps["obs"][0][position]
        obs = {f"sensor_{i}": sensor[position] for i, sensor in enumerate(steps["obs"])}
        if "action_mask" in space.spaces:  # Unity marks the forbidden actions, and scripts want the allowed ones
            forbidden = steps.get("forbidden")
            obs["action_mask"] = (
                np.ones(space["action_mask"].shape or (), bool) if forbidden is None else ~forbidden[position]
            )
        return obs

    def follow(self, report: dict[str, Any]) -> None:
        """Endings come first, since one id can end an episode and start the next in the same report."""
        ended, asking = report["ended"], report["asking"]
        for position, agent in enumerate(ended["ids"]):
            self.spares.discard(agent)
            if agent in self.row_of:
                row = self.rows[self.row_of.pop(agent)]
                row.agent, row.last_obs = None, self.observation(ended, position)
                row.interrupted = bool(ended["interrupted"][position])
                row.reward += float(ended["rewards"][position])
        free = [i for i, row in enumerate(self.rows) if row.agent is None]
        for position, agent in enumerate(asking["ids"]):
            if agent in self.row_of:
                self.rows[self.row_of[agent]].reward += float(asking["rewards"][position])
            elif free and agent not in self.spares:  # an episode begins, so no action has earned its reward
                self.row_of[agent] = free.pop(0)
                self.rows[self.row_of[agent]].agent = agent
            else:
                self.spares.add(agent)
                continue
            row = self.rows[self.row_of[agent]]
            row.obs, row.has_asked = self.observation(asking, position), True

    def run_until_asked(self) -> None:
        for _ in range(MAX_IDLE_STEPS):
            if any(agent in self.row_of for agent in self.asking):
                return
            self.follow(self.ask("step"))
        raise RunError(f"no agent has asked for a decision in {MAX_IDLE_STEPS:,} steps. Give them a DecisionRequester.")

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        for row in self.rows:
            row.is_acting, row.has_asked = row.is_acting or row.has_asked, False
        self.follow(self.ask("step", actions))
        self.run_until_asked()
        self.has_decided = np.array([row.has_asked and row.is_acting for row in self.rows])
        self.has_waits |= not self.has_decided.all()
        rewards, last_obs = (
            np.array([row.reward for row in self.rows]) * self.has_decided,
            [x.last_obs for x in self.rows],
        )
        done = self.has_decided & [row.last_obs is not None for row in self.rows]
        truncated = done & [row.interrupted for row in self.rows]
        for row in self.rows:
            if row.has_asked:
                row.reward, row.last_obs, row.is_acting = 0.0, None, False
        obs = stack(self.single_observation_space, [row.obs for row in self.rows])
        return obs, rewards, done & ~truncated, truncated, {"final_obs": last_obs} if done.any() else {}

    def close_extras(self, **kwargs: Any) -> None:
        if self.scene is not None:
            self.scene.close()
