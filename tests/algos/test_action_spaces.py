"""Any ordinary action space, through train, load_policy and evaluate of the on-policy scripts."""

import numpy as np
import pytest
import toy_envs
from action_envs import PARTS, numbers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import result, toy_args
from variants import each, slow_cases

from algos import a2c_continuous, acktr_continuous, avg_ppo_continuous, ppo_discrete, ppo_multimodal

takes_discrete = each("ppo_discrete", "ppo_multimodal")


def learn(script, task, env_kwargs=None, **overrides):
    settings = dict(env_id=f"action_envs:{task}", num_envs=8, total_timesteps=3000, hidden_size=32, eval_episodes=16)
    settings |= {} if script is acktr_continuous else dict(learning_rate=0.01)
    return script.train(toy_args(env_kwargs=env_kwargs, script=script, **settings | overrides))


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        pytest.param(ppo_discrete, "integers", marks=pytest.mark.slow),
        (ppo_discrete, "discrete"),
        (ppo_multimodal, "mixed"),
        *(pytest.param(ppo_multimodal, kind, marks=pytest.mark.slow) for kind in ("integers", "discrete", "floats")),
        *(pytest.param(x, "floats", marks=pytest.mark.slow) for x in (a2c_continuous, acktr_continuous)),
        pytest.param(avg_ppo_continuous, "floats", marks=pytest.mark.slow),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_every_part_of_an_action_is_learned_and_comes_in_its_own_form(script, kind):
    actions, best = PARTS[kind]
    settings = dict(total_timesteps={"floats": 8000, "mixed": 4000}.get(kind, 1500))
    settings |= dict(init_noise=0.5) if kind == "floats" else {}  # wide noise would push the means outwards
    settings |= dict(reset_cost=0) if script is avg_ppo_continuous else {}  # since every step is a termination
    run = learn(script, "Parts-v0", dict(kind=kind), **settings)
    for cue in (0, 1):
        action = script.load_policy(run)(cue)
        assert actions.contains(action) and numbers(action) == pytest.approx(numbers(best[cue]), abs=0.2)
        assert actions.contains(script.load_policy(run, deterministic=False)(cue))
    assert min(script.evaluate(run, episodes=8)) > -0.4


@takes_discrete
def test_a_joint_mask_is_honoured(script):
    run = learn(script, "Cells-v0", total_timesteps=1500)  # The environment raises on a forbidden combination.
    assert result(run)["eval_returns"] == [1] * 16
    masks = np.eye(12, dtype=np.int8).reshape(12, 3, 4)
    cells = [[row, 10 + column] for row in range(3) for column in range(4)]
    assert script.load_policy(run, deterministic=False)({"action_mask": masks}).tolist() == cells


@takes_discrete
@pytest.mark.filterwarnings("ignore:an action_mask")
@pytest.mark.parametrize("env_id", ["Tetris-v0", "RobotWarehouse-v0", *slow_cases("Minesweeper-v0", "FlatPack-v0")])
def test_jumanji_gets_only_actions_that_its_mask_allows(script, env_id):
    args = toy_args(script=script, env_id=env_id, total_timesteps=64, hidden_size=8, eval_episodes=0)
    policy, pool = script.load_policy(script.train(args), deterministic=False), script.make_pool(args, [*range(32)])
    obs = pool.reset()[0]
    for mask, action in zip(obs["action_mask"], policy(obs)):
        assert pool.single_action_space.contains(action)
        assert (mask[range(4), action] if env_id == "RobotWarehouse-v0" else mask[tuple(action)]).all()


@takes_discrete
@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        (Discrete(2), MultiBinary(5), r"as MultiBinary\(2\) is\.$"),
        (Discrete(2), Discrete(2), r"as MultiBinary\(2\) is\.$"),
        (MultiDiscrete([4, 4, 4]), MultiBinary([4, 3]), r"or one per combination, in the shape \[4, 4, 4\]"),
        (MultiDiscrete([2, 3]), Tuple([MultiBinary(2), MultiBinary(3)]), "must be one array"),
        (Box(0, 10**6, (1,), np.int32), MultiBinary(2), "over 100,000 choices"),
        (Box(-np.inf, np.inf, (2,), np.int64), MultiBinary(2), "over 100,000 choices"),
    ],
)
def test_masks_of_other_shapes_and_endless_choices_are_refused(script, actions, mask, message, monkeypatch):
    monkeypatch.setattr(toy_envs.Idle, "action_space", actions)
    monkeypatch.setattr(toy_envs.Idle, "observation_space", Dict(action_mask=mask))
    with pytest.raises(ValueError, match=message):
        script.read_spaces(toy_args("Idle-v0", script=script))


@each("ppo_discrete", "a2c_continuous")
def test_both_kinds_at_once_are_sent_to_the_script_that_takes_them(script):
    with pytest.raises(ValueError, match=r"use ppo_multimodal\.py"):
        learn(script, "Parts-v0", dict(kind="mixed"))
