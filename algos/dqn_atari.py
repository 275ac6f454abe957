"""Deep Q-learning from pixels (Mnih et al. 2015), with the refinements that Ape-X uses (Horgan et al. 2018,
arXiv:1803.00933).

Keep every step in a replay buffer, and learn from samples of it the value of each action: its reward, plus the value of
the best action after it. The policy takes the best action, and now and then a random one. Each refinement has a switch:

    double      one network picks the next action and another values it, against overestimation  --no-double
    dueling     Q is a state's value plus an action's advantage, so all actions share the first  --no-dueling
    n-step      a target sums several rewards before it bootstraps, so values spread faster      --n-step 1
    priorities  steps with a large error are sampled more often                                  --priority-alpha 0
    epsilons    each environment explores at a rate of its own                                   --epsilon-spread 0

    python dqn_atari.py --env-id Pong-v5 --preset cpu --total-timesteps 9e5    # with no GPU
    python dqn_atari.py --env-id ALE/Breakout-v5 --total-timesteps 1e7

Departures from Ape-X:
  - Acting and learning take turns in one process, and a new step gets the highest priority so far.
  - Each pixel is standardised, the network is ppo_atari.py's, and Adam with a decaying rate trains it.
  - Rewards are scaled so that the largest has size 1, as on Atari (see `RewardUnit`).
  - A time limit is a truncation, not a termination: the target bootstraps from the last observation.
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
import itertools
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

TRAITS = {"objective": "discounted", "off_policy": True, "peer": "dqn"}  # for benchmark.check and benchmark.speed

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=1, le=16_384)]  # more would only exhaust the memory
BatchSize = Annotated[int, Field(ge=1, le=10**6)]
Period = Annotated[float, Field(ge=0.001)]  # in environment steps; a shorter one would take for ever


class Preset(NamedTuple):
    """A size of frame and of network, with the learning rate that suits it."""

    frame_size: int  # pixels on each side
    convolutions: list[tuple[int, int, int]]  # channels, kernel size, stride
    hidden_size: int
    learning_rate: float


PRESETS = {
    "nature": Preset(  # the network of Mnih et al. 2015
        frame_size=84, convolutions=[(32, 8, 4), (64, 4, 2), (64, 3, 1)], hidden_size=512, learning_rate=6e-4
    ),
    "cpu": Preset(  # a quarter of the pixels, and a smaller network
        frame_size=42, convolutions=[(16, 4, 2), (32, 4, 2), (32, 3, 1)], hidden_size=256, learning_rate=1e-3
    ),
}
STACKED_FRAMES = 4  # of an Atari game, in one observation


@functools.cache
def find_game(env_id: str) -> tuple[str, float] | None:
    """For an Atari game, envpool's id and the chance of a sticky action that the given id stands for."""
    names = {r"(\w+)-v5": 0.0, r"ALE/(\w+)-v5": 0.25, r"(\w+)NoFrameskip-v4": 0.0, r"(\w+)NoFrameskip-v0": 0.25}
    for pattern, sticky in names.items():
        match = re.fullmatch(pattern, env_id.removeprefix("ale_py:").replace("TicTacToe3D", "TicTacToe3d"))
        if match and (task_id := f"{match[1]}-v5") in envpool.list_all_envs():
            is_atari = "noop_max" in envpool.make_spec(task_id).config._fields  # MuJoCo has a v5 too
            return (task_id, sticky) if is_atari else None
    return None


@dataclass
class Args:
    """Train a policy with DQN on an Atari game, or on any images with discrete actions."""

    env_id: str = "Pong-v5"  # Pong-v5, ALE/Pong-v5, PongNoFrameskip-v4, or your own as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 1_000_000  # steps summed over all environments, rounded up to a whole batch
    preset: Literal["nature", "cpu"] = "nature"  # 84 x 84 frames and the Nature CNN, or 42 x 42 and a small one

    num_envs: Size = 16  # environments stepped together
    buffer_size: PositiveInt = 1_000_000  # steps that the replay buffer holds
    learning_starts: NonNegativeInt = 10_000  # steps of random actions before the first update
    train_frequency: Period = 32.0  # environment steps per update, whatever --num-envs is
    batch_size: BatchSize = 128  # steps sampled for one update
    target_network_frequency: Positive = 2000.0  # environment steps between copies to the target network
    learning_rate: NonNegative | None = None  # Adam's step size; if unset, 0.4 times the preset's
    anneal_lr: bool = True  # decay the learning rate linearly to zero
    gamma: ZeroToOne = 0.99  # discount factor
    n_step: Size = 6  # rewards that a target sums before it bootstraps
    double: bool = True  # let the online network pick the next action, and the target network value it
    dueling: bool = True  # give the network a separate output for the state's value
    priority_alpha: ZeroToOne = 0.6  # a step is sampled in proportion to its error to this power; 0 is uniform
    priority_beta: ZeroToOne = 0.4  # exponent of the importance-sampling weights at the start; it rises to 1
    start_e: ZeroToOne = 1.0  # the chance of a random action at the start of --exploration-fraction
    end_e: ZeroToOne | None = None  # that chance at its end; if unset, each environment's own, by the next two flags
    exploration_fraction: ZeroToOne | None = None  # share of the run over which it falls; if unset, 0.1 with --end-e
    epsilon: ZeroToOne = 0.4  # the first environment's chance of a random action
    epsilon_spread: NonNegative = 7.0  # the last one's is epsilon ** (1 + this), and the others' lie between
    norm_pixels: bool = True  # standardise each pixel; if not, divide by 255
    pixel_horizon: PositiveInt = 100_000  # steps over which the pixels' statistics forget
    max_grad_norm: Positive = 10.0  # longer gradients are scaled down to this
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
        if self.learning_rate is None:
            self.learning_rate = round(0.4 * PRESETS[self.preset].learning_rate, 8)  # the preset's own suits PPO
        if self.exploration_fraction is None:
            self.exploration_fraction = 0.0 if self.end_e is None else 0.1

    @property
    def atari_protocol(self) -> dict[str, Any] | None:
        return make_protocol(self)


def make_protocol(args: Args) -> dict[str, Any] | None:
    """envpool's arguments for an Atari game, with --env-kwargs laid over the standard ones."""
    if (game := find_game(args.env_id)) is None:
        return None
    if "task_id" in args.env_kwargs:
        raise UsageError("--env-id names the game. Remove task_id from --env-kwargs.")
    (task_id, sticky), size = game, PRESETS[args.preset].frame_size
    protocol: dict[str, Any] = dict(task_id=task_id, repeat_action_probability=sticky, full_action_space=False)
    protocol |= dict(img_height=size, img_width=size, stack_num=STACKED_FRAMES, frame_skip=4, noop_max=30)
    protocol |= dict(use_fire_reset=True, episodic_life=True, reward_clip=True, max_episode_steps=27_000)
    protocol |= args.env_kwargs
    for name in ("stack_num", "frame_skip", "noop_max", "img_height", "img_width"):  # envpool would crash or hang
        if not isinstance(value := protocol[name], int) or value < 1:
            raise UsageError(f"{name} in --env-kwargs must be a whole number of at least 1, not {value!r}.")
    return protocol


def warn_unused(args: Args, names: list[str], reason: str) -> None:
    """Say which of these flags were given, since they have no effect for this reason."""
    for entry in fields(args):
        if entry.name in names and getattr(args, entry.name) != entry.default:
            warnings.warn(f"{flag(entry.name)} has no effect {reason}.", stacklevel=2)


def choose_dtype(args: Args, device: torch.device) -> torch.dtype:
    """bfloat16 needs no loss scaling, but is slower than float32 on hardware that has to emulate it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # the public get_capabilities() needs torch 2.11
    return torch.bfloat16 if (native if args.mixed_precision is None else args.mixed_precision) else torch.float32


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


class Screen:
    """The one entry of an observation."""

    def __init__(self, shape: list[int]) -> None:
        self.name, self.keys, self.shape = "obs", (), shape

    def find(self, obs: Any) -> np.ndarray:
        """One raw observation or a batch."""
        array = np.require(obs, requirements=["C", "W"])
        if array.dtype != np.uint8 or tuple(self.shape) not in (array.shape, array.shape[1:]):
            raise UsageError(f"expected uint8 of shape {self.shape}, or a batch, not {array.dtype} {[*array.shape]}.")
        return array


@dataclass
class Spaces:
    """Translates between the environment's spaces and the network's. Saved, so a policy loads without its task."""

    obs_shape: list[int]
    height_axis: int = field(compare=False)  # in that shape. A saved policy keeps the axes that it learned with.
    width_axis: int = field(compare=False)
    frame_size: int
    action_size: int
    action_start: int
    action_form = None  # the actions are never a Dict or a Tuple

    def __post_init__(self) -> None:
        self.entries = [Screen(self.obs_shape)]
        area = self.obs_shape[self.height_axis] * self.obs_shape[self.width_axis]
        self.frame_shape = self.frame_size, self.frame_size, math.prod(self.obs_shape) // area

    def read(self, obs: Any) -> np.ndarray:
        """Images stay as they are until `to_frames`."""
        return self.entries[0].find(obs)

    def to_frames(self, obs: np.ndarray | Tensor, device: torch.device | None = None) -> Tensor:
        """Observations as uint8 [batch, height, width, channels], scaled to the preset's size."""
        frames = torch.as_tensor(obs).reshape(-1, *self.obs_shape)
        frames = frames.movedim((self.height_axis + 1, self.width_axis + 1), (1, 2))
        frames = frames.reshape(-1, *frames.shape[1:3], self.frame_shape[-1])
        if frames.shape[1:3] != (size := self.frame_shape[:2]):
            frames = nn.functional.interpolate(frames.movedim(3, 1), size, mode="bilinear", antialias=True)
            frames = frames.movedim(1, 3)
        if device and device.type == "cuda":
            frames = frames.pin_memory().to(device, non_blocking=True)
        return frames.contiguous()

    def to_bounds(self, actions: Any) -> Any:
        return actions + self.action_start


def read_spaces(args: Args) -> Spaces:
    """Look at one environment, and refuse what this script cannot train."""
    with contextlib.closing(make_pool(args, seeds=[0])) as pool:
        observations, actions = pool.single_observation_space, pool.single_action_space
    is_image = isinstance(observations, gym.spaces.Box) and observations.dtype == np.uint8
    if not (is_image and 2 <= len(observations.shape) <= 4 and isinstance(actions, gym.spaces.Discrete)):
        kind = "ppo_multimodal"
        if observations.dtype and len(observations.shape) < 2 and actions.dtype:  # no Dict or Tuple has a dtype
            discrete = "ppo_discrete" if actions.shape else "dqn_discrete"
            kind = "ppo_continuous" if actions.dtype.kind == "f" else discrete
        needs = "one uint8 image with no action mask, and Discrete actions"
        raise UsageError(f"this script needs {needs}. For {args.env_id}, use {kind}.py.")
    shape, size = list(observations.shape), PRESETS[args.preset].frame_size
    return Spaces(shape, *find_sides(shape), size, int(actions.n), int(actions.start))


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


def make_encoder(channels: int, preset: Preset) -> nn.Sequential:
    """From frames, [batch, channels, height, width], to features, [batch, hidden_size]."""
    layers: list[nn.Module] = []
    side = preset.frame_size
    for out_channels, kernel_size, stride in preset.convolutions:
        convolution = nn.Conv2d(channels, out_channels, kernel_size, stride)
        nn.init.orthogonal_(convolution.weight, gain=math.sqrt(2))
        nn.init.zeros_(convolution.get_parameter("bias"))
        layers += [convolution, nn.ReLU(inplace=True)]
        channels = out_channels
        side = (side - kernel_size) // stride + 1
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        linear(channels * side * side, preset.hidden_size),
        nn.LayerNorm(preset.hidden_size),
        nn.ReLU(),
    )


class Agent(nn.Module):
    """Q: the expected discounted return of each action. Frames are uint8, [batch, height, width, channels]."""

    def __init__(self, args: Args, spaces: Spaces, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        preset, self.dtype = PRESETS[args.preset], dtype
        self.obs_norm = PixelNormaliser(spaces.frame_shape, args.pixel_horizon, args.norm_pixels)
        self.encoder = make_encoder(spaces.frame_shape[-1], preset)
        self.advantages = linear(preset.hidden_size, spaces.action_size, gain=0.01)
        self.value = linear(preset.hidden_size, 1, gain=0.01) if args.dueling else None

    def forward(self, frames: Tensor) -> Tensor:
        """The value of each action, as [batch, actions]."""
        inputs = self.obs_norm(frames, self.dtype).permute(0, 3, 1, 2)  # a view, so memory stays channels-last
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.encoder(inputs).float()  # [batch, hidden_size]
        advantages = self.advantages(features)
        if self.value is None:
            return advantages
        return self.value(features) + advantages - advantages.mean(-1, keepdim=True)


def exploration_rates(args: Args) -> np.ndarray:
    """Each environment's epsilon, as in Ape-X. Some explore boldly, while others get deep into the game."""
    if args.end_e is not None:
        return np.full(args.num_envs, args.end_e)
    # From 0 for the first environment to 1 for the last. A single one lies between the extremes.
    positions = np.linspace(0, 1, args.num_envs) if args.num_envs > 1 else np.array([0.25])
    return args.epsilon ** (1 + args.epsilon_spread * positions)


def epsilon_at(progress: float, final: Any, args: Args) -> Any:
    """The chance of a random action goes in a line from --start-e to `final`, over --exploration-fraction."""
    remaining = max(0.0, 1 - progress / args.exploration_fraction) if args.exploration_fraction else 0.0
    return final + remaining * (args.start_e - final)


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


def row_bytes(columns: Columns) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())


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


class Priorities:
    """A priority for each slot of a ring, in a sum tree: drawing in proportion to them takes logarithmic time.

    Each level is an array of [nodes, FAN_OUT], with a row for the children of each node. Read flat, `levels[0]` is
    the priorities, and each later level is the sums of the rows of the one before. The last has one row, the root's.
    """

    training_only = True  # no part of a kept policy, or of --init-from
    FAN_OUT = 32  # children of a node. With two, the tree is deep, and each level is a turn of a loop.
    BYTES = 3 * 8  # for each slot: a float64 here, and in two snapshots for the checkpoint

    def __init__(self, size: int) -> None:
        self.highest = 1.0  # of all priorities so far
        nodes = math.ceil(size / self.FAN_OUT)
        self.levels = [np.zeros((nodes, self.FAN_OUT))]
        while nodes > 1:
            nodes = math.ceil(nodes / self.FAN_OUT)
            self.levels.append(np.zeros((nodes, self.FAN_OUT)))

    def total(self) -> float:
        return float(self.levels[-1].sum())

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Set these leaves, and the sums above them."""
        self.highest = float(np.max(priorities, initial=self.highest))
        nodes, sums = slots, priorities
        for level in self.levels:
            level.reshape(-1)[nodes] = sums
            nodes = nodes // self.FAN_OUT  # their parents
            sums = level[nodes].sum(axis=1)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their priorities, by stratified sampling.

        Lay the priorities end to end, and take a random point in each of `count` equal parts of that line. Then walk
        down from the root, each time to the child whose stretch of the line holds the point.
        """
        draws = np.arange(count)
        points = (draws + np.random.random(count)) / count * self.total()
        nodes = np.zeros(count, int)
        for level in reversed(self.levels):
            ends = level[nodes].cumsum(axis=1)  # [count, FAN_OUT]: where each child's stretch ends
            points = np.minimum(points, np.nextafter(ends[:, -1], 0))  # or rounding could step past the last child
            children = (ends <= points[:, None]).sum(axis=1)
            points -= np.where(children > 0, ends[draws, children - 1], 0)  # where the child's stretch starts
            nodes = self.FAN_OUT * nodes + children
        return nodes, self.levels[0].reshape(-1)[nodes]

    def state_dict(self) -> dict[str, Any]:
        return {"highest": self.highest, "leaves": torch.from_numpy(self.levels[0])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.highest = state["highest"]
        sums = state["leaves"].numpy().reshape(-1)
        for level in self.levels:
            level.reshape(-1)[: len(sums)] = sums
            sums = level.sum(axis=1)


class Transitions(NamedTuple):
    """A batch from the replay buffer. Each row looks `n_step` steps ahead, or to the end of its episode."""

    obs: Tensor  # [batch, ...], as the network takes it
    next_obs: Tensor  # the same, after those steps
    actions: Tensor  # [batch], like all that follow
    returns: Tensor  # the discounted sum of the rewards on the way
    discounts: Tensor  # gamma to the number of those rewards, or 0 if the task ended
    weights: Tensor  # importance-sampling weights in the loss


class FrameReplay:
    """A prioritised replay buffer of n-step transitions.

    An Atari observation is a stack of the last four frames, so `obs` and `next_obs` would hold each frame eight
    times. Instead one ring, `frames`, holds each frame once, and in another, `steps`, a stack is its frames' ids.
    Any other environment's image counts as a stack of one.
    """

    def __init__(self, args: Args, spaces: Spaces, device: torch.device) -> None:
        self.args = args
        self.stack_size = args.atari_protocol["stack_num"] if args.atari_protocol else 1
        height, width, channels = spaces.frame_shape
        frame_shape = height, width, channels // self.stack_size
        frame_columns: Columns = {"frame": (frame_shape, np.uint8)}
        step_columns: Columns = dict.fromkeys(["obs", "next_obs"], ((self.stack_size,), np.int64))
        step_columns |= dict(actions=((), np.int64), returns=((), np.float32), discounts=((), np.float32))
        # An episode has one frame more than it has steps, so there is room for 5% more frames. The reserve is for the
        # newest steps, which must never lose theirs, even if each of them brings two whole stacks.
        reserve = args.num_envs * (args.n_step + self.stack_size) * 2 * self.stack_size
        frame_capacity = args.buffer_size + args.buffer_size // 20 + reserve
        step_bytes = row_bytes(step_columns) + Priorities.BYTES
        replay_bytes = frame_capacity * row_bytes(frame_columns) + args.buffer_size * step_bytes
        update_bytes = 6 * args.batch_size * math.prod(spaces.frame_shape)  # at the least
        require_room(args, device, replay_bytes, update_bytes, "--batch-size")
        self.frames = Replay(frame_capacity, frame_columns)
        self.steps = Replay(args.buffer_size, step_columns)
        self.priorities = Priorities(args.buffer_size)  # by the slot in `steps`

        # For each environment: the stack that it shows now, and the ids of those frames.
        self.stacks = np.zeros((args.num_envs, self.stack_size, *frame_shape), np.uint8)
        self.frame_ids = np.full((args.num_envs, self.stack_size), -1)  # -1 before its first observation
        self.pending: Rows = {}  # the steps that wait for the later rewards of their n-step returns

    def see(self, frames: Tensor, envs: np.ndarray) -> None:
        """Store what is new in the observations of the environments with these indices, and update `frame_ids`."""
        # From [envs, height, width, stack_size * colours] to [envs, stack_size, height, width, colours].
        stacks = frames.unflatten(3, (self.stack_size, -1)).movedim(3, 1).contiguous().numpy()

        # Within an episode, a stack is the one before it shifted by a frame, so only its last frame is new.
        overlaps = (stacks[:, :-1] == self.stacks[envs, 1:]).all(axis=(1, 2, 3, 4))
        shifted = overlaps & (self.frame_ids[envs, 0] >= 0)
        kept_ids = self.frame_ids[envs[shifted], 1:]
        new_ids = self.frames.add({"frame": stacks[shifted, -1]})
        self.frame_ids[envs[shifted]] = np.column_stack([kept_ids, new_ids])

        # An episode's first stack is all new, but it may repeat a frame. A repeat shares the id of the frame before.
        for i, stack in zip(envs[~shifted], stacks[~shifted]):
            is_new = np.ones(self.stack_size, bool)
            is_new[1:] = (stack[1:] != stack[:-1]).any(axis=(1, 2, 3))
            new_ids = self.frames.add({"frame": stack[is_new]})
            self.frame_ids[i] = new_ids[is_new.cumsum() - 1]
        self.stacks[envs] = stacks

    def add(self, actions: np.ndarray, next_frames: Tensor, step: "Step") -> None:
        """Record a step of every environment. It can be drawn once it has `n_step` rewards, or its episode ends."""
        new, gamma = np.flatnonzero(step.real), self.args.gamma
        rows = dict(env=new, obs=self.frame_ids[new], actions=actions[new], length=0 * new)
        rows["returns"] = np.zeros(len(new), np.float32)
        self.see(next_frames, np.arange(len(actions)))
        if self.pending:
            rows = {name: np.concatenate([self.pending[name], column]) for name, column in rows.items()}
        env, real = rows["env"], step.real[rows["env"]]
        rows["returns"] += np.where(real, (gamma ** rows["length"]).astype(np.float32) * step.rewards[env], 0)
        rows["length"] += real  # the number of rewards in the return
        is_ready = real & ((rows["length"] == self.args.n_step) | step.done[env])
        self.pending = {name: column[~is_ready] for name, column in rows.items()}

        ready = np.flatnonzero(is_ready)[env[is_ready].argsort(kind="stable")]  # each environment's in turn
        transitions = {name: rows[name][ready] for name in ("obs", "actions", "returns")}
        transitions["next_obs"] = self.frame_ids[env[ready]]
        transitions["discounts"] = gamma ** rows["length"][ready] * ~step.terminated[env[ready]]
        slots = self.steps.add(transitions) % self.steps.capacity
        self.priorities.set(slots, self.priorities.highest)  # so that a new step is soon drawn

    def draw(self, beta: float, device: torch.device) -> tuple[np.ndarray, Transitions] | None:
        """Slots and their transitions, drawn in proportion to their priorities. None if there is nothing to draw."""
        while self.priorities.total() > 0:
            slots, priorities = self.priorities.draw(self.args.batch_size)
            rows = self.steps.get(slots)
            ages = (self.steps.count - 1 - slots) % self.steps.capacity
            lost = ages >= len(self.steps)  # a resumed run lacks the rows that were overwritten before a save
            lost |= rows["obs"][:, 0] < self.frames.first  # short episodes use frames up faster than steps
            if lost.any():
                self.priorities.set(slots[lost], 0.0)
                continue
            # A step that is drawn k times as often as the batch's rarest has the weight k ** -beta.
            rows["weights"] = ((priorities.min() / priorities) ** beta).astype(np.float32)
            stacks = {name: self.load_stacks(rows.pop(name), device) for name in ("obs", "next_obs")}
            return slots, Transitions(**stacks, **{name: torch.from_numpy(x).to(device) for name, x in rows.items()})
        return None

    def load_stacks(self, frame_ids: np.ndarray, device: torch.device) -> Tensor:
        """From ids, [batch, stack_size], to observations, [batch, height, width, stack_size * colours]."""
        stacks = torch.from_numpy(self.frames.get(frame_ids)["frame"]).to(device)
        return torch.cat(stacks.unbind(dim=1), dim=-1)


def value_of(actions: Tensor, q_values: Tensor) -> Tensor:
    """From each row of `q_values`, [batch, actions], the value of that row's action."""
    return q_values.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def dqn_loss(agent: Agent, target: Agent, batch: Transitions, args: Args) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The loss, each row's temporal-difference error, and metrics. The error is

        Q(obs, action) - return - discount * target Q(next_obs, argmax Q(next_obs))

    A maximum over noisy estimates is too high. With --double, the online network picks the action and the target
    network values it, so the noise that made it the best does not count again.
    """
    with torch.no_grad():
        next_values = target(batch.next_obs)  # [batch, actions]
        ranking = agent(batch.next_obs) if args.double else next_values
        next_actions = ranking.argmax(dim=-1)
        targets = batch.returns + batch.discounts * value_of(next_actions, next_values)  # [batch]
    values = value_of(batch.actions, agent(batch.obs))
    loss = (batch.weights * nn.functional.huber_loss(values, targets, reduction="none")).mean()
    errors = (values - targets).detach()
    return loss, errors, {"td_loss": loss, "q_values": values.mean()}


def priorities_from(errors: Tensor, alpha: float) -> np.ndarray:
    """(|error| + epsilon) ** alpha, as in Schaul et al. 2016, arXiv:1511.05952."""
    sizes = errors.abs().nan_to_num(nan=1, posinf=1)  # these would spoil the tree, and `Run.log` reports them
    return (sizes.cpu().numpy() + 1e-3) ** alpha  # epsilon lets a step with no error be drawn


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


class RewardUnit:
    """What sampled rewards are divided by, so that the same settings suit a task that pays in millionths or thousands.

    It is exactly 1 while the largest reward so far has a size from 1 to `ceiling`. Otherwise it brings that reward
    to the nearer of the two. What is learned in this unit is proportional to `outputs`, or to exp of `log_outputs`.
    """

    def __init__(self, outputs: list[Tensor], log_outputs: Sequence[Tensor] = (), ceiling: float = 30.0) -> None:
        self.outputs, self.log_outputs, self.ceiling = outputs, log_outputs, ceiling
        self.largest = 0.0  # of the absolute rewards
        self.size: float | None = None  # None until an update has had a reward to measure by

    def see(self, rewards: np.ndarray) -> None:
        self.largest = float(np.abs(rewards).max(initial=self.largest))

    def refresh(self) -> float:
        """The unit for the next update. If it has grown, what has been learned so far is converted to it."""
        if self.largest < 1e-30:  # float32 could not divide by much less
            return 1.0
        size = self.largest / min(max(self.largest, 1.0), self.ceiling)
        if self.size is not None and size != self.size:
            for output in self.outputs:
                output.detach().mul_(self.size / size)
            for output in self.log_outputs:
                output.detach().add_(math.log(self.size / size))
        self.size = size
        return size

    def metrics(self, losses: dict[str, Tensor]) -> dict[str, float]:
        """What to log of an update. Its values go back to the task's own units."""
        size = self.size or 1.0
        logged = {f"losses/{name}": x.item() * (size if name.endswith("values") else 1) for name, x in losses.items()}
        return logged | {"charts/reward_unit": size}

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self.largest, "size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.largest, self.size = state["largest"], state["size"]


def updates_due(before: int, after: int, args: Args) -> range:
    """The updates, numbered from 1, that fall due as the count of environment steps goes from `before` to `after`."""
    due_before = max(0, math.floor((before - args.learning_starts) / args.train_frequency))
    due_after = max(0, math.floor((after - args.learning_starts) / args.train_frequency))
    return range(due_before + 1, due_after + 1)


def is_due(period: float, update: int, args: Args) -> bool:
    """Whether something that happens every `period` environment steps belongs to this update.

    It does if a multiple of the period has passed since the update before, so neither number has to divide the other.
    """
    previous_step = args.learning_starts + (update - 1) * args.train_frequency
    step = args.learning_starts + update * args.train_frequency
    return period <= args.train_frequency or step // period > previous_step // period


def warn_of_schedule(args: Args, total_steps: int) -> None:
    if not updates_due(0, total_steps, args):
        cause = "learning_starts" if args.learning_starts >= total_steps else "train_frequency"
        print(f"Nothing will be learned: the budget ends within {flag(cause)} {getattr(args, cause)}.")
    for name in ("policy_frequency", "target_network_frequency"):
        if getattr(args, name, math.inf) < args.train_frequency:
            warn_unused(args, [name], "below --train-frequency: the most is once per update")


@torch.no_grad()
def play_step(agent: Agent, envs: "Envs", run: "Run", replay: FrameReplay, epsilons: np.ndarray | float) -> "Step":
    """Step each environment once, store the steps in the replay buffer, and return them."""
    spaces = envs.spaces
    with run.timer("inference"):
        frames = spaces.to_frames(envs.obs, run.device)  # [num_envs, height, width, channels]
        best = agent(frames).argmax(dim=-1).cpu().numpy()
        explores = np.random.random(len(best)) < epsilons
        actions = np.where(explores, np.random.randint(spaces.action_size, size=len(best)), best)
        if run.args.norm_pixels and envs.real.any():
            agent.obs_norm.update(frames if envs.real.all() else frames[envs.real])
    with run.timer("simulator"):
        step = envs.step(spaces.to_bounds(actions))
    replay.add(actions, spaces.to_frames(step.next_obs), step)
    restarted = np.flatnonzero(step.done & envs.real)  # these already show the start of a new episode
    if len(restarted) > 0:
        replay.see(spaces.to_frames(envs.obs[restarted]), restarted)
    return step


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory."""
    spaces = read_spaces(args)
    device = set_up_torch(args)
    replay = FrameReplay(args, spaces, device)
    agent = Agent(args, spaces, choose_dtype(args, device)).to(device)
    target = copy.deepcopy(agent).requires_grad_(False)  # with its own pixel statistics, fixed between copies too
    final_epsilons = exploration_rates(args)
    assert args.learning_rate is not None  # Args fills it in
    optimizer = FlatAdam(agent, args.learning_rate, args.max_grad_norm)
    heads = [head for head in (agent.advantages, agent.value, target.advantages, target.value) if head is not None]
    # The Huber loss, the priorities and the learning rate are all set for Atari's clipped rewards.
    reward_unit = RewardUnit(outputs=[p for head in heads for p in head.parameters()], ceiling=1.0)
    torch.set_num_threads(count_threads(args, work=len(optimizer.flat) * args.batch_size))
    loss_fn = maybe_compile(lambda batch: dqn_loss(agent, target, batch, args), args)

    def update(number: int, progress: float) -> dict[str, Tensor]:
        """Refresh the target network if that is due, take a gradient step on a batch, and update its priorities."""
        if is_due(args.target_network_frequency, number, args):
            target.load_state_dict(agent.state_dict())
        beta = args.priority_beta + progress * (1 - args.priority_beta)
        if (drawn := replay.draw(beta, device)) is None:
            return {}
        slots, batch = drawn
        batch = batch._replace(returns=batch.returns / reward_unit.refresh())
        loss, errors, parts = loss_fn(batch)
        loss.backward()
        parts["grad_norm"] = optimizer.step()
        replay.priorities.set(slots, priorities_from(errors, args.priority_alpha))
        return {name: value.detach().clone() for name, value in parts.items()}  # a CUDA graph reuses its outputs

    state = {"agent": agent, "target": target, "optimizer": optimizer, "reward_unit": reward_unit}
    replay_state = {"frames": replay.frames, "steps": replay.steps, "priorities": replay.priorities}
    facts = dict(atari_protocol=args.atari_protocol, precision=str(agent.dtype))
    with Run(args, spaces, device, state | replay_state, **facts) as run:
        ReplayFiles(run, "steps")
        ReplayFiles(run, "frames")
        if not run.start():
            return run.dir
        warn_of_schedule(args, run.total_steps)
        if device.type == "cpu" and args.preset != "cpu":
            print("There is no GPU in use. --preset cpu, with smaller frames and a smaller network, is faster.")
        if not args.norm_pixels:
            warn_unused(args, ["pixel_horizon"], "with --no-norm-pixels")
        if args.priority_alpha == 0:
            warn_unused(args, ["priority_beta"], "with --priority-alpha 0")
        if not args.exploration_fraction:
            warn_unused(args, ["start_e"], "unless --exploration-fraction is above 0")
        if args.end_e is not None:
            warn_unused(args, ["epsilon", "epsilon_spread"], "with --end-e")
        elif args.epsilon in (0, 1):
            warn_unused(args, ["epsilon_spread"], f"with --epsilon {args.epsilon:g}")
        losses: dict[str, Tensor] = {}  # the latest value of each
        with run.open_envs(args) as envs:
            replay.see(spaces.to_frames(envs.obs), np.arange(args.num_envs))
            while (global_step := run.global_step + envs.tally["steps"]) < run.total_steps:
                progress = global_step / run.total_steps
                learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
                optimizer.param_groups[0]["lr"] = learning_rate

                # 1. Act, at random until learning starts unless the policy is trained already, and store the steps
                at_random = global_step < args.learning_starts and not args.init_from
                epsilons = 1.0 if at_random else epsilon_at(progress, final_epsilons, args)
                step = play_step(agent, envs, run, replay, epsilons)
                reward_unit.see(step.rewards[step.real])

                # 2. Learn, with as many updates as those steps have made due
                with run.timer("update"):
                    for number in updates_due(global_step, run.global_step + envs.tally["steps"], args):
                        losses |= update(number, progress)

                # 3. Log, and save when it is time
                if envs.tally["steps"] >= min(args.batch_size, run.total_steps - run.global_step):
                    metrics = reward_unit.metrics(losses) | {"charts/epsilon": np.mean(epsilons)}
                    run.log(envs.take_tally(), metrics | {"charts/learning_rate": learning_rate})
        run.finish()
    return run.dir


class Policy(nn.Module):
    """The agent as it is evaluated and exported: the raw arrays of `entries` in, and actions within bounds out."""

    def __init__(self, args: Args, spaces: Spaces, deterministic: bool) -> None:
        super().__init__()
        self.agent, self.spaces, self.deterministic = Agent(args, spaces), spaces, deterministic
        self.entries = spaces.entries

    def forward(self, arrays: dict[str, Tensor]) -> Tensor:
        q_values = self.agent(self.spaces.to_frames(arrays["obs"]))
        actions = q_values.argmax(-1)
        if not self.deterministic:  # one action in a hundred is random
            at_random = torch.rand_like(q_values).argmax(-1)
            actions = at_random.where(torch.rand_like(q_values[:, 0]) < 0.01, actions)
        return self.spaces.to_bounds(actions)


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
