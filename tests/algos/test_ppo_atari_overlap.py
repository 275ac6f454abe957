"""`ppo_atari.Player`: the next batch is played during the update, with a fixed lag, and the loss allows for it."""

import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import pixel_args, rows, same_weights, unfinished
from whole_runs import assert_one_unbroken_run

from algos import ppo_atari as ppo


def game(**overrides):
    settings = dict(env_id="Breakout-v5", overlap=True, num_threads=2, eval_episodes=0, update_epochs=1)
    return pixel_args(ppo, "", **settings | overrides)


def spy_on(monkeypatch, name, before):
    original = getattr(ppo, name)
    monkeypatch.setattr(ppo, name, lambda *inputs: (before(*inputs), original(*inputs))[1])


@pytest.mark.parametrize(
    ("flags", "expected", "in_main_thread"),
    [
        ({}, [0, 0, 1, 2], False),
        (dict(overlap=False), [0, 1, 2, 3], True),
        (dict(env_id="toy_envs:Screen-v0"), [0, 0, 1, 2], True),
    ],
    ids=["on", "off", "gymnasium"],
)
def test_each_batch_is_played_once_after_a_fixed_number_of_updates(flags, expected, in_main_thread, monkeypatch):
    updates, threads = [], set()
    spy_on(monkeypatch, "collect", lambda act, *_: updates.append(act.__self__.obs_norm.count.item() // 64))
    spy_on(monkeypatch, "collect", lambda *_: threads.add(threading.current_thread() is threading.main_thread()))
    assert_one_unbroken_run(ppo, ppo.train(game(**flags)))
    assert (updates, threads) == (expected, {in_main_thread})


@pytest.mark.slow
def test_a_slow_update_sees_the_frames_that_one_thread_would(monkeypatch):
    alone = ppo.train(game(num_threads=1))
    spy_on(monkeypatch, "update", lambda *_: time.sleep(0.1))  # the next rollout is complete by then
    assert same_weights(alone, ppo.train(game()))


@pytest.mark.slow
def test_the_update_gets_half_of_the_threads_and_acting_one(monkeypatch):
    acting, learning = set(), set()
    spy_on(monkeypatch, "collect", lambda *_: acting.add(torch.get_num_threads()))
    spy_on(monkeypatch, "update", lambda *_: learning.add(torch.get_num_threads()))
    ppo.train(game(num_threads=4))
    assert (acting, learning) == ({1}, {2})


def test_the_clip_is_centred_on_the_weights_that_the_update_starts_from():
    run = ppo.train(game(env_id="toy_envs:Screen-v0", num_minibatches=1, mixed_precision=False, learning_rate=0.01))
    assert [row["losses/approx_kl"] for row in rows(run)] == pytest.approx([0] * 4, abs=1e-6)


def test_targets_and_weights_by_hand():
    """Frame t is now worth 10 t, and each action has probability 0.5. Step 1 is truncated, and step 2 only resets."""

    class Planted:
        value_norm = ppo.Normaliser()

        def __call__(self, frames):
            return torch.full((len(frames), 2), 0.5).log(), 10 * frames

    agent, steps = Planted(), torch.arange(5)[:, None]
    agent.value_norm.var.fill_(1)  # so that the planted outputs are the values
    played = ppo.Rollout(
        obs=steps.float(),
        actions=steps % 2,
        log_probs=torch.tensor([[1.0], [0.4], [0.5], [0.1], [0.5]]).log(),
        values=torch.full((5, 1), -99.0),
        next_values=torch.tensor([[-99.0], [4], [-99], [-99], [8]]),
        rewards=torch.ones(5, 1),
        terminated=steps < 0,
        done=steps == 1,
        real=steps != 2,
    )
    batch = ppo.correct_for_lag(agent, played, ppo.Args(gamma=0.5, gae_lambda=0, norm_adv=False, num_minibatches=2))
    assert agent.value_norm.inverse(batch.returns).tolist() == pytest.approx([1 + 5, 1 + 2, 1 + 20, 1 + 4])
    assert batch.advantages.tolist() == pytest.approx([0.5 * 6, 1.25 * (3 - 10), 2 * (21 - 30), 5 - 40])
    assert batch.log_probs.exp().tolist() == pytest.approx([0.5] * 4)


@pytest.mark.slow
def test_a_stop_during_the_overlap_loses_and_repeats_nothing(monkeypatch):
    args = game(run_dir=Path("run"))
    unfinished(monkeypatch, args, script=ppo)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
    assert_one_unbroken_run(ppo, ppo.train(args))
