"""--overlap: the next batch is played during the update, with a fixed lag, and threads change nothing."""

import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import result, rows, same_weights, toy_args, unfinished
from whole_runs import assert_one_unbroken_run

from algos import avg_ppo_continuous as apo, ppo_continuous as ppo, ppo_discrete as discrete

TASKS = {ppo: "Hopper-v4", apo: "Hopper-v4", discrete: "CartPole-v1"}  # envpool's, which get the second thread
each_script = pytest.mark.parametrize("script", TASKS, ids=["ppo", "apo", "discrete"])


def pool_args(script, **overrides):
    settings = dict(env_id=TASKS[script], overlap=True, num_threads=2, eval_episodes=0)
    return toy_args(script=script, **settings | overrides)


def spy_on(monkeypatch, owner, name, before):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *inputs: (before(*inputs), original(*inputs))[1])


@each_script
@pytest.mark.parametrize(("overlap", "expected"), [(True, [0, 0, 1, 2]), (False, [0, 1, 2, 3])])
def test_each_batch_is_played_once_after_a_fixed_number_of_updates(script, overlap, expected, monkeypatch):
    updates = []
    spy_on(monkeypatch, script, "collect", lambda agent, *_: updates.append(agent.obs_norm.count.item() // 64))
    assert_one_unbroken_run(script, script.train(pool_args(script, overlap=overlap)))
    assert updates == expected


@each_script
@pytest.mark.parametrize("slow_side", ["collect", "update"])
def test_neither_threads_nor_their_timing_change_the_run(script, slow_side, monkeypatch):
    alone, threads = script.train(pool_args(script, num_threads=1)), set()
    spy_on(monkeypatch, script, "collect", lambda *_: threads.add(threading.current_thread()))
    spy_on(monkeypatch, script, slow_side, lambda *_: time.sleep(0.02))
    together = script.train(pool_args(script, num_threads=3))
    assert threads and threading.main_thread() not in threads
    assert same_weights(alone, together)
    for name in ("charts/episodic_return", "losses/policy_loss"):
        assert [row.get(name) for row in rows(alone)] == [row.get(name) for row in rows(together)]


def test_threads_do_not_change_a_run_with_a_large_network():
    settings = dict(env_id="Humanoid-v4", num_envs=16, num_steps=64, num_minibatches=2, total_timesteps=2048)
    assert same_weights(*(ppo.train(pool_args(ppo, num_threads=threads, **settings)) for threads in (1, 2)))


def test_a_fork_may_draw_random_numbers_in_its_loss(monkeypatch):
    spy_on(monkeypatch, ppo, "ppo_loss", lambda *_: torch.randn(5))
    assert same_weights(*(ppo.train(pool_args(ppo, num_threads=threads)) for threads in (1, 2)))


@pytest.mark.parametrize("flags", [dict(overlap=False), dict(env_id="toy_envs:Steps-v0")], ids=["off", "gymnasium"])
def test_otherwise_the_main_thread_plays(flags, monkeypatch):
    threads = set()
    spy_on(monkeypatch, ppo, "collect", lambda *_: threads.add(threading.current_thread()))
    ppo.train(pool_args(ppo, **flags))
    assert threads == {threading.main_thread()}


def test_the_clip_is_centred_on_the_weights_that_the_update_starts_from(monkeypatch):
    ratios, loss = [], ppo.ppo_loss
    spy_on(monkeypatch, ppo, "ppo_loss", lambda *inputs: ratios.append(loss(*inputs)[1]["ratio"].detach()))
    ppo.train(pool_args(ppo, num_minibatches=1, update_epochs=1))
    torch.testing.assert_close(torch.stack(ratios), torch.ones(4, 64))


def test_the_played_probabilities_are_those_that_acted(monkeypatch):
    acted, played = [], []

    def note_noise(policy, noise):
        std = policy.log_std.exp()
        acted.append(torch.distributions.Normal(0, std).log_prob(noise * std).sum(-1))

    spy_on(monkeypatch, ppo.Gaussian, "sample", note_noise)
    spy_on(monkeypatch, ppo, "estimate", lambda _, rollout, *__: played.append(rollout.log_probs))
    ppo.train(pool_args(ppo, update_epochs=1))
    torch.testing.assert_close(torch.cat(played), torch.stack(acted), atol=1e-4, rtol=0)


def test_advantages_are_weighted_by_the_capped_ratio_on_real_steps():
    real = torch.tensor([[True, False], [True, True]])
    args = ppo.Args(gamma=0, norm_adv=False)  # so an advantage is its reward, since values start at 0
    agent, obs = ppo.Agent(args, ppo.Spaces([ppo.Entry([], [1], [])], [-1], [1], "float32")), torch.zeros(2, 2, 1)
    played, now = torch.tensor([[0.2, 1e-9], [0.4, 0.1]]).log(), torch.tensor([[0.1, 1], [0.6, 0.9]]).log()
    rollout = ppo.Rollout(obs, obs, obs, played, torch.tensor([[2.0, 9], [-2, 3]]), real, real, real)
    assert ppo.estimate(agent, rollout, now, 0, 0, args).advantages.tolist() == pytest.approx([1, -3, 6])


@each_script
def test_a_stop_during_the_overlap_loses_and_repeats_nothing(script, monkeypatch):
    args = pool_args(script, run_dir=Path("run"))
    unfinished(monkeypatch, args, script=script)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
    assert_one_unbroken_run(script, script.train(args))
    assert result("run")["global_step"] == 256


def test_an_error_in_the_second_thread_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise ZeroDivisionError("in the fork's own code")

    monkeypatch.setattr(ppo, "collect", fail)
    with pytest.raises(ZeroDivisionError, match="own code"):
        ppo.train(pool_args(ppo))
