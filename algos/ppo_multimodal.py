"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347) for any observations and any actions.

Act for a while, estimate how much better than expected each action turned out, then make the better ones more likely.
Each entry of an observation has an encoder that fits it, and the actor and the critic read their features together:

    vectors, images and boards -> encoders -> features [-> memory] -> actor -> a categorical policy, a Gaussian, or both
                                                                   -> critic, which also gets --critic-only's entries

    python ppo_multimodal.py --env-id CarRacing-v3
    python ppo_multimodal.py --env-id my_module:MyEnv-v0 --memory-size 64 --critic-only true_state

Departures from the paper:
  - Observations and value targets are standardised by running moments, advantages per batch.
  - A time limit is no terminal state: the value of the last observation stands in for the rest.
  - A Gaussian policy acts in [-1, 1], mapped onto the action bounds. A mean that strays outside is pulled back.
  - The entropy bonus pays for its noise only up to a limit, and the noise is made to shrink near the end.
  - The learning rate is lowered while the policy moves too fast (see `adapt_rate`).
  - The networks have layer normalisation.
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
import itertools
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

TRAITS = {
    "objective": "discounted",
    "peer": "ppo-multimodal",
}  # for benchmark.check and benchmark.speed; keep it true in a fork

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=1, le=16_384)]  # more would only exhaust the memory
Derived: Any = None  # stands for a value that follows from the budget or the task


@dataclass
class Args:
    """Train a policy with PPO on any mix of vectors, images and boards, with continuous or discrete actions or both."""

    env_id: str = "CarRacing-v3"  # an envpool id, or a Gymnasium one such as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 1_000_000  # steps summed over all environments, rounded up to a whole batch

    num_envs: Size | Derived = None  # environments; if unset, 16, halved until the budget gives 200 batches
    num_steps: PositiveInt = 128  # steps per environment in a batch
    num_minibatches: PositiveInt = 8  # gradient steps per epoch
    update_epochs: PositiveInt = 3  # passes over each batch
    learning_rate: NonNegative = 1e-3  # Adam's step size
    anneal_lr: bool = True  # decay the learning rate linearly to zero
    desired_kl: NonNegative = 0.02  # the rate is lowered while a batch moves the policy further; 0 turns that off
    stagger: bool = True  # cut the first episodes short, so that the environments do not march in step
    gamma: ZeroToOne | Derived = None  # discount factor; if unset, 1 - 4 / the time limit, from 0.95 to 0.996
    gae_lambda: ZeroToOne = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    norm_adv: bool = True  # standardise the advantages of each batch
    clip_coef: Positive = 0.2  # how far from 1 the probability ratio is rewarded for moving
    clip_vloss: bool = False  # clip the value's change likewise, in standard deviations of the returns
    ent_coef: NonNegative = 0.003  # weight of the entropy bonus
    vf_coef: NonNegative = 1.0  # weight of the value loss
    bound_coef: NonNegative = 0.01  # weight of the penalty on continuous action means beyond the bounds
    max_grad_norm: Positive = 1.0  # longer gradients are scaled down to this
    target_kl: Positive | None = None  # skip a batch's remaining epochs once the policy has moved this far
    hidden_size: Size = 128  # width of the hidden layers, and of an image's features
    memory_size: Annotated[int, Field(ge=0, le=16_384)] = 0  # width of a recurrent layer; 0 is none
    sequence_length: PositiveInt = 16  # with a memory, the steps that a gradient flows back through
    frame_size: PositiveInt = 48  # an image is shrunk by a whole factor, until no side is longer than this
    init_noise: Positive = 1.0  # initial length of the action noise over all dimensions, with the bounds at -1 and 1
    noise_decay: NonNegative = 1.0  # how much is taken off the noise's log std, nearly all of it near the end
    critic_only: list[str] = field(default_factory=list)  # entries of a Dict observation that the actor must not see
    mixed_precision: bool | None = None  # run the convolutions in bfloat16; if unset, where the hardware has it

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
            self.num_envs = 16
            while self.total_timesteps < 200 * self.batch_size and self.batch_size >= 1024 and self.num_envs > 1:
                self.num_envs //= 2
        if self.num_steps % self.bptt_steps:
            raise UsageError(f"--sequence-length must divide --num-steps, {self.num_steps}, not be {self.bptt_steps}.")
        if self.num_minibatches > (most := self.batch_size // self.bptt_steps):
            per_sequence = " / --sequence-length" if self.memory_size else ""
            raise UsageError(f"--num-minibatches must be at most --num-envs x --num-steps{per_sequence}, {most}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def bptt_steps(self) -> int:
        """The steps in a training sequence. Without a memory, each step is a sequence of its own."""
        return self.sequence_length if self.memory_size else 1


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


def find_sides(shape: Sequence[int]) -> tuple[int, int]:
    """The axes of an image's height and width. All others, such as colours and stacked frames, are its channels.

    Two neighbours of equal length are the sides, unless two other axes are longer. Otherwise the largest area
    decides, in which axes that are not neighbours count half.
    """
    fits = {}
    for i, j in itertools.combinations(range(len(shape)), 2):
        is_square = j == i + 1 and shape[i] == shape[j] and sum(length > shape[i] for length in shape) < 2
        fits[i, j] = is_square, shape[i] * shape[j] / (1 if j == i + 1 else 2)
    sides, *rivals = [axes for axes, fit in fits.items() if fit == max(fits.values())]
    if rivals:
        raise UsageError(
            f"in an image of shape {list(shape)}, the height and width could be axes {sides} or {rivals[0]}. "
            "In a wrapper, resize it to a square whose side differs from the other axes."
        )
    return sides


MAX_BOARD_SIDE = 19  # a larger grid is an image, which strided convolutions shrink
PIXEL_HORIZON = 100_000  # steps over which the statistics of uint8 pixels forget


@dataclass
class Layout:
    """The form in which the network takes an entry."""

    kind: str  # vector, image or board
    shape: list[int]  # [size] of a vector, or else [height, width, channels]
    dtype: str = "float32"  # or uint8, for an image that came so
    sides: tuple[int, int] = (0, 1)  # the axes of height and width in a raw grid. All others count as channels.
    shrink: int = 1  # the factor by which an image's sides are divided

    def __str__(self) -> str:
        return f"{self.kind} of {' x '.join(map(str, self.shape))} {self.dtype}"


def choose_layout(entry: Entry, dtype: np.dtype, frame_size: int) -> Layout:
    """A grid of numbers is an image if it is large, and a board if it has planes or whole numbers."""
    if len(entry.shape) < 2 or entry.choices or entry.keys == ["action_mask"]:
        return Layout("vector", [entry.size])
    try:
        sides = find_sides(entry.shape)
    except UsageError:
        if sorted(entry.shape)[-2] > MAX_BOARD_SIDE:
            raise
        sides = 0, 1  # any two serve for a small cube
    height, width = (entry.shape[axis] for axis in sides)
    channels, shortest = entry.size // (height * width), min(height, width)
    if shortest > MAX_BOARD_SIDE:
        shrink = min(math.ceil(max(height, width) / frame_size), shortest)
        shape = [height // shrink, width // shrink, channels]
        return Layout("image", shape, "uint8" if dtype == np.uint8 else "float32", sides, shrink)
    if shortest >= 3 and (len(entry.shape) > 2 or dtype.kind != "f"):
        return Layout("board", [height, width, channels], sides=sides)
    return Layout("vector", [entry.size])


@dataclass
class DiscreteActions:
    """An action of one or more parts, each a choice among consecutive integers."""

    counts: Any  # in the action's shape: how many choices each part has
    start: Any  # and its first
    joint: bool = False  # the mask forbids combinations, so the policy makes one choice among all of those

    def __post_init__(self) -> None:
        self.parts: list[int] = np.ravel(self.counts).tolist()
        self.choices = [math.prod(self.parts)] if self.joint else self.parts  # for each choice that the policy makes
        self.first = np.array(self.start)

    def decode(self, picks: Any, xp: Any) -> Any:
        """From the index of each choice, [rows, len(choices)], to actions."""
        if self.joint:
            picks = xp.stack([picks // math.prod(self.parts[i + 1 :]) % n for i, n in enumerate(self.parts)], -1)
        return picks.reshape(-1, *self.first.shape) + xp.asarray(self.first)

    def check_masks(self, masks: Tensor) -> None:
        if not all(mask.any(-1).all() for mask in masks.split(self.choices, -1)):
            warnings.warn("an action_mask allowed no action, so any was taken. Allow at least one.", stacklevel=1)


def read_discrete(actions: Any, entries: list[Entry]) -> DiscreteActions:
    """A mask lists the parts' choices one after another, or has an axis for each part and so lists combinations."""
    if isinstance(actions, gym.spaces.Box):
        start, counts = actions.low, actions.high.astype(float) - actions.low + 1
    elif isinstance(actions, gym.spaces.MultiBinary):
        start, counts = np.zeros(actions.shape), np.full(actions.shape, 2)
    else:
        start, counts = actions.start, actions.nvec if actions.shape else actions.n
    if np.sum(counts, dtype=float) > 100_000:
        raise UsageError(f"{actions} has over 100,000 choices. Narrow its bounds, or make it a Box of floats.")
    discrete = DiscreteActions(np.array(counts, int).tolist(), np.array(start, int).tolist())
    parts, size = discrete.parts, sum(discrete.parts)
    for mask in (entry for entry in entries if entry.keys[:1] == ["action_mask"]):
        is_array = len(mask.keys) == 1 and not mask.choices
        has_parts_in_order = len(parts) == 1 or size in mask.shape or set(parts) == set(mask.shape[-1:])
        if is_array and mask.size == size and has_parts_in_order:
            return discrete
        if is_array and mask.shape == parts:
            return replace(discrete, joint=True)
        joint = f", or one per combination, in the shape {parts}" * (len(parts) > 1)
        raise UsageError(f"action_mask must be one array with an entry per choice, as MultiBinary({size}) is{joint}.")
    return discrete


@dataclass
class Spaces:
    """Translates between the environment's spaces and the network's. Saved, so a policy loads without its task."""

    entries: list[Entry]  # those that only the critic sees come last
    layouts: list[Layout] = field(compare=False)  # of each
    num_visible: int  # how many of them the actor sees
    discrete: DiscreteActions | None
    action_low: Any  # of the floats, if any. With both kinds, an action is a row: the discrete parts, then the floats.
    action_high: Any
    action_dtype: str
    action_form: Any = None  # how benchmark.adapters turns these actions back into a Dict or a Tuple
    obs_origin: dict[int, Any] = field(default_factory=dict, compare=False)  # by the index of a vector; see `encode`

    def __post_init__(self) -> None:
        self.record = np.dtype([("", layout.dtype, tuple(layout.shape)) for layout in self.layouts], align=True)
        self.low, self.high = np.array(self.action_low, float), np.array(self.action_high, float)
        self.choices = self.discrete.choices if self.discrete else []
        self.action_size = sum(self.choices) + self.low.size
        self.bounded = self.high / 2 - self.low / 2 < 1e6  # a wider range is a way to write "no limit"
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.centre, self.scale = np.clip((low + high) / 2, self.low, self.high), (high - low) / 2
        keys = [entry.keys for entry in self.entries]
        self.mask_index = keys.index(["action_mask"]) if self.discrete and ["action_mask"] in keys else None

    def encode(self, index: int, x: Any, xp: Any = np) -> Any:
        """The raw array of one entry, as its encoder takes it. `xp` is the quicker NumPy, or torch for export."""
        entry, layout = self.entries[index], self.layouts[index]
        if layout.kind == "vector":
            rows = entry.to_vector(x, xp)
            if index not in self.obs_origin:  # far from 0, float32 would round small changes away
                self.obs_origin[index] = xp.where(abs(rows[0]) > 1000, rows[0], 0).tolist()
            return xp.asarray(rows - xp.asarray(self.obs_origin[index], dtype=xp.float64), dtype=xp.float32)
        if layout.dtype == "uint8" and x.dtype != xp.uint8:
            raise UsageError(f"expected {entry.name} as an image of uint8, not of {x.dtype}.")
        grids = torch.from_numpy(np.require(x, requirements=["C", "W"])) if xp is np else x
        grids = grids.reshape(-1, *entry.shape).movedim((layout.sides[0] + 1, layout.sides[1] + 1), (1, 2))
        grids = grids.reshape(-1, *grids.shape[1:3], layout.shape[2]).movedim(3, 1).to(getattr(torch, layout.dtype))
        if layout.shrink > 1 and layout.dtype == "uint8":
            grids = nn.functional.interpolate(grids, size=layout.shape[:2], mode="bilinear", antialias=True)
        elif layout.shrink > 1:
            grids = nn.functional.avg_pool2d(grids, layout.shrink)
        return grids.movedim(1, 3)  # [rows, height, width, channels]

    def read(self, obs: Any) -> np.ndarray:
        """A record for each row, with a field for each entry."""
        arrays = [np.asarray(self.encode(i, x.find(obs, trusted=True))) for i, x in enumerate(self.entries)]
        records = np.empty(len(arrays[0]), self.record)
        for name, array in zip(self.record.names or (), arrays):
            records[name] = array if array.dtype == np.uint8 else check_finite("observation", array)
        return records

    def to_bounds(self, actions: Any, xp: Any = np) -> Any:
        picks, floats = actions[:, : len(self.choices)], actions[:, len(self.choices) :]
        kinds = [self.discrete.decode(xp.asarray(picks, dtype=xp.int64), xp)] if self.discrete else []
        if self.low.size:
            centre, scale, low, high = map(xp.asarray, (self.centre, self.scale, self.low, self.high))
            kinds.append((centre + scale * floats.reshape(-1, *low.shape)).clip(low, high))
        actions = xp.concatenate(kinds, axis=1) if len(kinds) > 1 else kinds[0]
        return xp.asarray(actions, dtype=getattr(xp, self.action_dtype))


def read_spaces(args: Args) -> Spaces:
    """Look at one environment, refuse what this script cannot train, and settle the discount."""
    with contextlib.closing(make_pool(args, seeds=[0])) as pool:
        observations, actions = pool.single_observation_space, pool.single_action_space
        if args.gamma is None:  # it looks a quarter of an episode ahead
            args.gamma = min(max(1 - 4 / pool.config["max_episode_steps"], 0.95), 0.996)
    entries = list_entries(observations, [])
    hidden = [x for x in entries if any(f"{x.name}.".startswith(f"{name}.") for name in args.critic_only)]
    if hidden == entries:
        raise UsageError("--critic-only hides the whole observation. Leave the actor at least one entry.")
    entries = [entry for entry in entries if entry not in hidden] + hidden
    dtypes = [functools.reduce(operator.getitem, entry.keys, observations).dtype for entry in entries]
    layouts = [choose_layout(entry, dtype, args.frame_size) for entry, dtype in zip(entries, dtypes)]

    discrete, low, high = None, [], []
    for kind in actions if isinstance(actions, gym.spaces.Tuple) else [actions]:
        if kind.dtype.kind == "f":
            low, high = kind.low.tolist(), kind.high.tolist()
        else:
            discrete = read_discrete(kind, entries)
    if discrete and any(entry.keys == ["action_mask"] for entry in hidden):
        raise UsageError("the actor needs the action_mask to obey it. Remove it from --critic-only.")
    dtype, form = np.dtype(actions.dtype or float).name, vars(actions).get("form")
    spaces = Spaces(entries, layouts, len(entries) - len(hidden), discrete, low, high, dtype, form)
    if 3 * args.batch_size * (spaces.record.itemsize + 4 * (args.memory_size + spaces.action_size)) > 8 * 2**30:
        raise UsageError("a rollout would take more than 8 GiB. Lower --num-envs or --num-steps.")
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


class PixelNormaliser(nn.Module):
    """Standardises each pixel by its own recent mean and standard deviation.

    Most of a screen is scenery that never changes, and a ball is a few pixels. With the mean subtracted, the network
    sees only what moves. Old frames fade from the statistics, since a better agent reaches other screens.

    Until the first `update` it returns zeros, so the first batch is random play that leaves the encoder alone.
    Weights fitted to raw frames would be a bad start. With `enabled` false it only ever divides by 255.
    """

    MAX_FRAMES = 1024  # that an update looks at. That is enough, since consecutive frames look alike.
    STD_OFFSET = 4  # added to each standard deviation, so that a still pixel's flicker stays small
    MAX_OUTPUT = 5

    def __init__(self, shape: Sequence[int], horizon: int, enabled: bool = True) -> None:
        super().__init__()
        self.horizon = horizon
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))
        self.scale = nn.Buffer(torch.full(shape, 0.0 if enabled else 1 / 255))

    def moments(self, subset: Tensor, count: int) -> tuple[int, Tensor, Tensor]:
        """The number, mean and variance of the `count` frames that `subset` stands for. It is overwritten."""
        mean = subset.mean(0)
        return count, mean, subset.sub_(mean).square_().mean(0)

    def update(self, frames: Tensor) -> None:
        """Mix the statistics of these frames with the old ones, which count as `horizon` frames at most."""
        subset = frames[torch.randperm(len(frames))[: self.MAX_FRAMES]].float()
        count, mean, var = self.moments(subset, len(frames))
        self.count.add_(count)
        weight = (count / self.count.clamp(max=self.horizon)).clamp(max=1)
        shift = mean - self.mean
        self.var.lerp_(var, weight)  # the variance within the old and the new frames,
        self.var.add_(weight * (1 - weight) * shift**2)  # and that between their means
        self.mean.add_(weight * shift)
        self.scale.copy_(1 / (self.var.sqrt() + self.STD_OFFSET))

    def forward(self, frames: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        pixels = frames.to(dtype, copy=True)  # the only copy: the rest works in place
        pixels.sub_(self.mean.round().to(dtype))  # a whole number, so the subtraction is exact in bfloat16 too
        pixels.mul_(self.scale.to(dtype))
        return pixels.clamp_(-self.MAX_OUTPUT, self.MAX_OUTPUT)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, width: int, outputs: int, gain: float) -> nn.Sequential:
    hidden = linear(inputs, width), nn.LayerNorm(width), nn.SiLU(), linear(width, width), nn.SiLU()
    return nn.Sequential(*hidden, linear(width, outputs, gain))


class VectorEncoder(nn.Module):
    """Numbers and one-hot codes are features already, once they are standardised."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.obs_norm, self.size = Normaliser(size), size

    def update(self, rows: Tensor) -> None:
        self.obs_norm.update(rows)

    def forward(self, x: Tensor) -> Tensor:
        return self.obs_norm(x).clamp(-10, 10)  # standard deviations


def choose_convolutions(side: int) -> list[tuple[int, int, int]]:
    """The channels, kernel size and stride of each layer, for a grid whose shorter side is this long."""
    if side <= MAX_BOARD_SIDE:  # on a board every cell counts, so the grid keeps its size
        return [(32, 3, 1), (32, 3, 1)]
    halvings = max(1, math.ceil(math.log2(side / 24)))  # with the first stride, these leave at most 8 cells a side
    return [(16, 6, 3)] + halvings * [(32, 3, 2)]


class GridEncoder(nn.Module):
    """Convolutions from images or boards, [..., height, width, channels], to features, [..., size].

    uint8 pixels are standardised one by one. Depths and boards have unknown units, and are standardised by channel.
    """

    def __init__(self, layout: Layout, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.size, self.dtype, self.has_pixels = size, dtype, layout.dtype == "uint8"
        height, width, channels = layout.shape
        self.obs_norm = PixelNormaliser(layout.shape, PIXEL_HORIZON) if self.has_pixels else Normaliser(channels)
        layers: list[nn.Module] = []
        for out_channels, kernel, stride in choose_convolutions(min(height, width)):
            # Without enough padding a stride skips the last rows and columns, where a dashboard may be.
            pad = [1 if stride == 1 else math.ceil((kernel - side) % stride / 2) for side in (height, width)]
            convolution = nn.Conv2d(channels, out_channels, kernel, stride, padding=(pad[0], pad[1]))
            nn.init.orthogonal_(convolution.weight, gain=math.sqrt(2))
            nn.init.zeros_(convolution.get_parameter("bias"))
            layers += [convolution, nn.ReLU(inplace=True)]
            height, width = ((side + 2 * extra - kernel) // stride + 1 for side, extra in zip((height, width), pad))
            channels = out_channels
        summary = nn.Flatten(), linear(channels * height * width, size), nn.LayerNorm(size), nn.ReLU()
        self.layers = nn.Sequential(*layers, *summary)

    def update(self, rows: Tensor) -> None:
        self.obs_norm.update(rows if self.has_pixels else rows.flatten(0, 2))

    def forward(self, x: Tensor) -> Tensor:
        grids = x.flatten(0, -4)
        grids = self.obs_norm(grids, self.dtype) if self.has_pixels else self.obs_norm(grids).clamp(-10, 10)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.layers(grids.permute(0, 3, 1, 2))  # a view, so memory stays channels-last
        return features.float().unflatten(0, x.shape[:-3])


class Mixed(NamedTuple):
    """The distribution of an action: categorical parts, then Gaussian floats, all independent. Either may be absent."""

    parts: list[Tensor]  # for each, the logits of its choices
    mean: Tensor  # [..., floats]
    log_std: Tensor | None  # [floats]

    def mode(self) -> Tensor:
        picks = [logits.argmax(-1, keepdim=True).float() for logits in self.parts]
        return torch.cat(picks if self.log_std is None else [*picks, self.mean], -1)

    def sample(self, noise: Tensor) -> Tensor:
        """From unit Gaussian noise z. u = ndtr(z) is uniform, so argmax(log p - log(-log u)) is distributed as p."""
        *noises, rest = noise.split([x.shape[-1] for x in (*self.parts, self.mean)], -1)
        parts = [x.log_softmax(-1) - (-torch.special.log_ndtr(z)).log() for x, z in zip(self.parts, noises)]
        floats = self.mean if self.log_std is None else self.mean + self.log_std.exp() * rest
        return Mixed(parts, floats, self.log_std).mode()

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = [x.log_softmax(-1).gather(-1, actions[..., i, None].long())[..., 0] for i, x in enumerate(self.parts)]
        if self.log_std is not None:
            z = (actions[..., len(self.parts) :] - self.mean) * (-self.log_std).exp()
            terms.append(-0.5 * (z * z).sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1))
        return torch.stack(terms, -1).sum(-1)

    def entropy(self) -> Tensor:
        log_p = torch.cat([x.log_softmax(-1) for x in self.parts], -1) if self.parts else self.mean.new_zeros(1)
        of_floats = 0 if self.log_std is None else (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
        return of_floats - (log_p.exp() * log_p).sum(-1)


class Head(nn.Module):
    """What the policy has beside the actor, if some actions are floats."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        if size := spaces.low.size:
            std = args.init_noise / math.sqrt(size)  # few actions can be explored widely, many cannot
            self.log_std = nn.Parameter(torch.full((size,), math.log(std)))
            self.max_log_std = math.log(1.5 * std)  # that the entropy bonus pays for
            self.bounded = nn.Buffer(torch.tensor(spaces.bounded).float().flatten())  # 0 if it has no bounds


class Agent(nn.Module):
    """A policy and a value function on shared encoders, and perhaps on a shared memory.

    `obs` is a tensor for each of `Spaces.entries`, as [batch, time, ...]. Those that only the critic sees come last.
    """

    def __init__(self, args: Args, spaces: Spaces, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        width, self.num_visible, self.mask_index = args.hidden_size, spaces.num_visible, spaces.mask_index
        layouts = spaces.layouts
        encoders = [VectorEncoder(*x.shape) if x.kind == "vector" else GridEncoder(x, width, dtype) for x in layouts]
        self.encoders: Any = nn.ModuleList(encoders)
        self.value_norm, self.choices = Normaliser(), spaces.choices
        visible = sum(encoder.size for encoder in encoders[: self.num_visible])
        hidden = sum(encoder.size for encoder in encoders[self.num_visible :])
        self.gru = nn.GRUCell(visible, args.memory_size) if args.memory_size else None
        self.actor = mlp(visible + args.memory_size, width, spaces.action_size, gain=0.01)  # outputs start near 0
        self.critic = mlp(visible + args.memory_size + hidden, width, 1, gain=1.0)
        self.head = Head(args, spaces)

    def perceive(self, obs: list[Tensor], memory: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """All that the actor knows, as [batch, time, features], and the last memory. `starts` clears the memory."""
        features = torch.cat([self.encoders[i](obs[i]) for i in range(self.num_visible)], -1)
        if self.gru is None:
            return features, memory
        memories = []
        for feature, start in zip(features.unbind(1), starts.unbind(1)):
            memory = self.gru(feature, memory.masked_fill(start[:, None], 0))
            memories.append(memory)
        return torch.cat([features, torch.stack(memories, 1)], -1), memory

    def policy(self, features: Tensor, obs: list[Tensor]) -> Mixed:
        outputs = self.actor(features)
        logits, means = outputs[..., : sum(self.choices)], outputs[..., sum(self.choices) :]
        if self.mask_index is not None:  # with minus infinity, the entropy would be 0 x infinity
            logits = logits.masked_fill(obs[self.mask_index] == 0, -1e30)
        parts = list(logits.split(self.choices, -1)) if self.choices else []
        return Mixed(parts, means, self.head.log_std if means.shape[-1] else None)

    def forward(self, obs: list[Tensor], memory: Tensor, starts: Tensor) -> tuple[Mixed, Tensor, Tensor]:
        """The policy, the standardised values, and the last memory."""
        features, memory = self.perceive(obs, memory, starts)
        privileged = [self.encoders[i](obs[i]) for i in range(self.num_visible, len(obs))]
        values = self.critic(torch.cat([features, *privileged], -1)).squeeze(-1)
        return self.policy(features, obs), values, memory

    def act(self, obs: list[Tensor], noise: Tensor, memory: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        """One step, with no time axis: sampled actions, their log-probabilities, values, and the next memory."""
        policy, values, memory = self([x[:, None] for x in obs], memory, starts[:, None])
        actions = policy.sample(noise[:, None])
        return actions[:, 0], policy.log_prob(actions)[:, 0], values[:, 0], memory


class Rollout(NamedTuple):
    """What happened, as [num_steps, num_envs, ...]."""

    obs: list[Tensor]  # for each entry. Images stay uint8 if they came so.
    actions: Tensor  # as they were sampled, before `Spaces.to_bounds`
    log_probs: Tensor
    values: Tensor  # standardised, as the critic gives them
    next_values: Tensor  # at a time limit, of the episode's last observation
    rewards: Tensor
    terminated: Tensor  # the task itself ended, so nothing follows
    done: Tensor  # the episode ended, perhaps only at a time limit
    real: Tensor  # always true on envpool; see `Step`
    starts: Tensor  # the observation is an episode's first
    memories: Tensor  # before the observation was read


class Batch(NamedTuple):
    """What the loss needs beside the observations, as [sequences, steps, ...]. Values and returns are standardised."""

    actions: Tensor
    log_probs: Tensor  # under the policy that acted
    advantages: Tensor
    values: Tensor  # the critic's outputs so far, on which --clip-vloss centres
    returns: Tensor
    real: Tensor
    starts: Tensor
    memories: Tensor  # [sequences, memory_size], from before each sequence's first step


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


def ppo_loss(agent: Agent, obs: list[Tensor], batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and its parts. With ratio = new probability / old probability, the policy maximises

        min(ratio * advantage, clip(ratio, 1 - clip_coef, 1 + clip_coef) * advantage)

    The minimum is pessimistic: a move in the right direction pays only up to the clip, a wrong one costs in full.
    """
    # A sequence cannot drop a step that is not real, so each mean is a weighted sum in which those count for nothing.
    weights = batch.real / batch.real.sum().clamp(min=1)  # [sequences, steps]

    policy, values, _ = agent(obs, batch.memories, batch.starts)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -(weights * torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages)).sum()

    errors = nn.functional.mse_loss(values, batch.returns, reduction="none")
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        errors = torch.max(errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * (weights * errors).sum()

    entropy = (weights * policy.entropy()).sum()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    if policy.log_std is not None:
        # Beyond a bound all actions are clipped to the same one, so the reward alone cannot call a mean back.
        excess = nn.functional.softshrink(policy.mean, 1.1)  # how far outside the bounds and a margin of 0.1
        loss = loss + args.bound_coef * (weights * (excess**2 @ agent.head.bounded)).sum()
        # The entropy bonus has a limit, or without rewards the noise would only grow.
        loss = loss + args.ent_coef * (policy.log_std - agent.head.max_log_std).relu().sum()
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "ratio": ratio}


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

    def gradient(self) -> Tensor:
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.parameters])

    def step(self, closure: Any = None) -> Any:
        """Use up the gradients of `loss.backward()`, and return their norm before clipping."""
        grad = self.gradient()
        norm = torch.linalg.vector_norm(grad)
        self.flat.grad = grad * (self.max_grad_norm / norm).clamp(max=1)
        super().step()
        self.zero_grad()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.parameters:
            p.grad = None


def play(act: Callable[..., Any], envs: "Envs", run: "Run", args: Args) -> Iterator[Rollout]:
    """Yield batches until the budget is spent, and carry each environment's memory from one to the next."""
    device, count = run.device, len(envs.obs)
    memory, starts = torch.zeros(count, args.memory_size, device=device), np.ones(count, bool)

    @torch.no_grad()
    def look(records: np.ndarray, noise: Tensor, memory: Tensor, starts: np.ndarray) -> list[Any]:
        obs = [torch.from_numpy(records[name].copy()).to(device) for name in records.dtype.names or ()]
        outputs = act(obs, noise, memory, torch.from_numpy(starts).to(device))
        return [obs, *(x.clone() for x in outputs)]  # a CUDA graph reuses its outputs

    while run.global_step < run.total_steps:
        observations, decisions, outcomes = [], [], []
        final_values = {}  # for each step at which an episode was truncated, the values of what it led to
        for t, noise in enumerate(torch.randn(args.num_steps, count, envs.spaces.action_size, device=device)):
            with run.timer("inference"):
                obs, actions, log_probs, values, next_memory = look(envs.obs, noise, memory, starts)
                bounded_actions = envs.spaces.to_bounds(actions.cpu().numpy())
            with run.timer("simulator"):
                step = envs.step(bounded_actions)
            observations.append(obs)
            decisions.append((actions, log_probs, values, memory))
            outcomes.append((step.rewards, step.terminated, step.done, step.real, starts))
            memory, starts = next_memory, step.done | (starts & ~step.real)
            if (step.done & ~step.terminated).any():  # a last observation belongs to the old episode and its memory
                *_, final_values[t], _ = look(step.next_obs, noise, memory, np.zeros(count, bool))
        actions, log_probs, values, memories = map(torch.stack, zip(*decisions))
        rewards, terminated, done, real, firsts = (torch.from_numpy(np.stack(x)).to(device) for x in zip(*outcomes))

        # A step's next value is the following step's value, except after the last step and at a truncation.
        *_, following, _ = look(envs.obs, noise, memory, starts)
        next_values = torch.cat([values[1:], following[None]])
        for t, final in final_values.items():
            next_values[t] = torch.where(done[t], final, next_values[t])
        obs, observations = [torch.stack(entry) for entry in zip(*observations)], []
        yield Rollout(obs, actions, log_probs, values, next_values, rewards, terminated, done, real, firsts, memories)


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> tuple[list[Tensor], Batch, Tensor]:
    """Turn a rollout into sequences of observations, and their targets, and say how well the critic foresaw those."""
    values = agent.value_norm.inverse(rollout.values)  # [num_steps, num_envs], in units of reward
    next_values = agent.value_norm.inverse(rollout.next_values)
    rewards, terminated, real = rollout.rewards, rollout.terminated, rollout.real
    advantages = compute_gae(rewards, values, next_values, terminated, rollout.done, args.gamma, args.gae_lambda)
    returns = advantages + values
    agent.value_norm.update(returns[real])
    if args.norm_adv:
        # When a task is solved, or all agents are stuck, advantages are noise that must not be blown up to full size.
        std = advantages[real].std(correction=0).clamp(min=0.3 * agent.value_norm.std)
        advantages = (advantages - advantages[real].mean()) / std

    def sequences(x: Tensor) -> Tensor:
        """From [num_steps, num_envs, ...] to [sequences, steps, ...], one environment after another."""
        return x.transpose(0, 1).reshape(args.batch_size // args.bptt_steps, args.bptt_steps, *x.shape[2:])

    values, returns = agent.value_norm(values), agent.value_norm(returns)  # both on the scale that was just updated
    explained = 1 - (returns - values)[real].var(correction=0) / (returns[real].var(correction=0) + 1e-8)
    columns = rollout.actions, rollout.log_probs, advantages, rollout.values, returns, real, rollout.starts
    batch = Batch._make([*map(sequences, columns), sequences(rollout.memories)[:, 0]])
    return [sequences(x) for x in rollout.obs], batch, explained


def update(
    loss_fn: Callable[..., Any], optimizer: FlatAdam, obs: list[Tensor], batch: Batch, args: Args
) -> dict[str, Tensor]:
    """One epoch of gradient steps. The metrics are its last minibatch's, and stay on the device."""
    order = torch.randperm(len(batch.real), device=batch.real.device)  # of whole sequences
    for rows in order.tensor_split(args.num_minibatches):
        minibatch = Batch._make(column.index_select(0, rows) for column in batch)
        loss, parts = loss_fn([x.index_select(0, rows) for x in obs], minibatch)
        loss.backward()
        parts["grad_norm"] = optimizer.step()
    ratio = parts.pop("ratio").detach()
    return parts | {
        "old_approx_kl": -ratio.log().mean(),
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }


def adapt_rate(scale: float, kl: float, desired_kl: float) -> float:
    """The share of the learning rate for the next batch. It corrects a part of the error, since one KL is noisy.

    As a policy grows sure of itself, the same step moves it much further, and the clip alone does not hold it.
    """
    factor = min(max((desired_kl / max(kl, 1e-12)) ** 0.25, 0.5), 2.0)
    return min(max(factor * scale, 0.01), 1.0)


def choose_dtype(args: Args, device: torch.device) -> torch.dtype:
    """bfloat16 needs no loss scaling, but is slower than float32 on hardware that has to emulate it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # the public get_capabilities() needs torch 2.11
    return torch.bfloat16 if (native if args.mixed_precision is None else args.mixed_precision) else torch.float32


def warn_of_unused_flags(spaces: Spaces, args: Args) -> None:
    kinds = {layout.kind for layout in spaces.layouts}
    for names, is_unused, reason in [
        (["sequence_length"], not args.memory_size, "without --memory-size"),
        (["init_noise", "noise_decay", "bound_coef"], not spaces.low.size, "with discrete actions"),
        (["frame_size"], "image" not in kinds, "without images"),
        (["mixed_precision"], kinds == {"vector"} and args.mixed_precision, "without images or boards"),
    ]:
        for name in names:
            if is_unused and getattr(args, name) != getattr(Args, name):
                warnings.warn(f"{flag(name)} has no effect {reason}.", stacklevel=2)


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    args, derived = replace(args), ["gamma"] if args.gamma is None else []
    spaces = read_spaces(args)
    device = set_up_torch(args)
    dtype = choose_dtype(args, device)
    agent = Agent(args, spaces, dtype).to(device)
    optimizer = FlatAdam(agent, args.learning_rate, args.max_grad_norm)
    torch.set_num_threads(count_threads(args, work=len(optimizer.flat) * args.batch_size // args.num_minibatches))
    act = maybe_compile(agent.act, args)
    loss_fn = maybe_compile(lambda obs, batch: ppo_loss(agent, obs, batch, args), args)

    encoders = {entry.name: str(layout) for entry, layout in zip(spaces.entries, spaces.layouts)}
    precision = str(dtype) if any(layout.kind != "vector" for layout in spaces.layouts) else None
    facts = dict(num_envs=args.num_envs, gamma=args.gamma, derived=derived, encoders=encoders, precision=precision)
    with Run(args, spaces, device, {"agent": agent, "optimizer": optimizer}, **facts) as run:
        if not run.start():
            return run.dir
        warn_of_unused_flags(spaces, args)
        with run.open_envs(args) as envs:
            if args.stagger and getattr(envs.pool, "can_cut", True):  # or a batch would hold one moment of all episodes
                envs.cut_at = np.arange(args.num_envs) * envs.pool.config["max_episode_steps"] // args.num_envs
            # 1. Act
            for rollout in play(act, envs, run, args):
                progress = run.global_step / run.total_steps
                learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
                settings = optimizer.param_groups[0]  # the scale is kept here, so that it is saved
                settings["lr"] = learning_rate * settings.setdefault("scale", 1.0)

                with run.timer("update"):
                    # 2. Estimate returns and advantages
                    if spaces.discrete and spaces.mask_index is not None:
                        spaces.discrete.check_masks(rollout.obs[spaces.mask_index][rollout.real])
                    obs, batch, explained = estimate(agent, rollout, args)

                    # 3. Learn
                    for _ in range(args.update_epochs):
                        losses = update(loss_fn, optimizer, obs, batch, args)
                        if args.target_kl is not None and losses["approx_kl"] > args.target_kl:
                            break
                    metrics = {f"losses/{name}": value.item() for name, value in losses.items()}
                    metrics["losses/explained_variance"] = explained.item()
                    metrics["charts/actor_learning_rate"] = settings["lr"]

                    # 4. Prepare for the next batch
                    if args.desired_kl:
                        settings["scale"] = adapt_rate(settings["scale"], metrics["losses/approx_kl"], args.desired_kl)
                    if spaces.low.size:  # near the end, precision pays more than exploration
                        next_progress = progress + envs.tally["steps"] / run.total_steps
                        agent.head.log_std.detach().sub_(args.noise_decay * (next_progress**4 - progress**4))
                    for encoder, x in zip(agent.encoders, obs):  # only now, so that `log_probs` stayed true
                        encoder.update(x[batch.real])

                # 5. Log, and save when it is time
                run.log(envs.take_tally(), metrics | {"charts/learning_rate": learning_rate})
        run.finish()
    return run.dir


class Policy(nn.Module):
    """The agent as it is evaluated and exported: the raw arrays of `entries` in, and allowed actions out."""

    def __init__(self, args: Args, spaces: Spaces, deterministic: bool) -> None:
        super().__init__()
        self.agent, self.spaces, self.deterministic = Agent(args, spaces), spaces, deterministic
        self.entries, self.memory_size = spaces.entries[: spaces.num_visible], args.memory_size

    def forward(self, arrays: dict[str, Tensor], memory: Tensor | None = None) -> Any:
        """With a `memory_size` it takes the memory, zeros at an episode's start, and returns the next one too."""
        obs = [self.spaces.encode(i, arrays[x.name], torch)[:, None] for i, x in enumerate(self.entries)]  # one step
        rows = obs[0].shape[0]
        before = torch.zeros(rows, 0) if memory is None else memory
        features, after = self.agent.perceive(obs, before, starts=torch.zeros(rows, 1, dtype=torch.bool))
        policy = self.agent.policy(features, obs)
        actions = policy.mode() if self.deterministic else policy.sample(torch.randn(rows, 1, self.spaces.action_size))
        actions = self.spaces.to_bounds(actions[:, 0], torch)
        return (actions, after) if self.memory_size else actions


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
    """The saved policy as a function of raw observations, one or a batch.

    With a memory, it remembers each row from call to call, and forgets the rows where `episode_start` is true.
    """
    module = load_module(run_dir, deterministic)
    first, form = module.entries[0], module.spaces.action_form
    memory = torch.zeros(0, module.memory_size)  # it gets its rows at the first call

    def act_and_remember(arrays: dict[str, Tensor], episode_start: Any) -> Tensor:
        nonlocal memory
        if episode_start is None:
            raise UsageError("this policy has a memory. Pass episode_start, true at an episode's first observation.")
        rows = arrays[first.name].numel() // math.prod(first.shape)
        starts = torch.tensor(np.full(rows, episode_start, bool))
        if len(memory) != rows:
            if len(memory) > 0 and not starts.all():
                raise UsageError(f"the batch went from {len(memory)} rows to {rows}. Set episode_start in all.")
            memory = torch.zeros(rows, module.memory_size)
        actions, memory = module(arrays, memory.masked_fill(starts[:, None], 0))
        return actions

    def policy(obs: Any, episode_start: Any = None) -> np.ndarray:
        arrays = {entry.name: torch.from_numpy(entry.find(obs).copy()) for entry in module.entries}
        actions = act_and_remember(arrays, episode_start) if module.memory_size else module(arrays)
        result = check_finite("action", actions.numpy())
        return result[0] if arrays[first.name].ndim == len(first.shape) else result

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
