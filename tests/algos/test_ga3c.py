"""GA3C's returns, loss, batching and search for worker counts, with the faults reported against the original."""

import contextlib
import math
import random
import threading

import numpy as np
import pytest
import torch
from helpers import checkpoint, load_agent, pixel_args, result, rows
from hypothesis import given, strategies as st

from algos import ga3c_atari as ga3c

number = st.floats(-5, 5)


@given(st.lists(st.tuples(number, number, st.integers(0, 3)), min_size=1, max_size=10), st.floats(0, 1))
def test_returns_are_the_discounted_sums(steps, gamma):
    """A step is (reward, next value, 0 for a termination or 1 for a time limit)."""
    rewards, next_values, kinds = map(np.array, zip(*steps))
    expected = []
    for first in range(len(steps)):
        last = next(t for t in range(first, len(steps)) if kinds[t] < 2 or t == len(steps) - 1)
        paid = [*rewards[first : last + 1], next_values[last] if kinds[last] else 0]
        expected.append(sum(gamma**k * reward for k, reward in enumerate(paid)))
    returns = ga3c.n_step_returns(rewards, next_values, kinds == 0, kinds < 2, gamma)
    np.testing.assert_allclose(returns, expected, atol=1e-9)


def played(name, env_kwargs, pieces, **settings):
    """(frame, action, return) of each step, when frame t is worth 10 t and is answered by action t mod 2."""
    args = pixel_args(ga3c, name, env_kwargs, **settings)
    with contextlib.closing(ga3c.Envs(args, ga3c.read_spaces(args), list(range(args.num_envs)))) as envs:
        stream = ga3c.experiences(
            envs, lambda obs: (obs[:, 0, 0].copy(), obs[:, 0, 0] % 2, 10.0 * obs[:, 0, 0]), contextlib.nullcontext, args
        )
        return [row for _ in range(pieces) for row in zip(*(column.tolist() for column in next(stream)))]


@pytest.mark.parametrize(("ending", "last"), [("terminated", 1), ("truncated", 1 + 0.5 * 30)])
def test_targets_by_hand(ending, last):
    """Episodes of three steps that pay 1, in pieces of two. Each bootstraps from the frame after its last step."""
    steps = played("Screen-v0", dict(length=3, ending=ending), 3, gamma=0.5, num_envs=1, num_steps=2)
    assert steps == [(0, 0, 6.5), (1, 1, 11), (2, 0, last), (0, 0, 6), (1, 1, 1 + last / 2), (2, 0, last)]


def test_the_terminal_reward_and_the_last_step_are_kept():
    steps = played("Screen-v0", dict(rewards="last"), 1, gamma=0.9, num_envs=1, num_steps=5)
    assert [step[2] for step in steps] == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_every_autoreset_mode_gives_the_same_steps(mode):
    steps = played("Screens-v0", dict(mode=mode), 8, gamma=0.5, num_envs=2, num_steps=1)
    assert set(steps) == {(0, 0, 6), (1, 1, 11), (2, 0, 16)} and len(steps) == (12 if mode == "NextStep" else 16)


@pytest.mark.slow
def test_learns_the_value_of_a_reward_on_the_terminal_step():
    settings = dict(gamma=0.5, num_envs=8, num_steps=2, min_batch_size=32, total_timesteps=3000, learning_rate=1e-3)
    agent = load_agent(ga3c.train(pixel_args(ga3c, "Screen-v0", dict(length=3, rewards="last"), **settings)), ga3c)
    frames = torch.arange(3, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 42, 42, 1)
    assert agent.act(frames, torch.zeros(2)).values.tolist() == pytest.approx([0.25, 0.5, 1], abs=0.05)


def fixed_agent(logits, value):
    args = pixel_args(ga3c, "Screen-v0")
    agent = ga3c.Agent(args, ga3c.read_spaces(args))  # its encoder gives zeros until the pixels have statistics
    agent.actor.bias.data, agent.critic.bias.data = torch.tensor(logits), torch.tensor([value])
    return agent, torch.zeros(1, 42, 42, 1, dtype=torch.uint8)


def test_logits_can_be_negative():
    agent, frames = fixed_agent([-1.0, -1 - math.log(3)], 0.0)
    assert agent(frames)[0].log_probs.exp()[0].tolist() == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(("epsilon", "log_prob"), [(0, -200), (1e-6, math.log(1e-6))])
def test_epsilon_bounds_the_loss_of_an_action_that_has_become_unlikely(epsilon, log_prob):
    agent, frames = fixed_agent([0.0, -200.0], 1.0)
    batch = ga3c.Experience(frames, torch.tensor([1]), torch.tensor([-1.0]))
    loss, parts = ga3c.ga3c_loss(agent, batch, ga3c.Args(log_epsilon=epsilon, vf_coef=0.5))
    assert (parts["policy_loss"].item(), parts["value_loss"].item()) == pytest.approx((2 * log_prob, 2))
    loss.backward()
    assert agent.critic.bias.grad == 1  # none of it through the advantage


def test_every_layer_gets_its_gradient_while_a_predictor_is_in_mid_pass():
    """On torch 2.6, autocast's cache would hand the trainer the weights that were cast under no_grad."""
    args = pixel_args(ga3c, "Screen-v0", norm_pixels=False)
    agent = ga3c.Agent(args, ga3c.read_spaces(args), torch.bfloat16)
    frames, has_predicted, has_learned = torch.randint(256, (4, 42, 42, 1)).byte(), threading.Event(), threading.Event()

    def pause(*_):
        if not has_predicted.is_set():
            has_predicted.set()
            has_learned.wait(60)

    agent.encoder.register_forward_hook(pause)
    predictor = threading.Thread(target=torch.no_grad()(agent.act), args=(frames, torch.zeros(4, 2)))
    predictor.start()
    assert has_predicted.wait(60)
    ga3c.ga3c_loss(agent, ga3c.Experience(frames, torch.tensor([0, 1, 0, 1]), torch.arange(4.0)), args)[0].backward()
    has_learned.set()
    predictor.join()
    assert [name for name, p in agent.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize("workers", [1, 3])
def test_batches_join_experiences_and_each_answer_reaches_its_asker(workers, monkeypatch):
    """Frame t is answered by action t mod 2. Three agents have 3, 2 and 2 environments."""
    batches, loss = [], ga3c.ga3c_loss

    def act(_, frames, noise):
        return ga3c.Decision(actions=frames[:, 0, 0, 0].long() % 2, values=noise[:, 0])

    monkeypatch.setattr(ga3c.Agent, "act", act)
    monkeypatch.setattr(ga3c, "ga3c_loss", lambda *inputs: batches.append(inputs[1]) or loss(*inputs))
    settings = dict(num_envs=7, num_agents=3, num_steps=3, min_batch_size=40, total_timesteps=600)
    run = ga3c.train(pixel_args(ga3c, "Screen-v0", num_predictors=workers, num_trainers=workers, **settings))
    sizes = [len(batch.obs) for batch in batches]
    assert all(40 <= size < 49 for size in sizes) and sizes == [row["charts/batch_size"] for row in rows(run)]
    assert sum(sizes) == result(run)["global_step"] == checkpoint(run)["agent"]["obs_norm.count"] >= 600
    assert all(torch.equal(batch.actions, batch.obs[:, 0, 0, 0].long() % 2) for batch in batches)


def test_waiting_requests_share_one_forward_pass(monkeypatch):
    sizes, act, predict = [], ga3c.Agent.act, ga3c.Workers.predict

    def late(workers, number):
        while number == 0 and workers.requests.qsize() < 4:
            workers.threads.stopping.wait(0.01)
        predict(workers, number)

    monkeypatch.setattr(ga3c.Workers, "predict", late)
    monkeypatch.setattr(ga3c.Agent, "act", lambda *inputs: sizes.append(len(inputs[1])) or act(*inputs))
    ga3c.train(pixel_args(ga3c, "Screen-v0", num_envs=8, num_agents=4))
    assert sizes[0] == 8


def test_the_search_climbs_to_the_best_counts_within_their_limits():
    random.seed(0)
    counts, limits, seen = dict(agents=4, predictors=1, trainers=5), dict(agents=4, predictors=8, trainers=8), set()

    def measure():
        seen.update(counts.items())
        return 1.2 ** (counts["agents"] - abs(counts["predictors"] - 3) - counts["trainers"])

    start = dict(counts)
    for _ in range(100):
        ga3c.adjust(counts, start, measure)
    assert counts == dict(agents=4, predictors=3, trainers=1)
    assert all(1 <= count <= limits[kind] for kind, count in seen)


def test_noise_does_not_walk_the_counts_away():
    random.seed(0)
    counts, start = dict(agents=2, predictors=3, trainers=3), dict(agents=4, predictors=1, trainers=1)
    for _ in range(300):
        ga3c.adjust(counts, start, lambda: random.uniform(0.96, 1.04))
    assert counts == start


@pytest.mark.parametrize("dynamic", [True, False])
def test_worker_counts_move_only_with_the_switch(dynamic):
    settings = dict(dynamic_workers=dynamic, adjust_seconds=0.02, num_agents=2, min_batch_size=16, total_timesteps=800)
    log = rows(ga3c.train(pixel_args(ga3c, "Screen-v0", dict(delay=0.002), **settings)))
    counts = {tuple(row[f"charts/{kind}"] for kind in ("agents", "predictors", "trainers")) for row in log}
    assert len(counts) > 1 if dynamic else counts == {(2, 1, 1)}


def test_a_worker_beyond_the_count_rests(monkeypatch):
    players, init, step = set(), ga3c.Workers.__init__, ga3c.Envs.step

    def fewer(workers, *inputs):
        init(workers, *inputs)
        workers.counts["agents"] = 2

    monkeypatch.setattr(ga3c.Workers, "__init__", fewer)
    monkeypatch.setattr(ga3c.Envs, "step", lambda *inputs: players.add(threading.get_ident()) or step(*inputs))
    ga3c.train(pixel_args(ga3c, "Screen-v0", num_agents=4, dynamic_workers=False, eval_episodes=0))
    assert len(players) == 2


def test_a_rate_is_right_from_the_first_reading_and_forgets_after_its_window(monkeypatch):
    now, readings = 100.0, []
    monkeypatch.setattr(ga3c.time, "perf_counter", lambda: now)
    rate = ga3c.Rate(window=5)
    for count in [30] * 20 + [80] * 7:
        now += 1
        rate.add(count)
        readings.append(rate.recent())
    assert readings[:20] == [30] * 20 and readings[-1] == 80 and len(rate.marks) < 10


def test_rates_count_predictions_and_trainings():
    [row] = rows(ga3c.train(pixel_args(ga3c, "Screen-v0", num_agents=1, min_batch_size=64, total_timesteps=1)))
    # One training needs 17 predictions for each of four environments, and the agent can be five experiences ahead.
    assert 0.9 * 68 <= row["charts/PPS"] / row["charts/TPS"] <= 1.1 * (68 + 5 * 64)
