"""Proximal Policy Optimization for continuous actions (Schulman et al. 2017, arXiv:1707.06347).

Act for a while, estimate how much better than expected each action turned out, then make the better ones
more likely. One batch serves several epochs, because the objective stops paying for an action whose
probability has already moved far from the policy that chose it.

    python ppo_continuous.py --env-id HalfCheetah-v4
    python ppo_continuous.py --env-id Pendulum-v1 --total-timesteps 3e5 --capture-video
    python ppo_continuous.py --env-id my_module:MyEnv-v0 --run-dir runs/mine    # the same again resumes it

Departures from the paper:
  - Observations and value targets are standardised by running moments, advantages per batch.
  - A time limit is no terminal state: the value of the last observation stands in for the rest.
  - The policy acts in [-1, 1], mapped onto the action bounds. A mean that strays outside is pulled back.
  - The actor's lambda falls as training goes on, while the critic's stays high (see `estimate`).
  - Targets are estimated again between epochs (Andrychowicz et al. 2020, arXiv:2006.05990).
  - The actor's learning rate follows a desired KL, and hidden layers take Muon's steps (see `PolicyOptimizer`).
  - The next batch is played during the update, by weights that are one update old (see `play`).
  - The entropy bonus pays for noise only up to a limit, and the noise is made to shrink near the end.
  - The critic has layer normalisation, as has an actor with many inputs. Gradient steps are few and large.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["envpool>=1.2.4", "filelock>=3.30", "gymnasium>=1.1", "joblib>=1.3", "numpy>=1.23.5", "optree>=0.13",
#     "pydantic>=2.10", "torch>=2.6", "tqdm>=4.64", "tyro>=1", "wandb>=0.31"]
# ///

import ast
import contextlib
import copy
import errno
import functools
import hashlib
import importlib
import inspect
import json
import math
import operator
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections import Counter, defaultdict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex
from typing import IO, Annotated, Any, NamedTuple

import envpool
import filelock
import gymnasium as gym
import joblib
import numpy as np
import optree
import pydantic
import torch
import tyro
from pydantic import Field, NonNegativeFloat as NonNegative, NonNegativeInt, PositiveFloat as Positive, PositiveInt
from pydantic_core import to_json, to_jsonable_python
from torch import Tensor, nn
from tqdm import tqdm

TRAITS = {"objective": "discounted", "peer": "ppo"}  # for benchmark.check and benchmark.speed; keep it true in a fork

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=1, le=16_384)]  # more would only exhaust the memory
Derived: Any = None  # stands for a value that follows from the budget or the task


@dataclass
class Args:
    """Train a policy with PPO on an environment with continuous actions."""

    env_id: str = "HalfCheetah-v4"  # an envpool id, or a Gymnasium one such as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 1_000_000  # steps summed over all environments, rounded up to a whole batch

    num_envs: Size | Derived = None  # environments; if unset, 64, halved until the budget gives 200 batches
    num_steps: PositiveInt = 64  # steps per environment in a batch
    num_minibatches: PositiveInt = 8  # gradient steps per epoch
    update_epochs: PositiveInt = 2  # passes over each batch
    learning_rate: NonNegative = 2e-3  # Adam's step size
    anneal_lr: bool = True  # decay the learning rate linearly to zero, and with it the desired KL
    desired_kl: NonNegative = 0.05  # the actor's rate adapts until a batch moves the policy this far; 0 turns that off
    muon: bool = True  # orthogonalise the steps of the hidden layers; if false, the optimizer is plain Adam
    overlap: bool = True  # play the next batch during the update, and so with the weights from before it
    stagger: bool = True  # cut the first episodes short, so that the environments do not march in step
    gamma: ZeroToOne | Derived = None  # discount factor; if unset, 1 - 5 / the time limit, from 0.95 to 0.995
    gae_lambda: ZeroToOne = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    lambda_decay: ZeroToOne = 0.4  # share of lambda that the actor's advantages have lost by the end
    estimate_every: PositiveInt = 1  # epochs after which the improved critic estimates the targets again
    norm_adv: bool = True  # standardise the advantages of each batch
    clip_coef: Positive = 0.2  # how far from 1 the probability ratio is rewarded for moving
    clip_vloss: bool = False  # clip the value's change likewise, in standard deviations of the returns
    ent_coef: NonNegative = 0.001  # weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # weight of the value loss
    bound_coef: NonNegative = 0.01  # weight of the penalty on action means beyond the bounds
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this
    target_kl: Positive | None = None  # skip a batch's remaining epochs once the policy has moved this far
    hidden_size: Size | None = None  # width of the hidden layers; if unset, 64 in the actor, 128 in the critic
    tanh_actor: bool | Derived = None  # the paper's actor, or else a layer-normalised one; if unset, up to 50 inputs
    init_noise: Positive = 1.2  # initial length of the action noise over all dimensions, with the bounds at -1 and 1
    noise_decay: NonNegative = 1.0  # how much is taken off the noise's log std, nearly all of it near the end
    critic_only: list[str] = field(default_factory=list)  # entries of a Dict observation that the actor must not see

    cuda: bool = True  # use the GPU if there is one
    compile: bool | None = None  # torch.compile, with CUDA graphs on a GPU; if unset, on a GPU only
    torch_deterministic: bool = True  # ask cuDNN for reproducible kernels
    num_threads: Size | None = None  # cores for the whole run; if unset, all that the process may use
    subprocess_envs: bool = False  # give each Gymnasium environment a process of its own
    run_dir: Path | None = None  # where the run is stored, or resumed from; if unset, a new one under runs/
    init_from: Path | None = None  # start from the weights of this run directory, or of one of its checkpoints/
    save_model: bool = True  # keep a checkpoint
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    keep_every: PositiveInt | None = None  # steps between the policies that are kept in checkpoints/
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # episodes of the final evaluation
    eval_every: PositiveInt | None = None  # steps between evaluations, the best of which keeps checkpoints/best.pt
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # laid over --env-kwargs in every evaluation
    stop_at_return: float | None = None  # finish once an evaluation of --eval-every reaches this return
    stop_at_success: ZeroToOne | None = None  # or this success rate
    curriculum: str | None = None  # a method of the training environments, called with each row of the log
    capture_video: bool = False  # record the final evaluation's first episode
    exp_name: str = Path(__file__).stem  # names the experiment in W&B and in the default run directory
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "briskrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    tensorboard: bool = False  # also write TensorBoard scalars
    log_info: list[str] = field(default_factory=list)  # entries of `info`, whose means are logged as info/KEY

    def __post_init__(self) -> None:
        check_args(self)
        if self.num_envs is None:  # but batches below 512 steps are too noisy
            self.num_envs = 64
            while self.total_timesteps < 200 * self.batch_size and self.batch_size >= 1024 and self.num_envs > 1:
                self.num_envs //= 2
        if self.num_minibatches > self.batch_size:
            raise UsageError(f"--num-minibatches must be at most --num-envs x --num-steps, {self.batch_size}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps


@dataclass
class Entry:
    """One array of an observation. A Dict or a Tuple has several."""

    keys: list[Any]  # that lead to it
    shape: list[int]
    choices: list[list[int]]  # if it is discrete, the values that each of its numbers may take
    is_image: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        self.name = ".".join(map(str, self.keys)) or "obs"
        self.size = sum(map(len, self.choices)) or math.prod(self.shape)  # as a vector

    def find(self, obs: Any, trusted: bool = False) -> np.ndarray:
        """Its part of one raw observation or of a batch. A pool's values are `trusted` to lie in their space."""
        try:
            array = np.asarray(functools.reduce(operator.getitem, self.keys, obs))
        except (KeyError, IndexError, TypeError):
            raise UsageError(f"an observation must have the entry {self.name}, of shape {self.shape}.") from None
        if tuple(self.shape) not in (array.shape, array.shape[1:]):
            raise UsageError(f"expected {self.name} of shape {self.shape}, or a batch, not {list(array.shape)}.")
        for i, values in enumerate([] if trusted else self.choices):
            if (numbers := array.reshape(-1, len(self.choices))[:, i]).min() < values[0] or numbers.max() > values[-1]:
                raise UsageError(f"{self.name} is {numbers}, outside its space of {values[0]} to {values[-1]}.")
        return array if trusted else check_finite("observation", array)

    def to_vector(self, x: Any, xp: Any) -> Any:
        """A batch as float64 [rows, size]. Discrete numbers become one-hot."""
        rows = x.reshape(-1, math.prod(self.shape))
        one_hots = [rows[:, i, None] == xp.asarray(values) for i, values in enumerate(self.choices)]
        return xp.asarray(xp.concatenate(one_hots, axis=1) if one_hots else rows, dtype=xp.float64)


def list_entries(space: Any, keys: list[Any]) -> list[Entry]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [entry for key, part in parts for entry in list_entries(part, [*keys, key])]
    shape = list(space.shape)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        return [Entry(keys, shape, [list(range(start, start + n)) for start, n in zip(np.ravel(space.start), counts)])]
    is_picture = space.dtype == np.uint8 and len(shape) >= 2 and math.prod(shape) >= 256
    has_wide_planes = len(shape) >= 3 and sorted(shape)[-2] >= 20  # narrower ones are a board
    return [Entry(keys, shape, [], is_image=is_picture or has_wide_planes)]


@dataclass
class Spaces:
    """Translates between the environment's spaces and flat vectors. Saved, so a policy loads without its task."""

    entries: list[Entry]
    action_low: Any
    action_high: Any
    action_dtype: str
    action_form: Any = None  # how benchmark.adapters turns these actions back into a Dict or a Tuple
    obs_origin: Any = field(default=None, compare=False)  # far from 0, float32 would round small changes away

    def __post_init__(self) -> None:
        self.low, self.high = np.array(self.action_low, float), np.array(self.action_high, float)
        self.obs_size, self.action_size = sum(entry.size for entry in self.entries), self.low.size
        self.bounded = self.high / 2 - self.low / 2 < 1e6  # a wider range is a way to write "no limit"
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.centre, self.scale = np.clip((low + high) / 2, self.low, self.high), (high - low) / 2

    def encode(self, arrays: dict[str, Any], xp: Any = np) -> Any:
        """Arrays by their entry's name, as float32 [rows, obs_size]. `xp` is the quicker NumPy, or torch for export."""
        rows = xp.concatenate([entry.to_vector(arrays[entry.name], xp) for entry in self.entries], axis=1)
        if self.obs_origin is None:  # so a number that starts far from 0 is measured from there
            self.obs_origin = xp.where(abs(rows[0]) > 1000, rows[0], 0).tolist()
        return xp.asarray(rows - xp.asarray(self.obs_origin, dtype=xp.float64), dtype=xp.float32)

    def read(self, obs: Any) -> np.ndarray:
        return check_finite("observation", self.encode({x.name: x.find(obs, trusted=True) for x in self.entries}))

    def to_bounds(self, actions: Any, xp: Any = np) -> Any:
        centre, scale, low, high = map(xp.asarray, (self.centre, self.scale, self.low, self.high))
        actions = (centre + scale * actions.reshape(-1, *low.shape)).clip(low, high)
        return xp.asarray(actions, dtype=getattr(xp, self.action_dtype))

    def without(self, names: list[str]) -> list[Entry]:
        return [x for x in self.entries if not any(f"{x.name}.".startswith(f"{name}.") for name in names)]


def read_spaces(args: Args) -> Spaces:
    """Look at one environment, refuse what this script cannot train, and settle the flags that depend on it."""
    with contextlib.closing(make_pool(args, seeds=[0])) as pool:
        observations, actions = pool.single_observation_space, pool.single_action_space
        if args.gamma is None:  # it looks a fifth of an episode ahead
            args.gamma = min(max(1 - 5 / pool.config["max_episode_steps"], 0.95), 0.995)
    entries = list_entries(observations, [])
    has_images = any(entry.is_image for entry in entries)
    if has_images or not (isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"):
        is_game = observations.dtype == np.uint8 and isinstance(actions, gym.spaces.Discrete)
        kind = "discrete" if actions.dtype and not has_images else "atari" if is_game else "multimodal"
        raise UsageError(f"this script needs continuous actions, and no images. For {args.env_id}, use ppo_{kind}.py.")
    spaces = Spaces(entries, actions.low.tolist(), actions.high.tolist(), actions.dtype.name, vars(actions).get("form"))
    if 4 * args.batch_size * (2 * spaces.obs_size + spaces.action_size + 2) > 2 * 2**30:
        raise UsageError("a rollout would take more than 2 GiB. Lower --num-envs or --num-steps.")
    args.tanh_actor = spaces.obs_size <= 50 if args.tanh_actor is None else args.tanh_actor  # it is slow to fit more
    return spaces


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
        if self.mean.ndim:  # one wild reading of a sensor would flatten all others for good
            centre, spread = self.mean.detach(), self.std.detach()
            if self.count < 100:  # too little to judge by, so the batch judges itself
                spread = (x - (centre := x.median(0).values)).abs().kthvalue(math.ceil(0.99 * len(x)), 0).values
            reach = 100 * spread.where(spread > 0, math.inf).clamp(max=1e15)
            x = x.clamp(centre - reach, centre + reach)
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


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Gaussian(NamedTuple):
    """The distribution of actions, each dimension independent of the others."""

    mean: Tensor  # [..., action_size]
    log_std: Tensor  # [action_size]

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean.addcmul(self.log_std.exp(), noise)  # mean + std * unit Gaussian noise

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) * (-self.log_std).exp()
        return -0.5 * (z * z).sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


class Agent(nn.Module):
    """A policy and a value function. Both take `normalise(obs)`."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.obs_norm, self.value_norm = Normaliser(spaces.obs_size), Normaliser()
        seen = spaces.without(args.critic_only)
        columns = np.repeat([x in seen for x in spaces.entries], [x.size for x in spaces.entries]).nonzero()[0]
        self.columns = columns.tolist() if args.critic_only else slice(None)  # that the actor sees
        width = args.hidden_size or 64
        first, second = linear(len(columns), width), linear(width, width)
        last = linear(width, spaces.action_size, gain=0.01)  # so that every state starts with a mean near 0
        if args.tanh_actor:
            self.actor = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)
        else:
            self.actor = nn.Sequential(first, nn.LayerNorm(width), nn.SiLU(), second, nn.SiLU(), last)
        width = args.hidden_size or 128
        first, second, last = linear(spaces.obs_size, width), linear(width, width), linear(width, 1, gain=1.0)
        self.critic = nn.Sequential(first, nn.LayerNorm(width), nn.ReLU(True), second, nn.ReLU(True), last)
        std = args.init_noise / math.sqrt(spaces.action_size)  # few actions can be explored widely, many cannot
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), math.log(std)))
        self.max_log_std = math.log(1.5 * std)  # that the entropy bonus pays for
        self.bounded = nn.Buffer(torch.tensor(spaces.bounded).float().flatten())  # 0 if it has no bounds

    def normalise(self, obs: Tensor) -> Tensor:
        return self.obs_norm(obs).clamp(-10, 10)  # standard deviations

    def policy(self, obs: Tensor) -> Gaussian:
        return Gaussian(self.actor(obs[..., self.columns]), self.log_std)


class Rollout(NamedTuple):
    """What happened, as [num_steps, num_envs, ...]. Where an episode ended, `next_obs` is its last observation."""

    obs: Tensor  # [num_steps, num_envs, obs_size]
    actions: Tensor  # as they were sampled, before `Spaces.to_bounds`
    next_obs: Tensor
    log_probs: Tensor  # [num_steps, num_envs], as are those below. Under the weights that played.
    rewards: Tensor
    terminated: Tensor  # the task itself ended, so nothing follows
    done: Tensor  # the episode ended, perhaps only at a time limit
    real: Tensor  # always true on envpool; see `Step`


class Batch(NamedTuple):
    """What the loss needs, one row per step. Observations, values and returns are standardised."""

    obs: Tensor  # [rows, obs_size]
    actions: Tensor
    log_probs: Tensor  # [rows], as are those below. Under the weights at the start of the update.
    advantages: Tensor
    values: Tensor  # the critic's outputs so far, on which --clip-vloss centres
    returns: Tensor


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
    policy = agent.policy(batch.obs)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()  # [rows]
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    values = agent.critic(batch.obs).squeeze(-1)
    errors = nn.functional.mse_loss(values, batch.returns, reduction="none")
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        errors = torch.max(errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * errors.mean()

    # Beyond a bound all actions are clipped to the same one, so the reward alone cannot call a mean back.
    excess = nn.functional.softshrink(policy.mean, 1.1)  # how far it is outside the bounds and a margin of 0.1
    bound_loss = (excess**2 @ agent.bounded).mean()
    entropy = policy.entropy()
    bonus = entropy - (agent.log_std - agent.max_log_std).relu().sum()  # or without rewards the noise would only grow

    loss = policy_loss + args.vf_coef * value_loss + args.bound_coef * bound_loss - args.ent_coef * bonus
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "ratio": ratio}


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values moved to about 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T  # the same result, from smaller products
    x = matrix / (matrix.norm() + 1e-30)
    # A round turns a singular value s into a s + b s^3 + c s^5. These three take all from 0.01 to 1 within 0.3 of 1.
    for a, b, c in (7.942, -22.287, 15.824), (3.617, -2.656, 0.513), (2.664, -1.937, 0.43):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)  # a x + (b gram + c gram^2) x
    return x


class PolicyOptimizer(torch.optim.Adam):
    """Takes Adam's step with a clipped gradient, and then changes it in two ways.

    A layer's gradient is dominated by a few directions. Muon (Jordan et al. 2024) moves a hidden layer equally far
    in all directions of its momentum instead.

    The actor's part is multiplied by a scale, which `adapt` steers so that each batch moves the policy by a desired
    KL divergence. No fixed rate does that, since the same step moves a policy with many actions much further.
    """

    def __init__(self, agent: Agent, args: Args) -> None:
        self.agent, self.parameters, self.max_grad_norm = agent, list(agent.parameters()), args.max_grad_norm
        self.flat = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self.flat, self.parameters)  # views of one vector take fewer operations
        super().__init__([self.flat], lr=args.learning_rate, eps=1e-5, fused=True)
        self.param_groups[0]["actor_scale"] = 0.25 if args.desired_kl else 1.0  # kept here, so that it is saved
        matrices = [[p for p in net.parameters() if p.ndim == 2 and p.requires_grad] for net in agent.children()]
        self.hidden = [p for layers in matrices for p in layers[:-1] if args.muon]  # all but each output layer
        self.in_actor = torch.cat([p.new_full([p.numel()], p in {*agent.actor.parameters()}) for p in self.parameters])

    def step(self, closure: Any = None) -> Any:
        """Use up the gradients of `loss.backward()`, and return their norm before clipping."""
        grad = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.parameters])
        norm, before, settings = torch.linalg.vector_norm(grad), self.flat.clone(), self.param_groups[0]
        self.flat.grad = grad * (self.max_grad_norm / norm).clamp(max=1)
        super().step()
        for p in self.hidden:
            place = p.shape, p.stride(), p.storage_offset()  # in the one vector
            direction = orthogonalise(self.state[self.flat]["exp_avg"].as_strided(*place))
            length = 0.2 * settings["lr"] * math.sqrt(max(p.shape))  # about that of an Adam step
            torch.sub(before.as_strided(*place), direction, alpha=length, out=p.detach())
        self.flat.lerp_(before, self.in_actor * (1 - settings["actor_scale"]))
        self.zero_grad()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.agent.zero_grad(set_to_none)

    def adapt(self, kl: float, desired_kl: float) -> None:
        """Correct a part of the error, since one batch's KL is noisy. A solved task gives none, hence the ceiling."""
        factor = min(max((desired_kl / max(kl, 1e-12)) ** 0.25, 0.5), 2.0)
        self.param_groups[0]["actor_scale"] = min(factor * self.param_groups[0]["actor_scale"], 4.0)


@torch.no_grad()
def collect(agent: Agent, envs: "Envs", run: "Run", noises: Tensor) -> Rollout:
    """Step the environments. Only the actor runs in the loop: values and probabilities are cheaper in one batch."""
    rows = []
    for noise in noises:
        with run.timer("inference"), torch.inference_mode():
            obs = envs.obs  # [num_envs, obs_size]
            actions = agent.policy(agent.normalise(torch.from_numpy(obs))).sample(noise).numpy()
        with run.timer("simulator"):
            step = envs.step(envs.spaces.to_bounds(actions))
        rows.append(dict(obs=obs, actions=actions, **step._asdict()))
    columns = {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}
    columns["log_probs"] = agent.policy(agent.normalise(columns["obs"])).log_prob(columns["actions"])
    return Rollout(**{name: column.to(run.device) for name, column in columns.items()})


def play(agent: Agent, envs: "Envs", thread: Executor, run: "Run", args: Args) -> Iterator[tuple[Rollout, Counter]]:
    """Yield batches until the budget is spent. With --overlap, the next is played during the update on this one.

    A copy of the agent plays them, on the CPU. Its weights are fixed when a batch is ordered, and the noise has its
    own generator. So the run is the same without the second thread, which only saves time.
    """
    player = copy.deepcopy(agent).cpu()
    generator = torch.Generator().manual_seed(derive_seeds(args.seed, "noise", run.global_step)[0])
    threaded = args.overlap and count_threads(args) > 1 and envpool_task(args)  # only envpool frees Python's lock

    def play_batch(weights: dict[str, Tensor]) -> tuple[Rollout, Counter]:
        player.load_state_dict(weights)
        noises = torch.randn(args.num_steps, args.num_envs, envs.spaces.action_size, generator=generator)
        return collect(player, envs, run, noises), envs.take_tally()

    ordered: list[Callable[[], tuple[Rollout, Counter]]] = []
    while run.global_step < run.total_steps:
        is_last = run.global_step + args.batch_size >= run.total_steps
        while len(ordered) < (2 if args.overlap and not is_last else 1):
            job = functools.partial(play_batch, {name: x.clone() for name, x in agent.state_dict().items()})
            ordered.append(thread.submit(job).result if threaded else job)
        yield ordered.pop(0)()


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, log_probs: Tensor, progress: float, epoch: int, args: Args) -> Batch:
    """Turn a rollout into targets: returns for the critic, advantages for the actor.

    A high lambda carries a reward far back, but with the noise of every step between. The critic averages that
    noise away, so it keeps the high lambda. The actor needs it only until the critic is good enough to trust.
    """
    obs, real = agent.normalise(rollout.obs), rollout.real
    outputs = agent.critic(obs.flatten(0, 1)).view_as(real)
    next_outputs, is_new = outputs.roll(-1, 0), (rollout.next_obs != rollout.obs.roll(-1, 0)).any(-1)
    next_outputs[is_new] = agent.critic(agent.normalise(rollout.next_obs[is_new])).flatten()  # the rest were in `obs`
    values, next_values = agent.value_norm.inverse(outputs), agent.value_norm.inverse(next_outputs)

    def gae(lam: float) -> Tensor:
        return compute_gae(rollout.rewards, values, next_values, rollout.terminated, rollout.done, args.gamma, lam)

    returns = (gae(args.gae_lambda) + values)[real]  # indexing by `real` turns [num_steps, num_envs] into [rows]
    advantages = gae(args.gae_lambda * (1 - args.lambda_decay * progress))[real]
    if epoch == 0:
        agent.value_norm.update(returns)
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8 * agent.value_norm.std)
    # Older weights may have played, so weight by how much likelier an action is now (Hilton et al., arXiv:2110.00641).
    advantages *= (log_probs - rollout.log_probs)[real].exp().clamp(max=2)
    returns = agent.value_norm(returns)
    return Batch(obs[real], rollout.actions[real], log_probs[real], advantages, outputs[real], returns)


def update(loss_fn: Callable[[Batch], Any], optimizer: PolicyOptimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One epoch of gradient steps. The metrics are its last minibatch's, and stay on the device."""
    # If some steps were not real, the % repeats a few rows in their place, since a compiled loss wants one shape.
    order = torch.randperm(args.batch_size, device=batch.obs.device) % len(batch.obs)
    for rows in order.tensor_split(args.num_minibatches):
        loss, parts = loss_fn(Batch._make(column.index_select(0, rows) for column in batch))
        loss.backward()
        parts["grad_norm"] = optimizer.step()
    ratio, errors = parts.pop("ratio").detach(), batch.returns - batch.values
    return parts | {
        "old_approx_kl": -ratio.log().mean(),
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
        "explained_variance": 1 - errors.var(correction=0) / (batch.returns.var(correction=0) + 1e-8),
    }


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    args, derived = replace(args), [name for name in ("gamma", "tanh_actor") if getattr(args, name) is None]
    spaces = read_spaces(args)
    device = set_up_torch(args)
    agent = Agent(args, spaces).to(device)
    optimizer = PolicyOptimizer(agent, args)
    work = len(optimizer.flat) * args.batch_size / args.num_minibatches
    torch.set_num_threads(count_threads(args, work / 3 if args.overlap else work))  # the simulator needs cores too
    loss_fn = maybe_compile(lambda batch: ppo_loss(agent, batch, args), args)

    state = {"agent": agent, "optimizer": optimizer}
    chosen = dict(num_envs=args.num_envs, gamma=args.gamma, tanh_actor=args.tanh_actor, derived=derived)
    with Run(args, spaces, device, state, **chosen) as run:
        if not run.start():
            return run.dir
        with run.open_envs(args) as envs, ThreadPoolExecutor(max_workers=1) as thread:
            if args.stagger and getattr(envs.pool, "can_cut", True):  # or a batch would hold one moment of all episodes
                envs.cut_at = np.arange(args.num_envs) * envs.pool.config["max_episode_steps"] // args.num_envs
            # 1. Act
            for rollout, tally in play(agent, envs, thread, run, args):
                progress = run.global_step / run.total_steps
                annealing = 1 - progress if args.anneal_lr else 1
                learning_rate = optimizer.param_groups[0]["lr"] = args.learning_rate * annealing

                with run.timer("update"):
                    log_probs = agent.policy(agent.normalise(rollout.obs)).log_prob(rollout.actions).detach()
                    for epoch in range(args.update_epochs):
                        # 2. Estimate returns and advantages
                        if epoch % args.estimate_every == 0:
                            batch = estimate(agent, rollout, log_probs, progress, epoch, args)
                        # 3. Learn
                        losses = update(loss_fn, optimizer, batch, args)
                        if args.target_kl is not None and losses["approx_kl"] > args.target_kl:
                            break
                    metrics = {f"losses/{name}": value.item() for name, value in losses.items()}
                    metrics["charts/actor_learning_rate"] = learning_rate * optimizer.param_groups[0]["actor_scale"]

                    # 4. Prepare for the next batch. Near the end, precision pays more than exploration.
                    if args.desired_kl:
                        optimizer.adapt(metrics["losses/approx_kl"], args.desired_kl * annealing**0.5)
                    next_progress = progress + tally["steps"] / run.total_steps
                    agent.log_std.detach().sub_(args.noise_decay * (next_progress**4 - progress**4))
                    agent.obs_norm.update(rollout.obs[rollout.real])  # only now, so that `log_probs` stayed true

                # 5. Log, and save when it is time
                run.log(tally, metrics | {"charts/learning_rate": learning_rate})
        run.finish()
    return run.dir


class Policy(nn.Module):
    """The agent as it is evaluated and exported: the raw arrays of `entries` in, and actions within bounds out."""

    def __init__(self, args: Args, spaces: Spaces, deterministic: bool) -> None:
        super().__init__()
        self.agent, self.spaces, self.deterministic = Agent(args, spaces), spaces, deterministic
        self.entries = spaces.without(args.critic_only)

    def forward(self, arrays: dict[str, Tensor]) -> Tensor:
        rows = self.entries[0].to_vector(arrays[self.entries[0].name], torch).shape[0]
        unseen = {x.name: torch.zeros(rows, *x.shape) for x in self.spaces.entries if x not in self.entries}
        policy = self.agent.policy(self.agent.normalise(self.spaces.encode(arrays | unseen, torch)))
        actions = policy.mean if self.deterministic else policy.sample(torch.randn_like(policy.mean))
        return self.spaces.to_bounds(actions, torch)


def load_module(run_dir: str | Path, deterministic: bool = True) -> Policy:
    """The saved policy as a torch module, on the CPU."""
    config, checkpoint = load_run(Path(run_dir))
    module = Policy(config["args"], checkpoint["spaces"], deterministic)
    if config.get("layers") not in (None, list_layers(module.agent)):
        raise UsageError(f"the run has other layers than this script. Load it with {config['script']}.")
    if config["source_sha256"] not in (None, SHA):
        warnings.warn(f"Another script trained the run. If its network differs, use {config['script']}.", stacklevel=3)
    module.agent.load_state_dict(checkpoint["agent"])
    return module.eval().requires_grad_(False)


def load_policy(run_dir: str | Path, deterministic: bool = True) -> Callable[..., Any]:
    """The saved policy as a function of raw observations, one or a batch."""
    module = load_module(run_dir, deterministic)
    first, form = module.entries[0], module.spaces.action_form

    def policy(obs: Any, episode_start: Any = None) -> np.ndarray:
        arrays = {entry.name: torch.from_numpy(entry.find(obs).copy()) for entry in module.entries}
        actions = check_finite("action", module(arrays).numpy())
        return actions[0] if arrays[first.name].ndim == len(first.shape) else actions

    return from_project("adapters", "a Dict or Tuple of actions").in_own_form(policy, form) if form else policy


# ---- plumbing: no algorithm below, and the same in every script. ----
# With it this file trains on envpool, logs to W&B, resumes and evaluates. For anything else, see `from_project`.

FORMAT = 2  # of a run directory
SOURCE = Path(__file__).read_bytes()  # read now: the file may be edited while it runs
SHA = hashlib.sha256(SOURCE).hexdigest()
# The flags that need the project, and those that a resumed run may change, since they do not affect what is learned.
EXTRAS = """init_from keep_every capture_video tensorboard log_info critic_only subprocess_envs eval_every
    eval_env_kwargs stop_at_return stop_at_success curriculum""".split()
FREE_FLAGS = """cuda compile torch_deterministic num_threads subprocess_envs run_dir save_model checkpoint_seconds
    keep_every eval_episodes eval_every capture_video exp_name track wandb_project_name wandb_entity tensorboard
    log_info""".split()
NEEDS = {"wandb_project_name": "track", "wandb_entity": "track", "checkpoint_seconds": "save_model"}
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2")]
NO_LIMIT = 2**31 - 1  # a pool's max_episode_steps, if the task has no time limit


class UsageError(ValueError):
    exit_status = 2  # the request cannot be met as it stands


class RunError(RuntimeError):
    exit_status = 1  # the run failed, and a traceback would not help


def from_project(package: str, purpose: str) -> Any:
    """`adapters` has the simulators that envpool lacks. `extras` has the optional flags, and opens older runs."""
    try:
        return importlib.import_module(f"benchmark.{package}")
    except ImportError as error:
        raise UsageError(f"{purpose} needs BriskRL ({error}). In a clone of it, run: pip install .") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_args(args: Args) -> None:
    """Convert each flag to its type, and hold it to the range that the type states."""
    for entry in list[Any](fields(args)):
        value, kind = getattr(args, entry.name), pydantic.TypeAdapter(entry.type, config={"allow_inf_nan": False})
        try:
            setattr(args, entry.name, kind.validate_python(to_jsonable_python(value, fallback=lambda x: x.tolist())))
        except pydantic.ValidationError as error:
            raise UsageError(f"{flag(entry.name)}: {error.errors()[0]['msg']}, not {value!r}.") from None
        except AttributeError:
            advice = "For an environment, call gym.register('Mine-v0', entry_point=MyEnv), and pass that id."
            raise UsageError(f"{entry.name} must be plain data, not {value!r}. {advice}") from None
    if args.env_id.startswith("MetaWorld/"):  # envpool would hide the goal
        args.env_kwargs.setdefault("partially_observable", False)


def parse_args(argv: Sequence[str]) -> Args:
    """tyro's parser, taught 1e6, JSON, and every spelling of a boolean: --cuda, --no-cuda and --cuda false."""
    words, booleans = list(argv), {flag(entry.name) for entry in fields(Args) if entry.type in (bool, bool | None)}
    for i, (name, following) in enumerate(zip([word.replace("_", "-") for word in argv], [*argv[1:], "--"])):
        if name.startswith("--no-") and f"--{name[5:]}" in booleans:
            words[i] = f"--{name[5:]}=false"
        elif name in booleans and following.startswith("-"):
            words[i] = f"{name}=true"

    def read(words: list[str]) -> Any:  # as JSON, or as a W&B sweep writes it; `check_args` refuses what is neither
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(words[0])
        return words[0]

    spec, registry = tyro.constructors.PrimitiveConstructorSpec, tyro.constructors.ConstructorRegistry()
    names: dict[Any, str] = {bool: "BOOL", int: "INT", dict[str, Any]: "JSON"}
    specs = {kind: spec(1, name, read, lambda x: x is not None, lambda x: [str(x)]) for kind, name in names.items()}
    registry.primitive_rule(lambda info: specs.get(info.type))
    return tyro.cli(Args, args=words, config=(tyro.conf.FlagConversionOff,), registry=registry)


def derive_seeds(*purpose: int | str, n: int = 1) -> list[int]:
    """Unrelated seeds. The usual seed + i would give runs 1 and 2 nearly the same environments."""
    return random.Random(repr(purpose)).sample(range(2**31), n)


def seed_globals(*purpose: int | str) -> None:
    for seed_fn in (random.seed, np.random.seed, torch.manual_seed):
        seed_fn(derive_seeds(*purpose)[0])


def set_up_torch(args: Args) -> torch.device:
    seed_globals(args.seed)
    torch.set_num_threads(1)  # so that the initial weights do not depend on the machine's size
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def count_threads(args: Args, work: float = math.inf) -> int:
    """The run's cores. Threads slow small tensors down, so there is at most one per ten million multiplications."""
    return int(min(args.num_threads or joblib.cpu_count(), max(1, work / 10**7)))


def maybe_compile(function: Callable[..., Any], args: Args, graphs: bool = True) -> Callable[..., Any]:
    """For a function that draws no noise and steps no optimizer, which a CUDA graph would freeze."""
    on = args.cuda and torch.cuda.is_available() and find_spec("benchmark") if args.compile is None else args.compile
    return from_project("extras", "--compile").compiled(function, args, graphs) if on else function


def check_finite(what: str, x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        fix = "Lower the learning rate" if what == "action" else "Look for NaN or overflow in the environment"
        raise RunError(f"non-finite {what} in environment {np.argwhere(~np.isfinite([x]))[0, -x.ndim]}. {fix}.")
    return x


def envpool_task(args: Args) -> dict[str, Any] | None:
    """envpool's arguments for this environment, or None if it lacks it. The Atari scripts have a protocol."""
    task = getattr(args, "atari_protocol", None) or args.env_kwargs | {"task_id": args.env_id}
    return task if task["task_id"] in envpool.list_all_envs() else None


def make_pool(args: Args, seeds: list[int], batch_size: int = 0) -> Any:
    """One environment per seed, behind envpool's interface. With a `batch_size`, envpool's are asynchronous."""
    if (task := envpool_task(args)) is None:
        return from_project("adapters", f"{args.env_id} is not an envpool id, so it").open_pool(args, seeds)
    warnings.filterwarnings("ignore", ".*precision lowered by casting")
    sizes: Any = dict(num_envs=len(seeds), batch_size=batch_size, num_threads=min(count_threads(args), len(seeds)))
    try:
        pool = envpool.make_gymnasium(env_seed=seeds, seed=0, **sizes, **task)
    except (ImportError, RuntimeError) as error:
        raise UsageError(f"{args.env_id} cannot start: {error}") from error
    except (TypeError, ValueError, AssertionError) as error:
        takes = "max_episode_steps" + str(envpool.make_spec(task["task_id"]).config).split("max_episode_steps")[1][:-1]
        other = f" For Gymnasium's version, pass --env-id gymnasium:{args.env_id}" * (args.env_id in gym.registry)
        raise UsageError(f"{args.env_id} refuses --env-kwargs {args.env_kwargs}. It takes {takes}.{other}") from error
    has_turns = pool.config["max_num_players"] > 1 or "info:legal_action_mask" in pool.spec.state_array_spec
    return from_project("adapters", "a board game").adapt_board_game(pool) if has_turns else pool


# What one action in each environment led to. Where an episode ended, `next_obs` is its last observation. `terminated`
# means that nothing follows, `done` perhaps only a time limit. A step that only reset or waited is not `real`.
Step = namedtuple("Step", "next_obs rewards terminated done real")


class Envs:
    """A pool of environments. After `step`, `obs` is what to act on next, and `info[KEY]` is that step's entry."""

    def __init__(self, args: Args, spaces: Spaces, seeds: list[int]) -> None:
        self.args, self.spaces, self.pool = args, spaces, make_pool(args, seeds)
        self.is_atari = "episodic_life" in (envpool_task(args) or {})
        self.limit = self.pool.config["max_episode_steps"] if envpool_task(args) and not self.is_atari else NO_LIMIT
        self.raw_obs, self.info = self.pool.reset()
        self.obs = spaces.read(self.raw_obs)
        self.scores, self.lengths, self.succeeded = (np.zeros(len(self.obs), kind) for kind in (float, int, bool))
        self.real = np.ones(len(self.obs), bool)  # of the coming step; always true on envpool
        self.cut_at = np.full(len(self.obs), -1)  # a length at which to truncate the present episode, and not log it
        self.tally: Counter[Any] = Counter()  # for `Run.log`: steps, episodes, and the sums of the episodes' metrics

    def step(self, actions: np.ndarray) -> Step:
        self.raw_obs, rewards, terminated, truncated, self.info = self.pool.step(check_finite("action", actions))
        self.obs, cut = self.spaces.read(self.raw_obs), self.lengths + self.real == self.cut_at
        done = terminated | (truncated := truncated | (self.lengths >= self.limit - 1)) | cut  # some tasks ignore it
        step = Step(self.obs, check_finite("reward", rewards.astype(np.float32)), terminated, done, self.real)
        # On Atari the agent gets clipped rewards and an end at each lost life, while the log counts whole games.
        self.scores += self.info["reward"] if self.is_atari else rewards
        is_over = self.info["terminated"] > 0 if self.is_atari else getattr(self.pool, "game_over", terminated)
        game_over = is_over | truncated | cut
        if done.any():  # start the next episodes now, so that no step is spent on that. An Atari game may go on.
            ids, step = np.flatnonzero(done), step._replace(next_obs=self.obs.copy())
            first_obs, *_, after = self.pool.step(actions[ids], ids) if self.is_atari else self.pool.reset(ids)
            optree.tree_map_(lambda whole, rows: operator.setitem(whole, ids, rows), self.raw_obs, first_obs)
            self.obs[ids] = self.spaces.read(first_obs)
            if self.is_atari:  # a game can also run out during the no-ops that follow a lost life
                game_over[ids] |= after["lives"] > self.info["lives"][ids]
        self.real = getattr(self.pool, "real", self.real)
        self.lengths += step.real
        self.tally["steps"] += int(np.count_nonzero(step.real))
        success = self.info.get("is_success", self.info.get("success", self.info.get("solved")))
        if success is not None:  # MetaWorld counts a success at any step, and other tasks at the last
            self.succeeded = (success != 0) | (self.succeeded & self.args.env_id.startswith("MetaWorld/"))
        self.ended: dict[int, dict[str, Any]] = {}  # by environment, the metrics of an episode that ended here
        for i in game_over.nonzero()[0]:
            score, length = float(self.scores[i]), int(self.lengths[i])
            game = dict(episodes=1, episodic_return=score, episodic_length=length, average_reward=score / length)
            self.ended[i] = game if success is None else dict(game, success_rate=int(self.succeeded[i]))
            self.tally.update({} if cut[i] else self.ended[i])
            self.scores[i], self.lengths[i], self.succeeded[i], self.cut_at[i] = 0, 0, False, -1
        return step

    def take_tally(self) -> Counter[Any]:
        tally, self.tally = self.tally, Counter()
        return tally

    def close(self) -> None:
        self.pool.close()
        del self.pool  # envpool's threads end with the last reference


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that a crash or a full disk leaves the old one whole."""
    try:
        with (partial := path.with_name(path.name + ".partial")).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        partial.unlink(missing_ok=True)
        raise RunError(f"cannot write {path} ({error}). Free some disk space, and resume.") from error


def load_config(run_dir: Path) -> dict[str, Any]:
    try:
        return {"format": None, "args": {}} | json.loads((run_dir / "config.json").read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{run_dir} has no readable config.json ({error}). Check the path.") from error


def load_run(path: Path, now: Spaces | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the checkpoint of a run directory, or of a policy that it kept. Its spaces must equal `now`."""
    file = path if path.suffix == ".pt" and not path.is_dir() else path / "checkpoint.pt"
    run_dir = file.absolute().parents[1] if file == path and file.absolute().match("checkpoints/*") else file.parent
    config: dict[str, Any] = load_config(run_dir) | {"script": run_dir / "script.py"}
    if not file.exists():
        raise UsageError(f"there is no checkpoint {file}. Wait for the first save, or train with --save-model.")
    if not zipfile.is_zipfile(file) or zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
        raise RunError(f"{file} is damaged. Restore a copy, or delete it to train from the start.")
    checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    if config["format"] != FORMAT:
        from_project("extras", "a run of another release").upgrade(config, checkpoint)
    saved = checkpoint["spaces"] = pydantic.TypeAdapter(Spaces).validate_python(checkpoint["spaces"])
    if now not in (None, saved):
        raise UsageError(f"the policy was trained on {saved}, not on {now}. Use an environment with the same spaces.")
    config["args"] = Args(**{x.name: config["args"][x.name] for x in fields(Args) if x.name in config["args"]})
    return config, checkpoint


def list_layers(agent: nn.Module) -> list[list[str]]:
    """Weights do not tell a Tanh from a ReLU, so a run records its layers too."""
    return [[name, type(x).__name__] for name, x in agent.named_modules() if type(x).__module__.startswith("torch.")]


class Run(contextlib.ExitStack):
    """A run directory from start to finish. `start` restores `state` if that was saved, and a signal saves it.

    `state` names whatever must survive a restart, each with `state_dict` and `load_state_dict`. `facts` are printed
    and recorded. The functions in `listeners[EVENT]` are called at each `tell(EVENT, ...)`.
    """

    def __init__(self, args: Args, spaces: Spaces, device: torch.device, state: dict[str, Any], **facts: Any) -> None:
        super().__init__()
        self.args, self.spaces, self.device, self.state = args, spaces, device, state
        name = re.sub(r"[^\w.-]+", "_", f"{args.env_id[-60:]}__{args.exp_name[:40]}__{args.seed}")
        self.dir = args.run_dir or Path("runs", f"{name}__{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}")
        self.path = self.dir.absolute()  # an environment may change the working directory
        self.total_steps = math.ceil(args.total_timesteps / args.batch_size) * args.batch_size
        self.global_step, self.next_row, self.signal, self.unlogged = 0, 0.0, 0, Counter[Any]()
        self.seconds = {"simulator": 0.0, "inference": 0.0, "update": 0.0}
        self.progress: dict[str, Any] = {"global_step": 0, "wall_time": 0.0, "log_bytes": 0}  # as of the last row
        self.snapshot: dict[str, Any] = {}  # the state at that row, since a signal may come in the middle of an update
        self.listeners: defaultdict[str, list[Any]] = defaultdict(list)
        self.config: dict[str, Any] = {"format": FORMAT, "args": json.loads(to_json(args))}
        self.config["versions"] = {module.__name__: str(module.__version__) for module in (torch, np, envpool, gym)}
        self.facts = dict(backend="envpool" if envpool_task(args) else "gymnasium", device=device.type)
        self.facts |= {name: fact for name, fact in dict(threads=count_threads(args), **facts).items() if fact}
        self.config |= dict(self.facts, layers=list_layers(state["agent"]), source_sha256=SHA, wandb_id=token_hex(6))

    def start(self) -> bool:
        """Begin or resume. False if the run has finished already."""
        args, is_finished = self.args, (self.path / "result.json").exists()
        extras = [flag(name) for name in EXTRAS if getattr(args, name, []) not in (getattr(Args, name, []), {})]
        if not is_finished and (extras or not envpool_task(args)):  # first, so that a refusal leaves no directory
            from_project("extras", " ".join(extras)).attach(self)
        self.claim_directory(is_finished)
        if is_finished:
            print(f"{self.dir} is already finished. To train again, pass another --run-dir.")
            return False
        if (self.path / "checkpoint.pt").exists():
            _, checkpoint = load_run(self.path, self.spaces)
            vars(self.spaces).update(vars(checkpoint["spaces"]))  # for what they learned from the first observation
            for name, item in self.state.items():
                item.load_state_dict(checkpoint[name])
            self.progress, self.seconds = checkpoint["progress"], checkpoint["seconds"]
            self.global_step = self.progress["global_step"]
            seed_globals(args.seed, self.global_step)
        self.metrics = self.enter_context((self.path / "metrics.jsonl").open("ab", buffering=0))
        self.metrics.truncate(min(self.progress["log_bytes"], self.metrics.tell()))  # later rows will come again
        print(args.env_id, *(f"{name.replace('_', ' ')} {x}" for name, x in self.facts.items()), sep=" | ")
        print(f"run directory {self.dir} | steps {self.global_step:,} to {self.total_steps:,}, in whole batches")
        for name, needs in NEEDS.items():
            if getattr(args, name) != getattr(Args, name) and not getattr(args, needs):
                warnings.warn(f"{flag(name)} has no effect without {flag(needs)}.", stacklevel=2)
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                self.callback(signal.signal, number, signal.signal(number, self.interrupt))
        # Adam's moments decay into subnormal floats, on which Intel's CPUs are slow. New threads inherit the cure.
        self.callback(torch.set_flush_denormal, bool(torch.tensor(1e-30) * 1e-10 == 0))
        torch.set_flush_denormal(True)
        if args.track:
            self.try_wandb(self.track)
        self.bar = self.enter_context(tqdm(total=self.total_steps, initial=self.global_step, miniters=1))
        self.bar.mininterval = 0.25 if sys.stderr.isatty() else 30  # seconds between redraws
        self.saved_at, self.started_at = time.perf_counter(), time.perf_counter() - self.progress["wall_time"]
        self.push(self.stop)
        self.tell("start")
        return True

    def stop(self, error: object, *_: object) -> None:
        if error and self.snapshot and self.args.save_model:
            self.save()
            with contextlib.suppress(OSError):  # the terminal may be gone
                self.bar.write(f"Stopped. To resume, run the same command with --run-dir {self.dir}", sys.stderr)
        if self.signal:  # code that it interrupted may have raised an error of its own
            raise SystemExit(128 + self.signal)

    def tell(self, event: str, *details: Any) -> None:
        for listener in self.listeners[event]:
            listener(*details)

    def claim_directory(self, is_finished: bool) -> None:
        """Lock the directory, and describe this run in it, or check that it holds this run."""
        try:
            if not is_finished:  # a soft lock's file would outlive a killed job, and block its resume
                self.enter_context(filelock.FileLock(self.path / ".lock", timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise UsageError(f"{self.dir} is in use by another run. Stop it, or pass another --run-dir.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise UsageError(f"cannot write to {self.dir} ({error.strerror}). Pass another --run-dir.") from error
            warnings.warn(f"The file system of {self.dir} has no locks. Start only one run in it.", stacklevel=2)
        if {*os.listdir(self.path)} & {"config.json", "script.py", "metrics.jsonl", "checkpoint.pt", "checkpoints"}:
            stored, flags = load_config(self.path), self.config["args"]
            names = [x for x in flags if x not in FREE_FLAGS and stored["args"].get(x) != flags[x]]
            changes = [f"{flag(name)} was {stored['args'].get(name)!r}, now {flags[name]!r}" for name in names]
            if changes or stored.get("source_sha256") != SHA:
                raise UsageError(
                    f"{self.dir} holds a different run: {'; '.join(changes) or 'the source differs'}. "
                    f"To resume it, run {self.dir / 'script.py'} with the flags it had. Or pass another --run-dir."
                )
            self.config = stored | {"args": flags}  # evaluation opens the environment by the present flags
        if not is_finished:
            with replacing(self.path / "script.py") as script, replacing(self.path / "config.json") as config:
                script.write(SOURCE)
                config.write(json.dumps(self.config, indent=2).encode())

    def try_wandb(self, function: Callable[..., Any], *inputs: Any) -> None:
        try:
            function(*inputs)
        except Exception as error:
            warnings.warn(f"W&B failed ({error}). The run goes on, with its logs in metrics.jsonl.", stacklevel=1)

    def track(self) -> None:
        import wandb

        args, mode = self.args, (wandb.run or wandb.setup()).settings.mode
        if mode == "offline" or (mode == "online" and not wandb.run and not wandb.login(prompt=False, verify=False)):
            mode, parts = "offline", shlex.quote(str(self.path)) + "/wandb/offline-run-*"  # one for each start
            print(f'W&B is offline. To upload later: wandb login && for part in {parts}; do wandb sync "$part"; done')
        variable = os.getenv("WANDB_PROJECT") if args.wandb_project_name == Args.wandb_project_name else None
        place = dict(project=variable or args.wandb_project_name, entity=args.wandb_entity, id=self.config["wandb_id"])
        place["name"] = os.getenv("WANDB_NAME") or f"{args.env_id}__{args.exp_name}__{args.seed}"
        place["group"] = os.getenv("WANDB_RUN_GROUP") or args.exp_name
        config = self.config["args"] | {key: x for key, x in self.config.items() if key not in ("args", "wandb_id")}
        settings = wandb.Settings(mode=mode, root_dir=str(self.path), console="off", quiet=True, finish_timeout=60)
        # Resume offline too, or a sync would overwrite the history. A run that the caller has open stays theirs.
        self.wandb = wandb.init(**place, config=config, settings=settings, resume="allow", reinit="create_new")
        self.push(lambda error, *_: self.try_wandb(self.wandb.finish, int(error is not None)))
        self.listeners["row"].append(functools.partial(self.try_wandb, self.wandb.log))
        self.wandb.define_metric("*", step_metric="global_step")
        self.wandb.log_code(str(self.path), f"source-{SHA[:12]}", lambda path: Path(path).name == "script.py")

    def open_envs(self, args: Args, share: slice = slice(None)) -> contextlib.closing[Envs]:
        """The training environments, or a share of them."""
        envs = Envs(args, self.spaces, derive_seeds(args.seed, "train", self.global_step, n=self.args.num_envs)[share])
        self.tell("envs", envs)
        return contextlib.closing(envs)

    @contextlib.contextmanager
    def timer(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start
        if self.signal:  # this is another thread, or a bare `except:` has swallowed the handler's exception
            raise SystemExit(128 + self.signal)

    def interrupt(self, number: int, _frame: object) -> None:
        if not self.signal:  # a second one must not cut the save short
            self.signal = number
            raise SystemExit(128 + number)

    def log(self, tally: Counter[Any], metrics: dict[str, Any]) -> None:
        """Count a batch, write its row of the log, and save when it is time."""
        row = {name: float(x.detach() if isinstance(x, Tensor) else x) for name, x in metrics.items()}
        if broken := [name for name in row if name.endswith(("loss", "grad_norm")) and not math.isfinite(row[name])]:
            raise RunError(f"non-finite loss after step {self.global_step:,} ({broken[0]}). Lower the learning rate.")
        self.global_step += tally["steps"]
        self.unlogged.update(tally)
        self.tell("batch", row)
        if self.global_step < min(self.next_row, self.total_steps):
            return
        self.next_row = self.global_step + min(self.total_steps, 10**6) / 2000  # tiny batches share a row
        sums, self.unlogged, seconds = self.unlogged, Counter(), time.perf_counter() - self.started_at
        row = {"global_step": self.global_step, "wall_time": seconds, "charts/SPS": self.global_step / seconds} | row
        row |= {f"time/{name}": x for name, x in self.seconds.items()}
        if episodes := sums["episodes"]:
            names = "episodic_return", "episodic_length", "average_reward", "success_rate"
            row |= {"charts/episodes": episodes} | {f"charts/{x}": sums[x] / episodes for x in names if x in sums}
            self.bar.set_postfix_str(f"return {row['charts/episodic_return']:,.1f}", refresh=False)
        self.metrics.write(to_json(row, inf_nan_mode="null") + b"\n")
        self.tell("row", {name: x for name, x in row.items() if math.isfinite(x)})
        self.bar.update(self.global_step - self.bar.n)
        self.progress.update(global_step=self.global_step, wall_time=seconds, log_bytes=self.metrics.tell())
        self.take_snapshot()
        if self.args.save_model and time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()

    def take_snapshot(self) -> None:
        state = {name: item.state_dict() for name, item in self.state.items()}
        self.snapshot = copy.deepcopy(state | {"progress": self.progress, "seconds": self.seconds})

    def save(self) -> None:
        self.tell("save", self.snapshot)
        with replacing(self.path / "checkpoint.pt") as file:
            os.fsync(self.metrics.fileno())  # first, so that no checkpoint counts rows that a crash could lose
            torch.save(self.snapshot | {"spaces": asdict(self.spaces)}, file)
        self.saved_at = time.perf_counter()

    def finish(self) -> None:
        """Save, evaluate, and write result.json, which marks the run as finished."""
        self.bar.close()
        is_wanted = self.args.save_model or (self.path / "checkpoint.pt").exists()
        self.take_snapshot()
        self.save()
        rows = map(json.loads, (self.path / "metrics.jsonl").read_bytes().splitlines())
        late = [row for row in rows if row["global_step"] > 0.9 * self.global_step]
        result = {"global_step": self.global_step, "wall_time": self.progress["wall_time"], "train_return": None}
        for name, metric in ("train_return", "charts/episodic_return"), ("train_success_rate", "charts/success_rate"):
            if pairs := [(row[metric], row["charts/episodes"]) for row in late if metric in row]:
                result[name] = float(np.average([x for x, _ in pairs], weights=[count for _, count in pairs]))
        result |= score_policy(self.path, self.args.eval_episodes)
        scores = {name: x for name, x in result.items() if name.endswith(("_return", "_rate")) and x is not None}
        self.tell("result", result)
        self.tell("row", {"global_step": self.global_step} | scores)
        with replacing(self.path / "result.json") as file:
            file.write(json.dumps(result, indent=2).encode())
        if not is_wanted:
            (self.path / "checkpoint.pt").unlink()
        print(*(f"{name} {x:,.2f}" for name, x in scores.items()), sep=" | ")
        sampled, likeliest = scores.get("train_return", math.nan), scores.get("eval_return", math.nan)
        if likeliest < sampled - abs(sampled) / 2:
            print(f"Evaluation takes the likeliest actions: {likeliest:,.2f}. Training sampled them: {sampled:,.2f}.")


def laid_over(base: Any, top: Any) -> Any:
    is_dict = isinstance(base, dict) and isinstance(top, dict)
    return base | {key: laid_over(base.get(key), x) for key, x in top.items()} if is_dict else top


def score_policy(run: Path, episodes: int, seed: Any = None, deterministic: bool = True, env_kwargs: Any = None) -> Any:
    """Each episode has an environment to itself, since taking the first to finish would favour short ones."""
    policy = inspect.unwrap(load_policy(run, deterministic))  # a pool takes flat actions, never a Dict or a Tuple
    trained = load_run(run)[0]["args"]
    kwargs = functools.reduce(laid_over, [trained.env_kwargs, trained.eval_env_kwargs, env_kwargs or {}])
    args = replace(trained, env_kwargs=kwargs, eval_episodes=episodes, seed=trained.seed if seed is None else seed)
    spaces, seeds = load_run(run, read_spaces(args))[1]["spaces"], derive_seeds(args.seed, "evaluate", n=episodes)
    seed_globals(args.seed, "evaluate")
    at_once = 32 if envpool_task(args) else min(32, args.num_envs)  # a simulator may allow no more than training had
    games: list[Any] = []
    while len(games) < episodes:
        with contextlib.closing(Envs(args, spaces, seeds[len(games) :][:at_once])) as envs:
            first: dict[int, dict[str, Any]] = {}  # each environment's first episode
            episode_start = np.ones(len(envs.obs), bool)
            for _ in range(max(envs.pool.config["max_episode_steps"] % NO_LIMIT, 100_000)):
                was_real, step = envs.real, envs.step(policy(envs.raw_obs, episode_start))
                episode_start, first = step.done | (episode_start & ~was_real), envs.ended | first
                if len(first) == len(envs.obs):
                    break
            games += [first.get(i, {"episodic_return": float(x), "cut": 1}) for i, x in enumerate(envs.scores)]
    returns, successes = ([game.get(name) for game in games[:episodes]] for name in ("episodic_return", "success_rate"))
    if cut := sum("cut" in game for game in games[:episodes]):
        warnings.warn(f"{cut} episodes did not end, and were cut. Give the task a time limit.", stacklevel=2)
    result = dict(eval_returns=returns, eval_return=sum(returns) / episodes if episodes else None, eval_cut=cut)
    return result | ({"eval_success_rate": successes.count(1) / episodes} if set(successes) - {None} else {})


def evaluate(run_dir: str | Path, *, episodes: int = 10, video: str | Path | None = None, **how: Any) -> list[float]:
    """The saved policy's returns. `video` is an mp4 file to write, and `how` is as for `score_policy`."""
    if video is not None:
        from_project("extras", "video").film(sys.modules[__name__], Path(run_dir), Path(video), **how)
    return score_policy(Path(run_dir), episodes, **how)["eval_returns"]


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
    try:
        train(parse_args(sys.argv[1:]))
    except (ValueError, RuntimeError) as error:
        if not hasattr(error, "exit_status"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
