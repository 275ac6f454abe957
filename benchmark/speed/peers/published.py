"""The peers of a race: other libraries' PPO or SAC, on the settings that they publish for the task.

They take only the task, the seed and the threads from the script. They train for their own budgets, or for
`work.steps` if that is less. None has a schedule that depends on the budget.
"""

import importlib.resources
import json
import math
from typing import Any

import numpy as np

from benchmark.common.run_directories import EPISODES, RETURN
from benchmark.speed.peers.rl_games import make_agent
from benchmark.speed.peers.sb3_envs import sb3_pool
from benchmark.speed.peers.workload import Workload

# From hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo, at commit 208b6fd. Each task has one environment, with
# normalised observations and rewards. Ant has the library's defaults, and the others are tuned.
ZOO_TUNED = ["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Humanoid-v4"]
ZOO_SETTINGS: dict[str, list[float]] = {  # a column for each of ZOO_TUNED
    "n_steps": [512, 512, 512, 512],
    "batch_size": [64, 32, 32, 256],
    "n_epochs": [20, 5, 20, 5],
    "learning_rate": [2.0633e-05, 9.80828e-05, 5.05041e-05, 3.56987e-05],
    "gamma": [0.98, 0.999, 0.99, 0.95],
    "gae_lambda": [0.92, 0.99, 0.95, 0.9],
    "clip_range": [0.1, 0.2, 0.1, 0.3],
    "ent_coef": [0.000401762, 0.00229519, 0.000585045, 0.00238306],
    "vf_coef": [0.58096, 0.835671, 0.871923, 0.431892],
    "max_grad_norm": [0.8, 0.7, 1, 2],
}
ZOO_WIDE_NETWORK = ["HalfCheetah-v4", "Hopper-v4", "Humanoid-v4"]
TASKS = [*ZOO_TUNED, "Ant-v4"]  # rl_games ships a file for each of them too
ZOO_BUDGETS = dict.fromkeys(TASKS, 1_000_000) | {"Humanoid-v4": 10_000_000}


def log_episodes(work: Workload, envs: Any, method: str, num_envs: int) -> None:
    """From now on, log each episode as it ends. `envs.method` gives observations, raw rewards, ends and infos."""
    step = getattr(envs, method)
    returns = np.zeros(num_envs)
    global_step = 0

    def logged_step(*actions: Any) -> Any:
        nonlocal global_step, returns
        result = _, rewards, done, _ = step(*actions)
        global_step += num_envs
        returns += rewards
        if done.any():
            work.write_row(global_step, {EPISODES: int(done.sum()), RETURN: returns[done].mean()})
            returns[done] = 0
        return result

    setattr(envs, method, logged_step)
    (work.out_dir / "config.json").write_text(json.dumps({"args": {"num_envs": num_envs}}))
    work.start()


def rl_games_params(env_id: str) -> dict[str, Any]:
    import yaml

    name = env_id.removesuffix("-v4").lower()
    file = importlib.resources.files("rl_games") / "configs" / "mujoco" / f"{name}_envpool.yaml"
    return yaml.safe_load(file.read_text())["params"]


def rl_games_published(work: Workload, compiled: bool = False) -> None:
    params = rl_games_params(work.args.env_id)
    config = params["config"]
    batch_size = config["num_actors"] * config["horizon_length"]
    config["max_epochs"] = min(config["max_epochs"], math.ceil(work.steps / batch_size))
    agent = make_agent(work, params, compiled)
    log_episodes(work, agent.vec_env, "step", config["num_actors"])
    agent.train()


def zoo_settings(env_id: str) -> dict[str, Any]:
    """The arguments of Stable-Baselines3's PPO."""
    from torch import nn

    settings: dict[str, Any] = {}
    if env_id in ZOO_TUNED:
        settings = {name: values[ZOO_TUNED.index(env_id)] for name, values in ZOO_SETTINGS.items()}
    if env_id in ZOO_WIDE_NETWORK:
        settings["policy_kwargs"] = dict(net_arch=[256, 256], activation_fn=nn.ReLU, ortho_init=False, log_std_init=-2)
    return settings


def sb3_zoo(work: Workload, on_envpool: bool = False) -> None:
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    args = work.args
    torch.set_num_threads(work.threads)
    if on_envpool:
        envs = sb3_pool(work.make_pool(num_envs=1, num_threads=1, seed=args.seed))
    else:
        envs = make_vec_env(args.env_id, 1, env_kwargs=args.env_kwargs)
    if work.traits.off_policy:  # hyperparams/sac.yml, at commit 00128b5, changes one default on these tasks
        model: Any = SAC("MlpPolicy", envs, seed=args.seed, device=work.device, learning_starts=10_000)
    else:
        normalised = VecNormalize(envs)
        model = PPO("MlpPolicy", normalised, seed=args.seed, device="cpu", **zoo_settings(args.env_id))
        normalised.gamma = model.gamma  # as the zoo sets it
    log_episodes(work, envs, "step_wait", num_envs=1)
    model.learn(min(ZOO_BUDGETS[args.env_id], work.steps))
