"""The losses of SAC, DDPG and TD3, and what they learn on tasks with known answers."""

import copy
import functools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, load_agent, replay_args, result, rows, toy_args
from hypothesis import given, strategies as st
from torch import distributions

from algos import acer_continuous as acer, ddpg_continuous as ddpg, sac_continuous as sac

both = pytest.mark.parametrize("script", [sac, ddpg], ids=["sac", "ddpg"])


@given(st.floats(-2, 2), st.floats(-3, 0.5), st.floats(-3, 3))
def test_squashed_log_probability_is_the_change_of_variables(mean, log_std, noise):
    mean, log_std, noise = torch.tensor([[mean], [log_std], [noise]], dtype=torch.float64)
    action, log_prob = sac.squash(mean, log_std, noise)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    assert log_prob.item() == pytest.approx(squashed.log_prob(action).item(), abs=1e-6)


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_it_stays_exact_where_tanh_rounds_to_one(sign):
    mean = torch.tensor([50 * sign], requires_grad=True)
    _, log_prob = sac.squash(mean, torch.zeros(1), torch.zeros(1))
    log_prob.backward()
    assert (log_prob.item(), mean.grad.item()) == pytest.approx((100 - math.log(4 * (2 * math.pi) ** 0.5), 2 * sign))


def test_batched_critics_are_independent_networks():
    critics, obs, actions = sac.Critics(2, 5, 8, 1), torch.randn(7, 3), torch.randn(7, 2)
    for i, values in enumerate(critics(obs, actions)):
        x = torch.cat([obs, actions], 1)
        for layer in critics.hidden[::3]:
            x = x @ layer.weight[i] + layer.bias[i]
            x = ((x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 1e-5).sqrt()).relu()
        torch.testing.assert_close(values, (x @ critics.head.weight[i] + critics.head.bias[i])[:, 0])
    assert not torch.equal(*critics.head.weight)


def test_values_stay_bounded_far_from_the_data():
    critics, inputs = sac.Critics(2, 5, 64, 1), torch.randn(100, 5)
    torch.testing.assert_close(critics(1e6 * inputs), critics(1e4 * inputs), atol=1e-3, rtol=0)


def test_mixed_precision_keeps_large_values_fine_grained():
    exact, inputs = sac.Critics(2, 5, 64, 1), torch.randn(100, 5)
    exact.head.bias.data.fill_(500.7)
    mixed = sac.Critics(2, 5, 64, 1, torch.bfloat16)
    mixed.load_state_dict(exact.state_dict())
    assert 0 < (mixed(inputs) - exact(inputs)).abs().max() < 0.01


@pytest.mark.parametrize(("output", "expected"), [(-100.0, -5), (0.0, -1.5), (100.0, 2)])
def test_the_log_standard_deviation_stays_within_its_bounds(output, expected):
    args = replay_args(sac)
    agent = sac.Agent(args, sac.read_spaces(args))
    agent.actor.head.weight.data.zero_()
    agent.actor.head.bias.data.fill_(output)
    mean, log_std = agent.gaussian(torch.zeros(1, 1))
    assert (mean.tolist(), log_std.tolist()) == ([[output]], [[expected]])


@given(st.floats(0, 1))
def test_soft_update_is_polyak_averaging(tau):
    target, critics = sac.Critics(2, 5, 8, 1), sac.Critics(2, 5, 8, 1)
    old, source = copy.deepcopy(target.state_dict()), copy.deepcopy(critics.state_dict())
    sac.soft_update(target, critics, tau)
    torch.testing.assert_close(target.state_dict(), {name: (1 - tau) * old[name] + tau * source[name] for name in old})
    torch.testing.assert_close(critics.state_dict(), source, atol=0, rtol=0)


def test_a_part_with_no_gradient_rests_and_a_forks_new_network_learns():
    agent = torch.nn.ParameterDict({name: torch.zeros(()) for name in ("new", "unused", "actor")})
    optimizer = sac.GroupAdam(agent, 0.5, apart={"actor": 0.1})
    for loss in (agent.new + agent.actor, 1 * agent.new):
        loss.backward()
        optimizer.step()
    assert [agent.new.item(), agent.unused.item(), agent.actor.item()] == pytest.approx([-1, 0, -0.1], abs=1e-5)


def constant(critics, *values):
    critics.head.weight.data.zero_()
    critics.head.bias.data[:, 0, 0] = torch.tensor(values)


def two_steps(script):
    """Both pay 1, and the second terminates."""
    return script.Transitions(*torch.zeros(3, 2, 1), torch.ones(2), torch.tensor([False, True]))


@pytest.mark.parametrize(("cautious", "climbed"), [(False, 2.5), (True, 2)])
def test_sac_loss_by_hand(cautious, climbed):
    args = replay_args(sac, gamma=0.5, alpha=0.25, target_entropy=-1.0, cautious_actor=cautious)
    agent = sac.Agent(args, sac.read_spaces(args))
    target = copy.deepcopy(agent.critics)
    constant(agent.critics, 2.0, 3.0)
    constant(target, 10.0, 8.0)
    for parameter in agent.actor.parameters():
        parameter.data.zero_()
    log_prob = 1.5 - 0.5 * math.log(2 * math.pi)  # at the mean of 0, with a log deviation of -1.5
    loss, parts = sac.sac_loss(agent, target, two_steps(sac), torch.zeros(2, 2, 1), True, args)
    loss.backward()
    mean_target = (1 + 0.5 * (8 - 0.25 * log_prob) + 1) / 2
    assert agent.critics.head.bias.grad.flatten().tolist() == pytest.approx(
        [2 - mean_target, 3 - mean_target], abs=1e-5
    )
    assert parts["actor_loss"].item() == pytest.approx(0.25 * log_prob - climbed)
    assert agent.log_alpha.grad.item() == pytest.approx(1 - log_prob)  # too much entropy, so alpha falls
    assert target.head.bias.grad is None


@pytest.mark.parametrize(("td3", "next_value", "blurred"), [(False, 10, [0.9, 0.9]), (True, 8, [1, 0.4])])
def test_ddpg_loss_by_hand(td3, next_value, blurred):
    args, seen = replay_args(ddpg, gamma=0.5, td3=td3), []
    agent = ddpg.Agent(args, ddpg.read_spaces(args))
    target = copy.deepcopy(agent)
    constant(agent.critics, *[2.0, 3.0][: 1 + td3])
    constant(target.critics, *[10.0, 8.0][: 1 + td3])
    target.actor.register_forward_hook(lambda *_: torch.full((2, 1), 0.9))
    target.critics.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    loss, targets, _ = ddpg.ddpg_loss(agent, target, two_steps(ddpg), torch.tensor([[1.0], [-9]]), True, args)
    loss.backward()
    assert targets.tolist() == [1 + next_value / 2, 1] and seen[0].flatten().tolist() == pytest.approx(blurred)
    assert agent.critics.head.bias.grad[0].item() == pytest.approx(2 - targets.mean().item())


@given(st.lists(st.floats(-1000, 1000), min_size=2, max_size=5).filter(lambda x: np.std(x) > 0.1))
def test_new_moments_of_the_returns_move_no_value(targets):
    critics = ddpg.Critics(2, 2, 8, 1, torch.float64).double()
    norm, inputs = ddpg.Normaliser().double(), torch.randn(2, 4, 1).double()
    norm.var.fill_(1)
    before = norm.inverse(critics(*inputs))
    ddpg.rescale(norm, torch.tensor(targets).double(), critics.head)
    torch.testing.assert_close(norm.inverse(critics(*inputs)), before)
    assert norm.mean.item() == pytest.approx(np.mean(targets), abs=1e-3)


def test_equal_first_targets_are_mixed_with_a_prior_of_unit_variance():
    args = replay_args(ddpg)
    agent = ddpg.Agent(args, ddpg.read_spaces(args))
    assert agent.value_norm.inverse(torch.tensor(3.0)) == 3
    ddpg.rescale(agent.value_norm, torch.zeros(args.batch_size), agent.critics.head)
    assert agent.value_norm.std.item() == pytest.approx(math.sqrt(10 / 11))


@pytest.mark.parametrize(("script", "own"), [(ddpg, dict(td3=True)), (sac, dict(policy_frequency=8.0))])
def test_a_delayed_actor_takes_half_as_many_steps(script, own):
    steps = checkpoint(script.train(replay_args(script, **own)))["optimizer"]["state"]
    assert (steps[0]["step"], steps[1]["step"]) == (56, 28)


@pytest.mark.parametrize(("td3", "actor_steps"), [(False, 31), (True, 16)])
def test_the_actor_waits_for_the_critics_to_warm_up(td3, actor_steps):
    steps = checkpoint(ddpg.train(replay_args(ddpg, critic_warm_up=100, td3=td3)))["optimizer"]["state"]
    assert (steps[0]["step"], steps[1]["step"]) == (56, actor_steps)


def learn(script, name, env_kwargs=None, **overrides):
    rates = dict(q_lr=5e-3, policy_lr=3e-3) if script is sac else dict(learning_rate=3e-3)
    return script.train(
        replay_args(script, name, env_kwargs, **rates | dict(total_timesteps=2000, tau=0.3) | overrides)
    )


def values(run, script, *observations):
    agent = load_agent(run, script)
    estimates = agent.critics(
        agent.normalise(torch.tensor([observations]).float().T), torch.zeros(len(observations), 1)
    )
    return (estimates if script is sac else agent.value_norm.inverse(estimates))[0].tolist()


def no_entropy(script):
    return dict(alpha=1e-6, autotune=False) if script is sac else {}


@both
@pytest.mark.parametrize(
    ("task", "gamma", "expected"),
    [
        (dict(ending="truncated", clock=False), 0.9, [10]),
        pytest.param(dict(length=1, clock=False), 0.5, [1], marks=pytest.mark.slow),
        pytest.param(dict(rewards="last"), 0.9, [0.6561, 0.729, 0.81, 0.9, 1], marks=pytest.mark.slow),
    ],
    ids=["time-limit", "one-step", "last-reward"],
)
def test_learned_values(script, task, gamma, expected):
    run = learn(script, "Steps-v0", task, gamma=gamma, **no_entropy(script))
    assert values(run, script, *range(len(expected))) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_no_row_of_a_ring_that_wraps_spans_two_episodes(mode, monkeypatch):
    batches, loss = [], sac.sac_loss
    monkeypatch.setattr(sac, "sac_loss", lambda *inputs, args: batches.append(inputs[2]) or loss(*inputs, args))
    run = sac.train(replay_args(sac, "Vector-v0", dict(mode=mode), buffer_size=17, num_envs=3))
    assert all(torch.equal(batch.next_obs, batch.obs + 1) and batch.rewards.eq(1).all() for batch in batches)
    assert len(batches) >= 56 and checkpoint(run)["agent"]["obs_norm.count"] == result(run)["global_step"]


@pytest.mark.slow
@both
def test_off_centre_bounds(script):
    policy = script.load_policy(learn(script, "Target-v0"))  # The environment raises on any action out of bounds.
    assert policy(np.zeros((1, 1)))[0] == pytest.approx([11.5, 0], abs=0.25)


@both
def test_infinite_bounds_are_refused(script):
    with pytest.raises(script.UsageError, match=r"finite bounds.*ppo_continuous\.py"):
        script.train(replay_args(script, "Target-v0", dict(low=[-math.inf], high=[math.inf], best=[0])))


@both
def test_each_environment_has_its_own_noise(script):
    task = dict(num_envs=256, total_timesteps=256, learning_starts=0, train_frequency=256.0)
    run = script.train(replay_args(script, env_kwargs=dict(clock=False), **task))
    [piece] = (run / "replay" / "steps").iterdir()
    assert len(np.unique(np.load(piece)["actions"])) == 256
    assert script.load_policy(run)(np.zeros((256, 1))).std() < 1e-6


@pytest.mark.slow
def test_alpha_brings_the_entropy_to_its_target():
    log = rows(learn(sac, "Target-v0", target_entropy=-0.5, total_timesteps=3000))
    assert np.mean([row["losses/entropy"] for row in log[-20:]]) == pytest.approx(-1, abs=0.2)


@pytest.mark.parametrize("at", [3, 400])
def test_one_wild_reading_does_not_flatten_the_others(at):
    """The readings are -1 and 1, four at a time. Among the first rows too, one of a million counts as about 100."""
    norm, readings = sac.Agent(args := replay_args(sac), sac.read_spaces(args)).obs_norm, torch.ones(2000, 1)
    readings[::2], readings[at] = -1, 1e6
    for rows_of_a_step in readings.split(4):
        norm.update(rows_of_a_step)
    assert norm.count == 2000 and 1 < norm.std < 5


class Limbs(toy_envs.Steps):
    action_space = gym.spaces.Dict(arm=gym.spaces.Box(2, 3, (2,)), grip=gym.spaces.Tuple([gym.spaces.Box(-1, 0, (1,))]))

    def step(self, action):
        assert action in self.action_space
        return super().step(action["grip"][0])


gym.register("OffPolicyLimbs-v0", entry_point=Limbs, disable_env_checker=True)


@pytest.mark.parametrize("script", [sac, ddpg, acer], ids=["sac", "ddpg", "acer"])
def test_a_dict_of_continuous_actions_trains_and_comes_back_in_its_own_form(script):
    make_args = functools.partial(toy_args, script=acer) if script is acer else functools.partial(replay_args, script)
    run = script.train(make_args(env_id="OffPolicyLimbs-v0", total_timesteps=64))
    assert result(run)["eval_returns"] == [5, 5] and script.load_policy(run)(np.zeros(1)) in Limbs.action_space


@pytest.mark.learning
@pytest.mark.long
@both
def test_defaults_learn_pendulum(script):
    run = script.train(script.Args(env_id="Pendulum-v1", total_timesteps=20_000, cuda=False, num_threads=1))
    assert np.mean(result(run)["eval_returns"]) > -250
