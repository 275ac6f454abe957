"""FlashSAC (Kim et al. 2026, github.com/Holiday-Robot/FlashSAC), for simulators whose steps are expensive.

It is Soft Actor-Critic with larger networks that learn more from each step. Such networks would amplify the errors
in their own targets, so everything in them is held to a fixed size: weights, features, rewards and values.

    python flash_sac_continuous.py --env-id HalfCheetah-v4
    python flash_sac_continuous.py --env-id Humanoid-v4 --total-timesteps 1e6 --preset paper    # for a GPU

Departures from the paper:
  - The default preset is tuned for a CPU's fewer updates. Each flag in `Args` shows its value beside the paper's.
  - Observations are standardised by running moments, in place of a batch normalisation.
  - The actor has layer normalisation: where observations hardly vary, a batch's would leave nothing but noise.
  - The return that sets the rewards' unit goes on through a time limit, as the critics' values do.
  - Critics, actor and alpha take one joint step, and the learning rate falls linearly.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["envpool>=1.2.4", "filelock>=3.30", "gymnasium>=1.1", "joblib>=1.3", "numpy>=1.23.5", "optree>=0.13",
#     "psutil>=5.9", "pydantic>=2.10", "torch>=2.6", "tqdm>=4.64", "tyro>=1", "wandb>=0.31"]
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
import shutil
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
from typing import IO, Annotated, Any, Literal, NamedTuple

import envpool
import filelock
import gymnasium as gym
import joblib
import numpy as np
import optree
import psutil
import pydantic
import torch
import tyro
from pydantic import Field, NonNegativeFloat as NonNegative, NonNegativeInt, PositiveFloat as Positive, PositiveInt
from pydantic_core import to_json, to_jsonable_python
from torch import Tensor, nn
from tqdm import tqdm

TRAITS = {"objective": "discounted", "off_policy": True, "peer": "sac"}  # for benchmark.check and benchmark.speed

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=1, le=16_384)]  # more would only exhaust the memory
Derived: Any = None  # stands for a value that follows from the budget or the task
BatchSize = Annotated[int, Field(ge=2, le=10**6)]  # one row has no batch statistics
Sigma = Annotated[float, Field(gt=0, le=0.4)]  # a wider Gaussian has nearly the entropy of uniform actions
Period = Annotated[float, Field(ge=0.001)]  # in environment steps; a shorter one would take for ever


def by_preset(cpu: Any, paper: Any) -> Any:
    return field(default=None, metadata={"cpu": cpu, "paper": paper})  # a value of None follows from the task


@dataclass
class Args:
    """Train a policy with FlashSAC on an environment with bounded continuous actions."""

    env_id: str = "HalfCheetah-v4"  # an envpool id, or a Gymnasium one such as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 100_000  # steps summed over all environments, rounded up to a whole batch

    preset: Literal["cpu", "paper"] = "cpu"  # sets the flags that are unset: for a CPU, or as published
    num_envs: Size | Derived = by_preset(4, 1)  # environments stepped together
    learning_starts: NonNegativeInt | Derived = by_preset(5000, 10_000)  # steps of random actions before any update
    train_frequency: Period | Derived = by_preset(4.0, 1.0)  # environment steps per update, whatever --num-envs is
    batch_size: BatchSize | Derived = by_preset(192, 512)  # steps sampled for one update
    learning_rate: NonNegative | Derived = by_preset(4e-3, 3e-4)  # Adam's step size
    lr_decay: ZeroToOne | Derived = by_preset(0.95, 0.5)  # share of it that is lost by the end
    n_step: Size | Derived = by_preset(None, 1)  # rewards in a target; if unset, 1, or 3 once an episode terminates
    tau: ZeroToOne | Derived = by_preset(0.02, 0.01)  # how far the target critics move towards the critics, at first
    final_tau: ZeroToOne | Derived = by_preset(0.16, 0.01)  # and by the end, as the critics' steps shrink
    pessimism: ZeroToOne | Derived = by_preset(0.5, 1.0)  # 1 believes the lower critic alone, and 0 both alike
    target_sigma: Sigma | Derived = by_preset(None, 0.15)  # aim for the entropy of a Gaussian this wide, at first
    sigma_decay: Annotated[float, Field(ge=0, lt=1)] | Derived = by_preset(0.7, 0.0)  # share of it lost by the end
    hidden_size: Size | Derived = by_preset(128, 256)  # width of the critics; the actor has half of it
    expansion: Annotated[int, Field(ge=1, le=16)] | Derived = by_preset(2, 4)  # how much wider a block is inside
    num_blocks: Annotated[int, Field(ge=1, le=100)] | Derived = by_preset(1, 2)  # residual blocks in each network
    batch_norm: bool | None = by_preset(False, True)  # in the critics; layer normalisation takes half the work
    buffer_size: PositiveInt = 1_000_000  # steps that the replay buffer holds
    gamma: ZeroToOne | Derived = by_preset(None, 0.99)  # discount factor; if unset, it follows from the time limit
    alpha: Positive = 0.01  # the temperature, which is the weight of the entropy bonus, at the start
    max_hold: Size = 16  # the most steps for which the exploration noise stays the same
    critic_only: list[str] = field(default_factory=list)  # entries of a Dict observation that the actor must not see
    mixed_precision: bool | None = None  # run the hidden layers in bfloat16; if unset, where the hardware has it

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
        for unset in (entry for entry in fields(self) if getattr(self, entry.name) is None):
            setattr(self, unset.name, unset.metadata.get(self.preset))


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
        if args.gamma is None:  # it looks a fifth of an episode ahead, since a longer view takes more updates to learn
            args.gamma = min(max(1 - 5 / pool.config["max_episode_steps"], 0.95), 0.99)
    entries = list_entries(observations, [])
    has_images = any(entry.is_image for entry in entries)
    if has_images or not (isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"):
        is_game = observations.dtype == np.uint8 and isinstance(actions, gym.spaces.Discrete)
        kind = "discrete" if actions.dtype and not has_images else "atari" if is_game else "multimodal"
        raise UsageError(f"this script needs continuous actions, and no images. For {args.env_id}, use ppo_{kind}.py.")
    spaces = Spaces(entries, actions.low.tolist(), actions.high.tolist(), actions.dtype.name, vars(actions).get("form"))
    if not spaces.bounded.all():
        raise UsageError(f"tanh needs finite bounds to map onto, not {actions}. Add some, or use ppo_continuous.py.")
    args.target_sigma = args.target_sigma or min(0.55 / math.sqrt(spaces.action_size), 0.22)  # as noises add up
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


def choose_dtype(args: Args, device: torch.device) -> torch.dtype:
    """bfloat16 needs no loss scaling, but is slower than float32 on hardware that has to emulate it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # the public get_capabilities() needs torch 2.11
    return torch.bfloat16 if (native if args.mixed_precision is None else args.mixed_precision) else torch.float32


class Network(nn.Module):
    """A residual network whose features are normalised by layers of the kind `norm`."""

    def __init__(self, inputs: int, width: int, outputs: int, norm: Callable, args: Args, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.kind, self.embed, self.blocks = dtype, norm, nn.Linear(inputs, width), nn.ModuleList()
        for inner in [args.expansion * width] * args.num_blocks:
            widen, narrow = nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)
            self.blocks.append(nn.Sequential(widen, norm(inner), nn.ReLU(True), narrow, norm(width), nn.ReLU(True)))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, outputs)
        for matrix in (p for p in self.parameters() if p.ndim == 2):
            nn.init.orthogonal_(matrix)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """The outputs for `rows`. The others only count in the batch statistics, if there are any."""
        x, rows = (x[rows], slice(None)) if self.kind is nn.LayerNorm else (x, rows)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16, cache_enabled=False):
            x = self.embed(x)
            for block in self.blocks:
                x = x + block(x)
            return self.head(self.norm(x[rows].float())).float()  # bounded, even for an action that was never tried


@torch.no_grad()
def restore_lengths(networks: nn.Module) -> None:
    """Give each unit's weights the length 1, and a normalisation's scales and shifts a mean square of 1.

    A gradient step only lengthens weights whose output is normalised, and longer weights turn more slowly.
    """
    for layer in networks.modules():
        if isinstance(layer, nn.Linear):
            layer.weight /= torch.linalg.vector_norm(layer.weight, dim=1, keepdim=True).clamp(min=1e-8)
        elif isinstance(layer, nn.BatchNorm1d | nn.LayerNorm | nn.RMSNorm):
            parts: list[Tensor] = [*layer.parameters()]
            torch._foreach_div_(parts, torch.cat(parts).norm() / math.sqrt(len(layer.weight)))


MAX_VALUE, NUM_ATOMS = 5.0, 101  # a critic predicts the probabilities of so many values, from -MAX_VALUE to MAX_VALUE


class Agent(nn.Module):
    """A Gaussian policy squashed by tanh, two critics, and alpha. The networks take `normalise(obs)`."""

    def __init__(self, args: Args, spaces: Spaces, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.obs_norm, self.pessimism = Normaliser(spaces.obs_size), args.pessimism
        seen = spaces.without(args.critic_only)
        columns = np.repeat([x in seen for x in spaces.entries], [x.size for x in spaces.entries]).nonzero()[0]
        self.columns = columns.tolist() if args.critic_only else slice(None)  # that the actor sees
        inputs, width = spaces.obs_size + spaces.action_size, args.hidden_size
        self.actor = Network(len(columns), width // 2 or 1, 2 * spaces.action_size, nn.LayerNorm, args, dtype)
        # A wide epsilon keeps a feature that hardly varies from magnifying the lag of the running statistics.
        norm = functools.partial(nn.BatchNorm1d, eps=0.01, momentum=0.05) if args.batch_norm else nn.LayerNorm
        self.critics = nn.ModuleList(Network(inputs, width, NUM_ATOMS, norm, args, dtype) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.atoms = nn.Buffer(torch.linspace(-MAX_VALUE, MAX_VALUE, NUM_ATOMS))
        restore_lengths(self)

    def normalise(self, obs: Tensor) -> Tensor:
        return self.obs_norm(obs).clamp(-10, 10)  # standard deviations

    def gaussian(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation before the squash, each [batch, action_size]."""
        mean, unbounded = self.actor(inputs[:, self.columns]).chunk(2, dim=-1)
        return mean, -1.5 + 3.5 * (unbounded / 4).tanh()  # from -5 to 2. The outputs start with a spread of 1.

    def combine(self, logits: list[Tensor]) -> Tensor:
        """Mix two critics' distributions, [batch, atoms]. The lower counts more, as the actor seeks out errors."""
        first, second = (x.softmax(-1) for x in logits)
        return first.lerp(second, 0.5 + 0.5 * self.pessimism * ((first - second).detach() @ self.atoms).sign()[:, None])

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Unit Gaussian noise samples the policy, and zero noise gives its median action."""
        mean, log_std = self.gaussian(self.normalise(obs))
        return mean.addcmul(log_std.exp(), noise).tanh()  # tanh(mean + std * noise)


Columns = dict[str, tuple[tuple[int, ...], type]]  # by name, the shape and the dtype of each field of a row
Rows = dict[str, np.ndarray]  # by the column's name, an array of [rows, ...]


class Replay:
    """A replay buffer: a ring in which each new row replaces the oldest.

    A row's id counts from the start of the run, and the row lies in slot `id % capacity`. The ring holds the ids in
    `range(first, count)`. A checkpoint has only those two numbers, and `ReplayFiles` keeps the rows on disk.
    """

    training_only = True  # no part of a kept policy, or of --init-from

    def __init__(self, capacity: int, columns: Columns) -> None:
        self.capacity = capacity
        self.first, self.count = 0, 0
        self.columns: Rows = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in columns.items()}

    def __len__(self) -> int:
        return self.count - self.first

    def add(self, rows: Rows) -> np.ndarray:
        """Append rows, and return their ids."""
        assert rows.keys() == self.columns.keys(), f"the columns are {list(self.columns)}, not {list(rows)}"
        size = len(next(iter(rows.values())))
        ids = np.arange(self.count, self.count + size)
        # Give the oldest rows up before writing over them, since a signal may save the run at any moment.
        self.first = max(self.first, self.count + size - self.capacity)
        self.count += size
        slots = ids % self.capacity
        for name, column in self.columns.items():
            column[slots] = rows[name]
        return ids

    def get(self, ids: np.ndarray) -> Rows:
        """A copy of the rows with these ids, or in these slots."""
        slots = ids % self.capacity
        return {name: column.take(slots, axis=0) for name, column in self.columns.items()}

    def state_dict(self) -> dict[str, int]:
        return {"first": self.first, "count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.first, self.count = state["first"], state["count"]


class ReplayFiles:
    """Keeps the `Replay` in `run.state[name]` on disk, as replay/NAME/FIRST-END.npz. Make it before `run.start`.

    Each piece is written once, before the checkpoint that counts its rows, and deleted after one that does not.
    """

    PIECE_BYTES = 2**26  # the most in one file

    def __init__(self, run: "Run", name: str) -> None:
        self.run, self.name, self.replay, self.folder = run, name, run.state[name], run.path / "replay" / name
        self.written = 0  # the first id that is not on disk
        self.saved: dict[str, int] | None = None  # the ids of the latest checkpoint, until `prune` has seen them
        for event, listener in dict(start=self.read, save=self.write, batch=self.prune, result=self.prune).items():
            run.listeners[event].append(listener)  # a batch or the result follows a save only if that has succeeded

    def pieces(self) -> list[tuple[int, int, Path]]:
        paths = sorted(self.folder.glob("[0-9]" * 12 + "-" + "[0-9]" * 12 + ".npz"))
        return [(int(path.stem[:12]), int(path.stem[13:]), path) for path in paths]

    def write(self, snapshot: dict[str, Any]) -> None:
        """Write the snapshot's new rows. It gives up any that the ring has lost since it was taken."""
        ids = snapshot[self.name]
        if not self.run.args.save_model:  # this checkpoint only serves the final evaluation
            ids["first"] = ids["count"]
            return
        if self.replay.first > self.written:
            self.written = ids["first"] = min(self.replay.first, ids["count"])
        size = max(1, self.PIECE_BYTES // sum(column[0].nbytes for column in self.replay.columns.values()))
        for start in range(self.written, ids["count"], size):
            end = min(start + size, ids["count"])
            rows: dict[str, Any] = self.replay.get(np.arange(start, end))
            with replacing(self.folder / f"{start:012d}-{end:012d}.npz") as file:
                np.savez(file, **rows)
            self.written = end
        self.saved = ids

    def prune(self, *_: Any) -> None:
        """Delete the pieces that the latest checkpoint does not need."""
        if self.saved:
            for _start, end, path in self.pieces():
                if not self.saved["first"] < end <= self.saved["count"]:
                    path.unlink()
            self.saved = None

    def read(self) -> None:
        """Fill the ring with the rows that the checkpoint counts, unless only the evaluation is left."""
        if self.run.args.save_model:
            self.folder.mkdir(parents=True, exist_ok=True)
        position, self.written, self.saved = self.replay.first, self.replay.count, self.replay.state_dict()
        self.prune()
        if self.run.global_step >= self.run.total_steps:
            return
        try:
            for start, end, path in self.pieces():
                if start <= position:
                    with path.open("rb") as file, np.load(file) as piece:
                        for name, column in self.replay.columns.items():
                            column[np.arange(position, end) % len(column)] = piece[name][position - start :]
                    position = end
            if position < self.replay.count:
                raise ValueError(f"row {position:,} is missing")
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            advice = "Restore a copy, or delete checkpoint.pt to train from the start."
            raise RunError(f"{self.folder} is damaged ({error}). {advice}") from error


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process could still fill. Slurm and containers limit them by its cgroup, or one above."""
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    with contextlib.suppress(OSError):  # only Linux has cgroups
        for controllers, group in re.findall(r"^\d+:(.*?):/(.*)", (root / "proc/self/cgroup").read_text(), re.M):
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or v2
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # no limit at this level
                    free = min(free, int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()) - used)
    return free


def require_room(args: Args, device: torch.device, replay_bytes: int, update_bytes: int, update_flags: str) -> None:
    """Refuse what cannot fit now, and not hours later when it has filled the memory or the disk."""
    folder = Path(args.run_dir or "runs").absolute()
    if (folder / "result.json").exists():
        return
    on_device = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else free_memory()
    on_disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    on_disk += sum(path.stat().st_size for path in folder.glob("replay/*/*.npz"))
    written = replay_bytes * min(args.total_timesteps / args.buffer_size, 1) * args.save_model
    for what, size, place, free, fix in (
        ("an update", update_bytes, f"{device.type} memory", on_device, update_flags),
        ("the replay buffer", replay_bytes, "memory", free_memory(), "--buffer-size, or give the job more memory"),
        ("the replay buffer", written, "disk", on_disk, "--buffer-size, or pass another --run-dir or --no-save-model"),
    ):
        if size > free:
            sizes = f"{size / 1e9:,.1f} GB of {place}, and {free / 1e9:,.1f} GB is free"
            raise UsageError(f"{what} needs {sizes}. Lower {fix}.")


class Transitions(NamedTuple):
    """A batch from the replay buffer. Each row looks `n_step` steps ahead, or to the end of its episode."""

    obs: Tensor  # [batch, obs_size]
    next_obs: Tensor  # the same, after those steps
    actions: Tensor  # [batch, action_size], from -1 to 1
    returns: Tensor  # [batch], the discounted sum of the rewards on the way
    discounts: Tensor  # [batch], gamma to the number of those rewards, or 0 if the task ended


def look_ahead(pending: Rows, obs: np.ndarray, actions: np.ndarray, step: "Step", gamma: float, n_step: int) -> Rows:
    """The `Transitions` that this step completes. `pending` keeps those that wait for later rewards."""
    new = np.flatnonzero(step.real)
    rows = {"env": new, "obs": obs[new], "actions": actions[new], "returns": np.zeros(len(new)), "length": 0 * new}
    rows = {name: np.concatenate([pending.get(name, column[:0]), column]) for name, column in rows.items()}
    env, real = rows["env"], step.real[rows["env"]]
    rows["returns"] += np.where(real, gamma ** rows["length"] * step.rewards[env], 0)
    rows["length"] += real  # the number of rewards in the return
    ready = real & ((rows["length"] == n_step) | step.done[env])
    pending.update({name: column[~ready] for name, column in rows.items()})
    rows |= dict(next_obs=step.next_obs[env], discounts=gamma ** rows["length"] * ~step.terminated[env])
    return {name: rows[name][ready] for name in Transitions._fields}


def frozen(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Call a module so that gradients reach its inputs, but not its weights."""
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, weights, inputs, tie_weights=False)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u), for u = mean + std * noise, and its log-probability

        log N(u) - log(1 - tanh(u) ** 2)

    Written like that, the second term is infinite once tanh rounds to 1. It equals 2 (log 2 - u - softplus(-2 u)).
    """
    u = mean.addcmul(log_std.exp(), noise)  # [batch, action_size]
    log_gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    actions = u.tanh()
    log_tanh_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return actions, (log_gaussian - log_tanh_slope).sum(-1)


def project(probs: Tensor, values: Tensor) -> Tensor:
    """Move the probability of each value to the two atoms around it, which keeps the mean (arXiv:1707.06887)."""
    places = (values.clamp(-MAX_VALUE, MAX_VALUE) / MAX_VALUE + 1) * (NUM_ATOMS - 1) / 2  # [batch, atoms]
    below = places.long().clamp(0, NUM_ATOMS - 2)
    upper_part = probs * (places - below)
    return torch.zeros_like(probs).scatter_add(1, below, probs - upper_part).scatter_add(1, below + 1, upper_part)


def critic_loss(agent: Agent, target: nn.ModuleList, batch: Transitions, noise: Tensor) -> dict[str, Tensor]:
    """The cross-entropy to the distribution of  return + discount * (Z(next_obs, a') - alpha * log p(a')).

    a' is drawn from the policy, and Z is the target critics' prediction. Unlike a squared error's, the gradient is
    bounded. Both halves of a transition pass together, so that a batch normalisation treats them alike.
    """
    obs, next_obs, size = agent.normalise(batch.obs), agent.normalise(batch.next_obs), len(batch.obs)
    with torch.no_grad():
        next_actions, next_log_probs = squash(*agent.gaussian(next_obs), noise)
        both = torch.cat([torch.cat([obs, batch.actions], 1), torch.cat([next_obs, next_actions], 1)])
        next_probs = agent.combine([critic(both, slice(size, None)) for critic in target])  # [batch, atoms]
        next_values = agent.atoms - agent.log_alpha.exp() * next_log_probs[:, None]
        targets = project(next_probs, batch.returns[:, None] + batch.discounts[:, None] * next_values)
    log_probs = torch.stack([critic(both, slice(size)) for critic in agent.critics]).log_softmax(-1)
    return {"qf_loss": -(targets * log_probs).sum(-1).mean(), "target_values": targets.mean(0) @ agent.atoms}


def actor_loss(agent: Agent, batch: Transitions, noise: Tensor, sigma: Tensor) -> dict[str, Tensor]:
    """The actor maximises the critics' value, plus alpha times its entropy. Alpha steers that to a Gaussian's."""
    obs, alpha = agent.normalise(batch.obs), agent.log_alpha.detach().exp()
    actions, log_probs = squash(*agent.gaussian(obs), noise)
    logits = [frozen(critic, torch.cat([obs, actions], 1)) for critic in agent.critics]
    values, entropy = agent.combine(logits) @ agent.atoms, -log_probs.detach().mean()
    target_entropy = actions.shape[1] * torch.log(sigma * math.sqrt(2 * math.pi * math.e))
    loss, alpha_loss = (alpha * log_probs - values).mean(), agent.log_alpha * (entropy - target_entropy)
    return dict(actor_loss=loss, alpha_loss=alpha_loss, entropy=entropy, alpha=alpha)


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging, target += tau * (source - target), in one call for all the parameters."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)


class GroupAdam(torch.optim.Adam):
    """Adam on an agent. The parts that are named in `apart` have their own rates, and rest while they get no gradient.

    A small network's cost is the number of tensor operations, not their size, so each group's parameters become
    views of one vector. Move the agent to its device first.
    """

    def __init__(self, agent: nn.Module, lr: float, apart: dict[str, float]) -> None:
        rates = {"others": lr} | apart
        groups: dict[str, list[nn.Parameter]] = {name: [] for name in rates}
        for name, parameter in agent.named_parameters():
            groups.get(name.partition(".")[0], groups["others"]).append(parameter)
        self.vectors = {nn.utils.parameters_to_vector(group).detach(): group for group in groups.values()}
        for vector, group in self.vectors.items():
            nn.utils.vector_to_parameters(vector, group)
        super().__init__([{"params": [x], "lr": rate} for x, rate in zip(self.vectors, rates.values())], fused=True)

    def step(self, closure: Any = None) -> Any:
        """Use up the gradients of `loss.backward()`."""
        for vector, group in self.vectors.items():
            if all(p.grad is None for p in group):
                vector.grad = None  # with zeros instead, Adam's momentum would still move the group
            else:
                vector.grad = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in group])
        super().step()
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.vectors.values():
            for parameter in group:
                parameter.grad = None


class ReturnScale(nn.Module):
    """The unit of the rewards: the spread of their discounted sum, or more if that sum would not fit on the atoms."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma, self.sums = args.gamma, np.zeros(args.num_envs)
        self.totals = np.zeros(4)  # of the sums so far: their count, sum, sum of squares, and largest size

    def see(self, step: "Step") -> None:
        sums = self.gamma * self.sums[step.real] + step.rewards[step.real]
        self.sums[step.real] = sums * ~step.terminated[step.real]
        self.totals[:3] += len(sums), sums.sum(), sums @ sums
        self.totals[3] = np.abs(sums).max(initial=self.totals[3])

    def unit(self) -> float:
        _, mean, mean_square = self.totals[:3] / max(self.totals[0], 1)
        return float(max(math.sqrt(max(mean_square - mean**2, 0)), self.totals[3] / MAX_VALUE, 1e-30))

    def get_extra_state(self) -> list[float]:
        return self.totals.tolist()

    def set_extra_state(self, totals: list[float]) -> None:
        self.totals[:] = totals


def held_noise(size: int, max_hold: int, num_envs: int) -> Iterator[Tensor]:
    """Each environment keeps its noise for k steps, with P(k) ~ 1 / k^2. Fresh noise would mostly cancel itself."""
    noise, left, chances = torch.zeros(num_envs, size), np.zeros(num_envs, int), 1 / np.arange(1, max_hold + 1) ** 2
    while True:
        noise = torch.where(torch.from_numpy(left == 0)[:, None], torch.randn_like(noise), noise)
        left = np.where(left == 0, np.random.choice(max_hold, num_envs, p=chances / chances.sum()), left - 1)
        yield noise


def updates_due(before: int, after: int, args: Args) -> range:
    """The updates, numbered from 1, that fall due as the count of environment steps goes from `before` to `after`."""
    due_before = max(0, math.floor((before - args.learning_starts) / args.train_frequency))
    due_after = max(0, math.floor((after - args.learning_starts) / args.train_frequency))
    return range(due_before + 1, due_after + 1)


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    args, derived = replace(args), [name for name in ("gamma", "target_sigma") if getattr(args, name) is None]
    spaces = read_spaces(args)
    device = set_up_torch(args)
    shapes = [(spaces.obs_size,), (spaces.obs_size,), (spaces.action_size,), (), ()]
    columns: Columns = {name: (shape, np.float32) for name, shape in zip(Transitions._fields, shapes)}
    update_bytes = 50 * args.num_blocks * args.expansion * args.hidden_size * (2 * args.hidden_size + args.batch_size)
    replay_bytes = 4 * args.buffer_size * sum(map(math.prod, shapes))
    require_room(args, device, replay_bytes, update_bytes, "--batch-size or --hidden-size")
    replay, scale, dtype = Replay(args.buffer_size, columns), ReturnScale(args), choose_dtype(args, device)
    agent = Agent(args, spaces, dtype).to(device)
    target = copy.deepcopy(agent.critics).requires_grad_(False)
    optimizer = GroupAdam(agent, args.learning_rate, apart=dict.fromkeys(["actor", "log_alpha"], args.learning_rate))
    torch.set_num_threads(count_threads(args, sum(p.numel() for p in target[0].parameters()) * args.batch_size / 2))
    critic_loss_fn = maybe_compile(functools.partial(critic_loss, agent, target), args, graphs=False)
    actor_loss_fn = maybe_compile(functools.partial(actor_loss, agent), args, graphs=False)

    def update(number: int, progress: float) -> dict[str, Tensor]:
        """A step. Batch normalisation uses the batch's statistics in the critics' loss, and running ones after."""
        rows = replay.get(np.random.randint(replay.first, replay.count, args.batch_size))
        rows["returns"] /= scale.unit()
        batch = Transitions(**{name: torch.from_numpy(column).to(device) for name, column in rows.items()})
        agent.critics.train()
        parts = critic_loss_fn(batch, torch.randn_like(batch.actions))
        agent.critics.eval()
        if number % 2 == 0:  # the actor learns half as often
            sigma = torch.tensor(args.target_sigma * (1 - args.sigma_decay) ** progress, device=device)
            parts |= actor_loss_fn(batch, torch.randn_like(batch.actions), sigma)
        torch.stack([x for name, x in parts.items() if name.endswith("_loss")]).sum().backward()
        optimizer.step()
        restore_lengths(agent.critics if number % 2 else agent)
        soft_update(target, agent.critics, args.tau + (args.final_tau - args.tau) * progress)
        return {f"losses/{name}": x.detach() for name, x in parts.items()}

    state = {"agent": agent, "target": target, "optimizer": optimizer, "steps": replay, "scale": scale}
    chosen = dict(precision=str(dtype), gamma=args.gamma, target_sigma=args.target_sigma, derived=derived)
    with Run(args, spaces, device, state, **chosen) as run:
        ReplayFiles(run, "steps")
        if not run.start():
            return run.dir
        if not updates_due(0, run.total_steps, args):
            print(f"Nothing will be learned: the budget ends within --learning-starts {args.learning_starts}.")
        pending, recent, noises = Rows(), [], held_noise(spaces.action_size, args.max_hold, args.num_envs)
        can_end, losses = not replay.columns["discounts"][: len(replay)].all(), dict[str, Tensor]()
        with run.open_envs(args) as envs:
            while (global_step := run.global_step + envs.tally["steps"]) < run.total_steps:
                # 1. Act, at random until learning starts, unless the policy is trained already
                with run.timer("inference"), torch.no_grad():
                    obs = envs.obs
                    if global_step < args.learning_starts and not args.init_from:
                        actions = (2 * torch.rand(len(obs), spaces.action_size) - 1).numpy()
                    else:
                        actions = agent.act(torch.from_numpy(obs).to(device), next(noises).to(device)).cpu().numpy()
                with run.timer("simulator"):
                    step = envs.step(spaces.to_bounds(actions))

                # 2. Store the steps. More rewards in a target bring news of a fall sooner, but add old policies' bias
                can_end |= bool(step.terminated[step.real].any())
                replay.add(look_ahead(pending, obs, actions, step, args.gamma, args.n_step or (3 if can_end else 1)))
                scale.see(step)
                recent.append(obs[step.real])

                # 3. Learn, with as many updates as those steps have made due
                progress = global_step / run.total_steps
                learning_rate = args.learning_rate * (1 - args.lr_decay * progress)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate
                for number in updates_due(global_step, run.global_step + envs.tally["steps"], args):
                    with run.timer("update"):
                        losses |= update(number, progress) if len(replay) else {}

                # 4. Update the observations' moments, log, and save when it is time
                if envs.tally["steps"] >= min(args.batch_size, run.total_steps - run.global_step):
                    agent.obs_norm.update(torch.from_numpy(np.concatenate(recent)).to(device))
                    recent.clear()
                    charts = {"charts/learning_rate": learning_rate, "charts/reward_unit": scale.unit()}
                    run.log(envs.take_tally(), losses | charts)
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
        obs, zeros = self.spaces.encode(arrays | unseen, torch), torch.zeros(rows, self.spaces.action_size)
        actions = self.agent.act(obs, noise=zeros if self.deterministic else torch.randn_like(zeros))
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
