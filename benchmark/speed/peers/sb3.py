"""Stable-Baselines3, set up to do the same work as a script."""

import copy
from typing import Any

from benchmark.speed.peers.sb3_envs import sb3_entries, sb3_games, sb3_pool
from benchmark.speed.peers.workload import Workload


def encoder_policy(work: Workload) -> dict[str, Any]:
    """For a script whose outputs are linear in the features of one encoder."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            head = work.agent.advantages if work.traits.peer == "dqn" else work.agent.actor
            super().__init__(space, features_dim=head.in_features)
            self.layers = copy.deepcopy(work.agent.encoder)  # a target network needs its own

        def forward(self, frames: Any) -> Any:
            return self.layers(frames)

    policy = "CnnPolicy" if work.atari_protocol else "MlpPolicy"
    return dict(policy=policy, policy_kwargs={"features_extractor_class": Encoder, "net_arch": []})


def vector_policy(work: Workload) -> dict[str, Any]:
    from stable_baselines3.common.policies import ActorCriticPolicy

    class Policy(ActorCriticPolicy):
        def _build_mlp_extractor(self) -> None:
            super()._build_mlp_extractor()
            self.mlp_extractor.policy_net, self.mlp_extractor.value_net = work.hidden_layers()

    head = getattr(work.agent, "head", work.agent)
    noise = {"log_std_init": head.log_std[0].item()} if hasattr(head, "log_std") else {}
    actor_width, critic_width = work.head_widths()
    return dict(policy=Policy, policy_kwargs={"net_arch": {"pi": [actor_width], "vf": [critic_width]}} | noise)


def multi_input_policy(work: Workload) -> dict[str, Any]:
    """Its MultiInputPolicy with the script's convolutions. It divides pixels by 255, and puts their channels first."""
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoders(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, features_dim=sum(encoder.size for encoder in work.agent.encoders))
            layers = [getattr(encoder, "layers", torch.nn.Identity()) for encoder in work.agent.encoders]
            self.layers = torch.nn.ModuleList(layers)

        def forward(self, obs: dict[str, Any]) -> Any:
            return torch.cat([layers(obs[name]) for name, layers in zip(work.spaces.record.names, self.layers)], dim=1)

    settings = vector_policy(work)
    settings["policy_kwargs"]["features_extractor_class"] = Encoders
    return settings


def off_policy(work: Workload, envs: Any) -> Any:
    """Of the script's refinements, Stable-Baselines3's DQN has only n-step returns."""
    from stable_baselines3 import DDPG, DQN, SAC, TD3, HerReplayBuffer

    args = work.args
    updates_per_step = args.num_envs / args.train_frequency  # a step of all the environments
    settings: dict[str, Any] = dict(
        env=envs,
        device=work.device,
        train_freq=max(1, round(1 / updates_per_step)),
        gradient_steps=max(1, round(updates_per_step)),
        gamma=args.gamma,
        batch_size=args.batch_size,
        learning_starts=args.batch_size,
        buffer_size=min(args.buffer_size, work.steps + work.batch_size),  # it stores each frame 8 times
    )
    if work.traits.peer == "dqn":
        period = int(args.target_network_frequency)
        return DQN(**settings, **encoder_policy(work), target_update_interval=period, n_steps=args.n_step)
    settings |= dict(policy_kwargs={"net_arch": [args.hidden_size] * 2}, tau=args.tau)
    if work.traits.peer == "ddpg":
        algorithm = TD3 if getattr(args, "td3", False) else DDPG
        return algorithm("MlpPolicy", **settings)
    if work.traits.peer == "sac-her":
        relabelling = {"n_sampled_goal": args.n_sampled_goal}
        return SAC(
            "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=relabelling, **settings
        )
    return SAC("MlpPolicy", **settings)


def on_policy(work: Workload, envs: Any) -> Any:
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.vec_env import VecNormalize

    args = work.args
    settings: dict[str, Any] = dict(
        device=work.device,
        learning_rate=lambda remaining: args.learning_rate * (max(0, remaining) if args.anneal_lr else 1),
        n_steps=work.num_steps,
        gamma=args.gamma,
        gae_lambda=getattr(args, "gae_lambda", 1.0),
        ent_coef=args.ent_coef,
        vf_coef=getattr(args, "vf_coef", 0.5),
        max_grad_norm=args.max_grad_norm,
    )
    if work.atari_protocol:
        settings |= encoder_policy(work) | {"env": envs}
    elif work.traits.peer == "ppo-multimodal":
        envs = sb3_entries(work, envs)
        vectors = [name for name, box in envs.observation_space.items() if box.dtype != "uint8"]
        normalised = VecNormalize(envs, gamma=args.gamma, norm_obs_keys=vectors)
        settings |= multi_input_policy(work) | {"env": normalised}
    else:
        settings |= vector_policy(work) | {"env": VecNormalize(envs, gamma=args.gamma)}
    if work.traits.peer == "a2c":
        return A2C(**settings, use_rms_prop=False, normalize_advantage=getattr(args, "norm_adv", False))
    minibatch_size = work.batch_size // args.num_minibatches
    return PPO(**settings, batch_size=minibatch_size, n_epochs=args.update_epochs, clip_range=args.clip_coef)


def with_its_defaults(work: Workload, envs: Any) -> Any:
    from stable_baselines3 import A2C, PPO

    algorithm = A2C if work.traits.peer == "a2c" else PPO
    policy = "CnnPolicy" if work.atari_protocol else "MlpPolicy"
    return algorithm(policy, envs, device="auto" if work.args.cuda else "cpu")


def sb3(work: Workload, matched: bool = True, on_envpool: bool = False) -> None:
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    args = work.args
    torch.set_num_threads(work.threads)
    count = args.num_envs if matched else 1
    if on_envpool or args.env_id.startswith("Fetch"):  # Gymnasium itself has no Fetch tasks
        envs = sb3_pool(work.make_pool())
    elif work.atari_protocol:
        envs = sb3_games(work, count)
    else:
        envs = make_vec_env(args.env_id, count, env_kwargs=args.env_kwargs)
    if work.traits.off_policy:
        model = off_policy(work, envs)
    elif matched:
        model = on_policy(work, envs)
    else:
        model = with_its_defaults(work, envs)
    logged_step = 0

    def log() -> None:
        """After every update, or with a replay buffer after every batch's worth of steps."""
        nonlocal logged_step
        if not work.traits.off_policy or model.num_timesteps >= logged_step + work.batch_size:
            logged_step = model.num_timesteps
            work.log(logged_step)

    work.time_calls(envs, "step_wait", "simulator")
    work.time_calls(model, "collect_rollouts", "rollout")
    work.time_calls(model, "train", "update", then=log)
    work.start()
    model.learn(work.steps)
