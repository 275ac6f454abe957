"""A wild first reading does not become the point from which all later ones are measured."""

import itertools

import numpy as np
import pytest
from awkward_envs import Dial
from helpers import checkpoint, ppo, result
from variants import each, kind_of, tiny_args

OTHERS = ["ppo_discrete", "avg_ppo_continuous", "a2c_continuous", "acktr_continuous", "acer_continuous"]
OTHERS += ["ddpg_continuous", "dqn_discrete", "flash_sac_continuous"]


@pytest.fixture
def glitch(monkeypatch):
    """Each instance's gauge is off by 1e12 the first time that it is read."""
    observe = Dial.observe

    def warming_up(env):
        is_first = next(vars(env).setdefault("readings", itertools.count())) == 0
        return observe(env) + np.array([1e12 * is_first, 0])

    monkeypatch.setattr(Dial, "observe", warming_up)


def dial(script, zero, **flags):
    task = dict(zero=zero, kind=kind_of(script))
    return tiny_args(script, env_id="awkward_envs:Dial-v0", env_kwargs=task, eval_episodes=0, **flags)


@each("ppo_continuous", "sac_continuous", "ppo_multimodal", slow=OTHERS)
@pytest.mark.parametrize(("zero", "num_envs"), [(0.0, 4), (1e9, 1)])
def test_the_gauge_keeps_its_spread(script, zero, num_envs, glitch):
    saved = checkpoint(script.train(dial(script, zero, num_envs=num_envs, total_timesteps=128)))
    [std] = [x for name, x in saved["agent"].items() if name.endswith("obs_norm.std")]
    assert std[0] == pytest.approx(1, abs=0.1)


def test_the_task_is_learned(glitch):
    run = ppo.train(dial(ppo, 0.0, total_timesteps=1280))
    assert result(run)["train_return"] > -0.7  # a blind policy misses by 1
    assert (ppo.load_policy(run)(np.array([[-1.0, 1.0], [1.0, 1.0]])) * [[-1], [1]] > 0.5).all()
