"""What benchmark.speed compares a script with. Each peer runs in a process of its own and logs as a script does.

    python -m benchmark.peers NAME RUN_DIR STEPS OUT_DIR

RUN_DIR is a run of the script, which supplies the environment, hyperparameters, networks and thread count.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmark.scripts import load_script


class Race:
    """The settings to match, and a metrics.jsonl to write."""

    def __init__(self, run_dir: Path, steps: int, out_dir: Path) -> None:
        config = json.loads((run_dir / "config.json").read_text())
        self.run_dir, self.steps, self.out_dir = run_dir, steps, out_dir
        self.args, self.threads = SimpleNamespace(**config["args"]), config["threads"]
        self.atari_protocol = config.get("atari_protocol")
        if "min_batch_size" in config["args"]:  # GA3C's batches do not depend on its unrolls
            self.args.num_steps = -(-self.args.min_batch_size // self.args.num_envs)
        self.batch_size = self.args.num_envs * self.args.num_steps
        self.seconds = {"simulator": 0.0, "rollout": 0.0, "update": 0.0}
        self.started_at = time.perf_counter()

    def time_calls(self, owner: Any, method: str, part: str, then: Callable[[], None] = lambda: None) -> None:
        function = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += time.perf_counter() - start
            then()
            return result

        setattr(owner, method, timed)

    def start(self) -> None:
        self.started_at = time.perf_counter()

    def log(self, step: int) -> None:
        row = {"global_step": step, "wall_time": time.perf_counter() - self.started_at}
        row |= {f"time/{part}": self.seconds[part] for part in ("simulator", "update")}
        row["time/inference"] = max(0, self.seconds["rollout"] - self.seconds["simulator"])
        with (self.out_dir / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(row) + "\n")

    def make_pool(self) -> Any:
        import envpool

        task = self.atari_protocol or {"task_id": self.args.env_id, **self.args.env_kwargs}
        return envpool.make_gymnasium(num_envs=self.args.num_envs, num_threads=self.threads, **task)

    @functools.cached_property
    def agent(self) -> Any:
        """The script's own networks, newly initialised."""
        script = load_script(self.run_dir / "script.py")
        args = script.Args(**vars(self.args))
        return script.Agent(args, script.read_spaces(args))

    def hidden_layers(self) -> tuple[Any, Any]:
        return self.agent.actor[:-1], self.agent.critic[:-1]


def bare_envpool(race: Race) -> None:
    pool = race.make_pool()
    space, shape = pool.action_space, (race.args.num_steps, race.args.num_envs, *pool.action_space.shape)
    random = np.random.default_rng(0)
    if hasattr(space, "n"):
        actions = random.integers(space.n, size=shape)
    else:
        actions = random.normal(0, 0.5, shape).clip(space.low, space.high)
    pool.reset()
    race.time_calls(pool, "step", "simulator")
    race.start()
    for step in range(0, race.steps, race.batch_size):
        for action in actions:
            pool.step(action)
        race.log(step + race.batch_size)


def sb3_pool(race: Race) -> Any:
    """envpool as one of Stable-Baselines3's vector environments."""
    from stable_baselines3.common.vec_env import VecEnv

    pool = race.make_pool()

    class Pool(VecEnv):
        def reset(self) -> Any:
            return pool.reset()[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, rewards, terminated, truncated, _ = pool.step(self.actions)
            infos: list[dict[str, Any]] = [{} for _ in rewards]
            if len(ids := np.flatnonzero(terminated | truncated)):
                for i in ids:
                    infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": truncated[i]}
                obs[ids] = pool.step(self.actions[ids], ids)[0]
            return obs, rewards, terminated | truncated, infos

        def get_attr(self, *_: Any, **__: Any) -> list[Any]:
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr  # type: ignore[assignment]

    return Pool(race.args.num_envs, pool.observation_space, pool.action_space)


def sb3_games(race: Race, count: int) -> Any:
    """Atari as Stable-Baselines3's manual sets it up, on ale-py, with the script's protocol."""
    import ale_py  # noqa: F401 - registers the games
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    protocol = race.atari_protocol
    names = dict(
        screen_size="img_height",
        frame_skip="frame_skip",
        noop_max="noop_max",
        terminal_on_life_loss="episodic_life",
        clip_reward="reward_clip",
        action_repeat_probability="repeat_action_probability",
    )
    settings = {theirs: protocol[ours] for theirs, ours in names.items()}
    games = make_atari_env(protocol["task_id"].replace("-v5", "NoFrameskip-v4"), count, wrapper_kwargs=settings)
    return VecFrameStack(games, protocol["stack_num"])


def sb3_pixel_policy(race: Race) -> dict[str, Any]:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, race.agent.actor.in_features)
            self.layers = race.agent.encoder

        def forward(self, frames: Any) -> Any:
            return self.layers(frames)

    return dict(policy="CnnPolicy", policy_kwargs={"features_extractor_class": Encoder, "net_arch": []})


def sb3_vector_policy(race: Race) -> dict[str, Any]:
    from stable_baselines3.common.policies import ActorCriticPolicy

    class Policy(ActorCriticPolicy):
        def _build_mlp_extractor(self) -> None:
            super()._build_mlp_extractor()
            self.mlp_extractor.policy_net, self.mlp_extractor.value_net = race.hidden_layers()

    noise = {"log_std_init": race.agent.log_std[0].item()} if hasattr(race.agent, "log_std") else {}
    return dict(policy=Policy, policy_kwargs={"net_arch": [race.args.hidden_size] * 2} | noise)


def sb3(race: Race, matched: bool = True, on_envpool: bool = False) -> None:
    """Its PPO for a script that has epochs, and its A2C for one that uses each batch once."""
    import torch
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    args, pixels = race.args, bool(race.atari_protocol)
    torch.set_num_threads(race.threads)
    count = args.num_envs if matched else 1
    if on_envpool:
        envs = sb3_pool(race)
    else:
        envs = sb3_games(race, count) if pixels else make_vec_env(args.env_id, count, env_kwargs=args.env_kwargs)
    race.time_calls(envs, "step_wait", "simulator")
    algorithm: Any = A2C
    own: dict[str, Any] = dict(use_rms_prop=False, normalize_advantage=getattr(args, "norm_adv", False))
    if hasattr(args, "update_epochs"):
        algorithm, minibatch = PPO, race.batch_size // args.num_minibatches
        own = dict(batch_size=minibatch, n_epochs=args.update_epochs, clip_range=args.clip_coef)
    if matched:
        model = algorithm(
            env=envs if pixels else VecNormalize(envs, gamma=args.gamma),
            learning_rate=lambda remaining: args.learning_rate * (max(0, remaining) if args.anneal_lr else 1),
            n_steps=args.num_steps,
            gae_lambda=getattr(args, "gae_lambda", 1.0),
            vf_coef=getattr(args, "vf_coef", 0.5),
            device="cuda" if args.cuda and torch.cuda.is_available() else "cpu",
            **{name: getattr(args, name) for name in ("gamma", "ent_coef", "max_grad_norm")},
            **own,
            **(sb3_pixel_policy if pixels else sb3_vector_policy)(race),
        )
    else:
        model = algorithm("CnnPolicy" if pixels else "MlpPolicy", envs, device="auto" if args.cuda else "cpu")
    race.time_calls(model, "collect_rollouts", "rollout")
    race.time_calls(model, "train", "update", then=lambda: race.log(model.num_timesteps))
    race.start()
    model.learn(race.steps)


def rl_games(race: Race, compiled: bool = False) -> None:
    import torch
    from rl_games.algos_torch.model_builder import register_network
    from rl_games.algos_torch.network_builder import A2CBuilder
    from rl_games.torch_runner import Runner

    class Builder(A2CBuilder):
        def build(self, name: str, **kwargs: Any) -> Any:
            network = super().build(name, **kwargs)
            network.actor_mlp, network.critic_mlp = race.hidden_layers()
            return network

    args = race.args
    register_network("matched", Builder)
    sigma = {"name": "const_initializer", "val": race.agent.log_std[0].item()}
    head = dict(mu_activation="None", sigma_activation="None", mu_init={"name": "default"}, sigma_init=sigma)
    mlp = dict(units=[args.hidden_size] * 2, activation="tanh", initializer={"name": "default"})
    config = dict(
        name="speed",
        train_dir=str(race.out_dir),
        env_name="envpool",
        env_config=dict(env_name=args.env_id, env_type="gymnasium", num_threads=race.threads, **args.env_kwargs),
        device="cuda:0" if args.cuda and torch.cuda.is_available() else "cpu",
        torch_compile=compiled,
        mixed_precision=False,
        print_stats=False,
        save_best_after=10**9,
        max_epochs=-(-race.steps // race.batch_size),
        num_actors=args.num_envs,
        horizon_length=args.num_steps,
        minibatch_size=race.batch_size // args.num_minibatches,
        mini_epochs=args.update_epochs,
        learning_rate=args.learning_rate,
        lr_schedule="linear" if args.anneal_lr else None,
        gamma=args.gamma,
        tau=args.gae_lambda,
        e_clip=args.clip_coef,
        clip_value=args.clip_vloss,
        entropy_coef=args.ent_coef,
        critic_coef=2 * args.vf_coef,
        bounds_loss_coef=args.bound_coef,
        grad_norm=args.max_grad_norm,
        truncate_grads=True,
        normalize_advantage=args.norm_adv,
        normalize_input=True,
        normalize_value=True,
        value_bootstrap=True,
        reward_shaper={"scale_value": 1},
    )
    network = dict(name="matched", separate=True, space={"continuous": head | {"fixed_sigma": True}}, mlp=mlp)
    params = dict(algo={"name": "a2c_continuous"}, model={"name": "continuous_a2c_logstd"}, network=network)
    runner = Runner()
    runner.load({"params": params | dict(seed=args.seed, torch_threads=race.threads, config=config)})
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    if compiled:
        agent.model = torch.compile(agent.model)  # as its runner does by default
    race.time_calls(agent.vec_env, "step", "simulator")
    race.time_calls(agent, "play_steps", "rollout")
    race.time_calls(agent, "train_actor_critic", "update")
    race.time_calls(agent, "prepare_dataset", "update")
    agent.algo_observer.after_print_stats = lambda *_: race.log(agent.frame)
    race.start()
    agent.train()


PEERS: dict[str, Callable[[Race], None]] = {
    "envpool": bare_envpool,
    "rl_games": rl_games,
    "rl_games-compile": lambda race: rl_games(race, compiled=True),
    "sb3": sb3,
    "sb3-envpool": lambda race: sb3(race, on_envpool=True),
    "sb3-defaults": lambda race: sb3(race, matched=False),
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](Race(Path(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])))
