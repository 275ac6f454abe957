"""A script under examination: training it on a probe environment, and watching the policy that it saved."""

import dataclasses
import json
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree

from benchmark import probe_envs
from benchmark.check.forkserver import start_script
from benchmark.common.cli import BAD_INPUT, ToolError, as_flag
from benchmark.common.commands import Command
from benchmark.common.processes import Child
from benchmark.common.scripts import ALGOS, load_script
from benchmark.common.traits import read_traits

STEPS = 5120  # of a probe's first attempt
GAMMA = 0.9
# Small batches, so that a few thousand steps hold many updates. A script gets those that its Args has.
SETTINGS = dict(num_envs=8, num_steps=16, num_minibatches=2, sequence_length=8, min_batch_size=32, preset="cpu")
REWARDS = dict(reset_cost=0)  # no termination here is a failure, and a cost would drown the rewards
EXECUTION = dict(num_threads=1, cuda=False, compile=False, track=False, eval_episodes=2)
# For an off-policy script: small, quick updates, and target networks that keep up with them.
OFF_POLICY = dict(buffer_size=50_000, learning_starts=256, train_frequency=8, batch_size=64, hidden_size=64)
SOFT_TARGETS = dict(tau=0.1)
COPIED_TARGETS = dict(target_network_frequency=128, train_frequency=16, batch_size=32)
# The kinds of environment to offer, in order, as arguments of a ProbeEnv.
OBSERVATIONS = [dict(images=False), dict(images=True), dict(images=False, goals=True)]
SPACES = [observations | dict(discrete=discrete) for observations in OBSERVATIONS for discrete in (False, True)]
PLAY_ENVS = 64
PLAY_STEPS = 27  # three episodes of Cues, whose episodes are the longest
IN_PROCESS = threading.Lock()  # a script's policy draws from global random generators


class RunFailedError(Exception):
    """A training run ended with another exit status than it should have."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Behaviour(NamedTuple):
    yes_share: dict[str, float]  # by state, how often the policy says yes there
    mean_return: float


class ScriptUnderTest:
    """It is reached only through its command line, its run directories, `Args`, `TRAITS` and `load_policy`."""

    def __init__(self, command: Command, out_dir: Path, seed: int, patience: int) -> None:
        self.command, self.out_dir, self.seed = command, out_dir, seed
        self.steps = STEPS * patience
        self.path = command.freeze(out_dir)
        try:
            self.module = load_script(self.path)
            self.fields = {field.name for field in dataclasses.fields(self.module.Args)}
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ToolError(f"cannot import Args from {self.path.name} ({cause}). Run it to see where.") from error
        self.traits = read_traits(self.path)
        self.settings: dict[str, Any] = SETTINGS | REWARDS | EXECUTION
        if self.traits.off_policy:
            self.settings |= OFF_POLICY | (SOFT_TARGETS if "tau" in self.fields else COPIED_TARGETS)
        self.spaces = SPACES[0]
        self.children: list[Child] = []
        self.stopping = False

    def find_spaces(self) -> None:
        """Settle on the first kind of environment that the script does not refuse."""
        refusals = []
        for number, spaces in enumerate(SPACES):
            self.spaces = spaces
            try:
                self.train(f"spaces-{number}", "Wage", total_timesteps=1, eval_episodes=0)
                return
            except RunFailedError as error:
                if error.status != BAD_INPUT:
                    raise
                refusals.append(f"\n  {error}")
        raise ToolError(f"{self.command.script.name} refuses every probe:" + "".join(dict.fromkeys(refusals)))

    def describe(self) -> str:
        observations = "goal" if self.spaces.get("goals") else "image" if self.spaces["images"] else "vector"
        actions = "discrete" if self.spaces["discrete"] else "continuous"
        return f"{self.path.name}: {observations} observations, {actions} actions, {self.traits.objective} reward"

    def flags(self, values: dict[str, Any]) -> list[str]:
        """For those of the values that the script has a flag for."""
        return [f"{as_flag(name)}={value}" for name, value in values.items() if name in self.fields]

    def train(
        self, name: str, env: str, env_kwargs: dict[str, Any] | None = None, expected_status: int = 0, **overrides: Any
    ) -> Path:
        """The user's flags override the general settings, and the probe's own override both."""
        run_dir = self.out_dir / name
        own = dict(env_id=f"{probe_envs.__name__}:{env}-v0", env_kwargs=json.dumps(self.spaces | (env_kwargs or {})))
        overrides = own | dict(seed=self.seed, total_timesteps=self.steps, run_dir=run_dir, gamma=GAMMA) | overrides
        words = [str(self.path), *self.flags(self.settings), *self.command.flags, *self.flags(overrides)]
        child = start_script(words, run_dir / "output.log", [self.command.script.parent, ALGOS.parent])
        self.children.append(child)
        if self.stopping:
            child.stop(force=True)
        status = child.process.wait()
        if status != expected_status:
            raise RunFailedError(status, child.error() if status else f"it exited with 0, not {expected_status}")
        return run_dir

    def play(self, run_dir: Path, env_name: str, deterministic: bool = False) -> Behaviour:
        """Watch the policy that a run saved."""
        envs = [getattr(probe_envs, env_name)(**self.spaces) for _ in range(PLAY_ENVS)]
        obs = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
        starts = np.ones(PLAY_ENVS, bool)
        totals = np.zeros(PLAY_ENVS)
        answers, returns = defaultdict(list), []
        with IN_PROCESS:
            self.module.torch.manual_seed(self.seed)
            policy = self.module.load_policy(run_dir, deterministic=deterministic)
            for _ in range(PLAY_STEPS):
                for i, action in enumerate(policy(stack(obs), starts.copy())):
                    answers[envs[i].state].append(envs[i].says_yes(action))
                    obs[i], reward, terminated, truncated, _ = envs[i].step(action)
                    totals[i] += reward
                    starts[i] = terminated or truncated
                    if starts[i]:
                        returns.append(totals[i])
                        totals[i] = 0
                        obs[i], _ = envs[i].reset()
        yes_share = {state: float(np.mean(yes)) for state, yes in answers.items()}
        return Behaviour(yes_share, mean_return=float(np.mean(returns)))


def stack(obs: list[Any]) -> Any:
    """A batch of observations, which are arrays or dicts of arrays."""
    return optree.tree_map(lambda *rows: np.stack(rows), *obs)
