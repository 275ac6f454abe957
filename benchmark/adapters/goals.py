"""For sac_her.py: what a step would have paid, and whether it would have ended its episode, with another goal.

The task's `compute_reward` and `compute_terminated` are held against real steps all through training. Steps come as
a dict of arrays, with goals as [rows, goal size] in the task's own coordinates:

    ids, rewards, terminated
    achieved, desired    the goals after the step
    shown                the desired goal before it
    stored               `achieved` as the replay buffer holds it, in float32 and perhaps shifted

The `script.py` of a stored run calls `GoalTask`, `check` and `outcome` for ever, so keep their arguments as they are.
"""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmark.adapters.errors import UsageError

Steps = dict[str, np.ndarray]
GoalFunction = Callable[..., Any]  # of (achieved goals, desired goals, infos)

NO_HINDSIGHT = "pass --n-sampled-goal 0 to train without hindsight"
PROBE_ERRORS = AttributeError, LookupError, TypeError, ValueError, NotImplementedError
TOLERANCE = 1e-4  # relative, of a reward
STEPS_PER_MISMATCH = 10_000  # so rare a difference, as at the edge of a threshold, is let pass
TERMINATIONS_CHECKED = 32  # of each batch, since compute_terminated may take one goal at a time
WITNESSES = 3  # episodes that must end at their goal before all are taken to


def select(steps: Steps, rows: np.ndarray) -> Steps:
    return {name: column[rows] for name, column in steps.items()}


class GoalTask:
    """The functions of goals of a pool's first instance, and what real steps have shown about them."""

    def __init__(self, pool: Any) -> None:
        self.shape = pool.single_observation_space["desired_goal"].shape
        self.best_going_on = -math.inf  # the highest reward of a step that did not terminate
        self.best_ends: dict[int, float] = {}  # the highest of steps that did, by their ids
        self.mismatches: set[int] = set()  # the ids of steps that contradict the functions
        self.fault: str | None = None  # why hindsight would teach another task
        try:
            self.compute_reward = self.probe(pool.find("compute_reward"))
        except PROBE_ERRORS as error:
            raise UsageError(
                "the environment needs a compute_reward(achieved_goals, desired_goals, infos) that takes batches and "
                f"works with empty infos ({type(error).__name__}: {error}). Add one, or {NO_HINDSIGHT}."
            ) from error
        self.compute_terminated = self.find_terminated(pool)

    def call(self, function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        shape = len(achieved), *self.shape
        infos = np.full(len(achieved), {})  # the replay buffer keeps none
        return np.asarray(function(achieved.reshape(shape), desired.reshape(shape), infos))

    def probe(self, function: GoalFunction) -> GoalFunction:
        """The function, if it gives one result for each goal of a batch."""
        size = 13 if self.shape[:1] == (7,) else 7  # not a goal's own size, so a result per coordinate is noticed
        batch = np.ones((size, *self.shape), np.float32)
        if (shape := self.call(function, batch, batch).shape) != (size,):
            raise ValueError(f"results of shape {shape} for {size} goals")
        return function

    def find_terminated(self, pool: Any) -> GoalFunction | None:
        """None if the task has no compute_terminated that works with empty infos."""

        def one_by_one(*batches: np.ndarray) -> np.ndarray:  # many are written for a single goal
            return np.array([own(*row) for row in zip(*batches)]).reshape(len(batches[0]))

        with contextlib.suppress(AttributeError):
            own = pool.find("compute_terminated")
            for function in (own, one_by_one):
                with contextlib.suppress(*PROBE_ERRORS):
                    return self.probe(function)
        return None

    def check(self, steps: Steps) -> None:
        """Before anything is learned, refuse functions that a run's first steps contradict."""
        self.audit(steps, at_start=True)
        if self.fault:
            raise UsageError(f"{self.fault}, or {NO_HINDSIGHT}.")

    def outcome(self, steps: Steps, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The rewards and terminations of these steps with new goals. None if the functions have proved wrong."""
        if self.fault:
            return None
        penalties = self.audit(steps, at_start=False)
        if self.fault:  # real steps are right whatever the functions say, so the run can go on with those
            warnings.warn(f"From here on the run learns without hindsight: {self.fault}.", stacklevel=1)
            return None
        achieved, failed = steps["achieved"], steps["terminated"].copy()
        if failed.any():  # an end that the old goal does not explain, such as a fall, stays
            failed[failed] = ~self.ends(achieved[failed], steps["desired"][failed]) | (penalties[failed] > 0)
        return self.call(self.compute_reward, achieved, goals) - penalties, failed | self.ends(achieved, goals)

    def ends(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Whether reaching these goals ends an episode. If the task does not tell, its real steps do.

        It ends at its goal if the best-paid steps all terminated, and paid more than any step that went on.
        """
        if self.compute_terminated is not None:
            return self.call(self.compute_terminated, achieved, desired).astype(bool)
        threshold = self.best_going_on + TOLERANCE * min(abs(self.best_going_on), 1e30)
        if len(self.best_ends) < WITNESSES or min(self.best_ends.values()) <= threshold:
            return np.zeros(len(achieved), bool)
        return self.call(self.compute_reward, achieved, desired) > threshold

    def audit(self, steps: Steps, at_start: bool) -> np.ndarray:
        """Learn from real steps, and return their penalties, which a new goal leaves as they are.

        A penalty is what a step paid less than its goals explain, as for a crash. If steps that go on have them from
        the start, the likelier cause is a reward in other units, so there they count as mismatches.
        """
        ids, paid, terminated = steps["ids"], steps["rewards"], steps["terminated"]
        self.best_going_on = float(paid[~terminated].max(initial=self.best_going_on))
        ends = self.best_ends | dict(zip(ids[terminated].tolist(), paid[terminated].tolist()))
        self.best_ends = dict(sorted(ends.items(), key=operator.itemgetter(1))[-WITNESSES:])

        def note(wrong_ids: np.ndarray, fault: str) -> None:
            self.mismatches.update(wrong_ids.tolist())
            if len(self.mismatches) > 2 + ids.max() // STEPS_PER_MISMATCH:
                self.fault = fault

        penalties = np.zeros(len(ids), np.float32)
        if (wrong := self.unexplained(self.compute_reward, steps, paid)).any():
            computed, best = (
                self.call(self.compute_reward, steps[x], steps["desired"]) for x in ("achieved", "desired")
            )
            may_be_penalty = terminated & (wrong.mean() < 0.5) if at_start else terminated | (computed < best)
            penalties = np.where(wrong & may_be_penalty, computed - paid, 0).clip(min=0)
            if (wrong := wrong & (penalties == 0)).any():
                note(
                    ids[wrong],
                    f"a step paid {paid[wrong][0]:.6g}, but compute_reward gives {computed[wrong][0]:.6g} for its "
                    "goals, so hindsight would teach another task. Does the reward read info or the simulator, or does "
                    "a wrapper change the goals or the reward? Make it a function of the two observed goals alone",
                )
        if self.compute_terminated is not None and not terminated.all():
            some = select(steps, np.flatnonzero(~terminated)[: None if at_start else TERMINATIONS_CHECKED])
            if (wrong := self.unexplained(self.compute_terminated, some, np.zeros(len(some["ids"])))).any():
                note(some["ids"][wrong], "compute_terminated is true of a step that went on. Correct it")
        return penalties

    def unexplained(self, function: GoalFunction, steps: Steps, real: np.ndarray) -> np.ndarray:
        """In which steps `function` differs from the real result, by more than the goals' rounding explains."""
        achieved, desired = steps["achieved"], steps["desired"]
        wrong = np.abs(self.call(function, achieved, desired) - real) > TOLERANCE * np.abs(real)
        if not wrong.any():
            return wrong
        rounding = 1e-6 * np.abs(steps["stored"]) + 1e-6 * np.abs(achieved - desired)
        if (achieved == achieved.astype(np.float32)).all():  # the task itself may have rounded them, before any shift
            rounding += np.spacing(np.abs(achieved).astype(np.float32))
        for goal in (desired, steps["shown"]):  # a step may pay for one goal and then show the next
            gap = achieved - goal
            nearer = self.call(function, goal + np.copysign(np.maximum(np.abs(gap) - rounding, 0), gap), goal)
            farther = self.call(function, goal + np.copysign(np.abs(gap) + rounding, gap), goal)
            nearest_result = real.clip(np.minimum(nearer, farther), np.maximum(nearer, farther))
            wrong &= np.abs(nearest_result - real) > TOLERANCE * np.abs(real)
        return wrong
