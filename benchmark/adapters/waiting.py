"""Training on agents that decide at different times, although a script chooses an action for every row at every step.

An agent's transition runs from one decision to its next. Of the steps between, only the last is real. For that step
to be right, the script must record the action that the agent was sent, and carry no return across the wait.
"""

import copy
from typing import Any

import numpy as np

from benchmark.adapters.errors import UsageError

CANNOT_WAIT = "the scene's agents decide at different times, which this script cannot learn from"
ADVICE = "Give all agents one decision period, or use a script for vectors, such as ppo_discrete.py."


def check_can_wait(args: Any) -> None:
    if hasattr(args, "memory_size"):
        raise UsageError(f"{CANNOT_WAIT}: it records a probability and a memory for each step of a wait. {ADVICE}")


def skip_waits(envs: Any) -> None:
    """A listener for a run's "envs" event. It leaves any other simulator alone."""
    if not getattr(envs.pool, "can_wait", False):
        return
    scene, to_bounds, take_step = envs.pool.env, envs.spaces.to_bounds, envs.step
    chosen = sent = None  # at the previous step, before and after `to_bounds`

    def repeat_while_waiting(actions: Any) -> Any:
        nonlocal chosen
        own = np.asarray(actions)  # a view, so this writes into what the script records
        if chosen is not None:
            own[scene.is_waiting] = chosen[scene.is_waiting]
        chosen = own.copy()
        return to_bounds(actions)

    def step(actions: np.ndarray) -> Any:
        nonlocal sent
        if sent is not None and not np.array_equal(actions[scene.is_waiting], sent[scene.is_waiting]):
            raise UsageError(f"{CANNOT_WAIT}: its actions do not come from envs.spaces.to_bounds. {ADVICE}")
        sent, outcome = actions.copy(), take_step(actions)
        if not scene.has_waits:
            return outcome
        check_can_wait(envs.args)
        return outcome._replace(
            done=np.ones_like(outcome.done)
        )  # as at a time limit, the critic stands in for the rest

    envs.real = envs.pool.real  # the very array, in which the step marks the rows that wait
    envs.spaces, envs.step = copy.copy(envs.spaces), step
    envs.spaces.to_bounds = repeat_while_waiting
