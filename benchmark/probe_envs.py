"""Tiny environments whose right behaviour is known. Importing this module registers them.

Each comes with vector or image observations, continuous or discrete actions, and optionally goals:

    python my_fork.py --env-id benchmark.probe_envs:TimeLimit-v0 --env-kwargs '{"discrete": true}'
"""

import contextlib
import os
import signal
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

SIDE = 42  # of an image
INFO = {"cost": 0.0}  # so that a constrained algorithm can be checked too


class End(NamedTuple):
    state: str
    reward: float
    truncated: bool = False


# Yields each state with the reward for reaching it, and is sent the agent's choice there.
Episode = Generator[tuple[str, float], bool, End]


class ProbeEnv(gym.Env[Any, Any]):
    """Named states, and a choice of yes or no in each: action 1 of two, or a positive continuous one, is yes."""

    states: tuple[str, ...] = ("left", "right")

    def __init__(self, images: bool = False, discrete: bool = False, goals: bool = False, *, blur: float = 0) -> None:
        self.images, self.discrete, self.goals = images, discrete, goals
        self.blur = 0 if discrete else blur
        vector = Box(-np.inf, np.inf, (len(self.states),))
        self.observation_space = Box(0, 255, (SIDE, SIDE, 1), np.uint8) if images else vector
        if goals:
            goal = Box(-np.inf, np.inf, (1,))
            self.observation_space = Dict(observation=self.observation_space, achieved_goal=goal, desired_goal=goal)
        self.action_space = Discrete(2) if discrete else Box(-1, 1, (1,))

    def episode(self) -> Episode:
        raise NotImplementedError

    def pick(self, *states: str) -> str:
        return states[self.np_random.integers(len(states))]

    def observe(self) -> np.ndarray:
        """One-hot, or a bright band at a height that tells the state."""
        index, count = self.states.index(self.state), len(self.states)
        if not self.images:
            return np.eye(count, dtype=np.float32)[index]
        image = np.zeros((SIDE, SIDE, 1), np.uint8)
        image[index * SIDE // count : (index + 1) * SIDE // count] = 255
        return image

    def present(self, reward: float) -> Any:
        """With goals, what a step achieves is its reward. So no relabelling changes the right behaviour."""
        if not self.goals:
            return self.observe()
        achieved, desired = np.array([reward], np.float32), np.zeros(1, np.float32)
        return {"observation": self.observe(), "achieved_goal": achieved, "desired_goal": desired}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return achieved_goal[..., 0]

    def says_yes(self, action: Any) -> bool:
        """Within `blur` of 0, the chance of a yes rises evenly."""
        threshold = self.np_random.uniform(-self.blur, self.blur) if self.blur else 0
        return bool(np.ravel(action)[0] > threshold)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = self.episode()
        self.state, _ = next(self.steps)
        return self.present(0), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        try:
            self.state, reward = self.steps.send(self.says_yes(action))
        except StopIteration as stop:
            self.state, reward, truncated = stop.value
            return self.present(reward), float(reward), not truncated, truncated, dict(INFO)
        return self.present(reward), float(reward), False, False, dict(INFO)


class Cues(ProbeEnv):
    """Eight steps pay 1 each, for no on the left and yes on the right. The last step pays nothing."""

    LENGTH = 9

    def episode(self) -> Episode:
        reward = 0.0
        for _ in range(self.LENGTH - 1):
            state = self.pick("left", "right")
            yes = yield state, reward
            reward = 1 if yes == (state == "right") else 0
        yield "left", reward
        return End("left", 0)


class Faint(Cues):
    """`Cues` as 1000 +- 1, or as a faint band on grey. A policy that loses its statistics is blind here."""

    def observe(self) -> np.ndarray:
        if self.images:
            return super().observe() // 60 + 200  # 204 on 200
        return super().observe() + 1000


class Dials(Cues):
    """`Cues` with an action of `count` parts, of which only the first matters."""

    def __init__(self, count: int = 3, **spaces: bool) -> None:
        super().__init__(**spaces)
        self.action_space = MultiDiscrete([2] * count) if self.discrete else Box(-1, 1, (count,))


class Interrupted(Cues):
    """`Cues`, which sends SIGTERM to its process in episode `after`, if it can delete the file `fuse`.

    Given the folder `records`, it also saves there what the script has learned, before and after the interruption.
    """

    def __init__(self, fuse: str, after: int, records: str | None = None, **spaces: bool) -> None:
        super().__init__(**spaces)
        self.fuse, self.episodes_left, self.records = Path(fuse), after, records
        self.has_trained = False

    def record(self, moment: str) -> None:
        if self.records and not (path := Path(self.records, f"{moment}.pt")).exists():
            from benchmark.check import learned_state  # which imports torch

            learned_state.record(path)

    def step(self, action: Any) -> Any:
        # A script may take steps to look at the task. It handles SIGTERM once it has restored its state and trains.
        if not self.has_trained and callable(signal.getsignal(signal.SIGTERM)):
            self.has_trained = True
            self.record("start" if self.fuse.exists() else "resumed")
        return super().step(action)

    def episode(self) -> Episode:
        self.episodes_left -= 1
        if self.episodes_left == 0:
            with contextlib.suppress(FileNotFoundError):
                self.fuse.unlink()
                self.record("stop")
                os.kill(os.getpid(), signal.SIGTERM)
        return super().episode()


class Seeded(Cues):
    """`Cues`, which appends its first random number to the file `record`."""

    def __init__(self, record: str, **spaces: bool) -> None:
        super().__init__(**spaces)
        self.record: str | None = record

    def episode(self) -> Episode:
        if self.record:
            with open(self.record, "a") as file:
                file.write(f"{self.np_random.integers(2**62)}\n")
            self.record = None
        return super().episode()


class Wage(ProbeEnv):
    """Whatever the agent does, seven steps pay 3 each."""

    LENGTH = 7
    PAY = 3

    def episode(self) -> Episode:
        yield "left", 0
        for _ in range(self.LENGTH - 1):
            yield "left", self.PAY
        return End("right", self.PAY, truncated=self.pick("terminated", "truncated") == "truncated")


class LastReward(ProbeEnv):
    """The first choice should be no on the left and yes on the right. Only the terminal step pays for it."""

    states = ("left", "right", "correct", "wrong")

    def episode(self) -> Episode:
        state = self.pick("left", "right")
        yes = yield state, 0
        outcome = "correct" if yes == (state == "right") else "wrong"
        yield outcome, 0
        return End(outcome, 1 if outcome == "correct" else 0)


class Discount(ProbeEnv):
    """No pays 1 at once. Yes pays 4, one step later (near) or four (far). At gamma 0.5 those are worth 2 and 0.25."""

    states = ("near", "far", *(f"{kind} {steps}" for kind in ("waiting", "idle") for steps in range(1, 5)))

    def episode(self) -> Episode:
        state = self.pick("near", "far")
        waits = yield state, 0
        reward = 0 if waits else 1
        delay = 1 if state == "near" else 4
        for steps in range(delay, 0, -1):
            yield f"{'waiting' if waits else 'idle'} {steps}", reward
            reward = 0
        return End("idle 1", 4 if waits else 0)


class TimeLimit(ProbeEnv):
    """Rich pays 2 and poor -2, on the way back to the fork. Every episode is cut after one step.

    At the fork, yes leads to rich. No pays 1 and leads to poor, which only looks better if nothing follows the cut.
    """

    states = ("fork", "rich", "poor")
    fork_is_cut = True

    def episode(self) -> Episode:
        state = self.pick("fork", "fork", "rich", "poor")
        yes = yield state, 0
        if state == "fork":
            next_state, reward = ("rich", 0) if yes else ("poor", 1)
            return End(next_state, reward, truncated=self.fork_is_cut)
        return End("fork", 2 if state == "rich" else -2, truncated=True)


class Termination(TimeLimit):
    """The same, but the task really ends after the fork. So no, which pays 1, is right."""

    fork_is_cut = False


class Grudge(ProbeEnv):
    """Yes on an episode's last step pays 1, and costs the next episode 3, which is not this episode's concern."""

    states = ("start", "terminated", "truncated")
    owed = 0

    def episode(self) -> Episode:
        yield "start", 0
        state = self.pick("terminated", "truncated")
        yes = yield state, -self.owed
        self.owed = 3 if yes else 0
        return End("start", 1 if yes else 0, truncated=state == "truncated")


class Recall(ProbeEnv):
    """A cue, `gap` blank steps, and a question that pays 1 for no after left and yes after right.

    From the cue on, the observations are the same whatever it was and whatever the agent does. So a policy without
    memory answers independently of the cue, and scores exactly 0.5 on average.
    """

    states = ("left", "right", "blank", "question")

    def __init__(self, gap: int = 1, **spaces: bool) -> None:
        super().__init__(**spaces)
        self.gap = gap

    def episode(self) -> Episode:
        cue = self.pick("left", "right")
        yield cue, 0
        for _ in range(self.gap):
            yield "blank", 0
        yes = yield "question", 0
        return End("blank", 1 if yes == (cue == "right") else 0)


class Bounds(ProbeEnv):
    """The best action is (11.5, 0) in a box from (10, -1) to (12, 3), or 7 of the choices 5 to 8."""

    def __init__(self, **spaces: bool) -> None:
        super().__init__(**spaces)
        box = Box(np.array([10, -1], np.float32), np.array([12, 3], np.float32))
        self.action_space = Discrete(4, start=5) if self.discrete else box
        self.best = [7] if self.discrete else [11.5, 0]

    def says_yes(self, action: Any) -> bool:
        if not self.action_space.contains(np.asarray(action, self.action_space.dtype)):
            raise ValueError(f"{action} is outside {self.action_space}")
        self.error = float(np.square(np.subtract(action, self.best)).sum())
        return True

    def episode(self) -> Episode:
        yield "left", 0
        yield "right", -self.error
        return End("left", 0)


for name, kind in dict(globals()).items():
    if isinstance(kind, type) and ProbeEnv in kind.__mro__[1:]:
        gym.register(f"{name}-v0", entry_point=f"{__name__}:{name}", disable_env_checker=True)
