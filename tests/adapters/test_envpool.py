"""The facts about envpool that the scripts rely on, and a task from each of its families."""

import importlib
import re
from contextlib import closing

import envpool
import numpy as np
import pytest
from envpool.registration import registry
from helpers import result, rows
from variants import each, tiny_args

from algos import ppo_continuous as ppo, ppo_discrete


def open_envs(env_id, script=ppo, n=1, **kwargs):
    args = tiny_args(script, env_id=env_id, env_kwargs=kwargs)
    return closing(script.Envs(args, script.read_spaces(args), list(range(n))))


def assert_equal_to_plain_envpool(envs, task, action):
    actions = np.full((3, *envs.pool.single_action_space.shape), action)
    ours = [(envs.obs, envs.step(actions)) for _ in range(60)]
    assert all(step.real.all() for _, step in ours) and sum(step.done.sum() for _, step in ours) >= 6
    for i in range(3):
        plain = envpool.make_gymnasium(env_seed=[i], **task)
        obs = plain.reset()[0]
        for our_obs, step in ours:
            next_obs, reward, terminated, truncated, _ = plain.step(actions[:1])
            assert np.array_equal(our_obs[i], envs.spaces.read(obs)[0])
            assert np.array_equal(step.next_obs[i], envs.spaces.read(next_obs)[0])
            assert (step.rewards[i], step.terminated[i], step.done[i]) == (reward, terminated, terminated | truncated)
            obs = plain.step(actions[:1])[0] if terminated | truncated else next_obs


@pytest.mark.parametrize("env_id", ["Hopper-v4", "CheetahRun-v1"])
def test_transitions_equal_plain_autoreset_without_its_filler(env_id):
    with open_envs(env_id, n=3, max_episode_steps=25) as envs:
        assert_equal_to_plain_envpool(envs, ppo.envpool_task(envs.args), 0.3)


@each(slow=["ppo_atari"])
def test_frames_equal_plain_autoreset_without_its_filler(script):
    with open_envs("Pong-v5", script, n=3, max_episode_steps=25) as envs:
        assert_equal_to_plain_envpool(envs, script.envpool_task(envs.args), 2)


def test_env_kwargs_reach_envpool_and_evaluation():
    free = dict(terminate_when_unhealthy=False, max_episode_steps=30, forward_reward_weight=0.0, ctrl_cost_weight=0.0)
    run = ppo.train(tiny_args(ppo, env_id="Hopper-v4", env_kwargs=free, total_timesteps=64))
    assert ppo.evaluate(run, episodes=1, env_kwargs=dict(max_episode_steps=9, healthy_reward=2.0)) == [18]
    with pytest.raises(ValueError, match="same spaces"):
        ppo.evaluate(run, env_kwargs=dict(exclude_current_positions_from_observation=False))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "limit"), [("LaneKeeping-v0", {}, 200), ("Parking-v0", {"max_episode_steps": 3}, 3)]
)
def test_a_time_limit_that_the_task_ignores_is_enforced(env_id, kwargs, limit):
    with open_envs(env_id, **kwargs) as envs:
        steps = [envs.step(np.zeros((1, envs.spaces.action_size), np.float32)) for _ in range(2 * limit)]
    assert [t + 1 for t, step in enumerate(steps) if step.done] == [limit, 2 * limit]
    assert not any(step.terminated for step in steps) and envs.tally["episodes"] == 2


def test_envpools_humanoid_v4_has_no_contact_forces():
    """The manual says so, since Gymnasium's has them."""
    largest = {}
    for env_id in ("Humanoid-v4", "gymnasium:Humanoid-v4"):
        with open_envs(env_id) as envs:
            largest[env_id] = max(abs(envs.step(np.zeros((1, 17))).next_obs[0, -84:]).max() for _ in range(30))
    assert largest["Humanoid-v4"] == 0 and largest["gymnasium:Humanoid-v4"] > 10


def test_metaworld_shows_its_goal_and_counts_a_success_at_any_step():
    with open_envs("MetaWorld/Reach-v3", partially_observable=True) as envs:
        assert not envs.obs[0, -3:].any()
    with open_envs("MetaWorld/Reach-v3", max_episode_steps=100) as envs:
        successes = []
        for t in range(100):  # to the goal, and then away from it
            move = 10 * (envs.obs[:, -3:] - envs.obs[:, :3]) if t < 70 else -np.ones((1, 3))
            envs.step(np.hstack([move, [[0]]]).clip(-1, 1).astype(np.float32))
            successes.append(envs.info["success"][0])
    assert any(successes) and not successes[-1] and envs.tally["success_rate"] == 1


@pytest.mark.slow
def test_myosuites_success_is_solved():
    """The extensors keep the elbow straight, and the flexors swing it to its target in five steps."""
    with open_envs("myoElbowPose1D6MRandom-v0", max_episode_steps=5) as envs:
        ends = []
        for muscles in ([1, 1, 1, -1, -1, -1], [-1, -1, -1, 1, 1, 1]):
            for _ in range(5):
                envs.step(np.float32([muscles]))
            ends.append((envs.ended[0]["success_rate"], envs.info["solved"][0]))
    assert ends == [(0, 0), (1, 1)]


def test_play2048_is_masked_by_its_legal_actions():
    with open_envs("Play2048-v1", ppo_discrete, n=8) as envs:
        forbidden = 0
        for _ in range(300):
            masks = envs.obs[:, envs.spaces.mask_columns]
            step = envs.step(masks.argmax(1).astype(np.int32))
            assert np.array_equal(step.next_obs[:, envs.spaces.mask_columns], envs.info["legal_action_mask"])
            forbidden += (masks == 0).sum()
    assert forbidden > 100 and envs.tally["episodic_length"] / envs.tally["episodes"] > 50  # an illegal move ends it


# By family: a task, and the script that trains it or the words with which it is refused
FAMILIES = {
    "atari": [("Pong-v5", "ppo_atari")],
    "box2d": [
        ("LunarLander-v3", "ppo_discrete"),
        ("BipedalWalker-v3", "ppo_continuous"),
        ("CarRacing-v3", "ppo_multimodal"),
    ],
    "classic_control": [("Acrobot-v1", "ppo_discrete")],
    "gfootball": [("gfootball/academy_empty_goal_close-v1", "ppo_atari")],
    "highway": [
        ("Highway-v0", "ppo_discrete"),
        ("Parking-v0", "ppo_continuous"),
        ("IntersectionMultiAgent-v0", "several players"),
    ],
    "jumanji": [
        ("Knapsack-v1", "ppo_discrete"),
        ("Tetris-v0", "ppo_discrete"),
        ("Sudoku-v0", "cannot start.*database"),
    ],
    "minigrid": [("MiniGrid-Empty-5x5-v0", "ppo_discrete")],
    "mujoco.dmc": [("CheetahRun-v1", "ppo_continuous")],
    "mujoco.gym": [("Ant-v5", "ppo_continuous")],
    "mujoco.metaworld": [("MetaWorld/Reach-v3", "ppo_continuous")],
    "mujoco.myosuite": [("myoElbowPose1D6MRandom-v0", "ppo_continuous")],
    "mujoco.playground": [("Go1JoystickFlatTerrain-v1", "ppo_continuous")],
    "mujoco.robotics": [("FetchReach-v4", "ppo_continuous")],
    "pgx": [("Play2048-v1", "ppo_discrete"), ("TicTacToe-v1", "several players")],
    "procgen": [("BigfishEasy-v0", "ppo_atari|cannot start.*Qt 5")],
    "toy_text": [("Taxi-v3", "ppo_discrete")],
    "vizdoom": [("D1Basic-v1", "ppo_atari")],
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "env_id", "expected"), [(name, *x) for name in FAMILIES for x in FAMILIES[name]])
def test_each_family_trains_with_the_script_that_is_named_or_is_refused_at_the_start(family, env_id, expected):
    if env_id not in registry.specs:
        pytest.skip("this release of envpool lacks the task")
    kwargs = {"vizdoom": dict(use_combined_action=True), "atari": dict(max_episode_steps=8)}.get(family, {})
    flags = dict(env_id=env_id, env_kwargs=kwargs, num_envs=2, total_timesteps=32, eval_episodes=0)
    try:
        ppo.read_spaces(tiny_args(ppo, **flags))
        name = "ppo_continuous"
    except ValueError as error:
        if not (referral := re.search(r"(\w+)\.py", str(error))):
            assert re.search(expected, str(error))
            return
        name = referral[1]
    script = importlib.import_module(f"algos.{name}")
    (row,) = rows(run := script.train(tiny_args(script, **flags)))
    assert name in expected or env_id == "Sudoku-v0"  # whose puzzles another release of envpool may have
    assert result(run)["global_step"] == 32 and np.isfinite(row["losses/value_loss"])
