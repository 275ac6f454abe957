"""V-trace, the two objectives, and the unrolls that the actor assembles from environments that finish in any order."""

import contextlib
import itertools
import math
import time
import types

import numpy as np
import pytest
import torch
from helpers import pixel_args, rows
from hypothesis import given, strategies as st

from algos import appo_atari as appo, ppo_atari

number = st.floats(-5, 5)
step = st.tuples(st.floats(0.01, 4), number, number, number, st.sampled_from(["", "", "terminated", "truncated"]))


def unrolls(**columns):
    return appo.Unrolls(**dict.fromkeys(appo.Unrolls._fields) | {k: torch.as_tensor(v) for k, v in columns.items()})


def run_vtrace(steps, last_value, **settings):
    """A step is (ratio, reward, value, value of the last observation if the episode ends, how it ends)."""
    ratios, rewards, values, finals = torch.tensor([step[:4] for step in steps], dtype=torch.float64).T
    done, terminated = (torch.tensor([step[4] in kinds for step in steps]) for kinds in ENDS)
    next_values = finals.where(done, torch.cat([values[1:], values.new_tensor([last_value])]))
    outcomes = unrolls(rewards=rewards, terminated=terminated, done=done)
    return [x.tolist() for x in appo.vtrace(ratios, values, next_values, outcomes, appo.Args(**settings))]


ENDS = ("terminated", "truncated"), ("terminated",)


def by_definition(steps, last_value, gamma, gae_lambda, rho_clip, c_clip):
    """Equation 1 of the paper, and the advantage of its section 4.2, on each episode as a trajectory of its own."""
    ends = [t + 1 for t, step in enumerate(steps) if step[4] or t + 1 == len(steps)]
    targets, advantages = [], []
    for first, end in itertools.pairwise([0, *ends]):
        ratios, rewards, values, finals, endings = zip(*steps[first:end])
        values = [*values, {"": last_value, "truncated": finals[-1], "terminated": 0}[endings[-1]]]
        n = len(rewards)
        deltas = [min(rho_clip, ratios[t]) * (rewards[t] + gamma * values[t + 1] - values[t]) for t in range(n)]
        c = [gae_lambda * min(c_clip, ratio) for ratio in ratios]
        v = [
            values[s] + sum(gamma ** (t - s) * math.prod(c[s:t]) * deltas[t] for t in range(s, n)) for s in range(n + 1)
        ]
        targets += v[:n]
        advantages += [rewards[s] + gamma * v[s + 1] - values[s] for s in range(n)]
    return targets, advantages


@given(st.lists(step, min_size=1, max_size=12), number, *[st.floats(0, 1)] * 2, *[st.floats(0.5, 2)] * 2)
def test_vtrace_is_the_papers_sum(steps, last_value, gamma, lam, rho_clip, c_clip):
    settings = dict(gamma=gamma, gae_lambda=lam, rho_clip=rho_clip, c_clip=c_clip)
    expected = by_definition(steps, last_value, **settings)  # gamma and lambda pass through float32
    np.testing.assert_allclose(run_vtrace(steps, last_value, **settings), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("later_reward", [0, 100])
def test_vtrace_does_not_leak_across_a_time_limit(later_reward):
    steps = [(1, 0, 2, 2, "truncated"), (1, later_reward, 50, 0, "")]
    targets, advantages = run_vtrace(steps, 50, gamma=1, gae_lambda=1)
    assert (targets[0], advantages[0]) == (2, 0)


def test_without_lag_the_targets_are_those_of_gae():
    generator = torch.Generator().manual_seed(0)
    rewards, values, finals, luck = torch.randn(4, 3, 20, generator=generator)
    done, terminated = luck > 0.5, luck > 1
    next_values = finals.where(done, values.roll(-1, 1))
    steps = unrolls(rewards=rewards, terminated=terminated, done=done)
    targets, _ = appo.vtrace(torch.ones(3, 20), values, next_values, steps, appo.Args(gamma=0.9, gae_lambda=0.8))
    gae = ppo_atari.compute_gae(rewards.T, values.T, next_values.T, terminated.T, done.T, 0.9, 0.8)
    torch.testing.assert_close(targets, gae.T + values)


class Table(torch.nn.Module):
    """An agent whose outputs are its parameters."""

    def __init__(self, values):
        super().__init__()
        self.value_norm = appo.Normaliser()
        self.value_norm.var.fill_(1)
        self.log_policy = torch.nn.Parameter(torch.full((len(values), 2), math.log(0.5)))
        self.values = torch.nn.Parameter(torch.tensor(values))

    def forward(self, _):
        return appo.Categorical(self.log_policy), self.values


def one_loss(agent, ratios, rewards, done, next_values, **settings):
    shape = 1, len(ratios)
    batch = unrolls(
        obs=torch.zeros(shape),
        actions=torch.zeros(shape, dtype=torch.int64),
        log_probs=(0.5 / torch.tensor([ratios])).log(),
        next_values=[next_values],
        rewards=[rewards],
        terminated=torch.zeros(shape, dtype=torch.bool),
        done=[done],
    )
    args = appo.Args(norm_adv=False, ent_coef=0, vf_coef=1, **settings)
    appo.appo_loss(agent, batch, args)[0].mul(len(ratios)).backward()
    return (-agent.log_policy.grad[:, 0]).tolist(), (agent.values - agent.values.grad).tolist()


@pytest.mark.parametrize(("ppo_clip", "pushes"), [(True, [0, -2, 0.5, 0]), (False, [1, -1, 0.5, -0.5])])
def test_each_objective_by_hand(ppo_clip, pushes):
    """The clip stops pushing an action that has already moved the right way. IMPALA weighs by min(ratio, 1)."""
    steps = [2, 2, 0.5, 0.5], [1.0, -1, 1, -1], [True] * 4, [0.0] * 4
    got, targets = one_loss(Table([0.0] * 4), *steps, ppo_clip=ppo_clip)
    assert (got, targets) == (pytest.approx(pushes), pytest.approx([1, -1, 0.5, -0.5]))


def test_the_learner_bootstraps_from_its_own_values_except_at_a_cut():
    steps = [1.0] * 4, [1.0] * 4, [False, True, False, False], [100.0, 200, 300, 400]
    _, targets = one_loss(Table([10.0, 20, 30, 40]), *steps, gamma=0.5, gae_lambda=0)
    assert targets == pytest.approx([11, 101, 21, 201])


@pytest.mark.parametrize("unit", [1, 1e-6])
@pytest.mark.parametrize(("values", "expected"), [([1.0, -1], 1), ([0.0, 0], 0)], ids=["perfect", "blind"])
def test_explained_variance_in_any_unit_of_reward(values, expected, unit):
    agent, rewards, true = Table(values), torch.tensor([[unit, -unit]]).float(), torch.ones(1, 2, dtype=torch.bool)
    agent.value_norm.update(rewards[0])
    steps = dict(obs=rewards, actions=[[0, 0]], log_probs=agent.log_policy[:1], next_values=rewards, rewards=rewards)
    _, parts = appo.appo_loss(agent, unrolls(**steps, terminated=true, done=true), appo.Args())
    assert parts["explained_variance"].item() == pytest.approx(expected, abs=1e-5)


def first_batches(args, monkeypatch):
    seen, update = [], appo.update
    monkeypatch.setattr(appo, "update", lambda *inputs: seen.append(inputs[2]) or update(*inputs))
    run = appo.train(args)
    return run, appo.Unrolls(*map(torch.cat, zip(*seen)))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_every_autoreset_mode_gives_unbroken_unrolls(mode, monkeypatch):
    """Row 0 is cut after 2 steps and row 1 after 3. Frame t is worth 10 t."""
    act = appo.Agent.act
    monkeypatch.setattr(appo.Agent, "act", lambda *inputs: act(*inputs)._replace(values=10.0 * inputs[1][:, 0, 0, 0]))
    args = pixel_args(appo, "Screens-v0", dict(mode=mode), num_envs=2, num_steps=6, update_epochs=1, total_timesteps=48)
    _, batch = first_batches(args, monkeypatch)
    frames = batch.obs[..., 0, 0, 0]
    assert set(map(tuple, frames.tolist())) == {(0, 1, 0, 1, 0, 1), (0, 1, 2, 0, 1, 2)}
    assert torch.equal(batch.next_values, 10.0 * (frames + 1)) and batch.rewards.eq(1).all()
    assert torch.equal(batch.done, frames.roll(-1, 1) == 0) and not batch.terminated.any()


@pytest.mark.slow
@pytest.mark.parametrize(("game", "limit"), [("Breakout-v5", 27_000), ("SpaceInvaders-v5", 120)])
def test_asynchronous_games_are_the_synchronous_ones(game, limit):
    """Frames, rewards, lost lives and scores, for actions that depend only on the environment and its step."""
    args = pixel_args(appo, "", {"max_episode_steps": limit}, env_id=game, num_threads=2)
    spaces, plan = appo.read_spaces(args), np.random.default_rng(0).integers(4, size=(400, 4))
    expected, got, step = [[] for _ in range(4)], [[] for _ in range(4)], np.zeros(4, int)
    with contextlib.closing(appo.AsyncEnvs(args, spaces, [5, 6, 7, 8])) as pool:
        ids = np.zeros(0, int)
        while step.min() < 250:
            ids, *columns, real = pool.step(plan[step[ids] % len(plan), ids])
            assert len(ids) == 2
            for i, obs, *outcome in itertools.compress(zip(ids, *columns), real):
                got[i].append((obs.tobytes(), *outcome))
            step[ids] += real
    games = []
    with contextlib.closing(appo.Envs(args, spaces, [5, 6, 7, 8])) as envs:
        for t in range(step.max()):
            for i, (obs, *outcome) in enumerate(zip(*envs.step(plan[t % len(plan)])[:4])):
                expected[i].append((obs.tobytes(), *outcome))
            games += [game for i, game in envs.ended.items() if t < step[i]]
    assert got == [steps[:count] for steps, count in zip(expected, step)] and len(games) >= 4
    assert pool.tally == pytest.approx({name: sum(game[name] for game in games) for name in games[0]})


def test_a_game_that_runs_out_during_a_reset_is_logged():
    """The last life can be lost in the no-ops after the one before. The reset then shows a full set of lives."""
    args = pixel_args(appo, "", env_id="Breakout-v5", num_envs=1, num_minibatches=1)
    script = iter([(5, 0, False), (1, 7, True), (5, 0, False)])  # lives, points, whether a life was lost

    def recv():
        lives, points, lost = (np.array([x]) for x in next(script))
        info = dict(env_id=np.array([0]), lives=lives, reward=points, terminated=np.array([0]))
        return None, np.sign(points), lost, np.array([False]), info

    with contextlib.closing(appo.AsyncEnvs(args, appo.read_spaces(args), [0])) as envs:
        envs.pool = types.SimpleNamespace(recv=recv)
        assert [envs.step([]).real.item() for _ in range(3)] == [False, True, False]
        assert envs.tally == dict(episodes=1, episodic_return=7, episodic_length=1, average_reward=7)


def test_frozen_weights_give_a_ratio_of_one():
    """So the actor's log-probabilities line up with its frames and actions."""
    settings = dict(env_id="Pong-v5", learning_rate=0, norm_pixels=False, mixed_precision=False, eval_episodes=0)
    log = rows(appo.train(pixel_args(appo, "", num_envs=2, total_timesteps=128, **settings)))
    assert [row["losses/old_approx_kl"] for row in log] == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.parametrize("queue_size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_queue_bounds_the_lag_behind_a_slow_learner(queue_size, monkeypatch):
    """The actor fills the queue and holds one more batch. So it plays that many batches ahead, and no more."""
    actors, init, update = [], appo.Actor.__init__, appo.update

    def slow(*inputs):
        while not actors[0].batches.full():
            time.sleep(0.01)
        time.sleep(0.1)
        return update(*inputs)

    monkeypatch.setattr(appo.Actor, "__init__", lambda *inputs: actors.append(inputs[0]) or init(*inputs))
    monkeypatch.setattr(appo, "update", slow)
    log = rows(appo.train(pixel_args(appo, "Screen-v0", queue_size=queue_size, update_epochs=1, total_timesteps=640)))
    assert log[0]["charts/policy_lag"] == 0 and log[-1]["charts/queue_depth"] == queue_size
    assert 2 * queue_size <= log[-1]["charts/policy_lag"] <= 2 * (queue_size + 2)  # two gradient steps a batch
    assert 0 < log[-1]["charts/actor_waiting"] < 1 and 0 < log[-1]["charts/learner_waiting"] < 1
