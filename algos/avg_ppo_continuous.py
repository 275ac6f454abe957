"""Average-reward policy optimization, APO (Ma et al. 2021, arXiv:2106.03442), for continuous actions.

PPO without a discount. The goal is reward per step in the long run, so a reward counts in full however late it
comes. Sums of rewards would then be infinite, so each is measured against the current reward rate, and a
state's value is how much more than usual it leads to.

    python avg_ppo_continuous.py --env-id Swimmer-v4
    python avg_ppo_continuous.py --env-id Hopper-v4 --reset-cost 100
    python avg_ppo_continuous.py --env-id my_module:Goal-v0 --reset-cost 0    # where ending is a success

Departures from the paper:
  - A termination leads to the next start state at a cost (Zhang and Ross 2021, arXiv:2106.07329).
  - Observations and value targets are standardised by running moments, advantages per batch.
  - A time limit is no terminal state: the value of the last observation stands in for the rest.
  - The policy acts in [-1, 1], mapped onto the action bounds. A mean that strays outside is pulled back.
  - The actor's lambda falls as training goes on, as far as the task is noisy (see `estimate`).
  - Values have a floor (see `price_endings`).
  - Targets are estimated again between epochs (Andrychowicz et al. 2020, arXiv:2006.05990).
  - Hidden layers take Muon's steps (see `PolicyOptimizer`). Unlike in ppo_continuous.py, --desired-kl is off.
  - The next batch is played during the update, by weights that are one update old (see `Player`).
  - The action noise is made to shrink near the end.
  - The critic has layer normalisation and ReLUs, and the defaults favour few, large gradient steps.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "av>=12.3", "envpool>=1.2.4", "filelock>=3.30", "gymnasium>=1.1", "numpy>=1.23.5",
#     "torch>=2.6", "tqdm>=4.64", "tyro>=1", "wandb>=0.31",
# ]
# ///

import collections
import contextlib
import copy
import ctypes
import difflib
import errno
import functools
import hashlib
import importlib.metadata
import json
import math
import multiprocessing.connection
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple, Self, get_args, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm


class Range(NamedTuple):
    """The values that a flag may take. It stands in the flag's type, and `check_args` refuses any other."""

    text: str
    holds: Callable[[Any], bool]


PositiveInt = Annotated[int, Range("at least 1", lambda x: x >= 1)]
NonNegativeInt = Annotated[int, Range("at least 0", lambda x: x >= 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda x: x >= 0)]
ZeroToOne = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]


@dataclass
class Args:
    """Train a policy with average-reward PPO on an environment with continuous actions."""

    env_id: str = "HalfCheetah-v4"  # an envpool id, or a Gymnasium one such as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 1_000_000  # steps summed over all environments, rounded up to a whole batch

    num_envs: PositiveInt = 32  # environments stepped together
    num_steps: PositiveInt = 128  # steps per environment in a batch
    num_minibatches: PositiveInt = 8  # gradient steps per epoch
    update_epochs: PositiveInt = 4  # passes over each batch
    learning_rate: NonNegative = 2e-3  # Adam's step size
    anneal_lr: bool = True  # decay the learning rate linearly to zero, and with it the desired KL
    desired_kl: NonNegative = 0.0  # the actor's rate adapts until a batch moves the policy this far; 0 turns that off
    muon: bool = True  # orthogonalise the steps of the hidden layers; if false, the optimizer is plain Adam
    overlap: bool = True  # play the next batch during the update, and so with the weights from before it
    alpha: float = 0.3  # share of the way that the reward rate and value bias move towards each batch's
    nu: ZeroToOne = 0.3  # strength of the average value constraint, which holds the mean value at 0
    continuing: bool = True  # a termination leads on to the next start; if false, to a value of 0, as in the paper
    reset_cost: float | None = None  # what a termination costs, in reward units; if unset, --reset-steps decides
    reset_steps: NonNegative = 70.0  # what a termination costs, in steps' worth of the average absolute reward
    trap_steps: NonNegative = 100.0  # how much worse than a termination a state can be valued, in the same unit
    gae_lambda: ZeroToOne = 0.985  # 0 trusts the critic, 1 trusts the observed rewards
    lambda_decay: ZeroToOne = 0.4  # largest share of lambda that the actor's advantages have lost by the end
    estimate_every: PositiveInt = 2  # epochs after which the improved critic estimates the targets again
    norm_adv: bool = True  # standardise the advantages of each batch
    clip_coef: Positive = 0.2  # how far from 1 the probability ratio is rewarded for moving
    clip_vloss: bool = False  # clip the value's change likewise, in standard deviations of the returns
    ent_coef: NonNegative = 0.001  # weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # weight of the value loss
    bound_coef: NonNegative = 0.0  # weight of the penalty on action means beyond the bounds
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this
    target_kl: Positive | None = None  # skip a batch's remaining epochs once the policy has moved this far
    hidden_size: PositiveInt | None = None  # width of the hidden layers; if unset, 64 in the actor, 128 in the critic
    tanh_actor: bool = True  # the paper's actor, in place of one with layer normalisation and SiLUs
    init_noise: Positive = 1.2  # initial length of the action noise over all dimensions, with the bounds at -1 and 1
    noise_decay: NonNegative = 1.0  # how much is taken off the noise's log std, nearly all of it near the end
    critic_only: list[str] = field(default_factory=list)  # entries of a Dict observation that the actor must not see

    cuda: bool = True  # use the GPU if there is one
    compile: bool | None = None  # torch.compile, with CUDA graphs on a GPU; if unset, on a GPU only
    torch_deterministic: bool = True  # ask cuDNN for reproducible kernels
    num_threads: PositiveInt | None = None  # cores for the whole run; if unset, all that the process may use
    subprocess_envs: bool = False  # give each Gymnasium environment a process of its own
    run_dir: Path | None = None  # where the run is stored, or resumed from; if unset, a new one under runs/
    init_from: Path | None = None  # start from the weights of this run directory, or of one of its checkpoints/
    save_model: bool = True  # keep a checkpoint
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    keep_every: PositiveInt | None = None  # steps between the policies that are kept in checkpoints/
    eval_episodes: NonNegativeInt = 10  # episodes of the final evaluation
    capture_video: bool = False  # record the final evaluation's first episode
    exp_name: str = Path(__file__).stem  # names the experiment in W&B and in the default run directory
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "briskrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    tensorboard: bool = False  # also write TensorBoard scalars
    log_info: list[str] = field(default_factory=list)  # entries of `info`, whose means are logged as info/KEY

    def __post_init__(self) -> None:
        check_args(self)
        if not 0 < self.alpha <= 1:
            raise UsageError(f"--alpha must be above 0 and at most 1, not {self.alpha}.")
        if self.reset_cost is not None and not self.continuing:
            raise UsageError("--reset-cost must be left out with --no-continuing.")
        if self.num_minibatches > self.batch_size:
            raise UsageError(
                f"--num-minibatches must be at most --num-envs x --num-steps, {self.batch_size}, "
                f"not {self.num_minibatches}."
            )

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


# What benchmark.check and benchmark.speed must know about this script. Keep it true in a fork.
TRAITS = {"objective": "average", "peer": "ppo"}


class Normaliser(nn.Module):
    """Standardises by the mean and variance of everything that `update` has been shown, whatever its units.

    An input that has never varied stays at 0 even if it later moves, since no weight has learned what that means.
    """

    CONSTANT = 2.0**60  # the `std` of such an input

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.ones(shape))  # the divisor

    def update(self, x: Tensor) -> None:
        """Merge in the moments of a batch, [rows, *shape]."""
        self.count.add_(len(x))
        weight = (len(x) / self.count.double()).to(x.dtype)  # the batch's share of all seen; at first exactly 1
        shift = x.mean(0) - self.mean
        self.var.lerp_(x.var(0, correction=0), weight)  # the variance within the old and the new rows,
        self.var.add_(weight * (1 - weight) * shift**2)  # and that between their means
        self.mean.add_(weight * shift)
        std = self.var.sqrt()
        rounding_error = 1e-6 * self.mean.abs() + 1e-14
        self.std.copy_(std.masked_fill(std <= rounding_error, self.CONSTANT))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, x: Tensor) -> Tensor:
        """Before the first update this is 0, so an untrained critic's guesses cannot drown small rewards."""
        return x * self.var.sqrt() + self.mean


class MovingAverage(nn.Module):
    """Starts at the mean of the first batch, then moves `alpha` of the way to each later batch's."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.weight = nn.Buffer(torch.tensor(1.0))
        self.mean = nn.Buffer(torch.tensor(0.0))

    def update(self, x: Tensor) -> None:
        self.mean.lerp_(x.mean(), self.weight)
        self.weight.fill_(self.alpha)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Select(nn.Module):
    """A layer that passes on only these columns."""

    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.columns)


MAX_OBS = 10  # standardised observations are clipped at this many standard deviations
BOUND_MARGIN = 0.1  # how far beyond a bound an action mean may lie without a penalty


class Agent(nn.Module):
    """A Gaussian policy and a value function. Both networks take `normalise(obs)`."""

    def __init__(self, args: Args, spaces: "Spaces") -> None:
        super().__init__()
        self.obs_norm = Normaliser(spaces.obs_size)
        self.value_norm = Normaliser()
        self.reward_rate = MovingAverage(args.alpha)  # reward per step, reset costs included
        self.reward_size = MovingAverage(args.alpha)  # absolute reward per step
        self.value_bias = MovingAverage(args.alpha)  # the mean value
        width = args.hidden_size or 64
        _, columns = actor_view(spaces, args.critic_only)
        first, second = linear(len(columns), width), linear(width, width)
        last = linear(width, spaces.action_size, gain=0.01)  # so that every state starts with a mean near 0
        if args.tanh_actor:
            self.actor = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)
        else:
            self.actor = nn.Sequential(first, nn.LayerNorm(width), nn.SiLU(), second, nn.SiLU(), last)
        if args.critic_only:
            self.actor.insert(0, Select(columns))
        width = args.hidden_size or 128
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
        self.bounded = nn.Buffer(torch.tensor(spaces.bounded, dtype=torch.float32).flatten())  # 0 if it has no bounds

    def normalise(self, obs: Tensor) -> Tensor:
        return self.obs_norm(obs).clamp(-MAX_OBS, MAX_OBS)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Unit Gaussian noise samples the policy, and zero noise gives its most likely action."""
        means = self.actor(self.normalise(obs))  # [..., action_size]
        return means.addcmul(self.log_std.exp(), noise)  # means + std * noise, in one operation

    def log_prob(self, obs: Tensor, actions: Tensor) -> Tensor:
        return gaussian_log_prob(actions, self.actor(self.normalise(obs)), self.log_std)

    def value(self, obs: Tensor) -> Tensor:
        """The expected sum of rewards beyond the reward rate, in the environment's reward units."""
        return self.value_norm.inverse(self.critic(self.normalise(obs)).squeeze(-1))


class Rollout(NamedTuple):
    """What happened, as [num_steps, num_envs, ...]. Where an episode ended, `next_obs` is its last observation."""

    obs: Tensor  # [num_steps, num_envs, obs_size]
    actions: Tensor  # as they were sampled, before `Spaces.to_bounds`
    next_obs: Tensor
    rewards: Tensor  # [num_steps, num_envs], as are those below
    terminated: Tensor  # the task itself ended, so nothing follows
    done: Tensor  # the episode ended, perhaps only at a time limit
    real: Tensor  # always true, unless a custom vector environment spends a step on each reset


class Batch(NamedTuple):
    """What the loss needs, one row per step. Observations, values and returns are standardised."""

    obs: Tensor  # [rows, obs_size]
    actions: Tensor
    log_probs: Tensor  # [rows], as are those below. Under the weights at the start of the update.
    advantages: Tensor
    values: Tensor  # the critic's outputs so far, on which --clip-vloss centres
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


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and its parts. With ratio = new probability / old probability, the policy maximises

        min(ratio * advantage, clip(ratio, 1 - clip_coef, 1 + clip_coef) * advantage)

    The minimum is pessimistic: a move in the right direction pays only up to the clip, a wrong one costs in full.
    """
    means = agent.actor(batch.obs)  # [rows, action_size]
    log_probs = gaussian_log_prob(batch.actions, means, agent.log_std)  # [rows]
    ratio = (log_probs - batch.log_probs).exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    values = agent.critic(batch.obs).squeeze(-1)
    errors = nn.functional.mse_loss(values, batch.returns, reduction="none")
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        errors = torch.max(errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * errors.mean()

    # Beyond a bound all actions are clipped to the same one, so the reward alone cannot call a mean back.
    excess = nn.functional.softshrink(means, 1 + BOUND_MARGIN)  # 0 inside the margin, and else how far outside
    bound_loss = (excess**2 @ agent.bounded).mean()
    entropy = (agent.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()  # a Gaussian's

    loss = policy_loss + args.vf_coef * value_loss + args.bound_coef * bound_loss - args.ent_coef * entropy
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "ratio": ratio}


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 if the critic predicts the returns exactly, and 0 if it does no better than a constant."""
    return 1 - (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-8)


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

    def gradient(self, loss: Tensor) -> Tensor:
        grads = torch.autograd.grad(loss, self.parameters, materialize_grads=True)  # zeros for unused parameters
        return torch.cat([part.flatten() for part in grads])

    def minimise(self, loss: Tensor) -> Tensor:
        """Take one step down the gradient, and return the gradient's norm before clipping."""
        grad = self.gradient(loss)
        norm = torch.linalg.vector_norm(grad)
        self.flat.grad = grad * (self.max_grad_norm / norm).clamp(max=1)
        super().step()
        return norm

    def step(self, closure: Any = None) -> Any:
        raise RuntimeError("loss.backward() does not reach this optimizer. Call optimizer.minimise(loss) instead.")


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values moved to about 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T  # the same result, from smaller products
    a, b, c = 3.4445, -4.7750, 2.0315  # each round turns a singular value s into a s + b s^3 + c s^5
    x = matrix / (matrix.norm() + 1e-30)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)  # a x + (b gram + c gram^2) x
    return x


MAX_ACTOR_SCALE = 4.0  # a task that is solved gives no KL, and must not drive the rate up without end
MUON_SCALE = 0.2  # the root mean square of a Muon step over the learning rate, about that of an Adam step


class PolicyOptimizer(FlatAdam):
    """Takes Adam's step, and then changes it in two ways.

    A layer's gradient is dominated by a few directions. Muon (Jordan et al. 2024) moves a hidden layer equally far
    in all directions of its momentum instead.

    The actor's part is multiplied by a scale, which `adapt` steers so that each batch moves the policy by a desired
    KL divergence. No fixed rate does that, since the same step moves a policy with many actions much further.
    """

    def __init__(self, agent: Agent, args: Args) -> None:
        super().__init__(agent, args.learning_rate, args.max_grad_norm)
        self.param_groups[0]["actor_scale"] = 0.25 if args.desired_kl else 1.0  # kept here, so that it is saved
        self.actor = [p for p in agent.actor.parameters() if p.requires_grad]
        self.hidden: list[nn.Parameter] = []
        for network in (agent.actor, agent.critic) if args.muon else ():
            matrices = [p for p in network.parameters() if p.requires_grad and p.ndim == 2]
            self.hidden += matrices[:-1]  # the last is the output layer's
        self.change = torch.zeros_like(self.flat)
        self.change_of = self.by_parameter(self.change)

    def by_parameter(self, vector: Tensor) -> dict[nn.Parameter, Tensor]:
        """Each parameter's part of a flat vector, as a view in that parameter's shape."""
        parts = vector.split([p.numel() for p in self.parameters])
        return {p: part.view_as(p) for p, part in zip(self.parameters, parts)}

    def minimise(self, loss: Tensor) -> Tensor:
        before, settings = self.flat.clone(), self.param_groups[0]
        norm = super().minimise(loss)
        torch.sub(self.flat, before, out=self.change)
        momentum_of = self.by_parameter(self.state[self.flat]["exp_avg"])
        for p in self.hidden:
            length = MUON_SCALE * settings["lr"] * math.sqrt(max(p.shape))
            self.change_of[p].copy_(-length * orthogonalise(momentum_of[p]))
        for p in self.actor:
            self.change_of[p] *= settings["actor_scale"]
        torch.add(before, self.change, out=self.flat)
        return norm

    def adapt(self, kl: float, desired_kl: float) -> None:
        """Correct a part of the error, since one batch's KL is noisy. At most, halve or double the rate."""
        factor = min(max((desired_kl / max(kl, 1e-12)) ** 0.25, 0.5), 2.0)
        self.param_groups[0]["actor_scale"] = min(factor * self.param_groups[0]["actor_scale"], MAX_ACTOR_SCALE)


@torch.no_grad()
def collect(
    act: Callable[..., Tensor], envs: "Envs", run: "Run", num_steps: int, generator: torch.Generator | None = None
) -> Rollout:
    """Step the environments. Only the actor runs here: values and probabilities are cheaper in one batch."""
    observations, actions, steps = [], [], []
    for noise in torch.randn(num_steps, len(envs.obs), envs.spaces.action_size, generator=generator, device=run.device):
        with run.timer("inference"):
            obs = torch.from_numpy(envs.obs).to(run.device)  # [num_envs, obs_size]
            action = act(obs, noise)
            bounded_action = envs.spaces.to_bounds(action.cpu().numpy())
        with run.timer("simulator"):
            steps.append(envs.step(bounded_action))
        observations.append(obs)
        actions.append(action)

    def stack(arrays: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(arrays)).to(run.device)

    return Rollout(
        obs=torch.stack(observations),
        actions=torch.stack(actions),
        next_obs=stack([step.next_obs for step in steps]),
        rewards=stack([step.rewards for step in steps]),
        terminated=stack([step.terminated for step in steps]),
        done=stack([step.done for step in steps]),
        real=stack([step.real for step in steps]),
    )


class EnvState(NamedTuple):
    """`Envs.obs` and `Envs.real` at one moment."""

    obs: np.ndarray
    real: np.ndarray


class Played(NamedTuple):
    """A batch, as `Player` hands it over."""

    rollout: Rollout
    log_probs: Tensor  # [num_steps, num_envs], under the weights that played
    tally: "Tally"  # its steps and episodes, for the log
    afterwards: EnvState  # the environments themselves may have gone on since


class Player:
    """Plays batches with its own copy of the agent. With --overlap, it plays the next during the update on this one.

    That may happen in a second thread, which shares nothing with `train`: a batch's weights are fixed when it is
    ordered, and the noise has its own generator. So the run is the same without the thread, which only saves time.
    """

    def __init__(self, agent: Agent, envs: "Envs", run: "Run", args: Args) -> None:
        self.agent, self.copy, self.envs, self.run, self.args = agent, copy.deepcopy(agent), envs, run, args
        self.generator = torch.Generator(run.device).manual_seed(derive_seeds(args.seed, "noise", run.global_step)[0])
        # Only envpool lets go of Python's lock while it simulates, and is known to be safe in another thread.
        suits_thread = args.overlap and envs.is_pool and run.device.type == "cpu"
        self.thread, self.threaded = ThreadPoolExecutor(max_workers=1), suits_thread and count_threads(args) > 1
        self.act = self.copy.act if suits_thread else maybe_compile(self.copy.act, args)
        self.ordered: collections.deque[Callable[[], Played]] = collections.deque()

    def next_batch(self) -> Played:
        is_last = self.run.global_step + self.args.batch_size >= self.run.total_steps
        while len(self.ordered) < (2 if self.args.overlap and not is_last else 1):
            weights = {name: tensor.clone() for name, tensor in self.agent.state_dict().items()}
            job = functools.partial(self.play, weights)
            self.ordered.append(self.thread.submit(job).result if self.threaded else job)
        return self.ordered.popleft()()

    @torch.no_grad()
    def play(self, weights: dict[str, Tensor]) -> Played:
        self.copy.load_state_dict(weights)
        rollout = collect(self.act, self.envs, self.run, self.args.num_steps, self.generator)
        log_probs = self.copy.log_prob(rollout.obs, rollout.actions)
        return Played(rollout, log_probs, self.envs.take(), EnvState(self.envs.obs, self.envs.real))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.thread.shutdown(cancel_futures=True)


MAX_WEIGHT = 2.0  # of an advantage, in `correct_for_lag`


def correct_for_lag(batch: Batch, played: Played) -> Batch:
    """Weight each advantage by how much likelier its action is now than when it was played, up to a limit.

    The clip stays centred on the weights at the start of the update (Hilton et al. 2021, arXiv:2110.00641).
    """
    weights = (batch.log_probs - played.log_probs[played.rollout.real]).exp().clamp(max=MAX_WEIGHT)
    return batch._replace(advantages=weights * batch.advantages)


@torch.no_grad()
def price_endings(agent: Agent, first_obs: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """What a termination costs now, and the lowest value that a state may have, both in reward units.

    A state with no way out, such as an ant on its back, earns less than the rate for ever. Its value would sink
    without end, and scare the policy into standing still.
    """
    size = agent.reward_size.mean
    cost = args.reset_steps * size if args.reset_cost is None else torch.full_like(size, args.reset_cost)
    value_of_ending = agent.value(first_obs).mean() - cost.clamp(min=0)
    return cost, value_of_ending - args.trap_steps * size


def join_episodes(rollout: Rollout, envs: EnvState, first_obs: Tensor, cost: Tensor) -> Rollout:
    """Make each termination an ordinary step to the next start state, which pays `cost` less.

    Subtracting the reward rate cancels any reward for staying alive, so a free ending would be nothing to avoid.
    Where a vector environment has yet to spend a step on its reset, an earlier start, `first_obs`, stands in.
    """

    def following(column: Tensor, now: np.ndarray) -> Tensor:
        """Row t of the result is row t + 1 of the column, and the last is what the environments showed next."""
        return torch.cat([column[1:], torch.from_numpy(now).to(column.device)[None]])

    has_reset = following(rollout.real, envs.real)  # [num_steps, num_envs]
    starts = torch.where(has_reset[..., None], following(rollout.obs, envs.obs), first_obs)
    return rollout._replace(
        next_obs=torch.where(rollout.terminated[..., None], starts, rollout.next_obs),
        rewards=rollout.rewards - cost * rollout.terminated,
        terminated=torch.zeros_like(rollout.terminated),
        done=rollout.done & ~(rollout.terminated & has_reset),
    )


@torch.no_grad()
def estimate(
    agent: Agent, rollout: Rollout, log_probs: Tensor, floor: Tensor, progress: float, epoch: int, args: Args
) -> Batch:
    """Turn a rollout into targets: returns for the critic, advantages for the actor.

        delta[t] = reward[t] - reward_rate + V(next_obs[t]) - V(obs[t])

    Adding a constant to V changes no delta, so V could drift without end. The average value constraint takes
    nu * value_bias off the returns, which draws the mean of V to 0.

    A high lambda carries a reward far back, but with the noise of every step between. The critic averages that
    noise away, so it keeps the high lambda. The actor needs it only until the critic is good enough to trust,
    but where the deltas are small beside the rewards there is little noise to save, and it keeps its lambda too.
    """
    obs = agent.normalise(rollout.obs)
    critic_outputs = agent.critic(obs).squeeze(-1)  # [num_steps, num_envs]
    values, next_values = agent.value_norm.inverse(critic_outputs), agent.value(rollout.next_obs)
    if epoch == 0:
        agent.reward_rate.update(rollout.rewards[rollout.real])
        agent.value_bias.update(values[rollout.real])
    excess_rewards = rollout.rewards - agent.reward_rate.mean

    def gae(lam: float) -> Tensor:
        return compute_gae(excess_rewards, values, next_values, rollout.terminated, rollout.done, gamma=1.0, lam=lam)

    returns = (gae(args.gae_lambda) + values - args.nu * agent.value_bias.mean).clamp(min=floor)
    deltas = excess_rewards + next_values * ~rollout.terminated - values
    relative_std = deltas[rollout.real].std(correction=0) / (agent.reward_size.mean + 1e-30)
    noisiness = min(1.0, float(relative_std)) ** 2
    advantages = gae(args.gae_lambda * (1 - args.lambda_decay * progress * noisiness))

    real = rollout.real  # indexing by it turns [num_steps, num_envs, ...] into [rows, ...]
    advantages, returns = advantages[real], returns[real]
    if epoch == 0:
        agent.value_norm.update(returns)
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8 * agent.value_norm.std)
    return Batch(
        obs=obs[real],
        actions=rollout.actions[real],
        log_probs=log_probs[real],
        advantages=advantages,
        values=critic_outputs[real],
        returns=agent.value_norm(returns),
    )


def update(loss_fn: Callable[[Batch], Any], optimizer: FlatAdam, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One epoch of gradient steps. The metrics are its last minibatch's, and stay on the device."""
    # If some steps were not real, the % repeats a few rows in their place, since a compiled loss wants one shape.
    order = torch.randperm(args.batch_size, device=batch.obs.device) % len(batch.obs)
    for rows in order.tensor_split(args.num_minibatches):
        minibatch = Batch._make(column.index_select(0, rows) for column in batch)
        loss, parts = loss_fn(minibatch)
        grad_norm = optimizer.minimise(loss)
    ratio = parts.pop("ratio").detach()
    return parts | {
        "old_approx_kl": -ratio.log().mean(),
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "explained_variance": explained_variance(batch.values, batch.returns),
        "grad_norm": grad_norm,
    }


@torch.no_grad()
def shrink_noise(agent: Agent, old_progress: float, new_progress: float, args: Args) -> None:
    """Take noise_decay * progress^4 off the learned log std. Near the end, precision pays more than exploration."""
    agent.log_std.sub_(args.noise_decay * (new_progress**4 - old_progress**4))


def match_older_source(args: Args) -> Args:
    """A run from before --tanh-actor has such an actor and one width, so a run that starts from it gets them too."""
    with contextlib.suppress(UsageError):  # `Run` reports a source that cannot be read
        if args.init_from and "tanh_actor" not in (flags := load_config(Path(args.init_from))["args"]):
            return replace(args, tanh_actor=True, hidden_size=args.hidden_size or flags["hidden_size"])
    return args


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    # Set up
    args = match_older_source(args)
    spaces = read_spaces(args)
    device = set_up_torch(args)
    if args.reset_cost is not None:
        warn_unused(args, ["reset_steps"], "with --reset-cost")
    agent = Agent(args, spaces).to(device)
    optimizer = PolicyOptimizer(agent, args)
    if not args.overlap:  # with it the other cores simulate, and one thread rounds the same way on any number of them
        use_threads(args, work=len(optimizer.flat) * args.batch_size // args.num_minibatches)
    loss_fn = maybe_compile(lambda batch: ppo_loss(agent, batch, args), args)

    state = {"agent": agent, "optimizer": optimizer}
    with Run(args, spaces, device, state, **who_sees(spaces.obs_shape, args.critic_only)) as run:
        if run.finished:
            return run.dir
        seeds = derive_seeds(args.seed, "train", run.global_step, n=args.num_envs)
        with Envs(args, spaces, seeds) as envs, Player(agent, envs, run, args) as player:
            first_obs = torch.from_numpy(envs.obs).to(device)
            while run.global_step < run.total_steps:
                progress = run.global_step / run.total_steps
                annealing = 1 - progress if args.anneal_lr else 1
                learning_rate = optimizer.param_groups[0]["lr"] = args.learning_rate * annealing

                # 1. Act
                played = player.next_batch()
                rollout = played.rollout

                with run.timer("update"):
                    # Make the episodes one endless task
                    agent.reward_size.update(rollout.rewards[rollout.real].abs())
                    cost, floor = price_endings(agent, first_obs, args)
                    if args.continuing:
                        rollout = join_episodes(rollout, played.afterwards, first_obs, cost)
                    log_probs = agent.log_prob(rollout.obs, rollout.actions).detach()
                    for epoch in range(args.update_epochs):
                        # 2. Estimate returns and advantages
                        if epoch % args.estimate_every == 0:
                            batch = estimate(agent, rollout, log_probs, floor, progress, epoch, args)
                            batch = correct_for_lag(batch, played)
                        # 3. Learn
                        losses = update(loss_fn, optimizer, batch, args)
                        if args.target_kl is not None and losses["approx_kl"] > args.target_kl:
                            break
                    metrics = {f"losses/{name}": value.item() for name, value in losses.items()}
                    metrics["charts/actor_learning_rate"] = learning_rate * optimizer.param_groups[0]["actor_scale"]
                    metrics["charts/reward_rate"] = agent.reward_rate.mean.item()
                    metrics["charts/value_bias"] = agent.value_bias.mean.item()

                    # 4. Prepare for the next batch
                    if args.desired_kl:
                        optimizer.adapt(metrics["losses/approx_kl"], args.desired_kl * annealing**0.5)
                    shrink_noise(agent, progress, progress + played.tally.steps / run.total_steps, args)
                    agent.obs_norm.update(rollout.obs[rollout.real])  # only now, so that `log_probs` stayed true

                # 5. Log, and save when it is time
                run.log(played.tally, metrics | {"charts/learning_rate": learning_rate})
        run.finish()
    return run.dir


def load_policy(run_dir: str | Path, deterministic: bool = True) -> Callable[..., np.ndarray]:
    """The saved policy, on the CPU: raw observations in, one or a batch, and actions within bounds out."""
    checkpoint = load_own_checkpoint(Path(run_dir))
    spaces = Spaces(**checkpoint["spaces"])
    flags = {"tanh_actor": True} | load_config(Path(run_dir))["args"]  # a run from before that flag has such an actor
    args = Args(**flags)
    agent = Agent(args, spaces)
    agent.load_state_dict(checkpoint["agent"])
    visible, columns = actor_view(spaces, args.critic_only)

    @torch.no_grad()
    def policy(obs: Any, episode_start: np.ndarray | None = None) -> np.ndarray:
        inputs = torch.from_numpy(prepare_obs(obs, visible))
        if args.critic_only:  # zeros stand in for those entries, which the actor drops again
            inputs = inputs.new_zeros(len(inputs), spaces.obs_size).index_copy(1, torch.tensor(columns), inputs)
        shape = len(inputs), spaces.action_size
        noise = torch.zeros(shape) if deterministic else torch.randn(shape)
        return spaces.to_bounds(agent.act(inputs, noise).numpy())

    return one_or_many(policy, visible)


# ---- plumbing: no algorithm below. `python -m benchmark.sync` copies an edit here to the other scripts. ----
#
#   1. Flags and errors      parsing and checking the command line
#   2. Seeds and devices     seeds, threads, precision and torch.compile
#   3. Spaces                what this script can train on, and how it reaches the network
#   4. Environments          `Envs`: envpool or Gymnasium behind one `step`
#   5. The run directory     its files, and how they are written and read
#   6. Logs                  metrics.jsonl, W&B, TensorBoard and the progress bar
#   7. The run               `Run`: counting steps, checkpoints, resuming and signals
#   8. Evaluation and main   `evaluate`, video, and the exit status


# -- 1. Flags and errors --

# More than this would only exhaust memory or time.
MAX_FLAGS = {
    **dict.fromkeys(["num_envs", "num_threads", "hidden_size", "memory_size", "n_step", "queue_size"], 16_384),
    **dict.fromkeys(["batch_size", "min_batch_size", "eval_episodes"], 1_000_000),
}


class UsageError(ValueError):
    """The request cannot be met as it stands. Exit status 2."""


class RunError(RuntimeError):
    """The run failed, and a traceback would not help. Exit status 1."""


class EnvStoppedError(RunError):
    """The environment ended its own process, or a worker's. What was learned is sound, and is saved."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def info_keys(args: Args) -> Sequence[str]:
    return getattr(args, "log_info", ())  # an older fork's Args may lack it


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def warn_unused(args: Args, names: list[str], reason: str) -> None:
    """Say which of these flags were given, since they have no effect for this reason."""
    for entry in fields(args):
        if entry.name in names and getattr(args, entry.name) != entry.default:
            warn(f"{flag(entry.name)} has no effect {reason}.")


def advise_lower_rate() -> str:
    rates = [entry.name for entry in fields(Args) if re.fullmatch("learning_rate|(?!anneal).*_lr", entry.name)]
    return f"Lower {' or '.join(map(flag, rates))}"


def check_args(args: Args) -> None:
    """Hold each flag to the `Range` in its type, and turn --env-kwargs into a dict."""
    args.env_kwargs = read_env_kwargs(args.env_kwargs)
    for entry in fields(args):
        value = getattr(args, entry.name)
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{flag(entry.name)} must be finite, not {value!r}.")
        for kind in (entry.type, *get_args(entry.type)):  # the latter, to look inside `Positive | None`
            for allowed in getattr(kind, "__metadata__", ()):
                if isinstance(allowed, Range) and value is not None and not allowed.holds(value):
                    raise UsageError(f"{flag(entry.name)} must be {allowed.text}, not {value!r}.")
        if entry.name in MAX_FLAGS and (value or 0) > MAX_FLAGS[entry.name]:
            raise UsageError(f"{flag(entry.name)} must be at most {MAX_FLAGS[entry.name]}, not {value!r}.")
    args.total_timesteps = math.ceil(args.total_timesteps)


def read_env_kwargs(given: str | dict[str, Any]) -> dict[str, Any]:
    """JSON text or a dict, as config.json will give it back. NaN is refused, since it never equals itself."""
    infinities = {"Infinity": math.inf, "-Infinity": -math.inf}
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        return {**json.loads(text, parse_constant=lambda word: infinities[word])}
    except (ValueError, TypeError, KeyError):
        example = '{"terminate_when_unhealthy": false}'
        raise UsageError(f"--env-kwargs must be a JSON object such as '{example}', not {given!r}.") from None


def whole_number(words: list[str]) -> int:
    with contextlib.suppress(ValueError):
        if float(words[0]).is_integer():
            return int(words[0]) if words[0].isdigit() else int(float(words[0]))
    raise ValueError(f"must be a whole number such as 64 or 1e6, not {words[0]!r}.")


def spell_out_booleans(argv: Sequence[str]) -> list[str]:
    """Rewrite --cuda, --no-cuda and --cuda false as --cuda=True or --cuda=False. tyro takes only one style."""
    booleans = {flag(name) for name, kind in get_type_hints(Args).items() if kind in (bool, bool | None)}
    words, rewritten = list(argv), []
    while words:
        word = words.pop(0)
        name, _, value = word.replace("_", "-").partition("=")
        if name in booleans:
            if not value and words and not words[0].startswith("-"):
                value = words.pop(0)
            word = f"{name}={value.capitalize() or True}"
        elif name.replace("--no-", "--") in booleans and not value:
            word = f"{name.replace('--no-', '--')}=False"
        rewritten.append(word)
    return rewritten


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """tyro's parser, taught 1e6, JSON, and every spelling of a boolean."""
    spec, registry = tyro.constructors.PrimitiveConstructorSpec, tyro.constructors.ConstructorRegistry()
    specs: dict[Any, Any] = {
        int: spec(1, "INT", whole_number, lambda x: isinstance(x, int), lambda x: [str(x)]),
        dict[str, Any]: spec(1, "JSON", lambda words: words[0], lambda _: True, lambda x: [json.dumps(x)]),
    }
    registry.primitive_rule(lambda info: specs.get(info.type))
    words = spell_out_booleans(sys.argv[1:] if argv is None else argv)
    return tyro.cli(Args, args=words, config=(tyro.conf.FlagConversionOff,), registry=registry)


# -- 2. Seeds and devices --


def derive_seeds(*purpose: int | str, n: int = 1) -> list[int]:
    """Unrelated seeds. The usual seed + i would give runs 1 and 2 nearly the same environments."""
    return random.Random(repr(purpose)).sample(range(2**31), n)


def seed_globals(*purpose: int | str) -> None:
    for seed_fn in (random.seed, np.random.seed, torch.manual_seed):
        seed_fn(derive_seeds(*purpose)[0])


def count_threads(args: Args) -> int:
    """--num-threads, or else the cores that this process may use."""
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


def can_compile(args: Args) -> bool:
    """Whether to use torch.compile. If it fails here, that is an error only when --compile asked for it."""
    on_gpu = args.cuda and torch.cuda.is_available()
    if not (on_gpu if args.compile is None else args.compile):
        return False
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda" if on_gpu else "cpu"))
    except Exception as error:
        cause = "torch.compile fails here (" + str(error).strip().partition("\n")[0] + ")"
        if args.compile:
            needed = "Triton and a C compiler" if on_gpu else "a C++ compiler"
            raise UsageError(f"{cause}. Install {needed}, or pass --no-compile.") from error
        warn(f"{cause}, so this run is not compiled.")
        return False
    return True


def maybe_compile(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """Compile a function that draws no noise and steps no optimizer, which a CUDA graph would freeze."""
    if not can_compile(args):
        return function
    on_gpu = args.cuda and torch.cuda.is_available()
    compiled = torch.compile(function, mode="reduce-overhead" if on_gpu else None, dynamic=False)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the graph may now overwrite its previous outputs
        outputs = compiled(*inputs)
        return outputs.clone() if isinstance(outputs, Tensor) else outputs  # a rollout keeps its actions

    return call


# -- 3. Spaces --


def obs_layout(space: Any) -> Any:
    """How to flatten a space, as plain data: a dict of layouts, the values to one-hot encode, or None for an array."""
    if (parts := parts_of(space)) is not None:
        return {key: obs_layout(part) for key, part in parts.items()}
    if isinstance(space, gym.spaces.Discrete):
        return list(range(space.start, space.start + space.n))
    if isinstance(space, gym.spaces.MultiDiscrete):
        return tuple(list(range(start, start + n)) for start, n in zip(space.start.flat, space.nvec.flat))
    return None


def obs_shape(space: Any) -> Any:
    parts = parts_of(space)
    return list(space.shape) if parts is None else {key: obs_shape(part) for key, part in parts.items()}


def describe_obs(space: Any) -> dict[str, Any]:
    """The fields of `Spaces` for these observations."""
    size = int(gym.spaces.flatdim(space))
    return dict(obs_layout=obs_layout(space), obs_size=size, obs_shape=obs_shape(space), obs_origin=None)


def flatten_obs(obs: Any, layout: Any, dtype: Any = np.float32) -> np.ndarray:
    if isinstance(layout, dict):
        return np.hstack([flatten_obs(obs[key], entry, dtype) for key, entry in layout.items()])
    rows = np.reshape(obs, (len(obs), -1))
    if isinstance(layout, tuple):  # a MultiDiscrete has values for each column
        return np.hstack([flatten_obs(column, values, dtype) for column, values in zip(rows.T, layout)])
    return (rows if layout is None else rows == layout).astype(dtype)


@dataclass
class Spaces:
    """Translates between the environment's spaces and flat vectors. Saved, so a policy loads without its task."""

    obs_layout: Any
    obs_size: int
    action_low: Any
    action_high: Any
    action_dtype: str
    obs_shape: Any = None  # of one raw observation; for a Dict or a Tuple, a dict of shapes
    obs_origin: Any = 0  # what `prepare_obs` subtracts; None until it has seen an observation

    def __post_init__(self) -> None:
        self.low, self.high = np.array(self.action_low), np.array(self.action_high)
        self.action_size = self.low.size
        self.bounded = self.high / 2 - self.low / 2 < 1e6  # a wider range is a way to write "no limit"
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.centre, self.scale = np.clip((low + high) / 2, self.low, self.high), (high - low) / 2

    def to_bounds(self, actions: np.ndarray) -> np.ndarray:
        actions = self.centre + self.scale * actions.reshape(len(actions), *self.low.shape)
        return actions.clip(self.low, self.high).astype(self.action_dtype)


FAR_FROM_ZERO = 1000


def prepare_obs(obs: Any, spaces: Spaces) -> np.ndarray:
    """What the networks take of a batch of raw observations: flat float32 vectors.

    Far from 0, float32 would round small changes away. So a number that starts there is measured from that start.
    """
    if spaces.obs_origin is None:
        first = flatten_obs(obs, spaces.obs_layout, np.float64)[0]
        is_far = np.abs(first) > FAR_FROM_ZERO
        spaces.obs_origin = np.where(is_far, first, 0).tolist() if is_far.any() else 0
    rows = flatten_obs(obs, spaces.obs_layout, np.float64 if spaces.obs_origin else np.float32)
    if rows.shape[1] != spaces.obs_size:
        raise UsageError(f"expected observations of {spaces.obs_size} numbers each, not {rows.shape[1]}.")
    return check_finite("observation", (rows - spaces.obs_origin).astype(np.float32) if spaces.obs_origin else rows)


def is_one_obs(obs: Any, spaces: Spaces) -> bool:
    if spaces.obs_shape is None:  # a checkpoint may hold only the size, which `prepare_obs` checks
        return spaces.obs_layout is None and spaces.obs_size > 1 and np.shape(obs) == (spaces.obs_size,)
    return leading_axes(obs, spaces.obs_shape) == ()


def env_spaces(args: Args) -> tuple[Any, Any]:
    """Open one environment, and return its observation space and its action space."""
    run_dir, folder = (args.run_dir or new_run_dir(args)), Path.cwd()
    with open_env(args, seeds=[0]) as env:
        if envpool_task(args) and env.config["max_num_players"] > 1:
            raise UsageError(f"{args.env_id} has several players. Wrap it as a Gymnasium environment for one.")
        observations, actions = env.single_observation_space, env.single_action_space
        if (keys := info_keys(args)) and envpool_task(args):  # a pool has the same entries at every step
            if unknown := describe_unknown(keys, info := env.reset()[1]):
                raise UsageError(unknown)
            read_info(info, keys, np.ones(1, bool))
    if Path.cwd() != folder:  # the environment changed it, and the run must not follow
        args.run_dir = folder / run_dir
        if source := getattr(args, "init_from", None):
            args.init_from = folder / source
    return observations, actions


def parts_of(space: gym.Space[Any]) -> dict[Any, Any] | None:
    """The spaces in a Dict by key, or in a Tuple by index. None for any other space."""
    if isinstance(space, gym.spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, gym.spaces.Dict) else None


def can_flatten(space: gym.Space[Any]) -> bool:
    """Whether it suits a network for vectors: it is made of numbers, and holds no image."""
    if (parts := parts_of(space)) is not None:
        return all(map(can_flatten, parts.values()))
    if not isinstance(space, gym.spaces.Box):
        return isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)
    if space.dtype == np.uint8:
        return len(space.shape) < 2 or math.prod(space.shape) < 256
    return len(space.shape) < 3 or sorted(space.shape)[-2] < 20  # planes up to 19 wide are a board


def is_numeric(space: gym.Space[Any]) -> bool:
    if (parts := parts_of(space)) is not None:
        return all(map(is_numeric, parts.values()))
    return can_flatten(space) or isinstance(space, gym.spaces.Box)


def script_for(observations: Any, actions: Any) -> list[str]:
    """Which of the PPO scripts take these spaces, the simplest first."""
    is_continuous = isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"
    is_discrete = isinstance(actions, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)
    is_frame = isinstance(observations, gym.spaces.Box) and observations.dtype == np.uint8
    takes = {
        "ppo_continuous.py": can_flatten(observations) and is_continuous,
        "ppo_discrete.py": can_flatten(observations) and is_discrete,
        "ppo_atari.py": is_frame and 2 <= len(observations.shape) <= 4 and isinstance(actions, gym.spaces.Discrete),
        "ppo_multimodal.py": is_numeric(observations) and (is_continuous or is_discrete),
    }
    return [name for name in takes if takes[name]]


def check_spaces(observations: Any, actions: Any, like: str, needs: str) -> None:
    """Refuse spaces that the PPO script `like` would not take, and name a script that does."""
    if like not in (scripts := script_for(observations, actions)):
        convert = "no script takes those. In a wrapper, drop any text, and make the actions all floats or all discrete"
        raise UsageError(
            f"this script needs {needs}. The environment has observations {observations} and actions {actions}: "
            f"{f'use {scripts[0]}' if scripts else convert}."
        )


def leading_axes(obs: Any, shape: Any) -> tuple[int, ...]:
    """() for one observation of this shape, and (n,) for a batch. A Dict or Tuple has a dict of shapes."""
    if isinstance(shape, dict):
        try:
            found = {leading_axes(obs[key], part) for key, part in shape.items()}
        except (KeyError, IndexError, TypeError):
            raise UsageError(f"an observation must have the entries {shape}, each of that shape.") from None
        if len(found) != 1:
            raise UsageError(f"the entries of an observation must have one batch size, not {sorted(found)}.")
        return found.pop()
    given, shape = np.shape(obs), tuple(shape)
    if shape not in (given, given[1:]):
        raise UsageError(f"expected an observation of shape {shape}, or a batch of them, not shape {given}.")
    return given[: len(given) - len(shape)]


def one_or_many(policy: Callable[..., np.ndarray], spaces: Spaces) -> Callable[..., np.ndarray]:
    """Let a policy for batches take one observation too, and refuse any other shape."""

    def as_batch(obs: Any, shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: as_batch(obs[key], part) for key, part in shape.items()}
        return np.asarray(obs)[None]

    def checked_policy(obs: Any, episode_start: Any = None) -> np.ndarray:
        if not is_one_obs(obs, spaces):
            return policy(obs, episode_start)
        starts = None if episode_start is None else np.reshape(episode_start, 1)
        return policy(as_batch(obs, spaces.obs_shape), starts)[0]

    return checked_policy


def entry_paths(shape: Any, path: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]:
    """The keys that lead to each array of an observation, given its `obs_shape`."""
    if not isinstance(shape, dict):
        return [path]
    return [found for key, part in shape.items() for found in entry_paths(part, (*path, key))]


def entry_at(nested: Any, path: Sequence[Any]) -> Any:
    return entry_at(nested[path[0]], path[1:]) if path else nested


def entry_name(path: Sequence[Any]) -> str:
    return ".".join(map(str, path)) or "obs"


def actor_paths(shape: Any, critic_only: list[str]) -> list[tuple[Any, ...]]:
    """The paths of the arrays that --critic-only leaves to the actor."""
    paths = entry_paths(shape)
    names = {path: [entry_name(path[: i + 1]) for i, key in enumerate(path) if isinstance(key, str)] for path in paths}
    known = sorted(set().union(*names.values()))
    if unknown := [key for key in critic_only if key not in known]:
        has = f"Its entries are {known}" if known else "It is not a Dict, so remove the flag"
        raise UsageError(f"--critic-only {unknown[0]}: the observation has no such entry. {has}.")
    if not (visible := [path for path in paths if set(names[path]).isdisjoint(critic_only)]):
        raise UsageError("--critic-only hides the whole observation. Leave the actor at least one entry.")
    return visible


def keep_entries(nested: Any, paths: list[tuple[Any, ...]]) -> Any:
    """A layout or a shape, with only the entries at these paths."""
    if paths == [()]:
        return nested
    keys = dict.fromkeys(path[0] for path in paths)
    return {key: keep_entries(nested[key], [path[1:] for path in paths if path[0] == key]) for key in keys}


def who_sees(shape: Any, critic_only: list[str]) -> dict[str, list[str]]:
    """Facts for `Run`, if the observation has entries."""
    seen = {"actor_sees": actor_paths(shape, critic_only), "critic_sees": entry_paths(shape)}
    return {who: [*map(entry_name, paths)] for who, paths in seen.items() if isinstance(shape, dict)}


def actor_view(spaces: Spaces, critic_only: list[str]) -> tuple[Spaces, list[int]]:
    """The spaces without the entries of --critic-only, and the columns of a flat observation that are left."""
    if not critic_only:
        return spaces, list(range(spaces.obs_size))
    visible, is_visible = actor_paths(spaces.obs_shape, critic_only), []
    for path in entry_paths(spaces.obs_shape):
        flat = flatten_obs(np.zeros((1, *entry_at(spaces.obs_shape, path))), entry_at(spaces.obs_layout, path))
        is_visible += [path in visible] * flat.size
    columns = np.flatnonzero(is_visible).tolist()
    layout, shape = keep_entries(spaces.obs_layout, visible), keep_entries(spaces.obs_shape, visible)
    origin = spaces.obs_origin and [spaces.obs_origin[column] for column in columns]
    return replace(spaces, obs_layout=layout, obs_size=len(columns), obs_shape=shape, obs_origin=origin), columns


def check_same_spaces(saved: dict[str, Any], spaces: Spaces, cause: str) -> None:
    now = {name: value for name, value in asdict(spaces).items() if name != "obs_origin"}
    if changes := [f"{name} was {saved[name]}, and is now {x}" for name, x in now.items() if saved.get(name, x) != x]:
        raise UsageError(
            f"{cause} changes the spaces that the policy was trained on: {'; '.join(changes)}. "
            "Use an environment with the same spaces, or train from scratch."
        )


def check_rollout_size(size: int, limit_gib: int) -> None:
    if size > limit_gib * 2**30:
        raise UsageError(
            f"a rollout would take {size / 2**30:,.1f} GiB, and the limit is {limit_gib} GiB. "
            "Lower --num-envs or --num-steps."
        )


def read_spaces(args: Args) -> Spaces:
    """Look at one environment, and refuse what this script cannot train."""
    observations, actions = env_spaces(args)
    check_spaces(observations, actions, like="ppo_continuous.py", needs="continuous actions, and no images")
    obs = describe_obs(observations)
    check_rollout_size(4 * args.batch_size * (2 * obs["obs_size"] + actions.low.size + 2), limit_gib=2)
    return Spaces(
        **obs, action_low=actions.low.tolist(), action_high=actions.high.tolist(), action_dtype=actions.dtype.name
    )


# -- 4. Environments --


def import_envpool() -> Any:
    """In envpool 1.2.5, MuJoCo can only render if EGL was loaded first."""
    if sys.platform == "linux" and "envpool" not in sys.modules:
        with contextlib.suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    warnings.filterwarnings("ignore", ".*precision lowered by casting")
    return importlib.import_module("envpool")


def envpool_task(args: Args) -> dict[str, Any] | None:
    """envpool's arguments for this environment, or None if it is Gymnasium's."""
    if args.env_id in import_envpool().list_all_envs():
        return {"task_id": args.env_id, **args.env_kwargs}
    if re.fullmatch("(ALE/|[^:]*NoFrameskip-)[^:]*", args.env_id) and args.env_id not in gym.registry:
        raise UsageError(f"{args.env_id} is an Atari game: use ppo_atari.py.")
    return None


def make_vector_env(args: Args, seeds: list[int], render: bool = False) -> Any:
    """One environment per seed: envpool's if it has the id, and otherwise Gymnasium's."""
    task = envpool_task(args)
    ours = "num_envs batch_size num_threads seed env_seed env_type max_num_players render_mode vectorization_mode"
    for name in args.env_kwargs:
        if name in ours.split() or (task and name == "task_id"):
            raise UsageError(f"the script sets {name!r} itself. Remove it from --env-kwargs, and see --help.")
    options = {"render_mode": "rgb_array"} if render else {}
    if task is None:
        return make_gymnasium_env(args, len(seeds), args.env_kwargs | options)
    envpool, threads = import_envpool(), min(count_threads(args), len(seeds))
    try:
        return envpool.make_gymnasium(num_envs=len(seeds), env_seed=seeds, num_threads=threads, **task, **options)
    except ImportError as error:
        raise UsageError(f"{args.env_id} cannot start: {error}") from error
    except (TypeError, ValueError, AssertionError) as error:
        defaults = envpool.make_spec(task["task_id"]).config._asdict()
        first = list(defaults).index("max_episode_steps")  # those before it belong to the pool, not the task
        advice = f"It takes {dict(list(defaults.items())[first:])}."
        if args.env_id in gym.registry and "episodic_life" not in task:
            advice += f" For Gymnasium's version and its arguments, pass --env-id gymnasium:{args.env_id}"
        raise UsageError(f"{args.env_id} refuses --env-kwargs {args.env_kwargs}. {advice}") from error


def find_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    """Look a Gymnasium id up, after importing the module that it names, if any."""
    module, _, name = env_id.rpartition(":")
    if module:
        if not all(part.isidentifier() for part in module.split(".")):
            raise UsageError(f"{module!r} is not a module name. Write --env-id as my_module:MyEnv-v0.")
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # an import inside the user's module
            advice = "Install it, or run from the folder that holds it."
            raise UsageError(f"there is no module {module!r}. {advice}") from error
    if name not in gym.registry:
        hint = suggest_ids(name, [*gym.registry, *import_envpool().list_all_envs()])
        raise UsageError(f"there is no environment {name!r}. {hint}Name your own as my_module:MyEnv-v0.")
    return gym.registry[name]


def suggest_ids(name: str, known: list[str]) -> str:
    """The closest ids, whatever the namespace, the case and the punctuation."""
    plain = {re.sub(r".*/|[\W_]", "", env_id).lower(): env_id for env_id in [name, *known]}
    near = difflib.get_close_matches(next(iter(plain)), [key for key in plain if plain[key] != name], cutoff=0.6)
    return f"Did you mean {' or '.join(plain[key] for key in near)}? " if near else ""


Samples = dict[str, list[float]]  # by a metric's name, the values whose mean is logged
SUCCESS_RATE = "charts/success_rate"


def info_numbers(info: dict[str, Any], key: str, count: int) -> np.ndarray:
    """An entry as a number for each of `count` environments. None becomes NaN."""
    try:
        return np.broadcast_to(np.asarray(info[key], float).ravel(), count)
    except (TypeError, ValueError):
        advice = "Remove the key, or turn the entry into a number in a wrapper."
        raise UsageError(f"--log-info {key} needs one number a step, not {info[key]!r:.80}. {advice}") from None


def read_info(info: dict[str, Any], keys: Sequence[str], rows: np.ndarray) -> Samples:
    """These rows of a vector environment's `info`. Where only some have an entry, `_KEY` says which."""
    samples = {}
    for key in keys:
        if key in info:
            numbers = info_numbers(info, key, len(rows))
            samples[f"info/{key}"] = numbers[rows & info.get(f"_{key}", True) & np.isfinite(numbers)].tolist()
    return samples


def read_successes(info: dict[str, Any], ended: np.ndarray) -> list[bool]:
    last = info.get("final_info", info)
    succeeded = last.get("is_success", last.get("success"))
    return [bool(x) for x in np.asarray(succeeded)[ended]] if np.shape(succeeded) == ended.shape else []


def describe_unknown(keys: Sequence[str], seen: Collection[str]) -> str:
    unknown = ", ".join(key for key in keys if key not in seen)
    names = sorted(name for name in seen if not name.startswith(("_", "final_info", "final_obs")))
    return unknown and f"--log-info {unknown}: the environment's info has had no such entry. It has {names}."


class TidyEnv(gym.Wrapper[Any, Any, Any, Any]):
    """One Gymnasium environment, made to behave the same in the training process and in a worker.

    Vector environments batch every entry of `info`, and fail if one changes its type. So only what is read passes.
    """

    def __init__(
        self, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any], training_pid: int, keys: Sequence[str]
    ) -> None:
        self.keys = keys
        self.in_worker = os.getpid() != training_pid
        if self.in_worker:  # a daemon may not start processes. To its parent it stays one, and ends with it.
            multiprocessing.current_process().daemon = False
        super().__init__(gym.make(spec, **kwargs))
        check_wrappers(self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self.in_worker and seed is not None:  # or all workers would draw the same numbers
            seed_globals(seed, "worker")
        obs, info = self.call(lambda: self.env.reset(seed=seed))  # a vector environment's options are its own
        has_mask = seed is not None and ("action_mask" in info or self.env.has_wrapper_attr("action_masks"))
        return obs, {"action_mask": True} if has_mask else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result: Any = self.call(lambda: self.env.step(action)) if self.in_worker else self.env.step(action)
        obs, reward, terminated, truncated, info = result
        if not isinstance(reward, float | int):
            if (reward := np.asarray(reward)).size != 1:
                raise RunError(f"a reward must be one number, not {reward}. Sum its parts in a wrapper.")
            reward = reward.item()
        succeeded = info.get("is_success", info.get("success")) if terminated or truncated else None
        kept: Any = {"is_success": bool(succeeded)} if succeeded is not None and np.ndim(succeeded) == 0 else {}
        if self.keys:  # the other entries pass by name only
            numbers = {key: float(info_numbers(info, key, 1)[0]) for key in self.keys if key in info}
            kept["log_info"] = {key: math.nan for key in map(str, info) if not key.startswith("_")} | numbers
        return obs, reward, bool(terminated), bool(truncated), kept

    def call(self, method: Callable[[], Any]) -> Any:
        try:
            result = method()
            check_obs(result[0], self.observation_space)
            return result
        except Exception as error:
            if not self.in_worker:
                raise
            raise RuntimeError(f"{type(error).__name__}: {error}") from error  # the original may not pickle


def check_obs(obs: Any, space: Any) -> None:
    """Shared memory would silently cast or broadcast an observation that does not fit its space."""
    if (parts := parts_of(space)) is not None:
        for key, part in parts.items():
            check_obs(obs[key], part)
    elif (obs := np.asarray(obs)).shape != space.shape or not np.can_cast(obs.dtype, space.dtype, "same_kind"):
        raise RunError(
            f"the environment declares observations as {space.dtype} {space.shape}, but returns {obs.dtype} "
            f"{obs.shape}. Correct its observation_space."
        )


def check_wrappers(env: gym.Env[Any, Any]) -> None:
    """Warn of wrappers that are meant for the learner. The script would take their output for the task's own."""
    changes_rewards = ""  # the name of the latest wrapper that does, from the outside in
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if isinstance(env, gym.wrappers.NormalizeObservation):
            warn(f"Leave out {name}: its statistics are not saved with the policy. The script normalises by itself.")
        if isinstance(env, gym.RewardWrapper | gym.wrappers.NormalizeReward):
            changes_rewards = name
        hides_score = gym.wrappers.NormalizeReward | gym.wrappers.ClipReward | gym.wrappers.RecordEpisodeStatistics
        if changes_rewards and isinstance(env, hides_score):
            warn(f"Leave out {changes_rewards}: returns are logged in its units. The script scales rewards by itself.")
        env = env.env


def make_gymnasium_env(args: Args, count: int, kwargs: dict[str, Any]) -> Any:
    name = args.env_id.rpartition(":")[2]
    try:
        spec = find_spec(args.env_id)
        clips_rewards = str(spec.vector_entry_point).startswith("ale_py")
        if spec.vector_entry_point and not ((args.subprocess_envs or clips_rewards) and spec.entry_point):
            return gym.make_vec(spec, count, vectorization_mode="vector_entry_point", **kwargs)
        vector_env = gym.vector.AsyncVectorEnv if args.subprocess_envs else gym.vector.SyncVectorEnv
        make = functools.partial(TidyEnv, spec, kwargs, os.getpid(), info_keys(args))
        return vector_env([make] * count, autoreset_mode="Disabled")
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{name} needs another package: {error}") from error
    except ImportError as error:
        if ":" in args.env_id and not args.env_id.startswith("gymnasium:"):
            raise  # from the user's own code, where the traceback helps
        hint = suggest_ids(name, import_envpool().list_all_envs())
        raise UsageError(f"{name} cannot start: {error} {hint}") from error
    except TypeError as error:
        match = re.search("unexpected keyword argument '(.*?)'", str(error))
        if not match or match[1] not in args.env_kwargs:
            raise
        raise UsageError(f"{name} takes no {match[1]!r}. Correct it in --env-kwargs, or remove it.") from error


@contextlib.contextmanager
def open_env(args: Args, seeds: list[int], render: bool = False) -> Iterator[Any]:
    """A vector environment that is closed afterwards. If it exits or a worker dies, that becomes an error."""
    env, workers = None, []
    try:
        env = make_vector_env(args, seeds, render)
        workers = env.processes if isinstance(env, gym.vector.AsyncVectorEnv) else []
        yield env
    except BaseException as error:
        lost_worker = args.subprocess_envs and isinstance(error, EOFError | ConnectionError)
        statuses = stop_workers(workers, wait=lost_worker)
        if workers:
            vars(env)["closed"] = True  # a polite close would wait for them
        if lost_worker:
            endings = {signal.Signals(-code).name if code < 0 else f"exit status {code}" for code in statuses}
            cause = ", ".join(endings) or "see its output above"
            raise EnvStoppedError(f"an environment's process ended ({cause}). Try --no-subprocess-envs.") from None
        if isinstance(error, SystemExit) and error.code not in [128 + number for number in STOP_SIGNALS]:
            advice = "To end an episode, return terminated or truncated."
            raise EnvStoppedError(f"the environment called sys.exit({error.code!r}). {advice}") from error
        raise
    finally:
        if env is not None:
            env.close()


def stop_workers(workers: list[Any], wait: bool) -> list[int]:
    """End the processes, leaving them a moment to close. Return the exit codes of those that had ended before."""
    if workers and wait:
        multiprocessing.connection.wait([worker.sentinel for worker in workers], timeout=2)
        time.sleep(0.1)  # a process closes its files just before it can be reaped
    statuses = [worker.exitcode for worker in workers if worker.exitcode is not None]
    for worker in workers:
        worker.terminate()
    deadline = time.perf_counter() + 2
    for worker in workers:
        worker.join(max(0, deadline - time.perf_counter()))
        worker.kill()
    return statuses


def check_finite(what: str, x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        fix = advise_lower_rate() if what == "action" else "Look for NaN or overflow in the environment"
        raise RunError(f"non-finite {what} in environment {np.argwhere(~np.isfinite(x))[0, 0]}. {fix}.")
    return x


def set_rows(obs: Any, ids: np.ndarray, rows: Any) -> Any:
    if isinstance(obs, dict):
        return {key: set_rows(obs[key], ids, rows[key]) for key in obs}
    obs[ids] = rows
    return obs


class Step(NamedTuple):
    """What one action in each environment led to, as [num_envs, ...]."""

    next_obs: np.ndarray  # where an episode ended, its last observation
    rewards: np.ndarray
    terminated: np.ndarray  # the task itself ended, so nothing follows
    done: np.ndarray  # the episode ended, perhaps only at a time limit
    real: np.ndarray  # always true, unless a custom vector environment spends a step on each reset


Episode = tuple[int, float, int]  # the step at which it ended, its return and its length


@dataclass(eq=False)
class Tally:
    """The steps, the finished episodes and the samples of metrics that `Run.log` has not counted yet."""

    steps: int = 0
    episodes: list[Episode] = field(default_factory=list)
    samples: Samples = field(default_factory=dict)

    def add(self, steps: int, episodes: list[Episode], samples: Samples | None = None) -> None:
        self.episodes += [(self.steps + step, score, length) for step, score, length in episodes]
        self.steps += steps
        self.note(samples or {})

    def note(self, samples: Samples) -> None:
        for name, values in samples.items():
            if values:
                self.samples.setdefault(name, []).extend(values)

    def take(self) -> "Tally":
        taken = Tally(self.steps, self.episodes, self.samples)
        self.steps, self.episodes, self.samples = 0, [], {}
        return taken


class Envs(Tally):
    """envpool or Gymnasium behind one `step`. After it, `obs` is what to act on next, resets included.

    `step` returns what the agent learns from, and `points`, `game_over` and `episodes` tell what a player would
    see. They differ only on Atari, where the agent gets clipped rewards and an end at each lost life.
    """

    def __init__(self, args: Args, spaces: Spaces, seeds: list[int], render: bool = False) -> None:
        super().__init__()
        self.spaces, task = spaces, envpool_task(args)
        self.is_pool, self.is_atari = task is not None, "episodic_life" in (task or {})
        with contextlib.ExitStack() as self.cleanup:
            self.env = self.cleanup.enter_context(open_env(args, seeds, render))
            seed = seeds if isinstance(self.env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) else seeds[0]
            raw_obs, info = self.env.reset(seed=None if self.is_pool else seed)  # a pool was seeded when it was made
            self.observe(raw_obs)
            self.cleanup = self.cleanup.pop_all()
        if "action_mask" in info and not (isinstance(raw_obs, dict) and "action_mask" in raw_obs):
            warn('The action mask is not read. ppo_discrete.py reads one from a Dict observation\'s "action_mask".')
        self.autoreset = gym.vector.AutoresetMode(self.env.metadata.get("autoreset_mode", "NextStep")).value
        self.real = np.ones(len(seeds), bool)  # false where the coming step only resets
        self.returns, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        self.successes: collections.deque[bool] = collections.deque(maxlen=100)  # of the latest episodes
        self.info_keys = info_keys(args)
        self.seen_keys: set[str] | None = set()  # None once they have been checked

    def observe(self, raw_obs: Any) -> None:
        self.raw_obs, self.obs = raw_obs, prepare_obs(raw_obs, self.spaces)

    def step(self, actions: np.ndarray) -> Step:
        raw_obs, rewards, terminated, truncated, self.info = self.env.step(check_finite("action", actions))
        self.observe(raw_obs)
        done = np.logical_or(terminated, truncated)
        step = Step(
            next_obs=self.obs.copy() if done.any() else self.obs,  # a reset writes over `obs`
            rewards=check_finite("reward", np.array(rewards, np.float32)),
            terminated=np.array(terminated, bool),
            done=done,
            real=self.real,
        )
        self.points = (self.info["reward"] if self.is_atari else rewards) * step.real
        self.game_over = np.logical_or(self.info["terminated"], truncated) if self.is_atari else done & step.real
        self.real = np.ones_like(step.real)
        if self.info_keys:
            self.note_info(step)
        if done.any():
            self.reset_ended(step, actions)
            self.note_successes()
        self.count(step.real)
        return step

    def reset_ended(self, step: Step, actions: np.ndarray) -> None:
        """Start new episodes where they ended, in whichever way this kind of vector environment does that."""
        ids = np.flatnonzero(step.done)
        if self.is_pool:  # its next step would only reset, so take that step now
            first_obs, *_, after = self.env.step(actions[ids], ids)
            self.observe(set_rows(self.raw_obs, ids, first_obs))
            if self.is_atari:  # a game can also run out during the no-ops that follow a lost life
                self.game_over[ids] |= after["lives"] > self.info["lives"][ids]
        elif self.autoreset == "Disabled":
            self.observe(self.env.reset(options={"reset_mask": step.done.copy()})[0])
        elif self.autoreset == "SameStep":  # it has reset already, and kept the last observations aside
            space, finals = self.env.single_observation_space, [self.info["final_obs"][i] for i in ids]
            empty: Any = gym.vector.utils.create_empty_array(space, len(ids))
            step.next_obs[ids] = prepare_obs(gym.vector.utils.concatenate(space, finals, empty), self.spaces)
        elif step.done.all():
            self.observe(self.env.step(actions)[0])
        else:  # no way to reset some rows and hold the others still
            self.real = ~step.done

    def count(self, real: np.ndarray) -> None:
        self.steps += int(np.count_nonzero(real))
        self.returns += self.points
        self.lengths += real
        for i in self.game_over.nonzero()[0]:
            self.episodes.append((self.steps, float(self.returns[i]), int(self.lengths[i])))
            self.returns[i], self.lengths[i] = 0, 0

    def succeeded(self, ended: np.ndarray) -> list[bool]:
        """Whether these episodes, which the last step ended, were successes. Empty if the task does not tell."""
        return read_successes(self.info, ended)

    def note_successes(self) -> None:
        successes = self.succeeded(self.game_over)
        if self.successes and not successes:  # some tasks tell only of a success
            successes = [False] * np.count_nonzero(self.game_over)
        self.successes.extend(successes)
        self.note({SUCCESS_RATE: [*successes]})

    def note_info(self, step: Step) -> None:
        """An entry may be rare, so a key that the first episode lacks gets only a warning."""
        info = self.info.get("log_info", self.info)
        final = info.get("final_info", {})  # if there is one, `info` is the next episode's where one ended
        self.note(read_info(info, self.info_keys, step.real & ~step.done if final else step.real))
        self.note(read_info(final, self.info_keys, step.done))
        if self.seen_keys is not None:
            self.seen_keys.update(info, final)
            if step.done.any() or self.lengths.max() >= 1000:
                if unknown := describe_unknown(self.info_keys, self.seen_keys):
                    warn(unknown)
                self.seen_keys = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        del self.env  # envpool's threads end with the last reference
        self.cleanup.__exit__(*exception)


# -- 5. The run directory --

# Flags that a resumed run may change, because they do not affect what is learned.
FREE_FLAGS = (
    "cuda compile torch_deterministic num_threads subprocess_envs run_dir save_model checkpoint_seconds "
    "eval_episodes capture_video exp_name track wandb_project_name wandb_entity tensorboard keep_every log_info"
).split()
SOURCE = Path(__file__).read_bytes()  # read now: the file may be edited while it runs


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


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write this file of a run directory into advice."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        advice = f"Free some disk space, then resume with --run-dir {path.parent}"
        raise RunError(f"cannot write {path} ({error.__context__ or error}). {advice}") from error


def locate(path: Path) -> tuple[Path, Path]:
    """The run directory and the file of weights, given either."""
    if path.suffix != ".pt" or path.is_dir():
        return path, path / "checkpoint.pt"
    folder = path.absolute().parent
    return (folder if (folder / "config.json").exists() or folder.name != "checkpoints" else folder.parent), path


def kept_policies(run_dir: Path) -> dict[int, Path]:
    return {int(path.stem): path for path in run_dir.glob("checkpoints/*.pt") if path.stem.isdecimal()}


def load_config(run_dir: Path) -> dict[str, Any]:
    run_dir, _ = locate(run_dir)
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        if config["format"] != 1 or not isinstance(config["args"], dict):
            raise ValueError(f"format {config['format']}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{run_dir} has no readable config.json of format 1 ({error}). Check the path.") from error
    return dict(config)


def load_checkpoint(run_dir: Path) -> dict[str, Any]:
    run_dir, path = locate(run_dir)
    is_kept = path.name != "checkpoint.pt"
    if is_kept and not path.exists():
        raise UsageError(f"there is no {path}. The steps that --keep-every kept are {sorted(kept_policies(run_dir))}.")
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
        otherwise = "choose another" if is_kept else "delete it to train from the start"
        raise RunError(f"{path} is damaged. Restore a copy, or {otherwise}.") from error


def load_own_checkpoint(run_dir: Path) -> dict[str, Any]:
    """Weights also fit a network that computes something else, such as one with other activations."""
    checkpoint, (run_dir, _) = load_checkpoint(run_dir), locate(run_dir)
    if load_config(run_dir).get("source_sha256") != hashlib.sha256(SOURCE).hexdigest():
        warn(f"Another version of this script trained the run. If its network differs, use {run_dir / 'script.py'}.")
    return checkpoint


def list_layers(state: dict[str, Any]) -> list[list[str]]:
    """The name and the kind of each of torch's layers in the agent, since weights do not tell a Tanh from a ReLU."""
    modules = state["agent"].named_modules() if isinstance(state.get("agent"), nn.Module) else []
    return [[name, type(part).__name__] for name, part in modules if type(part).__module__.startswith("torch.")]


def check_same_network(source: Path, checkpoint: dict[str, Any], learned: dict[str, Any], args: Args) -> None:
    config = load_config(source)

    def describe(states: dict[str, Any], layers: list[list[str]], flags: dict[str, Any]) -> dict[str, Any]:
        # These flags change what the weights are given.
        parts = {"--norm-pixels": flags.get("norm_pixels"), "--critic-only": sorted(flags.get("critic_only", []))}
        for name in sorted(learned.keys() & states.keys()):
            parts |= {f"{name}.{key}": tuple(x.shape) for key, x in states[name].items() if isinstance(x, Tensor)}
            parts[name] = "present"
        if "layers" in config:  # older runs recorded none
            parts |= {f"agent.{name}": kind for name, kind in layers}
        return parts

    theirs = describe(checkpoint, config.get("layers", []), config["args"])
    ours = describe({name: item.state_dict() for name, item in learned.items()}, list_layers(learned), vars(args))
    if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        changes = [f"{name} was {theirs.get(name, 'absent')}, now {ours.get(name, 'absent')}" for name in names[:3]]
        raise UsageError(
            f"--init-from {source} holds another network: {'; '.join(changes)}. "
            f"Use the script and the network's flags that trained it, which are in {locate(source)[0]}."
        )


def new_run_dir(args: Args) -> Path:
    name = re.sub(r"[^\w.-]+", "_", f"{args.env_id[-60:]}__{args.exp_name[:40]}__{args.seed}")
    return Path("runs", f"{name}__{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


def hash_env_source(args: Args) -> str | None:
    """Of the module in --env-id and the one with its entry point, so that an edit to either can be noticed."""
    if envpool_task(args) or ":" not in args.env_id:
        return None
    spec = find_spec(args.env_id)
    entry = spec.entry_point or spec.vector_entry_point
    names = args.env_id, entry if isinstance(entry, str) else getattr(entry, "__module__", "")
    files = [getattr(sys.modules.get(name.partition(":")[0]), "__file__", None) for name in names]
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files if file)).hexdigest()


def make_config(args: Args, device: torch.device, facts: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": 1,
        "args": json.loads(json.dumps(asdict(args), default=str)),
        "backend": "envpool" if envpool_task(args) else "gymnasium",
        "device": device.type,
        "threads": count_threads(args),
        **facts,
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "numpy", "envpool", "gymnasium")},
        "source_sha256": hashlib.sha256(SOURCE).hexdigest(),
        "env_source_sha256": hash_env_source(args),
        "wandb_id": uuid.uuid4().hex[:12],
    }


def check_same_run(run_dir: Path, stored: dict[str, Any], config: dict[str, Any]) -> None:
    changes = [
        f"{flag(name)} was {stored['args'].get(name)!r}, now {value!r}"
        for name, value in config["args"].items()
        if name not in FREE_FLAGS and stored["args"].get(name) != value
    ]
    if stored.get("source_sha256") != config["source_sha256"]:
        changes.append("the script's source differs")
    if changes:
        raise UsageError(
            f"{run_dir} holds a different run: {'; '.join(changes)}. "
            f"To resume it, run {run_dir / 'script.py'} with the flags it had. Or pass another --run-dir."
        )
    if stored.get("env_source_sha256") != config["env_source_sha256"]:
        warn(f"The environment was edited after {run_dir} began. If the task changed, pass another --run-dir.")


def lock_directory(run_dir: Path, cleanup: contextlib.ExitStack) -> None:
    """Only by a lock that ends with the process. A marker file would outlive a killed job, and block its resume."""
    try:
        cleanup.enter_context(filelock.FileLock(run_dir / ".lock", timeout=0, fallback_to_soft=False))
    except filelock.Timeout:
        raise UsageError(f"{run_dir} is in use by another run. Stop it, or pass another --run-dir.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        warn(f"The file system of {run_dir} has no locks. Take care that only one run uses the directory.")


def claim_directory(run_dir: Path, config: dict[str, Any], cleanup: contextlib.ExitStack) -> None:
    """Lock the directory until `cleanup`, and record this run in it or check that it holds this run."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        if not (finished := (run_dir / "result.json").exists()):
            lock_directory(run_dir, cleanup)
        stored = config
        ours = "config.json", "script.py", "metrics.jsonl", "checkpoint.pt"
        if any((run_dir / name).exists() for name in ours) or kept_policies(run_dir):
            stored = load_config(run_dir)
            check_same_run(run_dir, stored, config)
            config["wandb_id"] = stored["wandb_id"]
            if origin := config.get("origin", stored.get("origin")):  # a run with no checkpoint has read it again
                config["origin"] = stored["origin"] = origin
            for name in ("num_threads", "subprocess_envs"):  # `evaluate` opens the environment by these
                stored["args"][name] = config["args"][name]
        for name, content in (("config.json", json.dumps(stored, indent=2).encode()), ("script.py", SOURCE)):
            if not (run_dir / name).exists() or (name == "config.json" and not finished):
                with replacing(run_dir / name) as file:
                    file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write to {run_dir} ({error.strerror}). Pass another --run-dir.") from error


# -- 6. Logs --


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    _, scores, lengths = np.array(episodes).T
    return {
        "charts/episodes": len(episodes),
        "charts/episodic_return": float(scores.mean()),
        "charts/episodic_length": float(lengths.mean()),
        "charts/average_reward": float((scores / lengths).mean()),
    }


def as_number(name: str, value: Any) -> float | None:
    """A metric as JSON can hold it: a Python number, or None in place of NaN and infinity."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:  # from NumPy or torch
        value = value.item()
    if not isinstance(value, int | float | None):
        raise RunError(f"the metric {name} must be one number, not {value!r}. Log its mean.")
    return value if value is not None and math.isfinite(value) else None


class Tracker:
    """Weights & Biases, which may fail at any moment without ending the run."""

    def __init__(self, args: Args, run_dir: Path, config: dict[str, Any]) -> None:
        self.run: Any = None
        self.warned = False
        if not args.track:
            return
        with self.guard():
            import wandb

            mode: Any = wandb.setup().settings.mode
            if mode == "online" and wandb.run:  # `login` says False whenever the caller has a run open
                mode = wandb.run.settings.mode
            elif mode == "online" and not wandb.login(prompt=False, verify=False):
                print("W&B has no login, so it logs offline.")
                mode = "offline"
            if mode == "offline":  # each start has a folder, and a single sync would stop at one that was killed
                folders = shlex.quote(str(run_dir.absolute())) + "/wandb/offline-run-*"
                print(f'To upload later: wandb login && for part in {folders}; do wandb sync "$part"; done')
            project = args.wandb_project_name
            self.run = wandb.init(
                project=(os.getenv("WANDB_PROJECT") or project) if project == Args.wandb_project_name else project,
                entity=args.wandb_entity,
                id=config["wandb_id"],
                resume="allow",  # offline too, or syncing a resumed run would overwrite its earlier history
                reinit="create_new",  # a run that the caller has open stays theirs
                name=os.getenv("WANDB_NAME") or f"{args.env_id}__{args.exp_name}__{args.seed}",
                group=os.getenv("WANDB_RUN_GROUP") or args.exp_name,
                config=config["args"] | {key: config[key] for key in config if key not in ("args", "wandb_id")},
                dir=run_dir.absolute(),
                mode=mode,
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=60),
            )
            self.run.define_metric("*", step_metric="global_step")
            source, name = run_dir.resolve() / "script.py", "source-" + config["source_sha256"][:12]
            self.run.log_code(str(source.parent), name, include_fn=lambda path: Path(path) == source)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.warned:
                print(f"W&B failed ({error}). The run goes on, with its logs in metrics.jsonl.", file=sys.stderr)
            self.warned = True

    def log(self, row: dict[str, Any], video: Path | None = None) -> None:
        if self.run:
            with self.guard():
                self.run.log(row | ({"video": sys.modules["wandb"].Video(str(video), format="mp4")} if video else {}))

    def close(self, failed: bool) -> None:
        if self.run:
            with self.guard():
                self.run.finish(exit_code=int(failed))


class Logs:
    """Where each row of metrics goes: metrics.jsonl, W&B, TensorBoard and the progress bar."""

    def __init__(self, run: "Run") -> None:
        self.path, self.tensorboard = run.dir.absolute() / "metrics.jsonl", None
        with self.path.open("ab") as file:  # rows after the checkpoint describe steps that will be taken again
            file.truncate(min(run.progress["log_bytes"], file.tell()))
        if run.args.tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise UsageError("--tensorboard needs another package: pip install tensorboard") from error
            writer = SummaryWriter(str(self.path.parent), purge_step=run.global_step + 1)
            self.tensorboard = run.cleanup.enter_context(writer)
        self.tracker = Tracker(run.args, run.dir, run.config)
        run.cleanup.push(lambda error_type, *_: self.tracker.close(failed=error_type is not None))
        self.bar = tqdm(total=run.total_steps, initial=run.global_step, unit=" steps", unit_scale=True, miniters=1)
        self.bar.mininterval = 0.25 if sys.stderr.isatty() else 30  # seconds between redraws
        run.cleanup.enter_context(self.bar)

    def write(self, row: dict[str, Any]) -> int:
        """Log the row, and return the new size of metrics.jsonl."""
        with writing(self.path), self.path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
            size = file.tell()
        row = {name: value for name, value in row.items() if value is not None}
        self.publish(row)
        if "charts/episodic_return" in row:
            self.bar.set_postfix_str(f"return {row['charts/episodic_return']:,.1f}", refresh=False)
        self.bar.update(row["global_step"] - self.bar.n)
        return size

    def publish(self, row: dict[str, Any], video: Path | None = None) -> None:
        self.tracker.log(row, video)
        if self.tensorboard:
            for name, value in row.items():
                if value is not None:
                    self.tensorboard.add_scalar(name, value, row["global_step"])

    def flush(self) -> None:
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())


# -- 7. The run --

# SIGHUP comes when a terminal closes, and SIGUSR2 before Slurm's time limit. Windows has neither.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2")]


def catch_signals(handler: Callable[[int, Any], None], cleanup: contextlib.ExitStack) -> None:
    """Send the signals that stop a run to `handler`, until `cleanup`. Only the main thread may do that."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            previous = signal.getsignal(number)
            cleanup.callback(signal.signal, number, previous)
            if not (number.name == "SIGHUP" and previous == signal.SIG_IGN):  # as under nohup
                signal.signal(number, handler)


class Run:
    """A run from start to finish: entering it restores `state` if that was saved, and a signal saves it.

    `state` names whatever must survive a restart, each with `state_dict` and `load_state_dict`.
    `facts` are whatever else defines the run, to be printed and recorded.
    """

    def __init__(self, args: Args, spaces: Spaces, device: torch.device, state: dict[str, Any], **facts: Any) -> None:
        self.args, self.spaces, self.device, self.state = args, spaces, device, state
        self.facts = {name: fact for name, fact in facts.items() if fact is not None}
        self.config = make_config(args, device, self.facts) | {"layers": list_layers(state)}
        self.given_dir, self.start_folder = Path(args.run_dir or new_run_dir(args)), Path.cwd()
        self.keep_every = getattr(args, "keep_every", None)  # an older fork's Args may lack it
        self.signal = 0  # the one that has asked the run to stop
        self.total_steps = math.ceil(args.total_timesteps / args.batch_size) * args.batch_size
        self.global_step = 0
        # As of the last row of the log. `log_bytes` is the size that metrics.jsonl had then.
        self.progress: dict[str, Any] = dict(global_step=0, wall_time=0.0, log_bytes=0, late_sum=0.0, late_count=0)
        self.seconds = {"simulator": 0.0, "inference": 0.0, "update": 0.0}
        self.episodes: list[Episode] = []  # since the last row of the log
        self.unlogged = Tally()  # the samples since then
        self.snapshot: dict[str, Any] | None = None  # the state at that row, which is what `save` writes
        self.cleanup = contextlib.ExitStack()

    @property
    def dir(self) -> Path:
        """The run directory, even after an environment has changed the working directory."""
        return self.given_dir if Path.cwd() == self.start_folder else self.start_folder / self.given_dir

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self.cleanup:
            source = getattr(self.args, "init_from", None)
            if source and not any((self.dir / name).exists() for name in ("checkpoint.pt", "result.json")):
                self.start_from(Path(source))  # first, so that a refusal leaves no directory behind
            claim_directory(self.dir, self.config, self.cleanup)
            self.finished, self.resumed = (self.dir / "result.json").exists(), (self.dir / "checkpoint.pt").exists()
            if self.finished:
                print(f"{self.dir} is already finished. To train again, pass another --run-dir.")
            else:
                self.restore()
                announce(self)
                catch_signals(self.interrupt, self.cleanup)
                self.logs = Logs(self)
                self.saved_at = time.perf_counter()
                self.started_at = self.saved_at - self.progress["wall_time"]
                if source and self.args.save_model and not self.resumed:  # from now on the source may go
                    self.take_snapshot()
                    self.save()
            self.cleanup = self.cleanup.pop_all()  # nothing failed, so keep it all open
        return self

    def start_from(self, source: Path) -> None:
        """Take what another run has learned. The optimiser, the schedules and any replay buffer start afresh."""
        load_config(source)  # which has the better message for a wrong path
        checkpoint, (folder, file) = load_own_checkpoint(source), locate(source)
        check_same_spaces(checkpoint["spaces"], self.spaces, f"with --init-from {source}, this run")
        checkpoint.setdefault("reward_unit", {"largest": 0.0, "size": 1.0})  # older off-policy runs had none
        check_same_network(source, checkpoint, self.learned(), self.args)
        vars(self.spaces).update({"obs_origin": 0} | checkpoint["spaces"])
        for name, item in self.learned().items():
            item.load_state_dict(checkpoint[name])
        step, digest = checkpoint["progress"]["global_step"], hashlib.sha256(file.read_bytes()).hexdigest()
        self.config["origin"] = {"path": str(file.absolute()), "global_step": step, "sha256": digest}
        print(f"starting from {file}, at its step {step:,}")
        warn_unused(self.args, ["init_noise"], "with --init-from, which brings the noise that was learned")
        if file.name == "checkpoint.pt" and not (folder / "result.json").exists():
            warn(f"{folder} is unfinished, so this run starts from its latest checkpoint.")

    def restore(self) -> None:
        if self.resumed:
            checkpoint = load_checkpoint(self.dir)
            check_same_spaces(checkpoint["spaces"], self.spaces, "an edit to the environment")
            vars(self.spaces).update(checkpoint["spaces"])  # for what they have learned from the first observation
            for name, item in self.state.items():
                item.load_state_dict(checkpoint[name])
            self.progress, self.seconds = checkpoint["progress"], checkpoint["seconds"]
            self.global_step = self.progress["global_step"]
            seed_globals(self.args.seed, self.global_step)
        for step, path in kept_policies(self.dir).items():
            if step > self.global_step:  # these steps will be taken again
                path.unlink()

    def learned(self) -> dict[str, Any]:
        """The part of `state` that is of use outside this run: networks and normalisers."""
        training_only = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
        return {name: item for name, item in self.state.items() if not isinstance(item, training_only)}

    @contextlib.contextmanager
    def timer(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start
        if self.signal:  # a bare `except:` has swallowed the handler's exception
            raise SystemExit(128 + self.signal)

    def interrupt(self, number: int, _frame: object) -> None:
        if not self.signal:  # a second one must not cut the save short
            self.signal = number
            raise SystemExit(128 + number)

    def log(self, envs: Tally, metrics: dict[str, Any]) -> None:
        """Count the steps taken since the last call, write a row of the log, and save when it is time."""
        metrics = {name: as_number(name, value) for name, value in metrics.items()}
        for name, value in metrics.items():
            if value is None and re.search("(loss|grad_norm)$", name):
                raise RunError(f"non-finite loss after step {self.global_step:,} ({name}). {advise_lower_rate()}.")
        before = self.global_step
        self.count(envs.take())
        if (every := self.keep_every) and (self.global_step >= min((before // every + 1) * every, self.total_steps)):
            self.keep()  # before the snapshot, so that no resumed run misses it
        # Tiny batches share a row, so that a million steps never make more than 2,000.
        next_row = self.progress["global_step"] + min(self.total_steps, 1_000_000) / 2000
        if self.global_step >= min(next_row, self.total_steps):
            self.write_row(metrics)
            self.take_snapshot()
            if self.args.save_model and time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
                self.save()

    def count(self, tally: Tally) -> None:
        for step, score, _ in tally.episodes:
            if self.global_step + step > 0.9 * self.total_steps:  # `train_return` is the mean of these
                self.progress["late_sum"] += score
                self.progress["late_count"] += 1
        self.episodes += tally.episodes
        self.global_step += tally.steps
        self.unlogged.note(tally.samples)
        if self.global_step > 0.9 * self.total_steps and (successes := tally.samples.get(SUCCESS_RATE)):
            self.progress["late_successes"] = self.progress.get("late_successes", 0) + sum(successes)
            self.progress["late_attempts"] = self.progress.get("late_attempts", 0) + len(successes)

    def write_row(self, metrics: dict[str, Any]) -> None:
        wall_time = time.perf_counter() - self.started_at
        row: dict[str, Any] = {"global_step": self.global_step, "wall_time": wall_time}
        row["charts/SPS"] = self.global_step / wall_time
        row |= {name: as_number(name, np.mean(values)) for name, values in self.unlogged.take().samples.items()}
        row |= metrics | {f"time/{name}": seconds for name, seconds in self.seconds.items()}
        log_bytes = self.logs.write(row | episode_metrics(self.episodes))
        self.progress.update(global_step=self.global_step, wall_time=wall_time, log_bytes=log_bytes)
        self.episodes = []

    def keep(self) -> None:
        folder = self.dir / "checkpoints"
        learned = {name: item.state_dict() for name, item in self.learned().items()}
        progress = {"global_step": self.global_step, "wall_time": time.perf_counter() - self.started_at}
        with writing(folder):
            folder.mkdir(exist_ok=True)
            with replacing(folder / f"{self.global_step}.pt") as file:
                torch.save(learned | {"progress": progress, "spaces": asdict(self.spaces)}, file)

    def take_snapshot(self) -> None:
        """Copy the state between two updates, since a signal may come in the middle of one."""
        state = {name: item.state_dict() for name, item in self.state.items()}
        self.snapshot = copy.deepcopy(state | {"progress": self.progress, "seconds": self.seconds})

    def save(self) -> None:
        if self.snapshot:
            self.logs.flush()  # first, so that no checkpoint counts rows that a crash could lose
            with writing(self.dir / "checkpoint.pt"), replacing(self.dir / "checkpoint.pt") as file:
                torch.save(self.snapshot | {"spaces": asdict(self.spaces)}, file)
        self.saved_at = time.perf_counter()

    def finish(self) -> None:
        """Save, evaluate, and write result.json, which marks the run as finished."""
        self.logs.bar.close()
        self.save()
        returns, success_rate, video = final_evaluation(self.dir.absolute(), self.args)
        count = self.progress["late_count"]
        train_return = self.progress["late_sum"] / count if count else None
        scores = {"train_return": train_return, "eval_return": np.mean(returns) if returns else None}
        rates = {} if success_rate is None else {"eval_success_rate": success_rate}
        if attempts := self.progress.get("late_attempts"):
            rates["train_success_rate"] = self.progress["late_successes"] / attempts
        self.logs.publish({"global_step": self.global_step, **scores, **rates}, video)
        result = {name: self.progress[name] for name in ("global_step", "wall_time")} | {"train_return": train_return}
        with writing(self.dir / "result.json"), replacing(self.dir / "result.json") as file:
            file.write(json.dumps(result | {"eval_returns": returns} | rates, indent=2).encode())
        if not (self.args.save_model or self.resumed):
            (self.dir / "checkpoint.pt").unlink()
        print(" | ".join(f"{name} {'none' if x is None else f'{x:,.2f}'}" for name, x in (scores | rates).items()))

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        """After a signal, any error is its doing: code that was interrupted may have raised its own."""
        try:
            if error and (self.signal or isinstance(error, SystemExit | EnvStoppedError)) and self.args.save_model:
                self.save()
                with contextlib.suppress(OSError):  # the terminal may be gone
                    self.logs.bar.close()
                    print(f"Stopped. To resume, run the same command with --run-dir {self.dir}", file=sys.stderr)
        finally:
            self.cleanup.__exit__(error_type, error, traceback)
        if self.signal:
            raise SystemExit(128 + self.signal)


def announce(run: Run) -> None:
    args, config = run.args, run.config
    print(f"{args.env_id} | backend {config['backend']} | device {run.device} | threads {config['threads']}")
    for name, fact in run.facts.items():
        print(name.replace("_", " "), json.dumps(fact))
    rounded = f" ({args.total_timesteps:,} rounded up to whole batches of {args.batch_size:,})"
    print(f"budget {run.total_steps:,} steps" + (rounded if run.total_steps != args.total_timesteps else ""))
    print(f"run directory {run.dir}" + (f" (resuming at step {run.global_step:,})" if run.resumed else ""), flush=True)
    if not args.track:
        warn_unused(args, ["wandb_project_name", "wandb_entity"], "without --track")
    if not args.save_model:
        warn_unused(args, ["checkpoint_seconds"], "with --no-save-model")
    if config["backend"] == "envpool":
        warn_unused(args, ["subprocess_envs"], "on envpool's environments, which run in threads")


# -- 8. Evaluation and main --

MAX_EVAL_ENVS = 32  # at a time
MAX_EVAL_STEPS = 50_000  # cuts an episode that never ends
MAX_VIDEO_FRAMES = 600  # without a GPU, MuJoCo draws about ten a second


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


def play_episodes(
    policy: Callable[..., np.ndarray], envs: Envs, frames: list[np.ndarray] | None
) -> tuple[list[float], list[bool]]:
    """One episode in each environment: their returns and successes. The first is filmed into `frames`, if given."""
    running = np.ones(len(envs.obs), bool)
    returns, successes, episode_start = np.zeros(len(running)), [], running.copy()
    for _ in range(MAX_EVAL_STEPS):
        if frames is not None and running[0] and len(frames) < MAX_VIDEO_FRAMES:
            frames.append(render(envs))
        step = envs.step(policy(envs.raw_obs, episode_start))
        returns += envs.points * running
        successes += envs.succeeded(envs.game_over & running)
        running &= ~envs.game_over
        episode_start = step.done | ~step.real
        if not running.any():
            break
    else:
        print(f"An episode had not ended after {MAX_EVAL_STEPS:,} steps, and was cut there.", file=sys.stderr)
    return returns.tolist(), successes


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

    Each episode has an environment to itself: taking the first to finish would favour short ones. On Atari it is
    a whole game, with FIRE pressed for the agent after each lost life. This seeds the global random generators.
    """
    return score_policy(Path(run_dir), episodes, seed, deterministic, env_kwargs, video)[0]


def score_policy(
    run_dir: Path,
    episodes: int,
    seed: int | None = None,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    video: str | Path | None = None,
) -> tuple[list[float], float | None]:
    """The returns for `evaluate`, and the success rate if the task tells."""
    video = Path(video).absolute() if video else None  # the environment may change the working directory
    policy = load_policy(run_dir, deterministic)
    flags, saved = load_config(run_dir)["args"], load_checkpoint(run_dir)["spaces"]
    flags.pop("log_info", None)  # it is for training
    args = replace(Args(**flags), eval_episodes=episodes)  # which checks it
    args.env_kwargs |= env_kwargs or {}
    cause = f"--env-kwargs {env_kwargs}" if env_kwargs else "an edit to the environment"
    check_same_spaces(saved, read_spaces(args), cause)
    spaces = Spaces(**saved)
    seed = args.seed if seed is None else seed
    seeds = derive_seeds(seed, "evaluate", n=episodes)
    seed_globals(seed, "evaluate")
    returns: list[float] = []
    successes: list[bool] = []
    frames: list[np.ndarray] = []
    # The user's own simulator may allow no more instances than training had.
    at_once = MAX_EVAL_ENVS if envpool_task(args) else min(MAX_EVAL_ENVS, args.num_envs)
    for first in range(0, episodes, at_once):
        filming = video is not None and first == 0
        with Envs(args, spaces, seeds[first : first + at_once], render=filming) as envs:
            new_returns, new_successes = play_episodes(policy, envs, frames if filming else None)
        returns += new_returns
        successes += new_successes
    success_rate = sum(successes) / episodes if successes else None  # an episode that does not tell has failed
    if success_rate is not None:
        print(f"success rate {success_rate:.0%} in {episodes} episodes", file=sys.stderr)
    if video is not None and frames:
        write_video(frames, video)
    return returns, success_rate


def final_evaluation(run_dir: Path, args: Args) -> tuple[list[float], float | None, Path | None]:
    """The returns, the success rate, and the video if one was asked for and could be made."""
    if args.capture_video:
        try:
            returns, success_rate = score_policy(run_dir, max(args.eval_episodes, 1), video=run_dir / "video.mp4")
            return returns[: args.eval_episodes], success_rate if args.eval_episodes else None, run_dir / "video.mp4"
        except Exception as error:  # one that has nothing to do with video comes back below
            print(f"No video: {error}", file=sys.stderr)
    return *score_policy(run_dir, args.eval_episodes), None


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
    try:
        train(parse_args())
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:  # before training began
        sys.exit(130)


if __name__ == "__main__":
    main()
