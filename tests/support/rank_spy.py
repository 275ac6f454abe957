"""Runs ppo_atari_multigpu.py as one rank, and saves what that rank saw and learned. It fails if gloo outlives it."""

import os
from pathlib import Path

import torch

from algos import ppo_atari_multigpu as ppo

seen, estimate, log = [], ppo.estimate, ppo.Team.log


def spy_estimate(agent, rollout, args):
    seen.append({"obs": rollout.obs.clone(), "actions": rollout.actions.clone()})
    return estimate(agent, rollout, args)


def spy_log(team, envs, metrics):
    state = {name: item.state_dict() for name, item in team.run.state.items()}
    flushes_subnormals = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.save(state | {"first": seen[0], "flushes_subnormals": flushes_subnormals}, f"rank-{os.environ['RANK']}.pt")
    log(team, envs, metrics)


ppo.estimate, ppo.Team.log = spy_estimate, spy_log
ppo.main()
names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in names), f"threads that can abort Python's exit are left: {names}"
