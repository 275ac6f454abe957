"""What the LSTM adds to ppo_atari.py: remembering within an episode, and forgetting between two."""

import numpy as np
import pytest
import torch
from helpers import checkpoint, pixel_args, result

from algos import ppo_atari_lstm as lstm
from benchmark.probe_envs import Recall


def recall(script, gap, steps):
    settings = dict(env_id="benchmark.probe_envs:Recall-v0", num_envs=16, total_timesteps=steps, eval_episodes=200)
    return script.train(pixel_args(script, "", dict(images=True, discrete=True, gap=gap), **settings))


@pytest.mark.slow
def test_recalls_a_cue_that_has_left_the_screen():
    """The frames after the cue do not depend on it, so a policy without memory would score 0.5."""
    run, env = recall(lstm, gap=4, steps=12_000), Recall(images=True, discrete=True)
    assert np.mean(result(run)["eval_returns"]) == 1

    def show(*states, starts):
        frames = []
        for env.state in states:
            frames.append(env.observe())
        return policy(np.stack(frames), np.array(starts)).tolist()

    policy = lstm.load_policy(run)
    show("left", "right", "left", "right", starts=[True] * 4)
    for step in range(4):  # the last two rows begin another episode, and must forget their cues
        show(*["blank"] * 4, starts=[False, False, step == 0, step == 0])
    left, right, *forgetful = show(*["question"] * 4, starts=[False] * 4)
    assert (left, right) == (0, 1) and forgetful[0] == forgetful[1]


def test_a_loaded_policy_opens_every_episode_alike_and_asks_where_they_start():
    """The weights are set so that it plays 1 on an empty memory, and 0 afterwards."""
    run = lstm.train(pixel_args(lstm, "Screen-v0", total_timesteps=1, memory_size=1, eval_episodes=0))
    saved = checkpoint(run)
    for name, weight in saved["agent"].items():
        if name.startswith(("lstm", "actor")):
            weight.zero_()
    saved["agent"]["lstm.bias_ih"].fill_(20)  # the cell counts the steps, and the output is its tanh: 0.76, 0.96...
    saved["agent"]["actor.weight"][0, -1], saved["agent"]["actor.bias"][1] = 1, 0.85
    torch.save(saved, run / "checkpoint.pt")

    policy, frame = lstm.load_policy(run), np.zeros((42, 42), np.uint8)
    assert [policy(frame, episode_start=t == 0).item() for _ in range(2) for t in range(3)] == [1, 0, 0] * 2
    with pytest.raises(lstm.UsageError, match="Pass episode_start"):
        policy(frame)
    with pytest.raises(lstm.UsageError, match="from 1 rows to 2"):
        policy(np.stack([frame] * 2), [True, False])
    assert [policy(np.stack([frame] * 2), [True, start]).tolist() for start in (True, False)] == [[1, 1], [1, 0]]


def test_identical_episodes_get_identical_outputs_in_rollout_and_update(monkeypatch):
    """Episodes of 5 steps begin in the middle of sequences and run across rollouts. The weights are frozen."""
    acted, replayed, estimate = [], [], lstm.estimate

    def spy(agent, rollout, args):
        batch, explained = estimate(agent, rollout, args)
        acted.append(rollout.memories[1:, 0].clone())
        replayed.append(agent(batch.obs, batch.memories, batch.starts)[0].log_probs.detach().flatten(0, 1))
        return batch, explained

    monkeypatch.setattr(lstm, "estimate", spy)
    frozen = dict(learning_rate=0, norm_pixels=False, mixed_precision=False)
    lstm.train(pixel_args(lstm, "Screen-v0", num_envs=1, total_timesteps=80, **frozen))
    for outputs in (acted, replayed):
        episodes = torch.cat(outputs).unflatten(0, (16, 5))
        torch.testing.assert_close(episodes, episodes[:1].expand_as(episodes), atol=1e-5, rtol=0)
        assert not torch.allclose(episodes[0, 0], episodes[0, 1], atol=1e-4, rtol=0)


def test_a_gradient_reaches_back_to_an_episodes_start_and_no_further():
    args = pixel_args(lstm, "Screen-v0")
    agent, memory = lstm.Agent(args, lstm.read_spaces(args)), torch.ones(2, 2 * args.memory_size, requires_grad=True)
    starts = torch.tensor([[False, False, False], [False, True, False]])
    _, values, _ = agent(torch.zeros(2, 3, 42, 42, 1, dtype=torch.uint8), memory, starts)
    assert torch.autograd.grad(values[:, -1].sum(), memory)[0].any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_steps=100, sequence_length=16), "--sequence-length must be a divisor of --num-steps, 100"),
        (dict(num_envs=1, num_steps=32, sequence_length=16), "--num-minibatches must be at most .* 2"),
        (dict(sequence_length=0), "--sequence-length: .* greater than 0"),
    ],
)
def test_sequences_must_fit_the_batch(settings, message):
    with pytest.raises(lstm.UsageError, match=message):
        lstm.Args(**settings)
