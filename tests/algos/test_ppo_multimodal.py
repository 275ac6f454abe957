"""PPO for any spaces: which encoder an entry gets, each kind of action, the memory, and tasks that need them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from export_envs import SPACES
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import load_agent, result, rows, toy_args, unfinished

from algos import ppo_multimodal as ppo
from benchmark import example_envs

EXAMPLES = "benchmark.example_envs"


def make_args(name="Steps-v0", env_kwargs=None, **overrides):
    return toy_args(name, env_kwargs, ppo, **dict(hidden_size=32) | overrides)


def sampled(kind, **overrides):
    return make_args(env_kwargs={"kind": kind}, env_id="export_envs:Sampled-v0", **overrides)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(0, 255, (96, 96, 3), np.uint8), ("image", (48, 48, 3), "uint8")),
        (Box(0, 255, (3, 120, 160), np.uint8), ("image", (30, 40, 3), "uint8")),
        (Box(0, 255, (4, 40, 40, 3), np.uint8), ("image", (40, 40, 12), "uint8")),
        (Box(0, 9, (64, 64)), ("image", (32, 32, 1), "float32")),
        (Box(0, 9000, (32, 32, 1), np.uint16), ("image", (32, 32, 1), "float32")),
        (Box(0, 1, (19, 19, 17)), ("board", (19, 19, 17), "float32")),
        (MultiBinary([6, 7]), ("board", (6, 7, 1), "float32")),
        (Box(0, 9, (4, 360)), ("vector", (1440,), "float32")),
        (Box(0, 255, (128,), np.uint8), ("vector", (128,), "float32")),
        (MultiDiscrete([2, 3]), ("vector", (5,), "float32")),
        (Discrete(4), ("vector", (4,), "float32")),
    ],
)
def test_each_kind_of_entry_is_recognised(space, expected):
    entry = ppo.describe_entry(space, (), frame_size=48)
    assert (entry.kind, entry.shape, entry.dtype) == expected


def test_the_start_up_lines_name_the_encoders_and_images_stay_uint8(monkeypatch, capsys):
    stored, estimate = [], ppo.estimate
    monkeypatch.setattr(ppo, "estimate", lambda *inputs: stored.append(inputs[1].obs) or estimate(*inputs))
    ppo.train(sampled("senses", total_timesteps=64, critic_only=["board"]))
    output = capsys.readouterr().out
    assert '"cameras.left": "image of 30 x 25 x 3 uint8: convolutions"' in output
    assert '"joints": "vector of 3 float32: standardised"' in output
    assert 'actor sees ["cameras.depth", "cameras.left", "gear", "joints"]' in output
    assert [x.dtype == torch.uint8 for x in stored[0]] == [False, True, False, False, False]


@pytest.mark.parametrize("shape", [(3, 4), (19, 19), (20, 21), (22, 47), (48, 48), (50, 64), (84, 84), (97, 130)])
def test_every_pixel_reaches_the_features(shape):
    torch.manual_seed(0)
    encoder = ppo.GridEncoder(ppo.describe_entry(Box(0, 1, (*shape, 1)), (), frame_size=200), 16, torch.float32)
    grids = torch.randn(8, *shape, 1, requires_grad=True)
    encoder(grids).square().sum().backward()
    assert (grids.grad.abs().sum(0) > 0).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_channels_first_and_last_give_the_same_input(dtype, monkeypatch):
    images = np.zeros((1, 96, 64, 3), dtype)
    images[:, :48, :, 0], images[:, :, 32:, 2] = 200, 100
    for raw in (images, images.transpose(0, 3, 1, 2)):
        monkeypatch.setitem(SPACES, "image", (Box(0, 255, raw.shape[1:], dtype), Discrete(2)))
        [grid] = ppo.read_entry(raw, ppo.read_spaces(sampled("image")), 0)
        assert grid[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == [[200, 0, 0], [200, 0, 100], [0, 0, 0], [0, 0, 100]]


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


@pytest.mark.parametrize(("ending", "expected"), [("terminated", [6, 11, 1, 6]), ("truncated", [6, 11, 16, 6])])
def test_targets_by_hand(ending, expected):
    """Step t is worth 10 t and pays 1, and gamma is 0.5. An episode has three steps, and the unroll four."""
    args = make_args("Steps-v0", dict(length=3, ending=ending), num_envs=1, num_steps=4, gamma=0.5, gae_lambda=0)
    spaces = ppo.read_spaces(args)
    agent = ppo.Agent(args, spaces)
    agent.value_norm.var.fill_(1)

    def act(obs, noise, memory, starts):
        return ppo.Decision(noise, torch.zeros(1), 10 * obs[0][:, 0], memory)

    with ppo.Envs(args, spaces, [0]) as envs:
        rollout = ppo.Collector(act, envs, ppo.Run(args, spaces, torch.device("cpu"), {})).collect(4)
    _, batch = ppo.estimate(agent, rollout, args)
    assert agent.value_norm.inverse(batch.returns).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_filler_steps_are_neither_trained_on_nor_counted():
    run = ppo.train(make_args("Vector-v0", num_envs=2, gamma=0.5, total_timesteps=1500, learning_rate=1e-2))
    assert values(run, 2) == pytest.approx([1], abs=0.05)
    assert load_agent(run, ppo).encoders[0].obs_norm.count == result(run)["global_step"]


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
        policy(np.ones((3, 1)))


@pytest.mark.parametrize(
    ("observations", "flags", "message"),
    [
        (Dict(action_mask=MultiBinary(3)), {}, r"an entry per choice, as MultiBinary\(2\) has"),
        (Dict(action_mask=MultiBinary(2), x=Discrete(2)), dict(critic_only=["action_mask"]), "the actor needs the"),
        (Dict(mission=gym.spaces.Text(5)), {}, "no script takes those. In a wrapper, drop any text"),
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
@pytest.mark.parametrize(("memory_size", "low", "high"), [(32, 0.95, 1), (0, 0, 0.5)])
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
