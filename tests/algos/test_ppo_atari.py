"""The Atari protocol and image observations, which the three scripts for pixels share."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.spaces import Box, Dict, MultiDiscrete
from helpers import ROOT, checkpoint, load_agent, pixel_args, python, result, rows, same_weights, toy_flags
from hypothesis import given
from hypothesis import strategies as st

from algos import ppo_atari as ppo
from algos import ppo_atari_lstm as lstm
from algos import ppo_atari_multigpu as multigpu
from benchmark.report.scores import collect_scores

both = pytest.mark.parametrize("script", [ppo, lstm], ids=["stacked", "lstm"])
every = pytest.mark.parametrize("script", [ppo, lstm, multigpu], ids=["stacked", "lstm", "multigpu"])


def game(env_id, env_kwargs=None, script=ppo, **overrides):
    return pixel_args(script, "", env_kwargs, env_id=env_id, **dict(eval_episodes=0) | overrides)


def open_envs(args, count=1):
    return ppo.Envs(args, ppo.read_spaces(args), list(range(count)))


def first_batch(script, args, monkeypatch, seen_value):
    """The first rollout and batch of a run whose critic gives `seen_value(brightness of the frame)`."""
    caught, act, estimate = [], script.Agent.act, script.estimate

    def planted(agent, frames, *rest):
        return act(agent, frames, *rest)._replace(values=seen_value(frames[:, 0, 0, 0].float()))

    def spy(agent, rollout, args):
        agent.value_norm.var.fill_(1)  # so that the planted outputs are the values
        batch = estimate(agent, rollout, args)
        caught.append(copy.deepcopy((rollout, batch._replace(returns=agent.value_norm.inverse(batch.returns)))))
        return batch

    monkeypatch.setattr(script.Agent, "act", planted)
    monkeypatch.setattr(script, "estimate", spy)
    script.train(args)
    return caught[0]


@pytest.mark.parametrize(
    ("env_id", "sticky"),
    [("Pong-v5", 0), ("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0), ("PongNoFrameskip-v0", 0.25)],
)
def test_an_id_sets_the_sticky_actions_that_it_stands_for(env_id, sticky, capsys):
    args = game(env_id, total_timesteps=1)
    with open_envs(args) as envs:
        assert (envs.env.config["task"], envs.env.config["repeat_action_probability"]) == ("pong", sticky)
    config = ppo.load_config(ppo.train(args))
    assert (config["backend"], config["atari_protocol"]["repeat_action_probability"]) == ("envpool", sticky)
    assert f'"repeat_action_probability": {sticky}' in capsys.readouterr().out


def test_a_report_that_mixes_two_names_of_a_game_warns():
    names = ["Pong-v5", "PongNoFrameskip-v4", "ALE/Pong-v5"]
    runs = [ppo.train(game(name, total_timesteps=1)) for name in names]
    assert not any("mixes" in note for note in collect_scores(runs[:2])[1])
    [warning] = [note for note in collect_scores(runs)[1] if "mixes protocols" in note]
    assert '"repeat_action_probability": 0.25' in warning


def test_the_defaults_are_the_standard_protocol_and_the_nature_cnn(capsys):
    run = ppo.train(game("Breakout-v5", preset="nature", total_timesteps=1))
    assert "--preset cpu" in capsys.readouterr().out
    with open_envs(ppo.Args(env_id="Breakout-v5")) as envs:
        standard = dict(frame_skip=4, noop_max=30, use_fire_reset=True, episodic_life=True, reward_clip=True)
        assert standard.items() <= envs.env.config.items() and envs.obs.shape == (1, 4, 84, 84)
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
        while not envs.episodes:
            step = envs.step(random.integers(6, size=1))
            points, ends = points + envs.points[0], ends + step.terminated[0]
            rewards.append(step.rewards[0])
        assert envs.episodes == [(len(rewards), points, len(rewards))]
    assert ends == 3 and set(rewards) == {0, 1} and points >= 5 * sum(rewards)


def test_a_score_does_not_carry_over_a_time_limit():
    log = rows(ppo.train(game("Breakout-v5", {"max_episode_steps": 50}, total_timesteps=640)))
    games = [(row["charts/episodes"], row["charts/episodic_length"]) for row in log if "charts/episodes" in row]
    assert games == [(4, 50)] * 3


@pytest.mark.parametrize(("env_id", "lives", "floor"), [("Breakout-v5", 5, 0), ("SpaceInvaders-v5", 3, 100)])
def test_evaluation_plays_whole_games_and_ends_for_an_agent_that_never_serves(env_id, lives, floor, monkeypatch):
    run, starts = ppo.train(game(env_id, total_timesteps=1)), []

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
    loss, _ = ppo.ppo_loss(lambda _: (uniform, zeros), batch, ppo.Args(ent_coef=0.1, vf_coef=0.5, clip_coef=0.2))
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 + 0.5 * 2 - 0.1 * math.log(2))


def test_samples_follow_the_policy():
    log_policy = torch.tensor([0.1, 0.2, 0.7]).log().expand(50_000, 3)
    actions = ppo.sample(log_policy, torch.randn(50_000, 3, generator=torch.Generator().manual_seed(0)))
    assert (actions.bincount() / 50_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.007)
    assert ppo.sample(log_policy[:1], torch.zeros(1, 3)) == 2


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


@given(st.integers(13, 100), st.integers(13, 100), st.sampled_from([1, 3, 4, 12]))
def test_every_layout_of_an_image_gives_the_same_frames(height, width, channels):
    def frames(image):
        return ppo.Spaces(list(image.shape), ppo.find_height_axis(image.shape), 42, 2, 0).to_frames(image[None])

    image = np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)
    image[: height // 2, :, 0], image[height // 2 :, :, 0] = 200, 0
    expected = frames(image)
    assert expected.shape == (1, 42, 42, channels) and expected.is_contiguous()
    assert (expected[0, :15, :, 0] == 200).all() and (expected[0, 27:, :, 0] == 0).all()
    others = [image.transpose(2, 0, 1)] + [image[..., 0]] * (channels == 1)
    others += [image.reshape(height, width, 4, 3).transpose(2, 0, 1, 3)] if channels == 12 else []
    for other in others:
        assert (frames(other).int() - expected).abs().max() <= 1  # the scaling rounds differently in each layout


@pytest.mark.parametrize("shape", [(3, 60, 80), (60, 80, 3)], ids=["channels-first", "channels-last"])
def test_learns_from_a_users_images(shape):
    run = ppo.train(pixel_args(ppo, "Dot-v0", dict(shape=shape), num_envs=8, total_timesteps=1024, eval_episodes=20))
    assert result(run)["eval_returns"] == [10] * 20  # not clipped
    assert "atari_protocol" not in ppo.load_config(run)
    with pytest.raises(ppo.UsageError, match="expected a batch of uint8"):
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
    ],
)
def test_refused_spaces(attribute, space, message, monkeypatch):
    monkeypatch.setattr(toy_envs.Screen, attribute, space)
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
        (dict(env_kwargs={"task_id": "Breakout-v5"}), "sets 'task_id' itself"),
        (dict(num_envs=4096, num_steps=4096), "Lower --num-envs"),
        (dict(preset="tiny"), "--preset must be nature or cpu"),
    ],
)
def test_refused_settings(settings, message, monkeypatch):
    monkeypatch.delitem(ppo.gym.registry, "Pong-v4", raising=False)  # it is there if another test imported ale_py
    with pytest.raises(ppo.UsageError, match=message):
        ppo.train(ppo.Args(total_timesteps=1, **settings))


@both
def test_a_seed_fixes_the_weights(script):
    first, again, other = (script.train(game("ALE/Pong-v5", script=script, seed=seed)) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_a_renamed_copy_trains_and_films():
    Path("fork.py").write_bytes((ROOT / "algos" / "ppo_atari.py").read_bytes())
    settings = dict(env_id="ALE/SpaceInvaders-v5", env_kwargs={"max_episode_steps": 150}, preset="cpu")
    status, output = python("fork.py", *toy_flags(capture_video=True, **settings), env={"PYTHONPATH": None})
    assert status == 0, output
    assert Path("run/video.mp4").stat().st_size > 1000
    assert ppo.evaluate("run", episodes=2) == result("run")["eval_returns"]
    assert json.loads(Path("run/config.json").read_text())["atari_protocol"]["max_episode_steps"] == 150


@pytest.mark.learning
@pytest.mark.parametrize(
    "script",
    [pytest.param(ppo, marks=pytest.mark.slow), pytest.param(lstm, marks=pytest.mark.long)],
    ids=["stacked", "lstm"],
)
def test_defaults_learn_pong(script):
    """Random play scores about -20. The learning rate stays up, as it does early in a longer run."""
    args = script.Args(
        preset="cpu", total_timesteps=150_000, anneal_lr=False, eval_episodes=0, cuda=False, num_threads=1
    )
    assert result(script.train(args))["train_return"] > -15
