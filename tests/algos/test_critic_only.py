"""--critic-only hides entries of a Dict from the actor, in training and in the loaded policy."""

import copy
import json

import numpy as np
import pytest
import torch
from export_envs import FAR, SPACES
from helpers import load_agent, result, toy_args
from variants import each

from algos import ppo_multimodal

pytestmark = each("ppo_continuous", "ppo_multimodal", slow=["avg_ppo_continuous"])


def nested(script, *hidden, **overrides):
    settings = dict(env_id="export_envs:Sampled-v0", critic_only=[*hidden], total_timesteps=128, eval_episodes=0)
    return toy_args(env_kwargs={"kind": "nested"}, script=script, **settings | overrides)


def test_the_loaded_policy_runs_without_the_hidden_entries(script, capsys):
    run = script.train(nested(script, "actions", "arm.joints", eval_episodes=1))
    assert "actor sees ['clock', 'linear', 'arm.touch']" in capsys.readouterr().out
    assert len(json.loads((run / "config.json").read_text())["critic_sees"]) == 6
    policy, whole = script.load_policy(run), SPACES["nested"][0].sample() | {"clock": np.array([FAR + 0.1])}
    visible = copy.deepcopy(whole)
    del visible["actions"], visible["arm"]["joints"]
    action = policy(visible)
    assert np.array_equal(action, policy(whole))
    assert not np.array_equal(action, policy(visible | {"clock": np.array([FAR + 0.9])}))
    del visible["linear"]
    with pytest.raises(script.UsageError, match="must have the entry linear"):
        policy(visible)


@pytest.mark.slow
def test_the_critic_sees_a_hidden_entry_and_the_actor_cannot_use_it(script):
    """The best action is half the cue, so a blind actor loses at least 1/6."""
    settings = dict(critic_only=["cue"], total_timesteps=2000, init_noise=0.5, learning_rate=5e-3, eval_episodes=30)
    if hasattr(script.Args, "reset_cost"):  # every step is a termination
        settings |= dict(reset_cost=0, total_timesteps=4000)
    run = script.train(toy_args("Cue-v0", script=script, **settings))
    agent, cues, rest = load_agent(run, script), torch.eye(3), torch.zeros(3, 5)
    if script is ppo_multimodal:
        policy, values, _ = agent([rest[:, None, :4], rest[:, None, 4:], cues[:, None]], None, None)
    else:
        obs = agent.normalise(torch.cat([cues, rest], 1))
        policy, values = agent.policy(obs), agent.critic(obs)
    assert (policy.mean.max() - policy.mean.min()) < 1e-6 and np.mean(result(run)["eval_returns"]) < -0.1
    assert values.flatten().argmax() == 1


def test_without_the_flag_a_run_says_that_the_actor_sees_everything(script, capsys):
    script.train(toy_args("Cue-v0", script=script, total_timesteps=64, eval_episodes=0))
    assert "actor sees ['cue', 'more.grid', 'more.scalar']" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (["arm.joint"], r"--critic-only arm\.joint: the observation has no such entry.*'arm\.joints'"),
        (["actions", "arm", "clock", "linear"], "hides the whole observation"),
    ],
)
def test_wrong_keys_are_refused(script, hidden, message):
    with pytest.raises(script.UsageError, match=message):
        script.train(nested(script, *hidden))


def test_a_plain_vector_has_no_entries(script):
    with pytest.raises(script.UsageError, match="It is not a Dict, so remove the flag"):
        script.train(toy_args(script=script, critic_only=["state"]))


def test_a_source_that_hid_another_entry_of_the_same_size_is_refused(script):
    settings = dict(env_kwargs={"kind": "goals"}, env_id="export_envs:Sampled-v0", total_timesteps=64, script=script)
    source = script.train(toy_args(critic_only=["achieved_goal"], **settings))
    cause = "was trained on" if script is ppo_multimodal else "--critic-only was"
    with pytest.raises(script.UsageError, match=cause):
        script.train(toy_args(critic_only=["desired_goal"], init_from=source, **settings))
