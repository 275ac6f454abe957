"""The forking guide's diffs apply to ppo_continuous.py, and do what the guide says."""

import ast
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPT, result, rows, unfinished

from benchmark.check import __main__ as check
from benchmark.common.scripts import load_script

GUIDE = (ROOT / "docs/guides/forking.md").read_text("utf-8")
EFFORT, CONSTRAINT, LAPLACE = re.findall(r"^```diff\n(.*?)^```$", GUIDE, re.MULTILINE | re.DOTALL)
BEST = 0.5
OBS = np.zeros(1, np.float32)


class Throttle(gym.Env):
    """One step, whose best action is 0.5. Any positive action is also a cost, which only that last step tells."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return OBS.copy(), -(float(action[0] - BEST) ** 2), True, False, {"cost": max(float(action[0]), 0)}


gym.register("ForkThrottle-v0", entry_point=Throttle, disable_env_checker=True)


def matches(shown, line):
    return line.startswith(shown.removesuffix("...")) if shown.endswith("...") else line == shown


def apply(diff):
    """Write the fork. Each hunk's old lines must occur exactly once in the class or function that it names."""
    source = SCRIPT.read_text("utf-8")
    for name, hunk in re.findall(r"^@@ (\w+)\n((?:[-+ ].*\n)+)", diff, re.MULTILINE):
        lines, changes = source.splitlines(), hunk.splitlines()
        [node] = [node for node in ast.parse(source).body if getattr(node, "name", None) == name]
        old = [change[1:] for change in changes if change[0] != "+"]
        places = [i for i in range(node.lineno - 1, node.end_lineno) if all(map(matches, old, lines[i:]))]
        assert len(places) == 1, f"{name} has {old} {len(places)} times. Update the guide to fit the script."
        edited, rest = lines[: places[0]], iter(lines[places[0] :])
        for change in changes:
            line = change[1:] if change[0] == "+" else next(rest)
            edited += [] if change[0] == "-" else [line]
        source = "\n".join([*edited, *rest, ""])
    Path("my_fork.py").write_text(source, "utf-8")
    return Path("my_fork.py")


def throttle_args(fork, **flags):
    small = dict(num_envs=8, num_steps=16, num_minibatches=2, total_timesteps=4096, init_noise=0.2, eval_episodes=4)
    return fork.Args(env_id="ForkThrottle-v0", num_threads=1, cuda=False, **small | flags)


def test_the_new_loss_term_makes_actions_smaller():
    fork = load_script(apply(EFFORT))
    free, penalised = (fork.train(throttle_args(fork, effort_coef=x, total_timesteps=2048)) for x in (0, 100))
    assert fork.load_policy(free)(OBS) == pytest.approx(BEST, abs=0.15)
    assert fork.load_policy(penalised)(OBS) == pytest.approx(0, abs=0.15)
    assert rows(free)[-1]["losses/effort"] == pytest.approx((BEST / 2) ** 2, rel=0.5)  # the policy acts in [-1, 1]


def test_the_constraint_lowers_the_cost_to_its_limit_and_resumes(monkeypatch):
    fork = load_script(apply(CONSTRAINT))
    free = fork.train(throttle_args(fork, cost_limit=10, total_timesteps=2048))
    assert rows(free)[-1]["charts/cost"] == pytest.approx(BEST, abs=0.15)
    assert {row["charts/multiplier"] for row in rows(free)} == {0}

    args = throttle_args(fork, cost_limit=0.2, multiplier_lr=0.4, total_timesteps=6144, run_dir=Path("run"))
    assert len(rows(unfinished(monkeypatch, args, iterations=20, script=fork))) == 20
    log = rows(fork.train(args))
    stopped, resumed = log[19:21]
    assert stopped["charts/multiplier"] > 0.2
    step = 0.4 * (resumed["charts/cost"] - 0.2)
    assert resumed["charts/multiplier"] == pytest.approx(stopped["charts/multiplier"] + step, abs=1e-5)
    assert np.mean([row["charts/cost"] for row in log[-10:]]) == pytest.approx(0.2, abs=0.07)


def test_the_constraint_refuses_a_task_without_costs():
    fork = load_script(apply(CONSTRAINT))
    with pytest.raises(KeyError, match="cost"):
        fork.train(fork.Args(env_id="Pendulum-v1", num_envs=2, total_timesteps=1, num_threads=1, cuda=False))


def test_the_other_distribution_trains_loads_and_evaluates():
    fork = load_script(apply(LAPLACE))
    run_dir = fork.train(throttle_args(fork))
    assert fork.load_policy(run_dir)(OBS) == pytest.approx(BEST, abs=0.1)
    assert result(run_dir)["eval_return"] > -0.02
    assert fork.evaluate(run_dir, episodes=4) == pytest.approx(result(run_dir)["eval_returns"])

    torch.manual_seed(1)
    actions = fork.load_policy(run_dir, deterministic=False)(np.zeros((20_000, 1), np.float32))
    assert np.abs(actions - actions.mean()).mean() / actions.std() == pytest.approx(0.5**0.5, abs=0.02)  # Gaussian: 0.8

    ours = fork.Laplace(torch.randn(5, 3), torch.randn(3))
    theirs, points = torch.distributions.Laplace(ours.mean, ours.log_std.exp()), torch.randn(5, 3)
    torch.testing.assert_close(ours.log_prob(points), theirs.log_prob(points).sum(-1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy()[0].sum())


@pytest.mark.long
@pytest.mark.parametrize("diff", [EFFORT, CONSTRAINT, LAPLACE], ids=["effort", "constraint", "laplace"])
def test_each_fork_passes_the_check(diff, capsys):
    assert check.main([str(apply(diff))]) == 0
    assert "15 passed, 0 failed" in capsys.readouterr().out
