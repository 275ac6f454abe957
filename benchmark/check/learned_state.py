"""Finding what a script learns and then loses on a resume.

A probe environment records the script's networks and optimisers from inside the training process: at the first step,
at the interruption, and at the first step after the resume. Whatever moved between the first two and is not back at
the third was not restored. A copy that the script makes from a restored network is back, and so is not accused.
"""

import collections
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MAX_DEPTH = 3  # of attributes and entries, below a variable
MAX_ENTRIES = 100  # a longer list or dict holds data, not networks
MIN_WEIGHTS = 100  # fewer numbers could return near their start by chance
LOST_SHARE = 0.5  # of the distance that the weights moved in training


def script_variables() -> Iterator[tuple[str, Any]]:
    """Those of the script's running functions, from the outermost in. The caller may be in another thread."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    for frame, _ in reversed(list(stack)):
        if frame.f_globals.get("__name__") == "__main__":
            yield from list(frame.f_locals.items())


def parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict) and len(value) <= MAX_ENTRIES:
        return [(f"{name}[{key!r}]", part) for key, part in list(value.items())]
    if isinstance(value, list | tuple) and len(value) <= MAX_ENTRIES:
        return [(f"{name}[{index}]", part) for index, part in enumerate(value)]
    if type(value).__module__ == "__main__":
        return [(f"{name}.{key}", part) for key, part in list(getattr(value, "__dict__", {}).items())]
    return []


def summarise(value: Any) -> Tensor | None:
    """A network's weights as a vector, or whether an optimiser has any state. None for anything else."""
    if isinstance(value, torch.optim.Optimizer):
        return torch.tensor([float(any(list(value.state.values())))])
    if isinstance(value, nn.Module):
        tensors: list[Tensor] = [*value.parameters()] or [*value.buffers()]
    elif isinstance(value, Tensor) and value.is_leaf and value.requires_grad:
        tensors = [value]
    else:
        return None
    return torch.cat([torch.zeros(0), *(tensor.detach().float().cpu().flatten() for tensor in tensors)])


def record(path: Path) -> None:
    """Save each network and optimiser that the script can reach, under its shortest name."""
    found: dict[str, Tensor] = {}
    seen: dict[int, Any] = {}
    queue = collections.deque((name, value, 0) for name, value in script_variables())
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # kept, so that its id is not used again
        if (summary := summarise(value)) is not None:
            found.setdefault(name, summary)
        elif depth < MAX_DEPTH:
            queue.extend((label, part, depth + 1) for label, part in parts(name, value))
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    torch.save(found, partial)
    partial.replace(path)


def is_lost(start: Tensor, stop: Tensor, resumed: Tensor) -> bool:
    if not start.shape == stop.shape == resumed.shape or torch.equal(start, stop):
        return False
    if len(start) < MIN_WEIGHTS:
        return torch.equal(resumed, start)
    return bool(torch.dist(resumed, stop) > LOST_SHARE * torch.dist(start, stop))


def forgotten(folder: Path) -> list[str]:
    """The names of what was lost, from the three records in the folder."""
    paths = [folder / f"{moment}.pt" for moment in ("start", "stop", "resumed")]
    if not all(path.exists() for path in paths):
        return []
    start, stop, resumed = (torch.load(path, weights_only=True) for path in paths)
    names = [name for name in start if name in stop and name in resumed]
    return [name for name in names if is_lost(start[name], stop[name], resumed[name])]
