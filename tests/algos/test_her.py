"""Hindsight relabelling, and the rewards that it computes."""

import functools
import itertools
import types
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import checkpoint, load_agent, replay_args, result, rows

from algos import sac_her as her
from benchmark.adapters.errors import UsageError
from benchmark.adapters.goals import GoalTask


def relabelled(episodes, capacity=100, **overrides):
    """Samples of episodes that each achieve start, start + 1, ..., start + 3, for a goal of -5."""
    args = replay_args(her, "Line-v0", batch_size=4000, **overrides)
    spaces, unfinished = her.read_spaces(args), [[]]
    replay = her.Replay(capacity, her.transition_columns(spaces) | {"steps_left": ((), np.int32)})
    for start in episodes:
        for x in range(start, start + 3):
            obs, next_obs = (np.array([[at, -5, at]], np.float32) for at in (x, x + 1))
            columns = dict(obs=obs, actions=[[1.0]], next_obs=next_obs, rewards=[-1.0], terminated=[False])
            her.store_episodes(replay, unfinished, columns, np.array([x == start + 2]), np.array([True]))
    np.random.seed(0)
    with closing(her.Envs(args, spaces, [0])) as envs:
        goals = her.Goals(spaces, her.find_task(args, envs.pool))
        batch = her.draw_in_hindsight(replay, goals, args, torch.device("cpu"))
    assert torch.equal(batch.obs[:, 1], batch.next_obs[:, 1])
    return batch, set(zip(batch.obs[:, 0].tolist(), batch.obs[:, 1].tolist(), batch.rewards.tolist()))


def test_goals_come_from_the_future_and_the_last_step_succeeds():
    batch, seen = relabelled([0])
    kept = {(0, -5, -1), (1, -5, -1), (2, -5, -1)}
    assert seen == kept | {(0, 1, 0), (0, 2, -1), (0, 3, -1), (1, 2, 0), (1, 3, -1), (2, 3, 0)}
    assert (batch.obs[:, 1] == -5).float().mean().item() == pytest.approx(0.2, abs=0.02)
    assert relabelled([0], n_sampled_goal=0)[1] == kept


def test_no_goal_comes_from_another_episode_when_the_ring_wraps():
    _, seen = relabelled(range(0, 100, 10), capacity=17)
    assert min(x for x, _, _ in seen) == 41
    assert all(goal == -5 or x < goal <= x // 10 * 10 + 3 for x, goal, _ in seen)


def test_an_environment_that_ends_at_its_goal_does_so_in_hindsight(monkeypatch):
    def reached(env, *goals):
        return env.compute_reward(*goals) == 0

    monkeypatch.setattr(toy_envs.Line, "compute_terminated", reached, raising=False)
    batch, _ = relabelled([0])
    assert torch.equal(batch.terminated, batch.rewards == 0)


def test_an_endless_episode_is_stored_in_pieces(monkeypatch):
    monkeypatch.setattr(her, "MAX_HINDSIGHT", 3)
    run = her.train(replay_args(her, "Line-v0", dict(length=-1), total_timesteps=64, eval_episodes=0))
    [piece] = (run / "replay" / "steps").iterdir()
    assert np.load(piece)["steps_left"].tolist() == [2, 1, 0] * 20


@pytest.mark.parametrize("env_id", ["FetchReach-v4", "FetchReachDense-v4", "HandReachDense-v3"])
def test_computed_rewards_are_envpools(env_id):
    args = replay_args(her, env_id=env_id)
    spaces, paid = her.read_spaces(args), []
    with closing(her.Envs(args, spaces, [1, 2])) as envs:
        goals = her.Goals(spaces, her.find_task(args, envs.pool))
        for _ in range(50):
            way = envs.obs[:, goals.desired] - envs.obs[:, goals.achieved]
            step = envs.step(np.pad(5 * way, ((0, 0), (0, spaces.action_size - way.shape[1]))).clip(-1, 1))
            steps = dict(achieved=step.next_obs[:, goals.achieved], terminated=step.terminated)
            rewards, terminated = goals.task.outcome(steps, step.next_obs[:, goals.desired])
            np.testing.assert_allclose(rewards, step.rewards, atol=1e-5)
            paid += step.rewards.tolist()
    assert min(paid) < max(paid) and step.done.all() and not terminated.any()


@pytest.mark.slow
def test_learns_a_gymnasium_goal_task_and_logs_its_success():
    settings = dict(total_timesteps=3000, train_frequency=3.0, q_lr=5e-3, policy_lr=3e-3, gamma=0.5, batch_size=64)
    run = her.train(replay_args(her, "Line-v0", eval_episodes=20, **settings))
    rates = [row["charts/success_rate"] for row in rows(run)]
    assert np.mean(rates[:3]) < 0.3 and np.mean(rates[-8:]) > 0.5 and np.mean(result(run)["eval_returns"]) > -1.5


@pytest.mark.parametrize(("bound", "script"), [(1, "sac_continuous"), (np.inf, "ppo_continuous")])
def test_a_task_without_goals_is_sent_to_a_script_that_takes_it(bound, script, monkeypatch):
    monkeypatch.setattr(toy_envs.Steps, "action_space", gym.spaces.Box(-bound, bound, (1,)))
    with pytest.raises(her.UsageError, match=rf"use {script}\.py"):
        her.train(replay_args(her))


@pytest.mark.parametrize("reward", [lambda *_: -1.0, lambda *inputs: inputs[3][0]["contact"]], ids=["scalar", "info"])
def test_a_reward_that_cannot_be_computed_again_is_refused(reward, monkeypatch):
    monkeypatch.setattr(toy_envs.Line, "compute_reward", reward)
    with pytest.raises(UsageError, match="takes batches and works with empty infos"):
        her.train(replay_args(her, "Line-v0"))


class Walk(gym.Env):
    """A walk in float64 near `home`, towards a goal. Only one may be open in a process."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        dict.fromkeys(toy_envs.Line.observation_space, gym.spaces.Box(-np.inf, np.inf, (1,), np.float64))
    )
    open_now = 0

    def __init__(self, home=0.0, away=None, zoom=1.0, toll=0.0, dense=False, ends=False, wall=np.inf):
        assert Walk.open_now == 0, "the licence is taken"
        Walk.open_now += 1
        self.home, self.away, self.zoom, self.toll, self.dense, self.ends = home, away, zoom, toll, dense, ends
        self.wall, self.is_open = wall, True

    def close(self):
        Walk.open_now -= self.is_open
        self.is_open = False

    def observe(self):
        position, goal = self.zoom * self.position, self.zoom * self.goal
        return dict(observation=position.copy(), achieved_goal=position, desired_goal=goal)

    def compute_reward(self, achieved, desired, info):
        if not self.is_open:
            raise RuntimeError("no simulator")
        distance = np.abs(achieved - desired)[..., 0]
        toll = info.get("toll", 0) if isinstance(info, dict) else 0
        return (-distance if self.dense else -1.0 * (distance > 0.3)) - toll

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.position = 0, np.array([self.home])
        self.goal = self.position + (self.away or self.np_random.uniform(0.5, 1))
        return self.observe(), {}

    def step(self, action):
        self.t, self.position = self.t + 1, self.position + action
        reward = float(self.compute_reward(self.position, self.goal, {"toll": self.toll * abs(action[0])}))
        crashed, arrived = bool(self.position[0] < -self.wall), bool(abs(self.position - self.goal)[0] <= 0.3)
        return self.observe(), reward - 5 * crashed, crashed or (self.ends and arrived), self.t == 4, {}


gym.register("HindsightWalk-v0", entry_point=Walk, disable_env_checker=True)


def walk(monkeypatch, task, **overrides):
    """Train briefly. Return the run, and all the transitions that it learned from."""
    batches, draw = [], her.draw_in_hindsight
    monkeypatch.setattr(her, "draw_in_hindsight", lambda *inputs: batches.append(draw(*inputs)) or batches[-1])
    settings = dict(env_id="HindsightWalk-v0", num_envs=1, total_timesteps=96, learning_starts=64)
    run = her.train(replay_args(her, "", task, **settings | overrides))
    return run, her.Transitions(*map(torch.cat, zip(*batches)))


@pytest.mark.parametrize("subprocess_envs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_instance_is_open_at_a_time(subprocess_envs, monkeypatch):
    run, _ = walk(monkeypatch, {}, subprocess_envs=subprocess_envs)
    assert len(result(run)["eval_returns"]) == 2 and Walk.open_now == 0


@pytest.mark.parametrize("task", [dict(zoom=0.05), dict(zoom=20.0), dict(toll=0.01)], ids=str)
def test_a_reward_that_real_steps_contradict_is_refused_unless_hindsight_is_off(task, monkeypatch):
    with pytest.raises(UsageError, match=r"a step paid .* compute_reward gives .*--n-sampled-goal 0"):
        walk(monkeypatch, task)
    assert result(walk(monkeypatch, task, n_sampled_goal=0)[0])["global_step"] == 96


def test_a_reward_that_ignores_the_given_goal_is_refused(monkeypatch):
    reward = Walk.compute_reward
    monkeypatch.setattr(Walk, "compute_reward", lambda env, achieved, _, info: reward(env, achieved, env.goal, info))
    with pytest.raises(UsageError, match="a step paid"):
        walk(monkeypatch, dict(dense=True))


def test_envpools_rewards_for_angles_are_not_guessed():
    args = replay_args(her, env_id="HandManipulateBlockRotateZ-v1")
    with pytest.raises(her.UsageError, match="gymnasium_robotics:HandManipulateBlockRotateZ-v1"):
        her.train(args)


@pytest.mark.parametrize("home", [0.0, 999.9, 1e9], ids=["no-shift", "only-the-goal", "both"])
def test_relabelling_is_right_for_goals_far_from_zero(home, monkeypatch):
    run, batch = walk(monkeypatch, dict(home=home, dense=True))
    position, goal, _ = (batch.next_obs.double() + torch.tensor(checkpoint(run)["spaces"]["obs_origin"], dtype=float)).T
    np.testing.assert_allclose(batch.rewards, -(position - goal).abs(), atol=2e-4)
    assert 0.3 < (batch.rewards.abs() < 2e-4).float().mean() < 0.55  # 0.8 * (1 + 1/2 + 1/3 + 1/4) / 4 = 0.42


def test_the_networks_see_relabelled_goals_when_the_real_one_is_fixed(monkeypatch):
    run, batch = walk(monkeypatch, dict(away=2.0))
    goals = load_agent(run, her).normalise(batch.obs)[:, 1]
    assert goals[batch.obs[:, 1] == 2].abs().max() == 0 and goals.square().mean().sqrt() == pytest.approx(0.9, abs=0.2)


@pytest.mark.parametrize(
    "reached",
    [lambda _, a, d, info: bool(np.linalg.norm(a - d) <= 0.3), lambda _, a, d, info: np.abs(a - d)[..., 0] <= 0.3],
    ids=["one-bool", "batch"],
)
def test_each_relabelled_step_has_its_own_termination(reached, monkeypatch):
    monkeypatch.setattr(Walk, "compute_terminated", reached, raising=False)
    _, batch = walk(monkeypatch, dict(ends=True))
    assert torch.equal(batch.terminated, batch.rewards == 0) and 0 < batch.terminated.float().mean() < 1
    with pytest.raises(UsageError, match="true of a step that went on"):
        walk(monkeypatch, dict(ends=False))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("ends", [False, True])
def test_real_steps_tell_whether_a_relabelled_success_ends_and_a_crash_keeps_its_penalty(dense, ends, monkeypatch):
    """As highway-env's parking-v0: no compute_terminated, and compute_reward knows nothing of the wall at -1."""
    _, batch = walk(monkeypatch, dict(dense=dense, ends=ends, wall=1), learning_starts=320, total_timesteps=384)
    position, goal, _ = batch.next_obs.T
    distance, crashed = (position - goal).abs(), position < -1
    assert crashed.any() and (distance[crashed] == 0).any()
    torch.testing.assert_close(batch.rewards, (-distance if dense else -1.0 * (distance > 0.3)) - 5 * crashed)
    clear = (distance - 0.3).abs() > 0.05 * dense  # real steps can show a threshold only so closely
    assert torch.equal(batch.terminated[clear], (crashed | (ends & (distance <= 0.3)))[clear])


def test_a_mismatch_that_shows_late_ends_the_hindsight_and_not_the_run(monkeypatch):
    step, count = Walk.step, itertools.count()

    def with_bonus(env, action):
        obs, reward, *rest = step(env, action)
        return obs, reward + 3 * (next(count) > 100), *rest

    monkeypatch.setattr(Walk, "step", with_bonus)
    with pytest.warns(UserWarning, match="without hindsight: a step paid"):
        run, batch = walk(monkeypatch, dict(away=2.0), total_timesteps=192)
    assert result(run)["global_step"] == 192 and set(batch.obs[-64:, 1].tolist()) == {2} != set(
        batch.obs[:32, 1].tolist()
    )


def task_with(compute_reward, compute_terminated=None):
    methods = types.SimpleNamespace(compute_reward=compute_reward, compute_terminated=compute_terminated)
    space = toy_envs.Line.observation_space
    return GoalTask(types.SimpleNamespace(find=functools.partial(getattr, methods), single_observation_space=space))


def steps_of(achieved, desired, shown, rewards, terminated):
    goals = dict(achieved=achieved, stored=achieved, desired=desired, shown=shown)
    steps = dict(ids=np.arange(len(rewards)), rewards=np.float32(rewards), terminated=np.array(terminated))
    return steps | {name: np.float32(x)[:, None] for name, x in goals.items()}


def test_an_end_that_has_nothing_to_do_with_the_goal_stays():
    """The steps are at the goal, fallen, and on the way."""
    task = task_with(lambda a, d, _: np.zeros(len(a)), lambda a, d, _: (a == d)[:, 0])
    steps = steps_of([1, 2, 3], [1, 1, 1], [1, 1, 1], [0, 0, 0], [True, True, False])
    assert task.outcome(steps, np.full((3, 1), 3))[1].tolist() == [False, True, True]


def test_rounding_at_a_threshold_and_a_goal_that_moves_on_are_no_mismatch():
    """Every step paid 0, where the function gives -1."""
    task = task_with(lambda a, d, _: -1.0 * (np.abs(a - d)[:, 0] > 0.1))
    steps = steps_of([0.8, 0.5, 0.7], [0.7, 3, 0.5], [0.7, 0.5, 0.5], [0, 0, 0], [False] * 3)
    assert task.outcome(steps, steps["desired"])[0].tolist() == [-1, -1, -1] and task.mismatches == {2}


def test_a_dict_of_continuous_actions_trains(monkeypatch):
    step = Walk.step
    monkeypatch.setattr(Walk, "action_space", gym.spaces.Dict(move=Walk.action_space))
    monkeypatch.setattr(Walk, "step", lambda env, action: step(env, action["move"]))
    run, _ = walk(monkeypatch, {})
    assert her.load_policy(run)(dict.fromkeys(Walk.observation_space, np.zeros(1))) in Walk.action_space


@pytest.mark.learning
@pytest.mark.long
def test_defaults_learn_fetch_reach():
    run = her.train(her.Args(total_timesteps=20_000, cuda=False, num_threads=1))
    assert result(run)["train_success_rate"] >= 0.9
