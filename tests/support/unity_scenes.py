"""Scenes for the Unity adapter's child process, whose Python has mlagents-envs and nothing of this project."""

import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
from mlagents_envs import base_env
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.mock_communicator import MockCommunicator


def mocked(seed, **options):
    """The real UnityEnvironment on its package's mock, which opens no socket."""
    with mock.patch.object(UnityEnvironment, "_get_communicator", return_value=MockCommunicator(**options)):
        return UnityEnvironment(seed=seed)


class Walkers(base_env.BaseEnv):
    """Each agent sees a cue and its own count of decisions. It earns 1 for an action on the cue's side.

    Agent i decides every `periods[i]` ticks, and ends after 3 + i % 3 decisions, the odd ones at a time limit. It
    then goes on under a new id if `respawn`, `delay` ticks later. Reports list the agents in a shuffled order.
    """

    NAME = "Walker?team=0"

    def __init__(self, seed, periods=(1, 1, 1, 1), discrete=False, respawn=False, delay=0, die_at=None, pids=None):
        self.random, self.periods = np.random.default_rng(seed), periods
        self.discrete, self.respawn, self.delay, self.die_at = discrete, respawn, delay, die_at
        if pids:
            with Path(pids).open("a") as file:
                file.write(f"{os.getpid()}\n")

    @property
    def behavior_specs(self):
        sensor = base_env.ObservationSpec(
            (2,), (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT, ""
        )
        actions = base_env.ActionSpec(0, (3,)) if self.discrete else base_env.ActionSpec(1, ())
        return {self.NAME: base_env.BehaviorSpec([sensor], actions)}

    def reset(self):
        count = len(self.periods)
        self.tick, self.ids, self.due = 0, np.arange(count) + 100, np.zeros(count, int)
        self.decisions, self.cues, self.earned = np.zeros(count, int), np.zeros(count), np.zeros(count)
        self.report()

    def observe(self, agents):
        return [np.stack([self.cues[agents], self.decisions[agents]], -1).astype(np.float32)]

    def report(self):
        order = self.random.permutation(len(self.ids))
        ended = order[((self.due == self.tick) & (self.decisions == 3 + np.arange(len(order)) % 3))[order]]
        nothing = np.zeros(len(ended))
        self.ended = base_env.TerminalSteps(
            self.observe(ended), self.earned[ended], ended % 2 == 1, self.ids[ended], nothing, nothing
        )
        self.decisions[ended], self.earned[ended] = 0, 0
        self.due[ended] += self.delay
        self.ids[ended] += 1000 * self.respawn
        self.deciding = asking = order[(self.due == self.tick)[order]]
        self.cues[asking] = self.random.choice([-1, 1], len(asking))
        forbidden = [np.tile([True, False, False], (len(asking), 1))] if self.discrete else None
        nothing = np.zeros(len(asking))
        self.asking = base_env.DecisionSteps(
            self.observe(asking), self.earned[asking], self.ids[asking], forbidden, nothing, nothing
        )

    def set_actions(self, behavior_name, action):
        sides = action.discrete[:, 0] - 1.5 if self.discrete else action.continuous[:, 0]
        self.earned[self.deciding] = sides * self.cues[self.deciding] > 0
        if self.discrete:
            self.earned[self.deciding] -= 100 * (action.discrete[:, 0] == 0)
        self.decisions[self.deciding] += 1
        self.due[self.deciding] += np.array(self.periods)[self.deciding]

    def step(self):
        self.tick += 1
        if self.tick == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.report()

    def get_steps(self, behavior_name):
        return self.asking, self.ended

    def set_action_for_agent(self, behavior_name, agent_id, action):
        raise NotImplementedError

    def close(self):
        pass


class Hybrids(Walkers):
    """Each action has both kinds, and earns the sum of its two numbers."""

    @property
    def behavior_specs(self):
        return {self.NAME: super().behavior_specs[self.NAME]._replace(action_spec=base_env.ActionSpec(1, (3,)))}

    def set_actions(self, behavior_name, action):
        super().set_actions(behavior_name, action)
        self.earned[self.deciding] = action.continuous[:, 0] + action.discrete[:, 0]
