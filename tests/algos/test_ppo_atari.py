"""The Atari protocol and image observations, which the three scripts for pixels share."""

import contextlib
import copy
import itertools
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.spaces import Box, Dict, MultiDiscrete
from helpers import checkpoint, config, load_agent, pixel_args, result, rows, same_weights
from hypothesis import given, strategies as st

from algos import ppo_atari as ppo, ppo_atari_lstm as lstm, ppo_atari_multigpu as multigpu
from benchmark.report.scores import collect_scores

both = pytest.mark.parametrize("script", [ppo, lstm], ids=["stacked", "lstm"])
every = pytest.mark.parametrize("script", [ppo, lstm, multigpu], ids=["stacked", "lstm", "multigpu"])


def game(env_id, env_kwargs=None, script=ppo, **overrides):
    return pixel_args(script, "", env_kwargs, env_id=env_id, **dict(eval_episodes=0) | overrides)


def open_envs(args, count=1):
    return contextlib.closing(ppo.Envs(args, ppo.read_spaces(args), list(range(count))))


def first_batch(script, args, monkeypatch, seen_value):
    """The first rollout and batch of a run whose critic gives `seen_value(brightness of the frame)`."""
    caught, act, estimate = [], script.Agent.act, script.estimate

    def planted(agent, frames, *rest):
        return act(agent, frames, *rest)._replace(values=seen_value(frames[:, 0, 0, 0].float()))

    def spy(agent, rollout, args):
        agent.value_norm.var.fill_(1)  # so that the planted outputs are the values
        batch, explained = estimate(agent, rollout, args)
        caught.append(copy.deepcopy((rollout, batch._replace(returns=agent.value_norm.inverse(batch.returns)))))
        return batch, explained

    monkeypatch.setattr(script.Agent, "act", planted)
    monkeypatch.setattr(script, "estimate", spy)
    script.train(args)
    return caught[0]


@pytest.mark.parametrize(
    ("env_id", "sticky"),
    [("Pong-v5", 0), ("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0), ("PongNoFrameskip-v0", 0.25)],
)
def test_an_id_sets_the_sticky_actions_that_it_stands_for(env_id, sticky):
    with open_envs(game(env_id)) as envs:
        assert (envs.pool.config["task"], envs.pool.config["repeat_action_probability"]) == ("pong", sticky)


@pytest.mark.slow
def test_the_protocol_is_recorded_and_a_report_that_mixes_two_warns(capsys):
    names = ["Pong-v5", "PongNoFrameskip-v4", "ALE/Pong-v5"]
    runs = [ppo.train(game(name, total_timesteps=1, num_envs=1)) for name in names]
    assert [config(run)["atari_protocol"]["repeat_action_probability"] for run in runs] == [0, 0, 0.25]
    assert capsys.readouterr().out.count("repeat_action_probability") == 3
    assert not any("mixes" in note for note in collect_scores(runs[:2])[1])
    [warning] = [note for note in collect_scores(runs)[1] if "mixes protocols" in note]
    assert '"repeat_action_probability": 0.25' in warning


def test_the_defaults_are_the_standard_protocol_and_the_nature_cnn(capsys):
    run = ppo.train(game("Breakout-v5", preset="nature", total_timesteps=1, num_envs=1, num_steps=4, soap=False))
    assert "--preset cpu" in capsys.readouterr().out and config(run)["atari_protocol"]["task_id"] == "Breakout-v5"
    with open_envs(ppo.Args(env_id="Breakout-v5")) as envs:
        standard = dict(frame_skip=4, noop_max=30, use_fire_reset=True, episodic_life=True, reward_clip=True)
        assert standard.items() <= envs.pool.config.items() and envs.obs.shape == (1, 4, 84, 84)
    shapes = [tuple(p.shape) for p in load_agent(run, ppo).parameters() if p.dim() > 1]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (4, 512), (1, 512)]


@both
def test_frames_are_stored_as_bytes_and_convolved_channels_last(script):
    args, seen = game("Pong-v5", script=script), []
    spaces = script.read_spaces(args)
    frames = script.allocate(args, spaces, torch.device("cpu")).obs
    assert (frames.dtype, frames.shape) == (torch.uint8, (16, 4, 42, 42, 4 if script is ppo else 1))
    agent = script.Agent(args, spaces, torch.bfloat16)
    script.FlatAdam(agent, 0, 1)
    agent.encoder[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent.encode(frames[0])
    assert seen[0].dtype == torch.bfloat16 and seen[0].is_contiguous(memory_format=torch.channels_last)


def test_training_sees_lives_and_signs_while_the_log_sees_games_and_points():
    """Space Invaders gives three lives, and 5 to 30 points for an invader."""
    random, points, rewards, ends = np.random.default_rng(0), 0, [], 0
    with open_envs(game("SpaceInvaders-v5")) as envs:
        while not envs.tally["episodes"]:
            step = envs.step(random.integers(6, size=1))
            points, ends = points + envs.info["reward"][0], ends + step.terminated[0]
            rewards.append(step.rewards[0])
        assert (envs.tally["episodic_return"], envs.tally["episodic_length"]) == (points, len(rewards))
    assert ends == 3 and set(rewards) == {0, 1} and points >= 5 * sum(rewards)


def test_a_score_does_not_carry_over_a_time_limit():
    log = rows(ppo.train(game("Breakout-v5", {"max_episode_steps": 50}, num_envs=1, total_timesteps=160, soap=False)))
    games = [(row["charts/episodes"], row["charts/episodic_length"]) for row in log if "charts/episodes" in row]
    assert games == [(1, 50)] * 3


@pytest.mark.parametrize(
    ("env_id", "lives", "floor"),
    [("Breakout-v5", 5, 0), pytest.param("SpaceInvaders-v5", 3, 100, marks=pytest.mark.slow)],
)
def test_evaluation_plays_whole_games_and_ends_for_an_agent_that_never_serves(env_id, lives, floor, monkeypatch):
    run, starts = ppo.train(game(env_id, total_timesteps=1, num_envs=1)), []

    def policy(obs, episode_start):
        starts.append(episode_start[0])
        return np.full(len(obs), int(floor > 0))  # no-op in Breakout, and fire in Space Invaders

    monkeypatch.setattr(ppo, "load_policy", lambda *_: policy)
    [score] = ppo.evaluate(run, episodes=1)
    assert sum(starts) == lives and len(starts) < 2000 and score >= floor


@every
@pytest.mark.parametrize(("ending", "last"), [("terminated", 1), ("truncated", 1 + 0.5 * 30)])
def test_targets_by_hand(script, ending, last, monkeypatch):
    """Frame t is worth 10 t, and each step pays 1. With lambda 0, a target is 1 + 0.5 x the next frame's value."""
    settings = dict(gamma=0.5, gae_lambda=0, num_envs=1, num_steps=8, total_timesteps=1, num_minibatches=1)
    args = pixel_args(script, "Screen-v0", dict(length=3, ending=ending), **settings)
    _, batch = first_batch(script, args, monkeypatch, lambda t: 10 * t)
    assert batch.returns.flatten().tolist() == pytest.approx([6, 11, last, 6, 11, last, 6, 11], abs=1e-4)


@both
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_every_autoreset_mode_gives_the_same_transitions(script, mode, monkeypatch):
    """Row 0 is cut after 2 steps and row 1 after 3, where their frames are worth 20 and 30."""
    settings = dict(gamma=0.5, gae_lambda=0, num_envs=2, num_steps=8, total_timesteps=1, eval_episodes=0)
    args = pixel_args(script, "Screens-v0", dict(mode=mode), **settings)
    rollout, batch = first_batch(script, args, monkeypatch, lambda t: 10 * t)
    real = batch.real.flatten() if script is lstm else slice(None)
    seen = zip(batch.obs[..., 0, 0, 0].flatten()[real].tolist(), batch.returns.flatten()[real].round().tolist())
    assert set(seen) == {(0, 6), (1, 11), (2, 16)}
    assert rollout.real.sum() == (12 if mode == "NextStep" else 16)
    if script is lstm:
        assert torch.equal(rollout.starts[:-1][rollout.real], rollout.obs[..., 0, 0, 0][rollout.real] == 0)


@every
def test_ratio_is_one_before_the_first_update(script):
    """In the LSTM's case, that takes the same memories and the same resets as in the rollout."""
    settings = dict(num_minibatches=1, update_epochs=1, mixed_precision=False, learning_rate=0.01)
    run = script.train(pixel_args(script, "Screen-v0", dict(length=11), **settings))
    assert [row["losses/old_approx_kl"] for row in rows(run)] == pytest.approx([0] * 4, abs=1e-6)
    assert checkpoint(run)["agent"]["obs_norm.count"] == 256


def test_loss_by_hand():
    """Both ratios are 2. The clip stops the gain of the first at 1.2, and the second costs in full."""
    zeros, uniform = torch.zeros(2), torch.full((2, 2), math.log(0.5))
    batch = ppo.Batch(zeros, torch.tensor([0, 1]), zeros + math.log(0.25), torch.tensor([1.0, -1]), zeros, zeros + 2)
    loss, _ = ppo.ppo_loss(lambda _: (ppo.Categorical(uniform), zeros), batch, ppo.Args(ent_coef=0.1))
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 + 0.5 * 2 - 0.1 * math.log(2))


@every
@pytest.mark.parametrize(("critic", "expected"), [(lambda t: 3 - t, 1), (lambda t: 0 * t, 0)], ids=["perfect", "blind"])
def test_explained_variance_while_the_scale_of_returns_moves(script, critic, expected, monkeypatch):
    """Episodes of three steps that pay 1. The value targets' standard deviation falls from 100 to about 1."""
    estimate = script.estimate

    def planted(agent, rollout, args):
        agent.value_norm.var.fill_(100**2)
        t = rollout.obs[..., 0, 0, 0].float()
        return estimate(agent, rollout._replace(values=critic(t) / 100, next_values=critic(t + 1) / 100), args)

    monkeypatch.setattr(script, "estimate", planted)
    settings = dict(gamma=1, gae_lambda=1, num_envs=1, num_steps=24, total_timesteps=1, eval_episodes=0, soap=False)
    [row] = rows(script.train(pixel_args(script, "Screen-v0", dict(length=3, ending="terminated"), **settings)))
    assert row["losses/explained_variance"] == pytest.approx(expected, abs=1e-4)


def test_samples_follow_the_policy():
    policy = ppo.Categorical(torch.tensor([0.1, 0.2, 0.7]).log().expand(50_000, 3))
    actions = policy.sample(torch.randn(50_000, 3, generator=torch.Generator().manual_seed(0)))
    assert (actions.bincount() / 50_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.007)
    assert policy.mode().unique() == 2


@given(st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=20), min_size=1, max_size=5))
def test_pixel_statistics_are_exact_within_their_horizon(batches):
    normaliser, pixels = ppo.PixelNormaliser((1,), horizon=100), np.concatenate(batches)
    for batch in batches:
        normaliser.update(torch.tensor(batch, dtype=torch.uint8)[:, None])
    assert [normaliser.mean.item(), normaliser.var.item()] == pytest.approx([pixels.mean(), pixels.var()], abs=0.02)
    frames = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = ((frames.float() - normaliser.mean.round()) / (pixels.std() + 4)).clamp(-5, 5)
    torch.testing.assert_close(normaliser(frames), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(normaliser(frames, torch.bfloat16).float(), expected, atol=0, rtol=0.01)


def test_pixel_statistics_follow_a_change_of_screen():
    normaliser, screen = ppo.PixelNormaliser((1,), horizon=1000), torch.ones(100, 1, dtype=torch.uint8)
    for brightness in [20] * 500 + [220] * 150:
        normaliser.update(screen * brightness)
    assert normaliser(torch.tensor([[220], [228]], dtype=torch.uint8)).flatten().tolist() == pytest.approx([0, 2], 0.05)


def test_one_wild_frame_leaves_the_others_as_they_were():
    frames = torch.tensor([[100], [110]], dtype=torch.uint8).repeat(500, 1)
    calm, glitched = ppo.PixelNormaliser((1,), horizon=100_000), ppo.PixelNormaliser((1,), horizon=100_000)
    for batch in range(10):
        calm.update(frames)
        glitched.update(frames.index_fill(0, torch.tensor(0), 255) if batch == 0 else frames)
    torch.testing.assert_close(glitched(frames), calm(frames), atol=0, rtol=0.03)


def test_the_first_batch_only_gathers_statistics_for_the_encoder():
    first, frozen = (
        ppo.train(pixel_args(ppo, "Dot-v0", dict(shape=[42, 42]), total_timesteps=1, learning_rate=rate))
        for rate in (0.1, 0)
    )
    a, b = checkpoint(first)["agent"], checkpoint(frozen)["agent"]
    assert {name for name in a if not torch.equal(a[name], b[name])} == {"actor.bias", "critic.bias"}
    assert a["obs_norm.scale"].max() == 1 / 4


def test_without_standardising_pixels_are_divided_by_255():
    agent = load_agent(ppo.train(pixel_args(ppo, "Screen-v0", norm_pixels=False)), ppo)
    assert agent.obs_norm(torch.full((1, 42, 42, 1), 51, dtype=torch.uint8)).unique().item() == pytest.approx(0.2)


def spaces_of(shape):
    return ppo.Spaces(list(shape), *ppo.find_sides(shape), frame_size=42, action_size=2, action_start=0)


@pytest.mark.parametrize(("height", "width"), [(84, 84), (42, 42), (60, 80), (100, 30)])
@pytest.mark.parametrize("others", [(), (1,), (3,), (12,), (4, 3), (4, 4), (3, 3), (4, 1), (8, 3)])
def test_the_picture_is_the_picture_in_any_order_of_axes(height, width, others):
    """Every channel is bright in its top left quarter only."""
    image = np.zeros((height, width, *others), np.uint8)
    image[: height // 2, : width // 2] = 200
    for order in itertools.permutations(range(image.ndim)):
        if order.index(0) < order.index(1):
            frames = spaces_of(image.transpose(order).shape).to_frames(image.transpose(order)[None].copy())
            assert frames.shape == (1, 42, 42, math.prod(others)) and frames.is_contiguous()
            assert frames[0, :19, :19].eq(200).all() and not frames[0, 23:].any() and not frames[0, :, 23:].any()


@pytest.mark.parametrize(
    ("shape", "sides"), [((8, 8, 111), (0, 1)), ((17, 9, 9), (1, 2)), ((20, 10, 12), (0, 1)), ((4, 10, 10, 32), (1, 2))]
)
def test_a_board_may_have_more_planes_than_rows(shape, sides):
    assert ppo.find_sides(shape) == sides


@pytest.mark.parametrize("shape", [(3, 60, 80), pytest.param((60, 80, 3), marks=pytest.mark.slow)], ids=str)
def test_learns_from_a_users_images(shape):
    run = ppo.train(pixel_args(ppo, "Dot-v0", dict(shape=shape), num_envs=8, total_timesteps=1024, eval_episodes=20))
    assert result(run)["eval_returns"] == [10] * 20  # not clipped
    assert "atari_protocol" not in config(run)
    with pytest.raises(ppo.UsageError, match="expected uint8 of shape"):
        ppo.load_policy(run)(np.zeros((1, *shape), np.float32))


@pytest.mark.parametrize(
    ("attribute", "space", "message"),
    [
        ("observation_space", Box(0, 1, (4,)), "use ppo_discrete.py"),
        ("observation_space", Box(0, 1, (64, 64, 3)), "needs one uint8 image.*use ppo_multimodal.py"),
        (
            "observation_space",
            Dict(image=Box(0, 255, (64, 64, 3), np.uint8)),
            "needs one uint8 image.*use ppo_multimodal.py",
        ),
        ("action_space", MultiDiscrete([2, 2]), "and Discrete actions.*use ppo_multimodal.py"),
        ("action_masks", lambda _: np.ones(2, bool), "no action mask.*use ppo_multimodal.py"),
        ("observation_space", Box(0, 255, (32, 32, 32, 3), np.uint8), r"could be axes \(0, 1\) or \(1, 2\)"),
    ],
)
def test_refused_spaces(attribute, space, message, monkeypatch):
    monkeypatch.setattr(toy_envs.Screen, attribute, space, raising=False)
    monkeypatch.setattr(toy_envs.Screen, "observe", lambda env: env.observation_space.sample())
    with pytest.raises(ppo.UsageError, match=message):
        ppo.train(pixel_args(ppo, "Screen-v0"))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(env_id="HalfCheetah-v4"), "use ppo_continuous.py"),
        (dict(env_id="ALE/Pnog-v5"), "Did you mean .*Pong-v5"),
        (dict(env_id="Pong-v4"), "Did you mean .*Pong-v5"),
        (dict(env_kwargs={"stack_num": 0}), "stack_num in --env-kwargs must be"),
        (dict(env_kwargs={"sticky": 0.25}), "It takes .*repeat_action_probability"),
        (dict(env_kwargs={"task_id": "Breakout-v5"}), "Remove task_id"),
        (dict(num_envs=4096, num_steps=4096), "Lower --num-envs"),
        (dict(preset="tiny"), "--preset: .*'nature' or 'cpu'"),
    ],
)
def test_refused_settings(settings, message, monkeypatch):
    monkeypatch.delitem(gym.registry, "Pong-v4", raising=False)  # it is there if another test imported ale_py
    with pytest.raises(ValueError, match=message) as refusal:
        ppo.train(ppo.Args(total_timesteps=1, **settings))
    assert refusal.value.exit_status == 2


@both
@pytest.mark.slow
def test_a_seed_fixes_the_weights(script):
    first, again, other = (
        script.train(game("ALE/Pong-v5", script=script, seed=seed, num_envs=2, total_timesteps=64))
        for seed in (1, 1, 2)
    )
    assert same_weights(first, again) and not same_weights(first, other)


@pytest.mark.learning
@pytest.mark.long
@pytest.mark.parametrize("script", [ppo, lstm], ids=["stacked", "lstm"])
def test_defaults_learn_pong(script):
    """Random play scores about -20. The learning rate stays up, as it does early in a longer run."""
    args = script.Args(
        preset="cpu", total_timesteps=150_000, anneal_lr=False, eval_episodes=0, cuda=False, num_threads=1
    )
    assert result(script.train(args))["train_return"] > -15
