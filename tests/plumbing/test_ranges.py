"""Every numeric flag of every script has bounds."""

import math
from dataclasses import dataclass
from typing import NamedTuple, get_type_hints

import pytest
from variants import every_script, has_flag, name_of

from algos import ppo_continuous as ppo


class Bounds(NamedTuple):
    allowed: list[float]
    refused: list[float]


TINY, HUGE = 1e-9, 10**4
RULES = {
    "at least 0": Bounds([0, HUGE], [-TINY, -1]),
    "at least 1": Bounds([1], [0, -1]),
    "at least 2": Bounds([2], [1, 0]),
    "above 0": Bounds([TINY, HUGE], [0, -1]),
    "at least 0.001": Bounds([0.001, HUGE], [TINY, 0]),
    "from 0 to 1": Bounds([0, 1], [-TINY, 1 + TINY]),
    "from 1 to 8": Bounds([1, 8], [0, 9]),
    "above 0 and at most 1": Bounds([TINY, 1], [0, 1 + TINY]),
    "below log 2": Bounds([-HUGE, math.log(2) - TINY], [math.log(2)]),
    "finite": Bounds([-HUGE, HUGE], []),
}
FLAGS = {
    "at least 0": """seed eval_episodes checkpoint_seconds learning_rate q_lr policy_lr ent_coef vf_coef bound_coef
        reset_steps trap_steps learning_starts critic_warm_up exploration_noise policy_noise noise_clip
        epsilon_spread n_sampled_goal""",
    "at least 1": """total_timesteps num_envs num_threads num_steps num_minibatches update_epochs estimate_every
        critic_steps hidden_size queue_size buffer_size batch_size min_batch_size n_step pixel_horizon num_agents
        sequence_length memory_size""",
    "above 0": """max_grad_norm init_noise clip_coef rho_clip c_clip target_kl policy_frequency
        target_network_frequency adjust_seconds alpha""",
    "from 0 to 1": "gamma gae_lambda lambda_decay nu tau priority_alpha priority_beta epsilon log_epsilon",
    "at least 0.001": "train_frequency",
    "from 1 to 8": "num_predictors num_trainers",
    "below log 2": "target_entropy",
    "finite": "reset_cost",
}
EXCEPTIONS = {("avg_ppo_continuous", "alpha"): "above 0 and at most 1", ("ppo_multimodal", "memory_size"): None}
EXCEPTIONS |= {("flash_sac_continuous", "batch_size"): "at least 2"}


def numeric_flags(script):
    """By name, int or float."""
    hints = get_type_hints(script.Args)
    return {name: kind for name, hint in hints.items() for kind in (int, float) if hint in (kind, kind | None)}


def rule_of(script, name):
    usual = next((rule for rule, names in FLAGS.items() if name in names.split()), None)
    return EXCEPTIONS.get((name_of(script), name), usual)


def make_args(script, **values):
    """Args in which no flag limits another."""
    unlimiting = {name: 1 for name in ("num_minibatches", "sequence_length") if has_flag(script, name)}
    return script.Args(**unlimiting | values)


@every_script
def test_no_numeric_flag_takes_just_any_value(script):
    for name in numeric_flags(script).keys() - {"reset_cost", "target_entropy", "stop_at_return"}:
        with pytest.raises(script.UsageError, match=f"^{script.flag(name)}"):
            make_args(script, **{name: -1})


@every_script
def test_numeric_flags_keep_their_bounds(script):
    for name in numeric_flags(script):
        if rule := rule_of(script, name):
            for value in RULES[rule].allowed:
                assert getattr(make_args(script, **{name: value}), name) == value
            for value in RULES[rule].refused:
                with pytest.raises(script.UsageError, match=f"^{script.flag(name)}"):
                    make_args(script, **{name: value})


@every_script
def test_no_flag_takes_nan_or_infinity(script):
    for name in numeric_flags(script):
        for value in (math.nan, math.inf):
            with pytest.raises(script.UsageError, match=f"^{script.flag(name)}"):
                make_args(script, **{name: value})


@every_script
def test_environments_and_threads_have_an_upper_limit(script):
    for name in ("num_envs", "num_threads"):
        assert getattr(make_args(script, **{name: 16384}), name) == 16384
        with pytest.raises(script.UsageError, match=f"^{script.flag(name)}.* 16384, not 16385"):
            make_args(script, **{name: 16385})


@dataclass
class ForkedArgs(ppo.Args):
    plain: ppo.Positive = 1
    optional: ppo.ZeroToOne | None = None


@pytest.mark.parametrize("name", ["plain", "optional"])
def test_a_forks_own_flag_is_held_to_its_type(name):
    assert getattr(ForkedArgs(**{name: 0.5}), name) == 0.5
    with pytest.raises(ppo.UsageError, match=f"--{name}: Input should be greater than .*, not -1"):
        ForkedArgs(**{name: -1})


def test_an_optional_flag_with_a_range_parses_as_its_number_or_none():
    args = ppo.parse_args("--num-threads 1e1 --target-kl 0.5".split())
    assert (args.num_threads, args.target_kl) == (10, 0.5)
    args = ppo.parse_args("--num-threads None --target-kl None".split())
    assert (args.num_threads, args.target_kl) == (None, None)
