"""Synchronous advantage actor-critic for continuous actions (Mnih et al. 2016, arXiv:1602.01783).

Act for a few steps, estimate how much better than expected each action turned out, and take one gradient step that
makes the better ones more likely. The batch is then thrown away: it says nothing about the policy after that step.

    python a2c_continuous.py --env-id HalfCheetah-v4
    python a2c_continuous.py --env-id my_module:MyEnv-v0 --run-dir runs/mine    # the same again resumes it

Departures from the paper:
  - The environments step together and make one batch, where the paper has a thread and a gradient for each.
  - The critic has its own optimiser, and takes several steps on each batch. With one it lags behind the actor.
  - Advantages are GAE's. --gae-lambda 1 gives the paper's n-step returns.
  - Observations and value targets are standardised by running moments, advantages per batch.
  - A time limit is no terminal state: the value of the last observation stands in for the rest.
  - The policy acts in [-1, 1], mapped onto the action bounds. A mean that strays outside is pulled back.
  - The noise does not depend on the state, the critic has layer normalisation, and Adam replaces RMSprop.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "av>=18.1,<19", "envpool>=1.2.5,<1.3", "filelock>=4.7,<5", "gymnasium>=1.4,<1.5", "numpy>=2.4,<3",
#     "torch>=2.13,<2.15", "tqdm>=4.70,<5", "tyro>=1.0.17,<2", "wandb>=0.32,<0.33",
# ]
# ///

import contextlib
import copy
import ctypes
import difflib
import hashlib
import importlib.metadata
import json
import math
import os
import random
import re
import signal
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm


@dataclass
class Args:
    """Train a policy with A2C on an environment with continuous actions."""

    env_id: str = "HalfCheetah-v4"  # an envpool id, or a Gymnasium one such as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: int = 1  # every source of randomness derives from it
    total_timesteps: int = 1_000_000  # steps summed over all environments, rounded up to a whole batch

    num_envs: int = 16  # environments stepped together
    num_steps: int = 32  # steps per environment in a batch
    critic_steps: int = 4  # gradient steps of the critic on each batch, for the actor's one
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # decay the learning rate linearly to zero
    gamma: float = 0.995  # discount factor
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    norm_adv: bool = True  # standardise the advantages of each batch
    ent_coef: float = 0.001  # weight of the entropy bonus
    bound_coef: float = 0.01  # weight of the penalty on action means beyond the bounds
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this
    hidden_size: int = 64  # width of the hidden layers
    init_noise: float = 0.8  # initial length of the action noise over all dimensions, with the bounds at -1 and 1

    cuda: bool = True  # use the GPU if there is one
    compile: bool | None = None  # torch.compile, with CUDA graphs on a GPU; if unset, on a GPU only
    torch_deterministic: bool = True  # ask cuDNN for reproducible kernels
    num_threads: int | None = None  # cores for the whole run; if unset, all that the process may use
    subprocess_envs: bool = False  # give each Gymnasium environment a process of its own
    run_dir: Path | None = None  # where the run is stored, or resumed from; if unset, a new one under runs/
    save_model: bool = True  # keep a checkpoint
    checkpoint_seconds: float = 60.0  # time between checkpoints
    eval_episodes: int = 10  # episodes of the final evaluation
    capture_video: bool = False  # record the final evaluation's first episode
    exp_name: str = Path(__file__).stem  # names the experiment in W&B and in the default run directory
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "briskrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    tensorboard: bool = False  # also write TensorBoard scalars

    def __post_init__(self) -> None:
        check_args(self)
        require(self, "at least 1", lambda x: x >= 1, "num_steps critic_steps hidden_size")
        require(self, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma gae_lambda")
        require(self, "above 0", lambda x: x > 0, "max_grad_norm init_noise")
        require(self, "at least 0", lambda x: x >= 0, "learning_rate ent_coef bound_coef")
        if self.norm_adv and self.batch_size == 1:
            raise UsageError("a batch of one step has a standardised advantage of 0. Pass --no-norm-adv.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


class Normaliser(nn.Module):
    """Standardises by the mean and variance of everything that `update` has been shown."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))
        self.std = nn.Buffer(torch.ones(shape))

    def update(self, x: Tensor) -> None:
        self.count.add_(len(x))
        weight, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var.lerp_(x.var(0, correction=0), weight).add_(weight * (1 - weight) * shift**2)
        self.mean.add_(weight * shift)
        self.std.copy_((self.var + 1e-8).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    """A Gaussian policy and a value function. Both networks take `normalise(obs)`."""

    def __init__(self, args: Args, spaces: "Spaces") -> None:
        super().__init__()
        self.obs_norm = Normaliser(spaces.obs_size)
        self.value_norm = Normaliser()
        width = args.hidden_size
        self.actor = nn.Sequential(
            linear(spaces.obs_size, width),
            nn.Tanh(),
            linear(width, width),
            nn.Tanh(),
            linear(width, spaces.action_size, gain=0.01),  # so that every state starts with a mean near 0
        )
        self.critic = nn.Sequential(
            linear(spaces.obs_size, width),
            nn.LayerNorm(width),
            nn.ReLU(inplace=True),
            linear(width, width),
            nn.ReLU(inplace=True),
            linear(width, 1, gain=1.0),
        )
        std = args.init_noise / math.sqrt(spaces.action_size)  # few actions can be explored widely, many cannot
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), math.log(std)))
        self.bounded = nn.Buffer(torch.tensor(spaces.bounded, dtype=torch.float32).flatten())

    def normalise(self, obs: Tensor) -> Tensor:
        return self.obs_norm(obs).clamp(-10, 10)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Unit Gaussian noise samples the policy, and zero noise gives its most likely action."""
        return self.actor(self.normalise(obs)).addcmul(self.log_std.exp(), noise)

    def value(self, obs: Tensor) -> Tensor:
        """The expected discounted return, in the environment's reward units."""
        return self.value_norm.inverse(self.critic(self.normalise(obs)).squeeze(-1))


class Rollout(NamedTuple):
    """What happened, as [num_steps, num_envs, ...]. Where an episode ended, `next_obs` is its last observation."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor  # the task itself ended, so nothing follows
    done: Tensor  # the episode ended, perhaps only at a time limit
    real: Tensor  # always true, unless a custom vector environment spends a step on each reset


class Batch(NamedTuple):
    """What the loss needs, one row per step. Observations, values and returns are standardised."""

    obs: Tensor
    actions: Tensor
    advantages: Tensor
    values: Tensor
    returns: Tensor


def gaussian_log_prob(x: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    z = (x - mean) * (-log_std).exp()
    return -0.5 * (z * z).sum(-1) - (log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, done: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438), along the first axis.

        delta[t]     = reward[t] + gamma * V(next_obs[t]) - V(obs[t])
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]

    Only a termination zeroes V(next_obs). Any end cuts the sum, since step t + 1 is then another episode's.
    """
    advantages = rewards + gamma * next_values * ~terminated - values
    carry = gamma * lam * ~done
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


def actor_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The actor's loss and its parts. The policy maximises

        log probability(action) * advantage

    whose gradient is the policy gradient. The action must be the one that was sampled, not the clipped one that the
    environment got, and neither it nor the advantage may carry a gradient.
    """
    means = agent.actor(batch.obs)
    policy_loss = -(gaussian_log_prob(batch.actions, means, agent.log_std) * batch.advantages).mean()

    # Beyond a bound all actions are clipped to the same one, so the reward alone cannot call a mean back.
    bound_loss = (nn.functional.softshrink(means, 1.1) ** 2 @ agent.bounded).mean()
    entropy = (agent.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()

    loss = policy_loss + args.bound_coef * bound_loss - args.ent_coef * entropy
    return loss, {"policy_loss": policy_loss, "entropy": entropy}


def critic_loss(agent: Agent, batch: Batch) -> Tensor:
    return 0.5 * nn.functional.mse_loss(agent.critic(batch.obs).squeeze(-1), batch.returns)


class FlatAdam(torch.optim.Adam):
    """Adam with gradient clipping, on all of a module's parameters as one vector.

    A small network's cost is the number of tensor operations, not their size. The parameters become views of
    that vector, so move the module to its device first.
    """

    def __init__(self, module: nn.Module, lr: float, max_grad_norm: float) -> None:
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        self.flat = nn.utils.parameters_to_vector(self.parameters).detach()
        self.max_grad_norm = max_grad_norm
        nn.utils.vector_to_parameters(self.flat, self.parameters)
        super().__init__([self.flat], lr=lr, eps=1e-5, fused=True)

    def minimise(self, loss: Tensor) -> Tensor:
        """Take one step down the gradient, and return the gradient's norm before clipping."""
        grad = torch.cat([g.flatten() for g in torch.autograd.grad(loss, self.parameters, materialize_grads=True)])
        norm = torch.linalg.vector_norm(grad)
        self.flat.grad = grad * (self.max_grad_norm / norm).clamp(max=1)
        self.step()
        return norm


@torch.no_grad()
def collect(act: Callable[[Tensor, Tensor], Tensor], envs: "Envs", run: "Run", num_steps: int) -> Rollout:
    """Step the environments. Only the actor runs here: values and probabilities are cheaper in one batch."""
    observations, actions, outcomes = [], [], []
    for noise in torch.randn(num_steps, len(envs.obs), envs.spaces.action_size, device=run.device):
        with run.timer("inference"):
            obs = torch.from_numpy(envs.obs).to(run.device)
            action = act(obs, noise)
            bounded_action = envs.spaces.to_bounds(action.cpu().numpy())
        with run.timer("simulator"):
            outcomes.append(envs.step(bounded_action))
        observations.append(obs)
        actions.append(action)
    columns = (torch.from_numpy(np.stack(column)).to(run.device) for column in zip(*outcomes))
    return Rollout(torch.stack(observations), torch.stack(actions), *columns)


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Turn a rollout into targets: returns for the critic, advantages for the actor."""
    values, next_values = agent.value(torch.stack([rollout.obs, rollout.next_obs]))
    steps = rollout.rewards, values, next_values, rollout.terminated, rollout.done
    advantages = compute_gae(*steps, args.gamma, args.gae_lambda)

    # The remainder repeats a few rows of a short batch, since a compiled loss wants one shape.
    real = rollout.real.flatten().nonzero().squeeze(1)
    rows = real[torch.arange(args.batch_size, device=real.device) % len(real)]
    columns = rollout.obs, rollout.actions, advantages, values
    obs, actions, advantages, values = (column.flatten(0, 1)[rows] for column in columns)
    returns = advantages + values
    agent.value_norm.update(returns[: len(real)])
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    return Batch(agent.normalise(obs), actions, advantages, agent.value_norm(values), agent.value_norm(returns))


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    spaces = read_spaces(args)
    device = set_up_torch(args)
    agent = Agent(args, spaces).to(device)
    optimizer = FlatAdam(nn.ParameterList([*agent.actor.parameters(), agent.log_std]), 0.0, args.max_grad_norm)
    critic_optimizer = FlatAdam(agent.critic, 0.0, args.max_grad_norm)
    use_threads(args, work=len(optimizer.flat) * args.batch_size)
    act = maybe_compile(agent.act, args)
    actor_loss_fn = maybe_compile(lambda batch: actor_loss(agent, batch, args), args)
    critic_loss_fn = maybe_compile(lambda batch: critic_loss(agent, batch), args)

    state = {"agent": agent, "optimizer": optimizer, "critic_optimizer": critic_optimizer}
    with Run(args, spaces, device, state) as run:
        if run.finished:
            return run.dir
        with Envs(args, spaces, derive_seeds(args.seed, "train", run.global_step, n=args.num_envs)) as envs:
            while run.global_step < run.total_steps:
                progress = run.global_step / run.total_steps
                learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
                optimizer.param_groups[0]["lr"] = critic_optimizer.param_groups[0]["lr"] = learning_rate

                rollout = collect(act, envs, run, args.num_steps)
                with run.timer("update"):
                    batch = estimate(agent, rollout, args)
                    loss, losses = actor_loss_fn(batch)
                    losses["grad_norm"] = optimizer.minimise(loss)
                    metrics = {f"losses/{name}": value.item() for name, value in losses.items()}
                    for _ in range(args.critic_steps):
                        critic_optimizer.minimise(value_loss := critic_loss_fn(batch))
                    unexplained = (batch.returns - batch.values).var(False) / (batch.returns.var(False) + 1e-8)
                    metrics["losses/value_loss"] = value_loss.item()
                    metrics["losses/explained_variance"] = 1 - unexplained.item()
                    # Last, so that the update saw observations exactly as the acting policy did.
                    agent.obs_norm.update(rollout.obs[rollout.real])
                run.log(envs, metrics | {"charts/learning_rate": learning_rate})
        run.finish()
    return run.dir


def load_policy(run_dir: str | Path, deterministic: bool = True) -> Callable[..., np.ndarray]:
    """The saved policy, on the CPU: a batch of raw observations in, actions within bounds out."""
    checkpoint = load_checkpoint(Path(run_dir))
    spaces = Spaces(**checkpoint["spaces"])
    agent = Agent(Args(**load_config(Path(run_dir))["args"]), spaces)
    agent.load_state_dict(checkpoint["agent"])

    @torch.no_grad()
    def policy(obs: Any, episode_start: np.ndarray | None = None) -> np.ndarray:
        inputs = torch.from_numpy(flatten_obs(obs, spaces.obs_layout))
        noise = torch.randn(len(inputs), spaces.action_size) if not deterministic else torch.zeros(())
        return spaces.to_bounds(agent.act(inputs, noise).numpy())

    return policy


# ---- plumbing: environments, the run directory, evaluation and the command line. No algorithm below. ----

MAX_ROLLOUT_BYTES = 2**31
MAX_EVAL_STEPS = 50_000  # cuts an episode that never ends
MAX_VIDEO_FRAMES = 600  # without a GPU, MuJoCo draws about ten a second
# Flags that a resumed run may change, because they do not affect what is learned.
FREE_FLAGS = (
    "cuda compile torch_deterministic num_threads subprocess_envs run_dir save_model checkpoint_seconds "
    "eval_episodes capture_video exp_name track wandb_project_name wandb_entity tensorboard"
).split()
SOURCE = Path(__file__).read_bytes()  # read now: the file may be edited while it runs


class UsageError(ValueError):
    """The request cannot be met as it stands. Exit status 2."""


class RunError(RuntimeError):
    """The run failed, and a traceback would not help. Exit status 1."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(args: Args, rule: str, holds: Callable[[Any], bool], names: str) -> None:
    for name in names.split():
        if (value := getattr(args, name)) is not None and not holds(value):
            raise UsageError(f"{flag(name)} must be {rule}, not {value!r}.")


def check_args(args: Args) -> None:
    """Convert and check the flags that every script has."""
    try:
        text = args.env_kwargs if isinstance(args.env_kwargs, str) else json.dumps(args.env_kwargs)
        args.env_kwargs = {
            **json.loads(text, parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.__getitem__)
        }
    except (ValueError, TypeError, KeyError):
        example = '{"terminate_when_unhealthy": false}'
        raise UsageError(f"--env-kwargs must be a JSON object such as '{example}', not {args.env_kwargs!r}.") from None
    require(args, "finite", lambda x: not isinstance(x, float) or math.isfinite(x), " ".join(vars(args)))
    require(args, "at least 0", lambda x: x >= 0, "seed eval_episodes checkpoint_seconds")
    require(args, "at least 1", lambda x: x >= 1, "total_timesteps num_envs num_threads")
    require(args, "at most 16384", lambda x: x <= 16384, "num_envs num_threads")
    args.total_timesteps = math.ceil(args.total_timesteps)


def derive_seeds(*purpose: int | str, n: int = 1) -> list[int]:
    """Unrelated seeds. The usual seed + i would give runs 1 and 2 nearly the same environments."""
    return random.Random(repr(purpose)).sample(range(2**31), n)


def seed_globals(*purpose: int | str) -> None:
    for seed_fn in (random.seed, np.random.seed, torch.manual_seed):
        seed_fn(derive_seeds(*purpose)[0])


def count_threads(args: Args) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota, if there is one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return args.num_threads or cores


def set_up_torch(args: Args) -> torch.device:
    seed_globals(args.seed)
    torch.set_num_threads(1)  # so that the initial weights do not depend on the machine's size
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def use_threads(args: Args, work: int) -> None:
    """Threads slow small tensors down, so torch gets one per ten million multiplications in a forward pass."""
    torch.set_num_threads(min(count_threads(args), max(1, work // 10**7)))


def maybe_compile(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """Compile a function that draws no noise and steps no optimizer, which a CUDA graph would freeze."""
    on_gpu = args.cuda and torch.cuda.is_available()
    if not (on_gpu if args.compile is None else args.compile):
        return function
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda" if on_gpu else "cpu"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"torch.compile fails here ({cause}). Install a C++ compiler or pass --no-compile.") from error
    compiled = torch.compile(function, mode="reduce-overhead" if on_gpu else None, dynamic=False)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the graph may now overwrite its previous outputs
        outputs = compiled(*inputs)
        return outputs.clone() if isinstance(outputs, Tensor) else outputs  # a rollout keeps its actions

    return call


def obs_layout(space: gym.Space[Any]) -> Any:
    """How to flatten a space, as plain data: a dict of layouts, a Discrete's values, or None for an array."""
    if isinstance(space, gym.spaces.Dict):
        return {key: obs_layout(entry) for key, entry in space.items()}
    if isinstance(space, gym.spaces.Discrete):
        return list(range(space.start, space.start + space.n))
    if not isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        raise UsageError(f"observations must be Box, Discrete or a Dict of those, not {space}. Flatten them.")
    if len(space.shape) >= 2 and (space.dtype == np.uint8 or len(space.shape) > 2) and math.prod(space.shape) > 255:
        raise UsageError(f"observations of shape {space.shape} are images: use ppo_atari.py, or flatten them.")
    return None


def flatten_obs(obs: Any, layout: Any) -> np.ndarray:
    if isinstance(layout, dict):
        return np.hstack([flatten_obs(obs[key], entry) for key, entry in layout.items()])
    rows = np.reshape(obs, (len(obs), -1))
    return (rows if layout is None else rows == layout).astype(np.float32)


def set_rows(obs: Any, ids: np.ndarray, rows: Any) -> Any:
    if isinstance(obs, dict):
        return {key: set_rows(obs[key], ids, rows[key]) for key in obs}
    obs[ids] = rows
    return obs


@dataclass
class Spaces:
    """Translates between the environment's spaces and flat vectors. Saved, so a policy loads without its task."""

    obs_layout: Any
    obs_size: int
    action_low: Any
    action_high: Any
    action_dtype: str

    def __post_init__(self) -> None:
        self.low, self.high = np.array(self.action_low), np.array(self.action_high)
        self.action_size = self.low.size
        self.bounded = self.high / 2 - self.low / 2 < 1e6  # a wider range is a way to write "no limit"
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.centre, self.scale = np.clip((low + high) / 2, self.low, self.high), (high - low) / 2

    def to_bounds(self, actions: np.ndarray) -> np.ndarray:
        actions = self.centre + self.scale * actions.reshape(len(actions), *self.low.shape)
        return actions.clip(self.low, self.high).astype(self.action_dtype)


def read_spaces(args: Args) -> Spaces:
    """Look at one environment, and refuse what this script cannot train."""
    with contextlib.closing(make_vector_env(args, seeds=[0])) as env:
        observations, actions = env.single_observation_space, env.single_action_space
    layout, obs_size = obs_layout(observations), gym.spaces.flatdim(observations)
    if isinstance(actions, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise UsageError(f"{args.env_id} has discrete actions, {actions}: use ppo_discrete.py.")
    if not isinstance(actions, gym.spaces.Box) or actions.dtype.kind != "f":
        raise UsageError(f"actions must be a Box of floats, not {actions}. Convert them in a wrapper.")
    size = 4 * args.batch_size * (2 * obs_size + actions.low.size + 2)
    if size > MAX_ROLLOUT_BYTES:
        raise UsageError(
            f"a rollout would take {size / 2**30:,.1f} GiB, and the limit is {MAX_ROLLOUT_BYTES / 2**30:g} GiB. "
            "Lower --num-envs or --num-steps."
        )
    return Spaces(layout, obs_size, actions.low.tolist(), actions.high.tolist(), actions.dtype.name)


def import_envpool() -> Any:
    """In envpool 1.2.5, MuJoCo can only render if EGL was loaded first."""
    if sys.platform == "linux" and "envpool" not in sys.modules:
        with contextlib.suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    warnings.filterwarnings("ignore", ".*precision lowered by casting")
    return importlib.import_module("envpool")


def backend(env_id: str) -> str:
    return "envpool" if env_id in import_envpool().list_all_envs() else "gymnasium"


def make_vector_env(args: Args, seeds: list[int], render: bool = False) -> Any:
    ours = "num_envs batch_size num_threads seed env_seed env_type max_num_players render_mode vectorization_mode"
    if taken := sorted(args.env_kwargs.keys() & ours.split()):
        raise UsageError(f"the script sets {taken[0]!r} itself. Remove it from --env-kwargs, and see --help.")
    kwargs: dict[str, Any] = {**args.env_kwargs, "num_envs": len(seeds)} | (
        {"render_mode": "rgb_array"} if render else {}
    )
    envpool = import_envpool()
    if backend(args.env_id) == "envpool":
        threads = min(count_threads(args), len(seeds))
        try:
            return envpool.make_gymnasium(args.env_id, env_seed=seeds, num_threads=threads, **kwargs)
        except (TypeError, ValueError, AssertionError) as error:
            known = envpool.make_spec(args.env_id).config._asdict()
            known = {key: known[key] for key in list(known)[list(known).index("max_episode_steps") :]}
            raise UsageError(f"{args.env_id} refuses --env-kwargs {args.env_kwargs}. It takes {known}.") from error

    module, _, name = args.env_id.rpartition(":")
    if name not in gym.registry and not module and re.match("ALE/|.*NoFrameskip-", name):
        raise UsageError(f"{name} is an Atari game: use ppo_atari.py.")
    if module and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if module:
            if not all(part.isidentifier() for part in module.split(".")):
                raise UsageError(f"{module!r} is not a module name. Write --env-id as my_module:MyEnv-v0.")
            importlib.import_module(module)
        if name not in gym.registry:
            near = difflib.get_close_matches(name, {*gym.registry, *envpool.list_all_envs()}, n=3, cutoff=0.5)
            hint = f"Did you mean {' or '.join(near)}? " if near else ""
            raise UsageError(f"there is no environment {name!r}. {hint}Name your own as my_module:MyEnv-v0.")
        spec = gym.registry[name]
        if spec.vector_entry_point and not (args.subprocess_envs and spec.entry_point):
            return gym.make_vec(spec, vectorization_mode="vector_entry_point", **kwargs)
        mode = "async" if args.subprocess_envs else "sync"
        return gym.make_vec(spec, vectorization_mode=mode, vector_kwargs={"autoreset_mode": "Disabled"}, **kwargs)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module
        raise UsageError(f"there is no module {module!r}. Install it, or run from the folder that holds it.") from error
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{name} needs another package: {error}") from error
    except TypeError as error:
        match = re.search("unexpected keyword argument '(.*?)'", str(error))
        if not match or match[1] not in args.env_kwargs:
            raise
        raise UsageError(f"{name} takes no {match[1]!r}. Correct it in --env-kwargs, or remove it.") from error


class Envs:
    """envpool or Gymnasium behind one `step`. After it, `obs` is what to act on next, resets included."""

    def __init__(self, args: Args, spaces: Spaces, seeds: list[int], render: bool = False) -> None:
        self.spaces, self.is_pool = spaces, backend(args.env_id) == "envpool"
        self.env = make_vector_env(args, seeds, render)
        self.autoreset = gym.vector.AutoresetMode(self.env.metadata.get("autoreset_mode", "NextStep")).value
        takes_list = isinstance(self.env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        self.observe(self.env.reset(seed=None if self.is_pool else seeds if takes_list else seeds[0])[0])
        self.real = np.ones(len(seeds), bool)  # false where the coming step only resets
        self.returns, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        self.steps = 0  # with `episodes`, what `Run.log` has not taken yet
        self.episodes: list[tuple[int, float, int]] = []  # the step at which it ended, return, length

    def observe(self, raw_obs: Any) -> None:
        self.raw_obs, self.obs = raw_obs, self.finite("observation", flatten_obs(raw_obs, self.spaces.obs_layout))

    def finite(self, what: str, x: np.ndarray) -> np.ndarray:
        if not np.isfinite(x).all():
            fix = "Lower --learning-rate" if what == "action" else "Look for NaN or overflow in the environment"
            raise RunError(f"non-finite {what} in environment {np.argwhere(~np.isfinite(x))[0, 0]}. {fix}.")
        return x

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return (next_obs, reward, terminated, done, real), as described in `Rollout`."""
        raw_obs, rewards, terminated, truncated, info = self.env.step(self.finite("action", actions))
        self.observe(raw_obs)
        next_obs, real, done = self.obs, self.real, np.logical_or(terminated, truncated)
        outcome = self.finite("reward", np.array(rewards, np.float32)), np.array(terminated, bool), done, real
        self.real = np.ones_like(real)
        self.steps += int(np.count_nonzero(real))
        self.returns += rewards * real
        self.lengths += real
        if done.any():
            ids = np.flatnonzero(done)
            self.episodes += [(self.steps, float(self.returns[i]), int(self.lengths[i])) for i in ids]
            self.returns[ids], self.lengths[ids] = 0, 0
            if self.is_pool:  # its next step would only reset, so take that step now
                self.observe(set_rows(raw_obs, ids, self.env.step(actions[ids], ids)[0]))
            elif self.autoreset == "Disabled":
                self.observe(self.env.reset(options={"reset_mask": done.copy()})[0])
            elif self.autoreset == "SameStep":
                next_obs = next_obs.copy()
                for i in ids:
                    next_obs[i] = gym.spaces.flatten(self.env.single_observation_space, info["final_obs"][i])
                self.finite("observation", next_obs)
            elif done.all():
                self.observe(self.env.step(actions)[0])
            else:  # no way to reset some rows and hold the others still
                self.real = ~done
        return next_obs, *outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and isinstance(self.env, gym.vector.AsyncVectorEnv):
            self.env.closed = True  # a polite close would wait for workers that are busy or dead
            for process in self.env.processes:
                process.kill()
        else:
            self.env.close()
        del self.env  # envpool's threads end with the last reference


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that a crash or a full disk leaves the old one whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_config(run_dir: Path) -> dict[str, Any]:
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        if config["format"] != 1 or not isinstance(config["args"], dict):
            raise ValueError(f"format {config['format']}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{run_dir} has no readable config.json of format 1 ({error}). Check the path.") from error
    return dict(config)


def load_checkpoint(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "checkpoint.pt"
    if not path.exists():
        raise UsageError(f"{run_dir} has no checkpoint.pt. Wait for the first save, or train with --save-model.")
    try:
        with path.open("rb") as file:
            if zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
                raise ValueError("wrong checksum")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        if "progress" not in checkpoint:
            raise ValueError("not a checkpoint")
        return dict(checkpoint)
    except Exception as error:
        raise RunError(f"{path} is damaged. Restore a copy, or delete it to train from the start.") from error


class Tracker:
    """Weights & Biases, which may fail at any moment without ending the run."""

    def __init__(self, args: Args, run_dir: Path, config: dict[str, Any]) -> None:
        self.run: Any = None
        if not args.track:
            return
        with self.guard():
            import wandb

            mode: Any = wandb.setup().settings.mode
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                print("W&B has no login, so it logs offline. To upload later: `wandb login`, then `wandb sync`.")
                mode = "offline"
            self.run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                id=config["wandb_id"],
                resume="allow" if mode == "online" else None,
                name=f"{args.env_id}__{args.exp_name}__{args.seed}",
                group=os.environ.get("WANDB_RUN_GROUP", args.exp_name),
                config=config["args"] | {key: config[key] for key in config if key not in ("args", "wandb_id")},
                dir=run_dir,
                mode=mode,
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=60),
            )
            self.run.define_metric("*", step_metric="global_step")
            self.run.log_code(str(run_dir), "source-" + config["source_sha256"][:12])

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"W&B failed ({error}). The run goes on, with its logs in metrics.jsonl.", file=sys.stderr)
            self.run = None

    def log(self, row: dict[str, Any], video: Path | None = None) -> None:
        if self.run:
            with self.guard():
                self.run.log(row | ({"video": sys.modules["wandb"].Video(str(video), format="mp4")} if video else {}))

    def close(self, failed: bool) -> None:
        if self.run:
            with self.guard():
                self.run.finish(exit_code=int(failed))


class Run:
    """The run directory, logs, progress bar, checkpoints and signals. Entering it restores `state`, if saved.

    `facts` are whatever else defines the run, to be printed and recorded.
    """

    def __init__(self, args: Args, spaces: Spaces, device: torch.device, state: dict[str, Any], **facts: Any) -> None:
        self.args, self.spaces, self.device, self.state = args, spaces, device, state
        self.facts = {name: fact for name, fact in facts.items() if fact is not None}
        name = re.sub(r"[^\w.-]+", "_", f"{args.env_id[-60:]}__{args.exp_name[:40]}__{args.seed}")
        self.dir = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
        self.total_steps = -(-args.total_timesteps // args.batch_size) * args.batch_size
        self.global_step = 0
        self.progress: dict[str, Any] = dict(global_step=0, wall_time=0.0, log_bytes=0, late_sum=0.0, late_count=0)
        self.seconds = {"simulator": 0.0, "inference": 0.0, "update": 0.0}
        self.episodes: list[tuple[float, int]] = []  # since the last row of the log
        self.snapshot: dict[str, Any] | None = None  # the state at that row, which a signal saves
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self.cleanup:
            try:
                config = self.claim_directory()
            except filelock.Timeout:
                raise UsageError(f"{self.dir} is in use by another run. Stop it, or pass another --run-dir.") from None
            except OSError as error:
                raise UsageError(f"cannot write to {self.dir} ({error.strerror}). Pass another --run-dir.") from error
            if self.finished:
                print(f"{self.dir} is already finished. To train again, pass another --run-dir.")
            else:
                self.restore()
                self.open_logs(config)
            self.cleanup = self.cleanup.pop_all()
        return self

    def claim_directory(self) -> dict[str, Any]:
        """Lock the directory, and record this run in it or check that it holds this run."""
        self.dir.mkdir(parents=True, exist_ok=True)
        if not (self.dir / "result.json").exists():
            self.cleanup.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        config: dict[str, Any] = {
            "format": 1,
            "args": json.loads(json.dumps(asdict(self.args), default=str)),
            "backend": backend(self.args.env_id),
            "device": self.device.type,
            "threads": count_threads(self.args),
            **self.facts,
            "versions": {name: importlib.metadata.version(name) for name in ("torch", "numpy", "envpool", "gymnasium")},
            "source_sha256": hashlib.sha256(SOURCE).hexdigest(),
            "wandb_id": uuid.uuid4().hex[:12],
        }
        if any((self.dir / name).exists() for name in "config.json script.py metrics.jsonl checkpoint.pt".split()):
            stored = load_config(self.dir)
            changes = [
                f"{flag(name)} was {stored['args'].get(name)!r}, now {value!r}"
                for name, value in config["args"].items()
                if name not in FREE_FLAGS and stored["args"].get(name) != value
            ]
            changes += ["the script's source differs"] * (stored.get("source_sha256") != config["source_sha256"])
            if changes:
                raise UsageError(
                    f"{self.dir} holds a different run: {'; '.join(changes)}. "
                    f"To resume it, run {self.dir / 'script.py'} with the flags it had. Or pass another --run-dir."
                )
            config["wandb_id"] = stored["wandb_id"]
        for name, content in (("config.json", json.dumps(config, indent=2).encode()), ("script.py", SOURCE)):
            if not (self.dir / name).exists():
                with replacing(self.dir / name) as file:
                    file.write(content)
        self.finished = (self.dir / "result.json").exists()
        return config

    def restore(self) -> None:
        self.resumed = (self.dir / "checkpoint.pt").exists()
        if self.resumed:
            checkpoint = load_checkpoint(self.dir)
            for name, item in self.state.items():
                item.load_state_dict(checkpoint[name])
            self.progress, self.seconds = checkpoint["progress"], checkpoint["seconds"]
            self.global_step = self.progress["global_step"]
            seed_globals(self.args.seed, self.global_step)

    def open_logs(self, config: dict[str, Any]) -> None:
        args, enter = self.args, self.cleanup.enter_context
        rounded = f" ({args.total_timesteps:,} rounded up to whole batches of {args.batch_size:,})"
        print(f"{args.env_id} | backend {config['backend']} | device {self.device} | threads {config['threads']}")
        for name, fact in self.facts.items():
            print(name.replace("_", " "), json.dumps(fact))
        print(f"budget {self.total_steps:,} steps" + rounded * (self.total_steps != args.total_timesteps))
        print(f"run directory {self.dir}" + f" (resuming at step {self.global_step:,})" * self.resumed, flush=True)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.interrupt))
        self.log_file = enter((self.dir / "metrics.jsonl").open("ab", buffering=0))
        # Rows after the checkpoint describe steps that are about to be taken again.
        self.log_file.truncate(min(self.progress["log_bytes"], self.log_file.tell()))
        self.writer = None
        if args.tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise UsageError("--tensorboard needs another package: pip install tensorboard") from error
            self.writer = enter(SummaryWriter(str(self.dir), purge_step=self.global_step + 1))
        self.tracker = Tracker(args, self.dir, config)
        self.cleanup.push(lambda error_type, *_: self.tracker.close(failed=error_type is not None))
        pause = 0.25 if sys.stderr.isatty() else 30
        self.bar = tqdm(total=self.total_steps, initial=self.global_step, unit=" steps", unit_scale=True, miniters=1)
        enter(self.bar).mininterval = pause
        self.saved_at = time.perf_counter()
        self.started_at = self.saved_at - self.progress["wall_time"]

    def interrupt(self, number: int, _frame: object) -> None:
        for other in (signal.SIGINT, signal.SIGTERM):
            signal.signal(other, signal.SIG_IGN)  # a second one must not cut the save short
        raise SystemExit(128 + number)

    @contextlib.contextmanager
    def timer(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def log(self, envs: Envs, metrics: dict[str, float]) -> None:
        """Count the steps taken since the last call, write a row of the log, and save when it is time."""
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"non-finite loss after step {self.global_step:,} ({broken[0]}). Lower --learning-rate.")
        for step, episode_return, length in envs.episodes:
            self.episodes.append((episode_return, length))
            if self.global_step + step > 0.9 * self.total_steps:
                self.progress["late_sum"] += episode_return
                self.progress["late_count"] += 1
        self.global_step += envs.steps
        envs.steps, envs.episodes = 0, []
        # Tiny batches share a row, so that a million steps never make more than 2,000.
        next_row = self.progress["global_step"] + min(self.total_steps, 1_000_000) / 2000
        if self.global_step < min(next_row, self.total_steps):
            return

        wall_time = time.perf_counter() - self.started_at
        row = {"global_step": self.global_step, "wall_time": wall_time, "charts/SPS": self.global_step / wall_time}
        row |= metrics | {f"time/{name}": seconds for name, seconds in self.seconds.items()}
        if self.episodes:
            returns, lengths = np.array(self.episodes).T
            row["charts/episodes"] = len(returns)
            row["charts/episodic_return"] = float(returns.mean())
            row["charts/episodic_length"] = float(lengths.mean())
            row["charts/average_reward"] = float((returns / lengths).mean())
            self.bar.set_postfix_str(f"return {returns.mean():,.1f}", refresh=False)
            self.episodes = []
        with self.writing("metrics.jsonl"):
            line = json.dumps(row).encode() + b"\n"
            while line:  # a write to a nearly full disk can be short
                line = line[self.log_file.write(line) :]
        self.progress.update(global_step=self.global_step, wall_time=wall_time, log_bytes=self.log_file.tell())
        state = {name: item.state_dict() for name, item in self.state.items()}
        self.snapshot = copy.deepcopy(state | {"progress": self.progress, "seconds": self.seconds})
        self.tracker.log(row)
        if self.writer:
            for name, value in row.items():
                self.writer.add_scalar(name, value, self.global_step)
        self.bar.update(self.global_step - self.bar.n)
        if self.args.save_model and time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            raise RunError(
                f"cannot write {self.dir / name} ({error.__context__ or error}). "
                f"Free some disk space, then resume with --run-dir {self.dir}"
            ) from error

    def save(self) -> None:
        if self.snapshot:
            with self.writing("checkpoint.pt"), replacing(self.dir / "checkpoint.pt") as file:
                os.fsync(self.log_file.fileno())
                torch.save(self.snapshot | {"spaces": asdict(self.spaces)}, file)
        self.saved_at = time.perf_counter()

    def finish(self) -> None:
        """Save, evaluate, and write result.json, which marks the run as finished."""
        self.bar.close()
        self.save()
        episodes, video, returns = self.args.eval_episodes, None, None
        if self.args.capture_video:
            try:
                returns = evaluate(self.dir, episodes=max(episodes, 1), video=self.dir / "video.mp4")[:episodes]
                video = self.dir / "video.mp4"
            except Exception as error:  # one that has nothing to do with video comes back below
                print(f"No video: {error}", file=sys.stderr)
        if returns is None:
            returns = evaluate(self.dir, episodes=episodes)
        result = {name: self.progress[name] for name in ("global_step", "wall_time")}
        count = self.progress["late_count"]
        result |= {"train_return": self.progress["late_sum"] / count if count else None, "eval_returns": returns}
        scores = {"train_return": result["train_return"], "eval_return": np.mean(returns) if returns else None}
        self.tracker.log({"global_step": self.global_step, **scores}, video)
        with self.writing("result.json"), replacing(self.dir / "result.json") as file:
            file.write(json.dumps(result, indent=2).encode())
        if not (self.args.save_model or self.resumed):
            (self.dir / "checkpoint.pt").unlink()
        print(" | ".join(f"{name} {'none' if x is None else f'{x:,.2f}'}" for name, x in scores.items()))

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        try:
            if error_type is SystemExit and self.args.save_model:
                self.bar.close()
                self.save()
                print(f"Stopped. To resume, run the same command with --run-dir {self.dir}", file=sys.stderr)
        finally:
            self.cleanup.__exit__(error_type, error, traceback)


def render(envs: Envs) -> np.ndarray:
    """A picture of the first environment."""
    try:
        if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "eglGetProcAddress"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        elif sys.platform == "linux" and "envpool.mujoco" in str(type(envs.env).__mro__):
            raise RuntimeError("EGL was not loaded before envpool")  # drawing would end the process
        frame: Any = (
            envs.env.envs[0].render() if isinstance(envs.env, gym.vector.SyncVectorEnv) else envs.env.render()[0]
        )
        return np.ascontiguousarray(frame[: len(frame) // 2 * 2, : len(frame[0]) // 2 * 2])  # H.264 wants even sides
    except Exception as error:
        raise RunError(
            f"cannot render ({error}). Your own environment must support render_mode='rgb_array'. MuJoCo needs "
            "OpenGL; on Debian or Ubuntu: apt install libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0"
        ) from error


def write_video(frames: list[np.ndarray], path: Path) -> None:
    import av

    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=30, height=frames[0].shape[0], width=frames[0].shape[1])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def evaluate(
    run_dir: str | Path,
    *,
    episodes: int = 10,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    video: str | Path | None = None,
) -> list[float]:
    """The saved policy's returns. `env_kwargs` is laid over the run's own, and `video` is an mp4 file to write.

    Each episode has an environment to itself: taking the first to finish would favour short ones. Like `train`,
    this seeds the global random generators.
    """
    policy = load_policy(run_dir, deterministic)
    args, spaces = Args(**load_config(Path(run_dir))["args"]), Spaces(**load_checkpoint(Path(run_dir))["spaces"])
    args.env_kwargs |= env_kwargs or {}
    if (now := read_spaces(args)).obs_size != spaces.obs_size or now.action_size != spaces.action_size:
        raise UsageError(f"--env-kwargs {args.env_kwargs} changes the spaces that the policy was trained on.")
    seed = args.seed if seed is None else seed
    seeds = derive_seeds(seed, "evaluate", n=episodes)
    seed_globals(seed, "evaluate")
    returns: list[float] = []
    frames: list[np.ndarray] = []
    for first in range(0, episodes, 32):
        filming = video is not None and first == 0
        with Envs(args, spaces, seeds[first : first + 32], render=filming) as envs:
            running = np.ones(len(envs.obs), bool)
            totals, start = np.zeros(len(running)), running.copy()
            for _ in range(MAX_EVAL_STEPS):
                if filming and running[0] and len(frames) < MAX_VIDEO_FRAMES:
                    frames.append(render(envs))
                _, rewards, _, start, _ = envs.step(policy(envs.raw_obs, start))
                totals += rewards * running
                running &= ~start
                if not running.any():
                    break
            else:
                print(f"An episode had not ended after {MAX_EVAL_STEPS:,} steps, and was cut there.", file=sys.stderr)
        returns += totals.tolist()
    if video is not None and frames:
        write_video(frames, Path(video))
    return returns


def whole_number(words: list[str]) -> int:
    with contextlib.suppress(ValueError):
        if float(words[0]).is_integer():
            return int(words[0]) if words[0].isdigit() else int(float(words[0]))
    raise ValueError(f"must be a whole number such as 64 or 1e6, not {words[0]!r}.")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """tyro's parser, taught 1e6, JSON, and every spelling of a boolean."""
    spec, registry = tyro.constructors.PrimitiveConstructorSpec, tyro.constructors.ConstructorRegistry()
    specs: dict[Any, Any] = {
        int: spec(1, "INT", whole_number, lambda x: isinstance(x, int), lambda x: [str(x)]),
        dict[str, Any]: spec(1, "JSON", lambda words: words[0], lambda _: True, lambda x: [json.dumps(x)]),
    }
    registry.primitive_rule(lambda info: specs.get(info.type))
    booleans = {flag(name) for name, kind in get_type_hints(Args).items() if kind in (bool, bool | None)}
    words, rewritten = list(sys.argv[1:] if argv is None else argv), []
    while words:
        word = words.pop(0)
        name, _, value = word.replace("_", "-").partition("=")
        if name in booleans:
            value = value or (words.pop(0) if words and not words[0].startswith("-") else "True")
            word = f"{name}={value.capitalize()}"
        elif name.replace("--no-", "--") in booleans and not value:
            word = f"{name.replace('--no-', '--')}=False"
        rewritten.append(word)
    return tyro.cli(Args, args=rewritten, config=(tyro.conf.FlagConversionOff,), registry=registry)


def main() -> None:
    try:
        train(parse_args())
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:  # before training began
        sys.exit(130)


if __name__ == "__main__":
    main()
