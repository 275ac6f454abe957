"""--keep-every: the policies in a run's checkpoints/ folder. None that is there is ever destroyed."""

import itertools
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch


def learned(run: Any) -> dict[str, Any]:
    """The part of a run's state that is of use outside it: networks and normalisers."""
    kinds = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
    state = {name: x for name, x in run.state.items() if not isinstance(x, kinds)}
    return {name: x for name, x in state.items() if not getattr(x, "training_only", False)}


def write_policy(run: Any, script: Any, path: Path, **notes: Any) -> None:
    policy = {name: item.state_dict() for name, item in learned(run).items()}
    progress = {"global_step": run.global_step, "wall_time": time.perf_counter() - run.started_at}
    path.parent.mkdir(exist_ok=True)
    with script.replacing(path) as file:
        torch.save(policy | {"progress": progress, "spaces": asdict(run.spaces)} | notes, file)


def set_aside(path: Path) -> None:
    """Rename the policy of steps that a restart is taking again. It still loads, but no tool ranks it."""
    names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
    if path.exists():
        path.rename(next(name for name in names if not name.exists()))


class Period:
    """Tells, once for each batch, whether it reached a multiple of `steps` or ended the run."""

    def __init__(self, run: Any, steps: int) -> None:
        self.run, self.steps, self.before = run, steps, 0
        run.listeners["start"].append(self.is_over)  # to count from the step of a resume

    def is_over(self) -> bool:
        due, self.before = (self.before // self.steps + 1) * self.steps, self.run.global_step
        return self.run.global_step >= min(due, self.run.total_steps)


def attach(run: Any, script: Any) -> None:
    folder, period = run.path / "checkpoints", Period(run, run.args.keep_every)
    left_behind: dict[Path, int] = {}  # by a start that got further than the checkpoint

    def look_around() -> None:
        steps = {path: int(path.stem) for path in folder.glob("*.pt") if path.stem.isdecimal()}
        left_behind.update({path: step for path, step in steps.items() if step > run.global_step})

    def keep(_row: dict[str, Any]) -> None:  # before the batch's snapshot, so that no resumed run misses it
        if period.is_over():
            for path in [path for path, step in left_behind.items() if step <= run.global_step]:
                set_aside(path)
                del left_behind[path]
            write_policy(run, script, folder / f"{run.global_step}.pt")

    run.listeners["start"].append(look_around)
    run.listeners["batch"].append(keep)
