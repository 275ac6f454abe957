"""--compile: torch.compile, with CUDA graphs on a GPU."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from benchmark.adapters.errors import UsageError


def compiled(function: Callable[..., Any], args: Any, graphs: bool = True) -> Callable[..., Any]:
    """If compiling fails on this machine, that is an error only when --compile asked for it.

    A CUDA graph belongs to the thread that recorded it, so pass `graphs=False` for a function that threads share.
    """
    on_gpu = args.cuda and torch.cuda.is_available()
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda" if on_gpu else "cpu"))
    except Exception as error:
        cause = "torch.compile fails here (" + str(error).strip().partition("\n")[0] + ")"
        if args.compile:
            needed = "Triton and a C compiler" if on_gpu else "a C++ compiler"
            raise UsageError(f"{cause}. Install {needed}, or pass --no-compile.") from error
        warnings.warn(f"{cause}, so this run is not compiled.", stacklevel=2)
        return function
    if not graphs:
        return torch.compile(function)
    fast = torch.compile(function, mode="reduce-overhead" if on_gpu else None, dynamic=False)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the graph may now overwrite its previous outputs
        outputs = fast(*inputs)
        return outputs.clone() if isinstance(outputs, torch.Tensor) else outputs  # a rollout keeps its actions

    return call
