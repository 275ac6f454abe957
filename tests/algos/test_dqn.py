"""DQN's loss, priorities, exploration, and the replay buffer that stores each frame once."""

import types
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import checkpoint, replay_args, result
from hypothesis import given, strategies as st

from algos import dqn_atari as dqn

CPU = torch.device("cpu")


@pytest.mark.parametrize(("double", "next_value"), [(True, 2), (False, 4)])
def test_loss_by_hand(double, next_value):
    """The learning network prefers action 1, which the target network values at 2, and its own favourite at 4."""
    obs, ones = torch.zeros(2, 1), torch.ones(2)
    batch = dqn.Transitions(obs, obs, torch.tensor([0, 1]), ones, torch.tensor([0.5, 0]), torch.tensor([1, 0.5]))
    agent, target = (lambda _, q=q: torch.tensor([q, q]) for q in ([0.0, 1.5], [4.0, 2.0]))
    loss, errors, _ = dqn.dqn_loss(agent, target, batch, dqn.Args(double=double))
    assert errors.tolist() == [-1 - next_value / 2, 0.5]
    assert loss.item() == ((0.5 + next_value / 2) + 0.5 * 0.125) / 2


@pytest.mark.parametrize(("dueling", "expected"), [(True, [6, 8]), (False, [-3, -1])])
def test_dueling_centres_the_advantages(dueling, expected):
    args = replay_args(dqn, "Screen-v0", dueling=dueling)
    agent = dqn.Agent(args, dqn.read_spaces(args))  # its encoder gives zeros until the pixels have statistics
    agent.advantages.bias.data = torch.tensor([-3.0, -1])
    if dueling:
        agent.value.bias.data += 7
    assert agent(torch.zeros(1, 42, 42, 1, dtype=torch.uint8)).tolist() == [expected]


def test_each_environment_explores_at_its_own_rate():
    """The best action is 0, and half of the random ones are 1."""
    epsilons = dqn.exploration_rates(dqn.Args(num_envs=8))
    assert epsilons == pytest.approx(0.4 ** np.arange(1, 9))
    np.random.seed(0)
    args = replay_args(dqn, "Screen-v0", dict(length=1), num_envs=2, n_step=1, norm_pixels=False)
    actions = play(args, 600, epsilons=np.array([0.8, 0.2]))[0].steps.get(np.arange(1200))["actions"]
    assert actions.reshape(-1, 2).mean(0) == pytest.approx([0.4, 0.1], abs=0.05)


@given(st.integers(1, 40_000), st.lists(st.tuples(st.floats(0, 1), st.floats(0.01, 10)), min_size=1, max_size=9))
def test_slots_are_drawn_in_proportion_to_their_priorities(size, entries):
    tree, restored, expected = dqn.Priorities(size), dqn.Priorities(size), np.zeros(size)
    for place, priority in entries:
        tree.set(np.array([slot := int(place * (size - 1))]), priority)
        expected[slot] = priority
    restored.load_state_dict(tree.state_dict())
    slots, priorities = restored.draw(1000)
    assert (priorities == expected[slots]).all() and priorities.min() > 0
    np.testing.assert_allclose(np.bincount(slots, minlength=size), 1000 * expected / expected.sum(), atol=2)


def test_priorities_are_positive_and_finite_whatever_the_errors():
    errors = torch.tensor([-3.999, 0, torch.nan, -torch.inf])
    assert dqn.priorities_from(errors, alpha=0.5) == pytest.approx(np.sqrt([4, 0.001, 1.001, 1.001]))


def play(args, steps, epsilons=1.0):
    """Play at random into a replay buffer. Also return every step as the environments gave it."""
    spaces, history = dqn.read_spaces(args), []
    replay, agent = dqn.FrameReplay(args, spaces, CPU), lambda frames: torch.zeros(len(frames), 1)
    run = types.SimpleNamespace(args=args, device=CPU, timer=lambda _: torch.no_grad())
    with closing(dqn.Envs(args, spaces, list(range(args.num_envs)))) as envs:
        step = envs.step

        def spy(actions):
            obs = envs.obs.copy()
            history.append((obs, *(outcome := step(actions))))
            return outcome

        envs.step = spy
        replay.see(spaces.to_frames(envs.obs), np.arange(args.num_envs))
        for _ in range(steps):
            dqn.play_step(agent, envs, run, replay, epsilons)
    return replay, history


def drawn(replay):
    _, batch = replay.draw(1, CPU)
    columns = batch.obs[:, 0, 0, 0], batch.next_obs[:, 0, 0, 0], batch.returns, batch.discounts
    return set(zip(*(column.tolist() for column in columns)))


@pytest.mark.parametrize(("ending", "cut"), [("terminated", 0), ("truncated", 1)])
def test_n_step_transitions_by_hand_in_a_ring_that_wraps(ending, cut):
    """Frames 0 to 5, and each step pays 1."""
    settings = dict(n_step=3, gamma=0.5, buffer_size=17, num_envs=3, norm_pixels=False)
    args = replay_args(dqn, "Screen-v0", dict(ending=ending), **settings)
    expected = {
        (0, 3, 1.75, 1 / 8),
        (1, 4, 1.75, 1 / 8),
        (2, 5, 1.75, cut / 8),
        (3, 5, 1.5, cut / 4),
        (4, 5, 1, cut / 2),
    }
    assert drawn(play(args, 43)[0]) == expected


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_steps_whose_frames_are_gone_are_never_drawn(mode):
    """Episodes of two and three steps take 1.4 frames a step, so the frames run out first."""
    settings = dict(n_step=1, gamma=0.5, buffer_size=200, batch_size=256, num_envs=2, norm_pixels=False)
    replay, _ = play(replay_args(dqn, "Screens-v0", dict(mode=mode), **settings), 300)
    assert drawn(replay) == {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5)}
    assert 0 < np.count_nonzero(replay.priorities.levels[0]) < 200


def test_steps_that_a_checkpoint_dropped_are_never_drawn():
    replay, _ = play(replay_args(dqn, "Screen-v0", n_step=1, num_envs=2, batch_size=100, norm_pixels=False), 4)
    replay.steps.load_state_dict({"first": 5, "count": 8})
    slots, _ = replay.draw(1, CPU)
    assert set(slots.tolist()) == {5, 6, 7}


def test_atari_stacks_come_back_exactly_from_frames_stored_once():
    """Across lost lives and time limits."""
    settings = dict(env_id="Breakout-v5", n_step=1, num_envs=2, batch_size=400, norm_pixels=False)
    args = replay_args(dqn, "", {"max_episode_steps": 90}, **settings)
    replay, history = play(args, 200)
    slots, batch = replay.draw(1, CPU)
    obs, next_obs, _, terminated, done, _ = (np.concatenate(column)[slots] for column in zip(*history))
    assert slots.tolist() == [*range(400)] and 0 < terminated.sum() < done.sum()
    assert np.array_equal(batch.obs.movedim(3, 1), obs) and np.array_equal(batch.next_obs.movedim(3, 1), next_obs)
    assert replay.frames.count <= 400 + 2 + done.sum()


def test_a_million_steps_at_full_size_fit_in_8_gb(monkeypatch):
    monkeypatch.setattr(dqn, "free_memory", lambda: 1e9)
    with pytest.raises(dqn.UsageError, match=r"needs 7\.5 GB of memory"):
        dqn.train(dqn.Args())


def test_weights_undo_the_priorities():
    replay, _ = play(replay_args(dqn, "Screen-v0", n_step=1, num_envs=2, batch_size=100, norm_pixels=False), 1)
    replay.priorities.set(np.arange(2), np.array([1.0, 4.0]))
    slots, batch = replay.draw(0.5, CPU)
    assert slots.tolist() == [0] * 20 + [1] * 80 and batch.weights.tolist() == [1] * 20 + [0.5] * 80


@pytest.mark.parametrize(("period", "copied"), [(4.0, True), (1000.0, False)])
def test_the_target_network_moves_only_when_its_period_is_up(period, copied):
    saved = checkpoint(dqn.train(replay_args(dqn, "Screen-v0", target_network_frequency=period, total_timesteps=64)))
    assert saved["target"]["obs_norm.count"] == 64 * copied
    assert saved["priorities"]["leaves"].unique().numel() > 3  # the errors have replaced the first priorities


@pytest.mark.slow
def test_learns_from_a_users_images():
    args = replay_args(
        dqn, "Dot-v0", dict(shape=[60, 80, 3]), total_timesteps=640, train_frequency=8.0, eval_episodes=20
    )
    assert result(dqn.train(args))["eval_returns"] == [10] * 20


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_pong():
    """Random play scores about -20. The learning rate stays up, as it does early in a longer run."""
    args = dqn.Args(preset="cpu", total_timesteps=300_000, anneal_lr=False, cuda=False, num_threads=1)
    assert np.mean(result(dqn.train(args))["eval_returns"]) > -15
