"""rl_games' PPO, set up to do the same work as a script."""

import math
from typing import Any

from benchmark.speed.peers.workload import Workload

NEVER = 10**9  # epochs


def make_agent(work: Workload, params: dict[str, Any], compiled: bool) -> Any:
    """What rl_games' runner would train, on the script's task, seed and threads, and without printing or saving."""
    import torch
    from rl_games.torch_runner import Runner

    args, runner = work.args, Runner()
    params["config"].update(
        env_config=dict(env_name=args.env_id, env_type="gymnasium", num_threads=work.threads, **args.env_kwargs),
        train_dir=str(work.out_dir),
        device=work.device,
        print_stats=False,
        save_best_after=NEVER,
    )
    runner.load({"params": params | dict(seed=args.seed, torch_threads=work.threads)})
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    if compiled:
        agent.model = torch.compile(agent.model)  # as its runner does by default
    return agent


def rl_games(work: Workload, compiled: bool = False) -> None:
    import torch
    from rl_games.algos_torch.model_builder import register_network
    from rl_games.algos_torch.network_builder import A2CBuilder

    actor_width, critic_width = work.head_widths()

    class Builder(A2CBuilder):
        def build(self, name: str, **kwargs: Any) -> Any:
            network = super().build(name, **kwargs)
            network.actor_mlp, network.critic_mlp = work.hidden_layers()
            network.value = torch.nn.Linear(critic_width, 1)  # rl_games gives both heads the same width
            torch.nn.init.zeros_(network.value.bias)
            return network

    args = work.args
    register_network("matched", Builder)
    sigma = {"name": "const_initializer", "val": work.agent.log_std[0].item()}
    head = dict(mu_activation="None", sigma_activation="None", mu_init={"name": "default"}, sigma_init=sigma)
    mlp = dict(units=[actor_width], activation="tanh", initializer={"name": "default"})
    config = dict(
        name="speed",
        env_name="envpool",
        torch_compile=compiled,
        mixed_precision=False,
        max_epochs=math.ceil(work.steps / work.batch_size),
        num_actors=args.num_envs,
        horizon_length=work.num_steps,
        minibatch_size=work.batch_size // args.num_minibatches,
        mini_epochs=args.update_epochs,
        learning_rate=args.learning_rate,
        lr_schedule="linear" if args.anneal_lr else None,
        gamma=args.gamma,
        tau=args.gae_lambda,
        e_clip=args.clip_coef,
        clip_value=args.clip_vloss,
        entropy_coef=args.ent_coef,
        critic_coef=2 * args.vf_coef,  # rl_games halves it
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
    agent = make_agent(work, params | {"config": config}, compiled)
    work.time_calls(agent.vec_env, "step", "simulator")
    work.time_calls(agent, "play_steps", "rollout")
    work.time_calls(agent, "train_actor_critic", "update")
    work.time_calls(agent, "prepare_dataset", "update")
    agent.algo_observer.after_print_stats = lambda *_: work.log(agent.frame)
    work.start()
    agent.train()
