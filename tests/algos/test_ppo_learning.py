"""Faults that do not crash: each test trains on a task with a known answer and checks that answer."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, config, load_agent, python, result, rows, same_weights, toy_args, unfinished

from algos import ppo_continuous as ppo


def learn(name, env_kwargs=None, **overrides):
    settings = dict(num_envs=8, num_steps=16, update_epochs=4, total_timesteps=6000, learning_rate=3e-3, init_noise=0.5)
    return ppo.train(toy_args(name, env_kwargs, **settings | overrides))


def values(run_dir, *observations):
    agent = load_agent(run_dir)
    obs = agent.normalise(torch.tensor(observations, dtype=torch.float32)[:, None])
    return agent.value_norm.inverse(agent.critic(obs)).flatten().tolist()


def test_time_limit_is_bootstrapped():
    settings = dict(gamma=0.9, num_envs=2, total_timesteps=5000, learning_rate=0.01, anneal_lr=False)
    run = learn("Steps-v0", dict(ending="truncated", clock=False), **settings)
    assert values(run, 0) == pytest.approx([10], abs=0.1)


@pytest.mark.parametrize("ending", ["terminated", "both"])
def test_filler_step_is_not_trained_on(ending):
    run = learn("Steps-v0", dict(length=1, clock=False, ending=ending), gamma=0.5, total_timesteps=1000)
    assert values(run, 0) == pytest.approx([1], abs=0.01)


def test_filler_step_is_not_counted():
    run = ppo.train(toy_args(num_steps=20, total_timesteps=400))
    agent = load_agent(run)
    assert (agent.obs_norm.count, agent.value_norm.count) == (400, 400)
    assert agent.obs_norm.mean.item() == pytest.approx(2)  # The last observation, 5, is never acted on.
    assert {row["charts/average_reward"] for row in rows(run)} == {1}


def test_last_step_of_an_unroll_is_kept():
    run = learn("Steps-v0", dict(rewards="last"), gamma=0.9, num_steps=5, total_timesteps=4000)
    assert values(run, 0, 1, 2, 3, 4) == pytest.approx([0.6561, 0.729, 0.81, 0.9, 1], abs=0.02)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_own_vector_environment_has_the_same_episodes(mode):
    run = learn("Vector-v0", dict(mode=mode), num_envs=2, num_steps=30, gamma=0.5, total_timesteps=3000)
    # Episodes last 2 or 3 steps. At step 2 one reward is left; a filler step, worth 0, would also show 2.
    assert values(run, 2) == pytest.approx([1], abs=0.03)
    assert load_agent(run).obs_norm.count == result(run)["global_step"] >= 3000
    assert {row["charts/average_reward"] for row in rows(run)} == {1}
    assert result(run)["eval_returns"] == [2, 3]


def test_off_centre_bounds():
    policy = ppo.load_policy(learn("Target-v0"))  # The environment raises on any action out of bounds.
    assert policy(np.zeros((1, 1)), np.ones(1, bool))[0] == pytest.approx([11.5, 0], abs=0.1)


def test_infinite_bounds():
    run = learn("Target-v0", dict(low=[-math.inf], high=[math.inf], best=[2.5]))
    assert ppo.load_policy(run)(np.zeros((1, 1)))[0] == pytest.approx([2.5], abs=0.15)


def test_matrix_actions():
    run = learn("Target-v0", dict(low=[[0, 0], [0, 0]], high=[[1, 1], [1, 1]], best=[[0.2, 0.4], [0.6, 0.8]]))
    assert ppo.load_policy(run)(np.zeros((1, 1))) == pytest.approx(np.array([[[0.2, 0.4], [0.6, 0.8]]]), abs=0.07)


def test_dict_observation_with_a_discrete_entry():
    obs = {"cue": np.array([-1, 0, 1]), "more": {"scalar": np.zeros(3), "grid": np.zeros((3, 2, 2))}}
    assert ppo.load_policy(learn("Cue-v0"))(obs)[:, 0] == pytest.approx([-0.5, 0, 0.5], abs=0.1)


@pytest.mark.slow
def test_saved_policy_has_its_normaliser_in_a_new_process():
    run = learn("Offset-v0")
    saved = (run / "checkpoint.pt").read_bytes()
    policy, obs = ppo.load_policy(run), np.array([[999.2], [1000.8]])
    actions = policy(obs)
    assert actions[:, 0] == pytest.approx([-0.4, 0.4], abs=0.1)
    policy(np.zeros((100, 1)))
    ppo.evaluate(run, episodes=3)
    assert (policy(obs) == actions).all() and (run / "checkpoint.pt").read_bytes() == saved

    moved = run.rename("moved")
    code = f"import script, numpy; print(script.load_policy('.')(numpy.array({obs.tolist()})).tolist())"
    assert json.loads(python("-c", code, cwd=moved, env={"PYTHONPATH": None})[1]) == actions.tolist()


@pytest.fixture
def rollouts(monkeypatch):
    seen, estimate = [], ppo.estimate
    monkeypatch.setattr(ppo, "estimate", lambda *inputs: seen.append(inputs[1]) or estimate(*inputs))
    return seen


def test_each_environment_and_step_has_its_own_noise(rollouts):
    run = ppo.train(toy_args(env_kwargs=dict(clock=False), num_envs=256, num_steps=4, init_noise=1.0, noise_decay=0))
    assert len(rollouts[0].actions.unique()) == 1024
    assert rollouts[0].actions.std().item() == pytest.approx(1, abs=0.1)
    assert ppo.load_policy(run, deterministic=False)(np.zeros((256, 1))).std() > 0.5
    assert ppo.load_policy(run)(np.zeros((256, 1))).std() < 1e-6


def test_ratio_is_one_before_the_first_update(monkeypatch):
    """Without overlap, the probabilities in the loss are those of the policy as it acted, statistics and all."""
    acted, ratios, sample, loss = [], [], ppo.Gaussian.sample, ppo.ppo_loss

    def spy_sample(policy, noise):
        acted.append(torch.distributions.Normal(0, policy.log_std.exp()).log_prob(noise * policy.log_std.exp()))
        return sample(policy, noise)

    def spy_loss(agent, batch, args):
        torch.testing.assert_close(batch.log_probs.sort()[0], torch.cat(acted).sum(-1).sort()[0], atol=1e-4, rtol=0)
        acted.clear()
        total, parts = loss(agent, batch, args)
        ratios.append(parts["ratio"])
        return total, parts

    monkeypatch.setattr(ppo.Gaussian, "sample", spy_sample)
    monkeypatch.setattr(ppo, "ppo_loss", spy_loss)
    settings = dict(overlap=False, num_minibatches=1, update_epochs=1, eval_episodes=0)
    ppo.train(toy_args(env_kwargs=dict(length=500), **settings))
    torch.testing.assert_close(torch.stack(ratios), torch.ones(4, 64))


def test_targets_are_estimated_again_but_the_old_probabilities_stay(monkeypatch):
    batches, update = [], ppo.update
    monkeypatch.setattr(ppo, "update", lambda *inputs: batches.append(inputs[2]) or update(*inputs))
    run = ppo.train(toy_args(update_epochs=3, estimate_every=2, total_timesteps=64))
    first, second, third = batches
    assert first is second and not torch.equal(first.values, third.values)
    assert torch.equal(first.log_probs, third.log_probs) and load_agent(run).value_norm.count == 64


def test_episodes_that_end_together_are_all_logged():
    toy_envs.Numbered.count = 0
    run = ppo.train(toy_args("Numbered-v0", dict(length=1), num_steps=1, total_timesteps=4))
    [row] = rows(run)
    assert (row["charts/episodes"], row["charts/episodic_return"], row["charts/episodic_length"]) == (4, 2.5, 1)


def test_return_does_not_carry_over_a_time_limit():
    run = ppo.train(toy_args(env_kwargs=dict(length=500, max_episode_steps=7)))  # the staggered ones are not logged
    assert {(row["charts/episodic_return"], row["charts/episodic_length"]) for row in rows(run)} == {(7, 7)}


@pytest.mark.parametrize("task", [dict(env_id="Pendulum-v1"), dict(env_kwargs=dict(length=-1))], ids=["envpool", "own"])
@pytest.mark.parametrize(("stagger", "ends"), [(True, [[11], [2, 14], [5], [8]]), (False, [[11]] * 4)])
def test_first_episodes_are_cut_apart_as_truncations(task, stagger, ends, rollouts):
    task = task | dict(env_kwargs=task.get("env_kwargs", {}) | dict(max_episode_steps=12))
    [row] = rows(ppo.train(toy_args(**task, stagger=stagger, total_timesteps=64)))
    assert [done.nonzero().flatten().tolist() for done in rollouts[0].done.T] == ends
    assert not rollouts[0].terminated.any() and not torch.equal(rollouts[0].next_obs[11, 0], rollouts[0].obs[12, 0])
    assert (row["charts/episodes"], row["charts/episodic_length"]) == (2 if stagger else 4, 12)


@pytest.mark.parametrize(("budget", "num_envs"), [(10**7, 64), (819_200, 64), (500_000, 32), (300_000, 16), (1000, 8)])
def test_a_small_budget_gets_fewer_environments_unless_the_flag_is_given(budget, num_envs):
    assert ppo.Args(total_timesteps=budget).num_envs == num_envs
    assert ppo.Args(total_timesteps=budget, num_envs=64).num_envs == 64


@pytest.mark.parametrize(
    ("limit", "given", "gamma"),
    [(20, None, 0.95), (200, None, 0.975), (5000, None, 0.995), (None, None, 0.995), (20, 0, 0)],
)
def test_the_discount_follows_the_time_limit_unless_the_flag_is_given(limit, given, gamma, capsys):
    args = toy_args(env_kwargs=dict(max_episode_steps=limit), gamma=given, total_timesteps=64, eval_episodes=0)
    assert config(ppo.train(args))["args"]["gamma"] == gamma and args.gamma == given
    assert given is not None or f"num envs 4 | gamma {gamma}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env_id", "given", "layer"),
    [("Hopper-v4", None, "Tanh"), ("Humanoid-v4", None, "LayerNorm"), ("Hopper-v4", False, "LayerNorm")],
)
def test_the_actor_follows_the_number_of_inputs_unless_the_flag_is_given(env_id, given, layer):
    run = ppo.train(toy_args(env_id=env_id, tanh_actor=given, total_timesteps=64, eval_episodes=0))
    assert ["actor.1", layer] in config(run)["layers"] and config(run)["args"]["tanh_actor"] == (layer == "Tanh")


def test_a_run_that_starts_from_another_takes_its_actor_and_resumes_without_it(monkeypatch):
    source = ppo.train(toy_args(tanh_actor=False, eval_episodes=0))
    args = toy_args(init_from=source, run_dir=Path("run"))
    unfinished(monkeypatch, args)
    (source / "checkpoint.pt").unlink()
    assert result(ppo.train(args))["eval_returns"] == [5, 5] and ["actor.1", "LayerNorm"] in config("run")["layers"]


def test_train_return_covers_the_last_tenth(monkeypatch):
    paid = iter(range(1, 1000))
    monkeypatch.setattr(toy_envs.Steps, "reward", lambda *_: float(next(paid)))
    run = ppo.train(toy_args(env_kwargs=dict(length=1), num_envs=1, num_steps=5, total_timesteps=100))
    assert result(run)["train_return"] == 95.5  # the mean of 91 ... 100
    assert result(ppo.train(toy_args(env_kwargs=dict(length=100))))["train_return"] is None


def test_evaluation_does_not_favour_short_episodes():
    returns = ppo.evaluate(ppo.train(toy_args("Coin-v0")), episodes=100)
    assert len(returns) == 100 and np.mean(returns) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "expected"),
    [(dict(length=-1), (100_000, 1)), (dict(length=-1, max_episode_steps=100_100), (100_100, 0))],
    ids=["endless", "long"],
)
def test_evaluation_marks_a_cut_and_never_cuts_a_time_limit_short(task, expected, recwarn):
    scores = result(ppo.train(toy_args(env_kwargs=task, eval_episodes=1)))
    assert (scores["eval_return"], scores["eval_cut"]) == expected
    assert any("were cut" in str(warning.message) for warning in recwarn) == bool(expected[1])


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "toy_envs:Offset-v0"])
def test_no_two_environments_share_a_stream(env_id, monkeypatch):
    firsts, init = [], ppo.Envs.__init__

    def spy(envs, *args, **kwargs):
        init(envs, *args, **kwargs)
        firsts.extend(map(bytes, envs.obs))

    monkeypatch.setattr(ppo.Envs, "__init__", spy)
    for seed in (1, 2):
        ppo.train(toy_args(env_id=env_id, seed=seed, num_envs=8, eval_episodes=8))
    assert len(set(firsts)) == len(firsts) == 32


@pytest.mark.parametrize("env_id", ["Hopper-v4", "toy_envs:Offset-v0"])
def test_a_seed_fixes_the_weights(env_id):
    first, again, other = (
        ppo.train(toy_args(env_id=env_id, seed=seed, num_threads=threads)) for seed, threads in ((1, 1), (1, 2), (2, 1))
    )
    assert same_weights(first, again) and not same_weights(first, other)
    assert result(first)["eval_returns"] == result(again)["eval_returns"]


def test_subprocesses_change_nothing():
    assert same_weights(*(ppo.train(toy_args("Cue-v0", subprocess_envs=flag)) for flag in (False, True)))


def test_minibatch_of_one_stays_finite():
    run = ppo.train(toy_args(num_envs=1, num_steps=9, num_minibatches=8, total_timesteps=27))
    assert all(tensor.isfinite().all() for tensor in checkpoint(run)["agent"].values())


def test_target_kl_ends_the_epochs():
    def gradient_steps(**flags):
        return checkpoint(ppo.train(toy_args(update_epochs=5, **flags)))["optimizer"]["state"][0]["step"]

    assert (gradient_steps(), gradient_steps(target_kl=1e-12)) == (4 * 5 * 2, 4 * 1 * 2)


@pytest.mark.learning
@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "steps", "floor"),
    [("Pendulum-v1", 100_000, -300), pytest.param("HalfCheetah-v4", 300_000, 1500, marks=pytest.mark.long)],
)
def test_defaults_learn_a_real_task(env_id, steps, floor):
    run = ppo.train(ppo.Args(env_id=env_id, total_timesteps=steps, cuda=False, num_threads=1))
    assert np.mean(result(run)["eval_returns"]) > floor
