"""A script's environments, in the form that Stable-Baselines3 takes."""

from typing import Any

import numpy as np
import optree

from benchmark.speed.peers.workload import Workload


def sb3_pool(pool: Any) -> Any:
    """envpool as one of Stable-Baselines3's vector environments."""
    from stable_baselines3.common.vec_env import VecEnv

    class Pool(VecEnv):
        def reset(self) -> Any:
            obs, _ = pool.reset()
            return obs

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, rewards, terminated, truncated, _ = pool.step(self.actions)
            done = terminated | truncated
            infos: list[dict[str, Any]] = [{} for _ in rewards]
            ids = np.flatnonzero(done)
            if len(ids):
                for i in ids:
                    last_obs = optree.tree_map(lambda rows, i=i: rows[i].copy(), obs)
                    infos[i] = {"terminal_observation": last_obs, "TimeLimit.truncated": truncated[i]}
                first_obs, *_ = pool.step(self.actions[ids], ids)  # envpool resets in the step after the last
                for rows, first_rows in zip(optree.tree_leaves(obs), optree.tree_leaves(first_obs)):
                    rows[ids] = first_rows
            return obs, rewards, done, infos

        def get_attr(self, *_: Any, **__: Any) -> list[Any]:
            return [None] * self.num_envs

        def env_method(self, method_name: str, *arguments: Any, **_: Any) -> list[Any]:
            """compute_reward, the only one that is ever asked for."""
            achieved, desired, _infos = arguments
            distances = np.linalg.norm(achieved - desired, axis=-1)
            return [-1.0 * (distances > pool.config["distance_threshold"])]

        close = set_attr = env_is_wrapped = get_attr  # type: ignore[assignment]  # required, but with nothing to do

    return Pool(pool.config["num_envs"], pool.observation_space, pool.action_space)


def sb3_entries(work: Workload, envs: Any) -> Any:
    """Observations as a Dict of the entries that ppo_multimodal.py's network takes, shrunk alike, channels first."""
    import gymnasium as gym
    from stable_baselines3.common.vec_env import VecEnvWrapper

    def convert(obs: Any) -> dict[str, np.ndarray]:
        records = work.spaces.read(obs)  # a field for each entry
        return {name: np.moveaxis(records[name], -1, 1) for name in records.dtype.names}

    class Entries(VecEnvWrapper):
        def reset(self) -> Any:
            return convert(self.venv.reset())

        def step_wait(self) -> Any:
            obs, rewards, done, infos = self.venv.step_wait()
            for i in np.flatnonzero(done):
                last = convert(infos[i]["terminal_observation"])
                infos[i]["terminal_observation"] = {name: batch[0] for name, batch in last.items()}
            return convert(obs), rewards, done, infos

    boxes: dict[str, Any] = {}
    for name, (kind, _) in work.spaces.record.fields.items():
        low, high = (0, 255) if kind.base == np.uint8 else (-np.inf, np.inf)
        boxes[name] = gym.spaces.Box(low, high, (kind.shape[-1], *kind.shape[:-1]), kind.base.type)
    return Entries(envs, observation_space=gym.spaces.Dict(boxes))


def sb3_games(work: Workload, count: int) -> Any:
    """Atari as Stable-Baselines3's manual sets it up, on ale-py, with the script's protocol."""
    import ale_py  # noqa: F401 - registers the games
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    protocol = work.atari_protocol
    settings = dict(
        screen_size=protocol["img_height"],
        frame_skip=protocol["frame_skip"],
        noop_max=protocol["noop_max"],
        terminal_on_life_loss=protocol["episodic_life"],
        clip_reward=protocol["reward_clip"],
        action_repeat_probability=protocol["repeat_action_probability"],
    )
    games = make_atari_env(protocol["task_id"].replace("-v5", "NoFrameskip-v4"), count, wrapper_kwargs=settings)
    return VecFrameStack(games, protocol["stack_num"])
