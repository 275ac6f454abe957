"""PPO for any spaces: which encoder an entry gets, each kind of action, the memory, and tasks that need them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from export_envs import SPACES
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import load_agent, result, rows, toy_args, unfinished
from hypothesis import assume, given, strategies as st
from torch.distributions import Categorical, Normal

from algos import ppo_multimodal as ppo
from benchmark import example_envs

EXAMPLES = "benchmark.example_envs"


def make_args(name="Steps-v0", env_kwargs=None, **overrides):
    return toy_args(name, env_kwargs, ppo, **dict(hidden_size=32) | overrides)


def sampled(kind, **overrides):
    return make_args(env_kwargs={"kind": kind}, env_id="export_envs:Sampled-v0", **overrides)


def layout_of(space, frame_size=48):
    return ppo.choose_layout(*ppo.list_entries(space, []), space.dtype, frame_size)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(0, 255, (96, 96, 3), np.uint8), ("image", (48, 48, 3), "uint8")),
        (Box(0, 255, (3, 120, 160), np.uint8), ("image", (30, 40, 3), "uint8")),
        (Box(0, 255, (4, 40, 40, 3), np.uint8), ("image", (40, 40, 12), "uint8")),
        (Box(0, 9, (64, 64)), ("image", (32, 32, 1), "float32")),
        (Box(0, 9000, (32, 32, 1), np.uint16), ("image", (32, 32, 1), "float32")),
        (Box(0, 1, (19, 19, 17)), ("board", (19, 19, 17), "float32")),
        (Box(0, 2, (3, 3, 3), np.int8), ("board", (3, 3, 3), "float32")),
        (MultiBinary([6, 7]), ("board", (6, 7, 1), "float32")),
        (Box(0, 9, (4, 360)), ("vector", (1440,), "float32")),
        (Box(0, 255, (128,), np.uint8), ("vector", (128,), "float32")),
        (MultiDiscrete([2, 3]), ("vector", (5,), "float32")),
        (Discrete(4), ("vector", (4,), "float32")),
    ],
)
def test_each_kind_of_entry_is_recognised(space, expected):
    layout = layout_of(space)
    assert (layout.kind, tuple(layout.shape), layout.dtype) == expected


def test_the_start_up_lines_name_the_encoders_and_images_stay_uint8(monkeypatch, capsys):
    stored, estimate = [], ppo.estimate
    monkeypatch.setattr(ppo, "estimate", lambda *inputs: stored.append(inputs[1].obs) or estimate(*inputs))
    ppo.train(sampled("senses", total_timesteps=64, critic_only=["board"]))
    output = capsys.readouterr().out
    assert "'cameras.left': 'image of 30 x 25 x 3 uint8'" in output
    assert "'joints': 'vector of 3 float32'" in output
    assert [x.dtype == torch.uint8 for x in stored[0]] == [False, True, False, False, False]


@pytest.mark.parametrize("shape", [(3, 4), (19, 19), (20, 21), (22, 47), (48, 48), (50, 64), (84, 84), (97, 130)])
def test_every_pixel_reaches_the_features(shape):
    torch.manual_seed(0)
    encoder = ppo.GridEncoder(layout_of(Box(0, 1, (*shape, 1)), frame_size=200), 16, torch.float32)
    grids = torch.randn(8, *shape, 1, requires_grad=True)
    encoder(grids).square().sum().backward()
    assert (grids.grad.abs().sum(0) > 0).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("axes", ["HWC", "CHW", "SHWC", "SCHW", "CSHW", "HWSC", "HWCS", "CHWS", "HSWC"])
def test_the_picture_is_the_picture_in_any_order_of_axes(axes, dtype, monkeypatch):
    """The top half is 200 brighter than the bottom, and the right half 50 brighter than the left."""
    picture = np.zeros((96, 64), dtype)
    picture[:48] += 200
    picture[:, 32:] += 50
    lengths = dict(S=4, C=3, H=96, W=64)
    raw = picture.reshape([lengths[x] if x in "HW" else 1 for x in axes]) + np.zeros([lengths[x] for x in axes], dtype)
    monkeypatch.setitem(SPACES, "image", (Box(0, 255, raw.shape, dtype), Discrete(2)))
    [[grid]] = ppo.read_spaces(sampled("image")).read(raw[None])
    channels = raw.size // picture.size
    assert grid.shape == (48, 32, channels)
    assert grid[[0, 0, -1, -1], [0, -1, 0, -1]].T.tolist() == [[200, 250, 0, 50]] * channels


@pytest.mark.parametrize("kind", ["nested", "far", "scalar", "tuple", "cell", "masked", "colour_stack", "senses"])
def test_any_spaces_train_and_give_allowed_actions(kind):
    policy = ppo.load_policy(ppo.train(sampled(kind, total_timesteps=64, eval_episodes=0)), deterministic=False)
    observations, actions = SPACES[kind]
    assert all(actions.contains(np.array(policy(observations.sample()))) for _ in range(5))


@pytest.mark.parametrize("memory_size", [0, 8])
@pytest.mark.parametrize(
    "task", [("Masked-v0", dict(parts=2)), ("Vector-v0", {}), ("Screens-v0", {})], ids=lambda x: x[0]
)
def test_the_ratio_is_one_before_each_update(task, memory_size, monkeypatch):
    """So a replayed sequence has the memory, the resets, the masks and the statistics that the policy had."""
    ratios, update = [], ppo.update

    def spy(loss_fn, optimizer, obs, batch, args):
        ratios.append(loss_fn(obs, batch)[1]["ratio"].detach())
        return update(loss_fn, optimizer, obs, batch, args)

    monkeypatch.setattr(ppo, "update", spy)
    memory = dict(memory_size=memory_size, sequence_length=4) if memory_size else {}
    ppo.train(make_args(*task, update_epochs=1, learning_rate=0.03, mixed_precision=False, **memory))
    assert len(ratios) >= 4 and (torch.cat(ratios) - 1).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("scale", "kl", "expected"), [(0.5, 0.02, 0.5), (0.5, 0.32, 0.25), (0.5, 9, 0.25), (0.8, 0, 1), (0.01, 9, 0.01)]
)
def test_the_rates_scale_follows_the_kl_within_its_limits(scale, kl, expected):
    assert ppo.adapt_rate(scale, kl, desired_kl=0.02) == pytest.approx(expected)


def test_a_lowered_rate_is_used_and_survives_a_resume(monkeypatch):
    args = make_args("Target-v0", desired_kl=1e-9, anneal_lr=False, learning_rate=0.008, run_dir=Path("run"))
    unfinished(monkeypatch, args, script=ppo)
    assert [row["charts/actor_learning_rate"] for row in rows(ppo.train(args))] == [0.008, 0.004, 0.002, 0.001]


def values(run, *observations):
    agent, obs = load_agent(run, ppo), torch.tensor(observations, dtype=torch.float32).view(-1, 1, 1)
    return agent.value_norm.inverse(agent([obs], None, None)[1]).flatten().tolist()


def estimate_with(value, task, **flags):
    """Play four steps, and estimate them with a critic that is this function of the step's index."""
    args = make_args("Steps-v0", task, num_envs=1, num_steps=4, **flags)
    spaces = ppo.read_spaces(args)
    agent = ppo.Agent(args, spaces)
    agent.value_norm.var.fill_(1)

    def act(obs, noise, memory, starts):
        return noise, torch.zeros(1), value(obs[0][:, 0]), memory

    run = ppo.Run(args, spaces, torch.device("cpu"), {"agent": agent})
    with run.open_envs(args) as envs:
        return agent, *ppo.estimate(agent, next(ppo.play(act, envs, run, args)), args)[1:]


@pytest.mark.parametrize(("ending", "expected"), [("terminated", [6, 11, 1, 6]), ("truncated", [6, 11, 16, 6])])
def test_targets_by_hand(ending, expected):
    """Step t is worth 10 t and pays 1, and gamma is 0.5. An episode has three steps, and the unroll four."""
    agent, batch, _ = estimate_with(lambda t: 10 * t, dict(length=3, ending=ending), gamma=0.5, gae_lambda=0)
    assert agent.value_norm.inverse(batch.returns).flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("value", "expected"), [(lambda t: 4 - t, 1), (lambda t: 0 * t, 0), (lambda t: 2 - t / 2, 0.75)]
)
def test_explained_variance_is_one_for_a_perfect_critic_whatever_the_statistics_do(value, expected):
    """Four steps pay 1 each, so the returns are 4, 3, 2, 1. This batch moves their mean from 0 to 2.5."""
    *_, explained = estimate_with(value, dict(length=4), gamma=1, gae_lambda=1)
    assert explained.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_filler_steps_are_neither_trained_on_nor_counted():
    run = ppo.train(make_args("Vector-v0", num_envs=2, gamma=0.5, total_timesteps=1500, learning_rate=1e-2))
    assert values(run, 2) == pytest.approx([1], abs=0.05)
    assert load_agent(run, ppo).encoders[0].obs_norm.count == result(run)["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [("Target-v0", dict(best=[11.5, 0])), ("Choose-v0", dict(counts=[3, 4], start=[-1, 5], best=[1, 6]))],
    ids=["box", "multi-discrete"],
)
def test_learns_the_best_action(name, task):
    noise = dict(init_noise=0.5) if name == "Target-v0" else {}
    run = ppo.train(make_args(name, task, total_timesteps=2500, learning_rate=5e-3, **noise))
    assert ppo.load_policy(run)(np.zeros(1)) == pytest.approx(task["best"], abs=0.15)


def test_the_memory_is_kept_between_calls_and_cleared_at_a_start():
    policy, obs = ppo.load_policy(ppo.train(make_args(memory_size=8))), np.ones((2, 1))
    first, second = policy(obs, np.array([True, True])), policy(obs, np.array([True, False]))
    assert first[0] == second[0] != second[1]
    with pytest.raises(ppo.UsageError, match="the batch went from 2 rows to 3"):
        policy(np.ones((3, 1)), np.zeros(3, bool))


def test_a_policy_with_a_memory_opens_each_episode_afresh_or_asks_where_they_start():
    flags = dict(memory_size=8, sequence_length=4, num_envs=8, total_timesteps=3000, learning_rate=0.01)
    run = ppo.train(make_args(env_id="action_envs:Opening-v0", **flags))
    policy = ppo.load_policy(run)
    assert [policy(np.zeros(1), t % 3 == 0) for t in range(9)] == [1, 0, 0] * 3
    assert result(run)["eval_returns"] == [3, 3]
    with pytest.raises(ppo.UsageError, match="Pass episode_start"):
        policy(np.zeros(1))


@given(st.integers(0, 1000), st.lists(st.integers(1, 5), max_size=3), st.integers(0, 3))
def test_the_distribution_is_torchs_categoricals_times_its_gaussian(seed, choices, floats):
    assume(choices or floats)
    torch.manual_seed(seed)
    parts, mean, log_std = [torch.randn(6, n) for n in choices], torch.randn(6, floats), torch.randn(floats)
    policy = ppo.Mixed(parts, mean, log_std if floats else None)
    actions = policy.sample(torch.randn(6, sum(choices) + floats))
    kinds = [Categorical(logits=x) for x in parts] + [Normal(x, y.exp()) for x, y in zip(mean.T, log_std)]
    torch.testing.assert_close(policy.log_prob(actions), sum(x.log_prob(y) for x, y in zip(kinds, actions.T)))
    torch.testing.assert_close(policy.entropy().expand(6), sum(x.entropy() for x in kinds))
    assert torch.equal(policy.mode(), torch.stack([x.mode.float() for x in kinds], 1))


def test_samples_follow_the_distribution():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(50_000, 3)
    policy = ppo.Mixed([logits], torch.full((50_000, 1), 5.0), torch.tensor([2.0]).log())
    picks, floats = policy.sample(torch.randn(50_000, 4, generator=torch.Generator().manual_seed(0))).T
    assert (picks.long().bincount() / 50_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.007)
    assert [floats[picks == 0].mean(), floats[picks == 0].std()] == pytest.approx([5, 2], abs=0.1)


@pytest.mark.parametrize(
    ("observations", "flags", "message"),
    [
        (Dict(action_mask=MultiBinary(2), x=Discrete(2)), dict(critic_only=["action_mask"]), "the actor needs the"),
        (Discrete(2), dict(memory_size=4, sequence_length=5), "--sequence-length must divide --num-steps, 16"),
    ],
)
def test_refusals(observations, flags, message, monkeypatch):
    monkeypatch.setitem(SPACES, "odd", (observations, Discrete(2)))
    with pytest.raises(ppo.UsageError, match=message):
        ppo.read_spaces(sampled("odd", **flags))


def test_flags_without_effect_are_named():
    with pytest.warns(UserWarning) as caught:
        ppo.train(make_args("Idle-v0", total_timesteps=64, sequence_length=4, init_noise=0.1, frame_size=9))
    assert [str(warning.message).split()[0] for warning in caught] == [
        "--sequence-length",
        "--init-noise",
        "--frame-size",
    ]


def test_no_action_is_near_two_corners():
    """That is why one input alone, or no memory, cannot beat one success in four on the example tasks."""
    corners = [np.array([x, y]) for x in (-0.5, 0.5) for y in (-0.5, 0.5)]
    points = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2)
    assert {sum(example_envs.is_near(point, corner) for corner in corners) for point in points} == {0, 1}


def learn(task, **flags):
    return ppo.train(ppo.Args(env_id=f"{EXAMPLES}:{task}", cuda=False, num_threads=1, eval_episodes=32, **flags))


@pytest.mark.learning
@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory_size", "low", "high"), [(32, 0.95, 1), pytest.param(0, 0, 0.5, marks=pytest.mark.long)]
)
def test_homing_is_solved_only_with_a_memory(memory_size, low, high):
    run = learn("Homing-v0", memory_size=memory_size, total_timesteps=60_000)
    assert low <= np.mean(result(run)["eval_returns"]) <= high


@pytest.mark.learning
@pytest.mark.long
@pytest.mark.parametrize(("hidden", "low", "high"), [([], 15, 16), (["joints"], 0, 5)])
def test_camera_reach_is_solved_only_with_both_senses(hidden, low, high):
    run = learn("CameraReach-v0", critic_only=hidden, total_timesteps=60_000)
    assert low <= np.mean(result(run)["eval_returns"]) <= high
    assert rows(run)[0]["charts/episodic_return"] < 4
