"""ppo_atari.py on several GPUs or machines (Schulman et al. 2017, arXiv:1707.06347).

torchrun starts one process, a rank, for each GPU. Each rank plays its share of the environments and takes
gradients on its own frames. Gradients and statistics are averaged, so all ranks keep the same weights, and
every flag means what it does in ppo_atari.py, whatever the number of ranks. Rank 0 alone logs and saves.

    torchrun --standalone --nproc-per-node gpu ppo_atari_multigpu.py --env-id Breakout-v5 --num-envs 64
    torchrun --standalone --nproc-per-node 2 ppo_atari_multigpu.py --preset cpu    # two ranks, with no GPU
    python ppo_atari_multigpu.py --env-id Pong-v5                                  # one rank

Departures from the paper:
  - Each pixel is standardised by its recent mean and standard deviation (see `SharedPixelNormaliser`).
  - Value targets are standardised by running moments, advantages per batch.
  - A time limit is no terminal state: the value of the last observation stands in for the rest.
  - The encoder's weights take SOAP's steps in place of Adam's (see `EncoderOptimizer`).
  - The last hidden layer has layer normalisation, and the defaults take larger steps with a lower lambda.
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
import io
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
from typing import IO, Annotated, Any, Literal, NamedTuple

import envpool
import filelock
import gymnasium as gym
import joblib
import numpy as np
import optree
import pydantic
import torch
import torch.distributed as dist
import tyro
from pydantic import Field, NonNegativeFloat as NonNegative, NonNegativeInt, PositiveFloat as Positive, PositiveInt
from pydantic_core import to_json, to_jsonable_python
from torch import Tensor, nn
from tqdm import tqdm

TRAITS = {"objective": "discounted", "peer": "ppo"}  # for benchmark.check and benchmark.speed; keep it true in a fork

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=1, le=16_384)]  # more would only exhaust the memory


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
    """Train a policy with PPO on an Atari game, or on any images with discrete actions."""

    env_id: str = "Pong-v5"  # Pong-v5, ALE/Pong-v5, PongNoFrameskip-v4, or your own as my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of arguments for the environment
    seed: NonNegativeInt = 1  # every source of randomness derives from it
    total_timesteps: PositiveInt = 1_000_000  # steps summed over all environments, rounded up to a whole batch
    preset: Literal["nature", "cpu"] = "nature"  # 84 x 84 frames and the Nature CNN, or 42 x 42 and a small one

    num_envs: Size = 16  # environments in all, shared equally among the ranks
    num_steps: PositiveInt = 128  # steps per environment in a batch
    num_minibatches: PositiveInt = 8  # gradient steps per epoch
    update_epochs: PositiveInt = 2  # passes over each batch
    learning_rate: NonNegative | None = None  # the step size; if unset, the preset's
    anneal_lr: bool = True  # decay the learning rate linearly to zero
    soap: bool = True  # train the encoder's weights with SOAP; if false, the optimizer is plain Adam
    gamma: ZeroToOne = 0.99  # discount factor
    gae_lambda: ZeroToOne = 0.9  # 0 trusts the critic, 1 trusts the observed rewards
    norm_adv: bool = True  # standardise the advantages of each batch
    norm_pixels: bool = True  # standardise each pixel; if not, divide by 255
    pixel_horizon: PositiveInt = 100_000  # steps over which the pixels' statistics forget
    clip_coef: Positive = 0.2  # how far from 1 the probability ratio is rewarded for moving
    clip_vloss: bool = False  # clip the value's change likewise, in standard deviations of the returns
    ent_coef: NonNegative = 0.01  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the value loss
    max_grad_norm: Positive = 1.0  # longer gradients are scaled down to this
    target_kl: Positive | None = None  # skip a batch's remaining epochs once the policy has moved this far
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
            self.learning_rate = PRESETS[self.preset].learning_rate
        if self.num_minibatches > self.batch_size:
            raise UsageError(f"--num-minibatches must be at most --num-envs x --num-steps, {self.batch_size}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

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
        kind = "multimodal"
        if observations.dtype and len(observations.shape) < 2 and actions.dtype:  # no Dict or Tuple has a dtype
            kind = "continuous" if actions.dtype.kind == "f" else "discrete"
        needs = "one uint8 image with no action mask, and Discrete actions"
        raise UsageError(f"this script needs {needs}. For {args.env_id}, use ppo_{kind}.py.")
    shape, size = list(observations.shape), PRESETS[args.preset].frame_size
    spaces = Spaces(shape, *find_sides(shape), size, int(actions.n), int(actions.start))
    if args.batch_size * math.prod(spaces.frame_shape) > 8 * 2**30:
        raise UsageError("a batch would take more than 8 GiB. Lower --num-envs or --num-steps.")
    return spaces


@contextlib.contextmanager
def exchange() -> Iterator[None]:
    """Surrounds a call to torch.distributed, which fails if another rank has gone."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
        raise RunError(f"rank {dist.get_rank()} lost another rank ({cause}). See that rank's output.") from error


def average(x: Tensor) -> Tensor:
    """The mean of every rank's `x`. Like all exchanges between ranks, it waits until each has called it."""
    total = x.contiguous()
    with exchange():
        dist.all_reduce(total)  # sums in place
    return total / dist.get_world_size()


def average_metrics(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """The mean of each over the ranks, in one exchange."""
    means = average(torch.stack(list(metrics.values())).detach())
    return dict(zip(metrics, means))


def gather(item: Any) -> list[Any]:
    """Every rank's item, in the order of the ranks."""
    items: list[Any] = [None] * dist.get_world_size()
    with exchange():
        dist.all_gather_object(items, item)
    return items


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


class SharedPixelNormaliser(PixelNormaliser):
    """Its statistics are those of the frames of all ranks."""

    def moments(self, subset: Tensor, count: int) -> tuple[int, Tensor, Tensor]:
        mean = average(subset.mean(0))
        return count * dist.get_world_size(), mean, average(subset.sub_(mean).square_().mean(0))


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


class Categorical(NamedTuple):
    """The distribution of actions."""

    log_probs: Tensor  # [..., action_size]

    def sample(self, noise: Tensor) -> Tensor:
        """By the Gumbel-max trick: with u uniform, argmax(log p - log(-log u)) is distributed as p.

        The noise, unit Gaussian for each action, is an argument because a compiled function must not draw its own.
        """
        log_u = torch.special.log_ndtr(noise)  # the Gaussian's own CDF turns Gaussian noise into uniform noise
        return (self.log_probs - torch.log(-log_u)).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class Decision(NamedTuple):
    """What the agent makes of a batch of frames, as [batch]."""

    actions: Tensor
    log_probs: Tensor  # of those actions
    values: Tensor  # the expected discounted return, standardised by `Agent.value_norm`


class Agent(nn.Module):
    """A categorical policy and a value function on one encoder. Frames are uint8, [batch, height, width, channels]."""

    def __init__(self, args: Args, spaces: Spaces, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        preset = PRESETS[args.preset]
        self.dtype = dtype  # of the encoder's arithmetic
        self.obs_norm = SharedPixelNormaliser(spaces.frame_shape, args.pixel_horizon, args.norm_pixels)
        self.value_norm = Normaliser()
        self.encoder = make_encoder(spaces.frame_shape[-1], preset)
        self.actor = linear(preset.hidden_size, spaces.action_size, gain=0.01)  # all actions start equally likely
        self.critic = linear(preset.hidden_size, 1, gain=0.1)

    def encode(self, frames: Tensor) -> Tensor:
        inputs = self.obs_norm(frames, self.dtype).permute(0, 3, 1, 2)  # a view, so memory stays channels-last
        # With its cache, autocast in torch 2.6 can reuse weights that it cast under no_grad, and lose their gradients.
        with torch.autocast(frames.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            return self.encoder(inputs).float()  # [batch, hidden_size]

    def forward(self, frames: Tensor) -> tuple[Categorical, Tensor]:
        """The policy, and the standardised values as [batch]."""
        features = self.encode(frames)
        return Categorical(self.actor(features).log_softmax(-1)), self.critic(features).squeeze(-1)

    def act(self, frames: Tensor, noise: Tensor) -> Decision:
        policy, values = self(frames)
        actions = policy.sample(noise)
        return Decision(actions=actions, log_probs=policy.log_prob(actions), values=values)


class Rollout(NamedTuple):
    """What happened, as [num_steps, num_envs, ...]. It is allocated once, and `collect` fills it."""

    obs: Tensor  # [num_steps, num_envs, height, width, channels]
    actions: Tensor  # [num_steps, num_envs], as are those below
    log_probs: Tensor
    values: Tensor  # standardised, as the critic gives them
    next_values: Tensor  # at a time limit, of the episode's last observation
    rewards: Tensor
    terminated: Tensor  # the task itself ended, or a life did, so nothing follows
    done: Tensor  # the episode ended, perhaps only at a time limit
    real: Tensor  # always true on envpool; see `Step`


def allocate(args: Args, spaces: Spaces, device: torch.device) -> Rollout:
    shape = args.num_steps, args.num_envs
    return Rollout(
        obs=torch.zeros(*shape, *spaces.frame_shape, dtype=torch.uint8, device=device),
        actions=torch.zeros(shape, dtype=torch.int64, device=device),
        log_probs=torch.zeros(shape, device=device),
        values=torch.zeros(shape, device=device),
        next_values=torch.zeros(shape, device=device),
        rewards=torch.zeros(shape, device=device),
        terminated=torch.zeros(shape, dtype=torch.bool, device=device),
        done=torch.zeros(shape, dtype=torch.bool, device=device),
        real=torch.zeros(shape, dtype=torch.bool, device=device),
    )


class Batch(NamedTuple):
    """What the loss needs, one row per step. Values and returns are standardised."""

    obs: Tensor  # [rows, height, width, channels]
    actions: Tensor  # [rows], as are those below
    log_probs: Tensor  # under the policy that acted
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
    policy, values = agent(batch.obs)
    ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()  # [rows]
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    errors = nn.functional.mse_loss(values, batch.returns, reduction="none")
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        errors = torch.max(errors, (clipped_values - batch.returns) ** 2)
    value_loss = 0.5 * errors.mean()

    entropy = policy.entropy().mean()

    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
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


def rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """The matrix in other coordinates. For each axis that changes, the columns of `bases[axis]` are the new ones."""
    for axis, basis in bases.items():
        matrix = basis.T @ matrix if axis == 0 else matrix @ basis
    return matrix


class EncoderOptimizer(FlatAdam):
    """Takes Adam's step, and replaces it for the encoder's weights with SOAP's (Vyas et al. 2024, arXiv:2409.11321).

    Neighbouring pixels and features move together, so a layer's gradient G is dominated by a few directions, which
    Adam's scaling of single weights cannot see. SOAP is Adam in the eigenvectors of G G^T and G^T G, where it can.
    """

    SCALE = 4.0  # of SOAP's steps, over the learning rate
    REFRESH_EVERY = 16  # steps for which the eigenvectors are kept
    MAX_SIDE = 1024  # a longer side of a matrix would cost too much to rotate
    MAX_STEP = 2.0  # in any one direction, since the squares lag behind new eigenvectors

    def __init__(self, agent: Agent, args: Args) -> None:
        assert args.learning_rate is not None  # `Args` has filled it in from the preset
        super().__init__(agent, args.learning_rate, args.max_grad_norm)
        self.dtype = agent.dtype
        self.param_groups[0]["soap_steps"] = 0  # kept here, so that it is saved
        encoders = [net for net in agent.children() if args.soap and nn.Conv2d in map(type, net.modules())]
        self.weights = [p for p in nn.ModuleList(encoders).parameters() if p.requires_grad and p.ndim > 1]

    def matrices(self, vector: Tensor) -> list[Tensor]:
        """Each of the encoder's weights' part of a flat vector, as a view of shape [outputs, inputs]."""
        part_of = dict(zip(self.parameters, vector.split([p.numel() for p in self.parameters])))
        return [part_of[p].view(len(p), -1) for p in self.weights]

    def step(self, closure: Any = None) -> Any:
        before = [weight.clone() for weight in self.matrices(self.flat)]
        norm = super().step()
        settings, state = self.param_groups[0], self.state[self.flat]
        assert self.flat.grad is not None
        grads, momenta = self.matrices(self.flat.grad), self.matrices(state["exp_avg"])
        for i, weight in enumerate(self.matrices(self.flat)):
            step = self.soap_step(grads[i], momenta[i], state.setdefault(f"soap_{i}", {}), settings["soap_steps"])
            torch.sub(before[i], step, alpha=self.SCALE * settings["lr"], out=weight)
        settings["soap_steps"] += 1
        return norm

    def soap_step(self, grad: Tensor, momentum: Tensor, kept: dict[str, Tensor], count: int) -> Tensor:
        """One matrix's step. `kept` holds what it remembers of the `count` steps before."""
        grad, bases = grad.to(self.dtype), {}
        for axis, rows in enumerate([grad, grad.T]):
            if len(rows) > self.MAX_SIDE:
                continue
            gram, basis = f"gram_{axis}", f"basis_{axis}"
            if count % 2 == 0:  # every other gradient is enough
                kept[gram] = 0.95 * kept.get(gram, 0) + (rows @ rows.T).float()
            if count % self.REFRESH_EVERY == 0:  # eigh would fail on a NaN, which `Run` reports better
                kept[basis] = torch.linalg.eigh(kept[gram].nan_to_num().double()).eigenvectors.float()
            bases[axis] = kept[basis].to(self.dtype)

        squares = kept.setdefault("squares", torch.zeros_like(momentum))  # a running mean, as in Adam
        squares.lerp_(rotate(grad, bases).float().square_(), 0.01)
        spread = (squares / (1 - 0.99 ** (count + 1))).sqrt_().add_(1e-8)  # both means start at 0, so correct them
        spread *= 1 - 0.9 ** (count + 1)  # this is the momentum's correction
        step = (rotate(momentum.to(self.dtype), bases) / spread).clamp_(-self.MAX_STEP, self.MAX_STEP)
        return rotate(step.to(self.dtype), {axis: basis.T for axis, basis in bases.items()})  # and back


class SharedAdam(EncoderOptimizer):
    """It follows the mean gradient of all ranks, so their weights stay equal."""

    def gradient(self) -> Tensor:
        return average(super().gradient())

    def step(self, closure: Any = None) -> Any:
        norm = super().step()
        if self.weights:  # unlike machines may find different eigenvectors, so rank 0's step counts
            with exchange():
                dist.broadcast(self.flat, src=0)
        return norm


@torch.no_grad()
def collect(act: Callable[..., Decision], envs: "Envs", run: "Run", rollout: Rollout) -> None:
    """Step the environments, and overwrite the rollout."""
    spaces, device, steps = envs.spaces, run.device, []
    final_values = {}  # for each step at which an episode was truncated, the values of the frames that it led to
    for t, noise in enumerate(torch.randn(*rollout.actions.shape, spaces.action_size, device=device)):
        with run.timer("inference"):
            frames = spaces.to_frames(envs.obs, device)
            decision = act(frames, noise)
            rollout.obs[t] = frames
            rollout.actions[t] = decision.actions
            rollout.log_probs[t] = decision.log_probs
            rollout.values[t] = decision.values
            actions = spaces.to_bounds(decision.actions.cpu().numpy())
        with run.timer("simulator"):
            step = envs.step(actions)
        steps.append(dict(rewards=step.rewards, terminated=step.terminated, done=step.done, real=step.real))
        if (step.done & ~step.terminated).any():  # the next step will see the new episode's frame in place of this one
            final_frames = spaces.to_frames(step.next_obs, device)
            final_values[t] = act(final_frames, noise).values.clone()  # a CUDA graph reuses its outputs
    for name in steps[0]:
        getattr(rollout, name)[:] = torch.from_numpy(np.stack([row[name] for row in steps]))

    # A step's next value is the following step's value, except after the last step and at a truncation.
    rollout.next_values[:-1] = rollout.values[1:]
    rollout.next_values[-1] = act(spaces.to_frames(envs.obs, device), noise).values
    for t, values in final_values.items():
        rollout.next_values[t] = torch.where(rollout.done[t], values, rollout.next_values[t])


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> tuple[Batch, Tensor]:
    """Turn a rollout into targets: returns for the critic, advantages for the actor. Also rate the critic."""
    values = agent.value_norm.inverse(rollout.values)  # [num_steps, num_envs], in units of reward
    next_values = agent.value_norm.inverse(rollout.next_values)
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.done, args.gamma, args.gae_lambda
    )
    all_real = bool(rollout.real.all())

    def real_rows(x: Tensor) -> Tensor:
        """From [num_steps, num_envs, ...] to [rows, ...]. Indexing would copy the frames, so avoid it if possible."""
        return x.flatten(0, 1) if all_real else x[rollout.real]

    advantages, values = real_rows(advantages), real_rows(values)
    returns = advantages + values
    ours = torch.stack([returns, advantages, values]).cpu()  # [3, rows], so that one exchange carries them
    all_returns, all_advantages, all_values = torch.cat(gather(ours), dim=1).to(returns.device)
    agent.value_norm.update(all_returns)
    if args.norm_adv:
        spread = all_advantages.std(correction=0) + 1e-8 * agent.value_norm.std
        advantages = (advantages - all_advantages.mean()) / spread
    batch = Batch(
        obs=real_rows(rollout.obs),
        actions=real_rows(rollout.actions),
        log_probs=real_rows(rollout.log_probs),
        advantages=advantages,
        values=real_rows(rollout.values),
        returns=agent.value_norm(returns),
    )
    return batch, explained_variance(agent.value_norm(all_values), agent.value_norm(all_returns))


def update(loss_fn: Callable[[Batch], Any], optimizer: FlatAdam, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One epoch of gradient steps. The metrics are its last minibatch's, and stay on the device."""
    # If some steps were not real, the % repeats a few rows in their place, since a compiled loss wants one shape.
    order = torch.randperm(args.batch_size, device=batch.obs.device) % len(batch.obs)
    for rows in order.tensor_split(args.num_minibatches):
        loss, parts = loss_fn(Batch._make(column.index_select(0, rows) for column in batch))
        loss.backward()
        parts["grad_norm"] = optimizer.step()
    ratio = parts.pop("ratio").detach()
    return parts | {
        "old_approx_kl": -ratio.log().mean(),
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }


def advise(args: Args, device: torch.device) -> None:
    if not args.norm_pixels:
        warn_unused(args, ["pixel_horizon"], "with --no-norm-pixels")
    if device.type == "cpu" and args.preset != "cpu":
        print("There is no GPU in use. --preset cpu, with smaller frames and a smaller network, is faster.")


@contextlib.contextmanager
def joining(args: Args) -> Iterator[tuple[Args, torch.device]]:
    """Join the ranks that torchrun started, or be the only one. Yields this rank's share of `args`, and its device."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # on this machine
    if args.num_envs % ranks:
        raise UsageError(f"--num-envs must be a multiple of the number of ranks, {ranks}, not {args.num_envs}.")
    if args.num_minibatches > args.batch_size // ranks:
        raise UsageError(f"--num-minibatches must be at most a rank's steps in a batch, {args.batch_size // ranks}.")
    share = replace(args, num_envs=args.num_envs // ranks, num_threads=max(1, count_threads(args) // local_ranks))

    device = set_up_torch(args)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if local_ranks > gpus:
            raise UsageError(f"{local_ranks} ranks cannot share {gpus} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    # Adam imports this module, whose default arguments would then hold on to the process group. Its threads would
    # outlive `destroy_process_group`, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield share, device
    finally:
        dist.destroy_process_group()


class Team:
    """Keeps every rank's `Run` in step. Only rank 0's is started, so the others need no access to its disk."""

    GRACE_SECONDS = 5  # for which the other ranks go on after a signal

    def __init__(self, run: "Run") -> None:
        self.run, self.rank, self.is_main = run, dist.get_rank(), dist.get_rank() == 0

    def start(self) -> bool:
        """`Run.start`, after which every rank has rank 0's directory, step count and state."""
        run, message = self.run, None
        if self.is_main:
            is_unfinished, file = run.start(), io.BytesIO()  # through torch.save, or tensors would keep rank 0's GPU
            torch.save({name: item.state_dict() for name, item in run.state.items()}, file)
            message = is_unfinished, run.dir, run.global_step, file.getvalue()
        is_unfinished, run.dir, run.global_step, content = gather(message)[0]
        for name, saved in torch.load(io.BytesIO(content), map_location="cpu").items():
            run.state[name].load_state_dict(saved)
        if not self.is_main:
            seed_globals(run.args.seed, run.global_step, self.rank)  # noise and minibatches must differ from rank 0's
            torch.set_flush_denormal(True)  # as `Run.start` does
            for number in STOP_SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                    run.callback(signal.signal, number, signal.signal(number, self.exit_soon))
        return is_unfinished

    def exit_soon(self, number: int, _frame: object) -> None:
        """Go on for a moment, or rank 0 could be left waiting for this rank when it should be saving."""
        timer = threading.Timer(self.GRACE_SECONDS, os._exit, [128 + number])
        timer.daemon = True
        timer.start()
        self.run.callback(sys.exit, 128 + number)  # if it ends sooner, the signal is why

    @contextlib.contextmanager
    def open_envs(self, share: Args) -> Iterator["Envs"]:
        with self.run.open_envs(share, slice(self.rank, None, dist.get_world_size())) as envs:
            if share.log_info and not self.is_main:
                from_project("extras", "--log-info").count_info(envs, share.log_info)
            self.follow(envs)
            yield envs

    def log(self, envs: "Envs", metrics: dict[str, Any]) -> None:
        """`Run.log`, of the steps and episodes of all ranks."""
        total: Counter[Any] = Counter()
        for tally in gather(envs.take_tally()):
            total.update(tally)
        if self.is_main:
            self.run.log(total, metrics)
        self.follow(envs)

    def follow(self, envs: "Envs") -> None:
        """Take over rank 0's step count, its budget, which an early stop lowers, and its curriculum."""
        run, lesson = self.run, getattr(self.run, "lesson", None)  # what rank 0's environments were just told
        run.global_step, run.total_steps, lesson = gather((run.global_step, run.total_steps, lesson))[0]
        if lesson and not self.is_main:
            from_project("extras", "--curriculum").teach(envs, run.args.curriculum, lesson)


def train(args: Args) -> Path:
    """Train, or go on training, and return the run directory. Every rank calls this."""
    with joining(args) as (share, device):
        return train_rank(args, share, device)


def train_rank(args: Args, share: Args, device: torch.device) -> Path:
    """`share` is `args` with this rank's part of the environments and cores."""
    spaces = read_spaces(share)
    agent = Agent(args, spaces, choose_dtype(args, device)).to(device)
    assert args.learning_rate is not None  # `Args` has filled it in from the preset
    optimizer = SharedAdam(agent, args)
    rollout = allocate(share, spaces, device)
    act = maybe_compile(agent.act, args)
    loss_fn = maybe_compile(lambda batch: ppo_loss(agent, batch, args), args)

    state = {"agent": agent, "optimizer": optimizer}
    facts = dict(atari_protocol=args.atari_protocol, precision=str(agent.dtype), ranks=dist.get_world_size())
    with Run(args, spaces, device, state, **facts) as run:
        team = Team(run)
        if not team.start():
            return run.dir
        if team.is_main:
            advise(args, device)
        with team.open_envs(share) as envs:
            while run.global_step < run.total_steps:
                annealing = 1 - run.global_step / run.total_steps if args.anneal_lr else 1
                learning_rate = optimizer.param_groups[0]["lr"] = args.learning_rate * annealing

                # 1. Act. Threads that torch cannot use would spin, and take cores from the simulator.
                torch.set_num_threads(count_threads(share, work=len(optimizer.flat) * share.num_envs))
                collect(act, envs, run, rollout)

                minibatch_size = share.batch_size // args.num_minibatches
                torch.set_num_threads(count_threads(share, work=len(optimizer.flat) * minibatch_size))
                with run.timer("update"):
                    # 2. Estimate returns and advantages
                    batch, explained = estimate(agent, rollout, args)

                    # 3. Learn
                    for _ in range(args.update_epochs):
                        losses = update(loss_fn, optimizer, batch, share) | {"explained_variance": explained}
                        losses = average_metrics(losses)  # so that all ranks stop at the same epoch
                        if args.target_kl is not None and losses["approx_kl"] > args.target_kl:
                            break
                    if args.norm_pixels:  # last, so that the update saw frames exactly as the acting policy did
                        agent.obs_norm.update(batch.obs)
                    metrics = {f"losses/{name}": value.item() for name, value in losses.items()}

                # 4. Log, and save when it is time
                team.log(envs, metrics | {"charts/learning_rate": learning_rate})
        if team.is_main:
            run.finish()
    return run.dir


class Policy(nn.Module):
    """The agent as it is evaluated and exported: the raw arrays of `entries` in, and actions within bounds out."""

    def __init__(self, args: Args, spaces: Spaces, deterministic: bool) -> None:
        super().__init__()
        self.agent, self.spaces, self.deterministic = Agent(args, spaces), spaces, deterministic
        self.entries = spaces.entries

    def forward(self, arrays: dict[str, Tensor]) -> Tensor:
        policy, _ = self.agent(self.spaces.to_frames(arrays["obs"]))
        actions = policy.mode() if self.deterministic else policy.sample(torch.randn_like(policy.log_probs))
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
