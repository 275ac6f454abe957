"""The work that a peer of benchmark.speed must do to match a script, and the log that it keeps."""

import functools
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmark.common.run_directories import read_config
from benchmark.common.scripts import load_script
from benchmark.common.traits import read_traits


class Workload:
    """`steps` of training with the settings of the run in `run_dir`, logged to a metrics.jsonl in `out_dir`."""

    def __init__(self, run_dir: Path, steps: int, out_dir: Path) -> None:
        config = read_config(run_dir)
        self.script = run_dir / "script.py"
        self.steps = steps
        self.out_dir = out_dir
        self.args = SimpleNamespace(**config["args"])
        self.traits = read_traits(self.script)
        self.threads = config["threads"]
        self.atari_protocol = config.get("atari_protocol") or {}
        self.seconds = {"simulator": 0.0, "rollout": 0.0, "update": 0.0}
        self.started_at = time.perf_counter()

    @property
    def num_steps(self) -> int:
        """Steps of each environment between two rows of the log, as in the script."""
        if self.traits.off_policy and hasattr(self.args, "batch_size"):  # ACER has unrolls instead
            return math.ceil(self.args.batch_size / self.args.num_envs)
        if hasattr(self.args, "min_batch_size"):  # GA3C's batches do not depend on its unrolls
            return math.ceil(self.args.min_batch_size / self.args.num_envs)
        return self.args.num_steps

    @property
    def batch_size(self) -> int:
        return self.args.num_envs * self.num_steps

    @property
    def device(self) -> str:
        import torch  # not at the top, since bare envpool runs without it

        return "cuda:0" if self.args.cuda and torch.cuda.is_available() else "cpu"

    def time_calls(self, owner: Any, method: str, part: str, then: Callable[[], None] = lambda: None) -> None:
        """From now on, add the time of each call of `owner.method` to that part's."""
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
        times = {f"time/{part}": self.seconds[part] for part in ("simulator", "update")}
        self.write_row(step, times | {"time/inference": max(0, self.seconds["rollout"] - self.seconds["simulator"])})

    def write_row(self, step: int, metrics: dict[str, float]) -> None:
        row = {"global_step": step, "wall_time": time.perf_counter() - self.started_at, **metrics}
        with (self.out_dir / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(row) + "\n")

    def make_pool(self, **changes: int) -> Any:
        import envpool

        task = self.atari_protocol or {"task_id": self.args.env_id, **self.args.env_kwargs}
        settings = {"num_envs": self.args.num_envs, "num_threads": self.threads, **changes}
        return envpool.make_gymnasium(**settings, **task)

    @functools.cached_property
    def module(self) -> Any:
        return load_script(self.script)

    @functools.cached_property
    def spaces(self) -> Any:
        return self.module.read_spaces(self.module.Args(**vars(self.args)))

    @functools.cached_property
    def agent(self) -> Any:
        """The script's own networks, newly initialised."""
        return self.module.Agent(self.module.Args(**vars(self.args)), self.spaces)

    def hidden_layers(self) -> tuple[Any, Any]:
        """The actor and the critic, without their output layers."""
        return self.agent.actor[:-1], self.agent.critic[:-1]

    def head_widths(self) -> tuple[int, int]:
        """How many inputs the actor's output layer has, and the critic's."""
        return self.agent.actor[-1].in_features, self.agent.critic[-1].in_features
