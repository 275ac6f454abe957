"""Lets torch.export follow a script's policy through its NumPy code.

A policy flattens observations and bounds actions in NumPy, which torch.export cannot see. A second copy of that code
here would go wrong for every fork that edits it. So the script's own code runs, on arrays that hold traced tensors, and
torch's implementation of NumPy, the one that torch.compile uses, turns each call into operations on them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._numpy as torch_numpy
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from benchmark.export.resizing import resize_uint8


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Behaves as a NumPy array, and computes with a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(torch_numpy.ndarray(self.tensor), name)
        return functools.partial(call_traced, found) if callable(found) else from_torch_numpy(found)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(TracedArray, self.tensor.unbind())

    def __bool__(self) -> bool:
        return bool(self.tensor)  # the tracer refuses, where an object's default would silently be true

    def __getitem__(self, index: Any) -> Any:
        return call_traced(torch_numpy.ndarray.__getitem__, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        call_traced(torch_numpy.ndarray.__setitem__, self, index, value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("the observations are passed to code that needs their values, such as another library")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            raise TypeError(f"np.{ufunc.__name__}.{method} cannot be traced")
        if "out" in options:
            [options["out"]] = options["out"]
        operands = [np.asarray(x) if isinstance(x, list | tuple) else x for x in inputs]
        return call_traced(torch_version(ufunc.__name__), *operands, **options)


def require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    """torch lacks this. The requirements concern the layout in memory, which a graph does not have."""
    return torch_numpy.asarray(a, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """torch's takes no array as the value."""
    value = torch_numpy.asarray(fill_value, dtype).tensor
    return torch_numpy.ndarray(value.expand(shape).clone())


def torch_version(name: str) -> Callable[..., Any]:
    function = {"require": require, "full": full}.get(name) or getattr(torch_numpy, name, None)
    if function is None:
        raise TypeError(f"np.{name} cannot be traced")
    return function


def to_torch_numpy(value: Any) -> Any:
    if isinstance(value, TracedArray):
        return torch_numpy.ndarray(value.tensor)
    if isinstance(value, np.ndarray | np.generic):
        return torch_numpy.ndarray(torch.tensor(np.array(value)))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return value


def from_torch_numpy(value: Any) -> Any:
    return TracedArray(value.tensor) if isinstance(value, torch_numpy.ndarray) else value


def call_traced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(to_torch_numpy, (args, kwargs))
    return tree_map(from_torch_numpy, function(*args, **kwargs))


def is_traced(arguments: Any) -> bool:
    """Whether they depend on the observations or on the size of the batch."""
    return any(isinstance(leaf, TracedArray | torch.SymInt) for leaf in tree_leaves(arguments))


class TracingNumpy:
    """Stands in for the script's `np`. A call on constants still goes to NumPy."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(np, name)
        if isinstance(original, type | np.ufunc) or not callable(original):
            return original

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_traced((args, kwargs)):
                return original(*args, **kwargs)
            return call_traced(torch_version(name), *args, **kwargs)

        return call


class TracingTorch:
    """Stands in for the script's `torch`, whose functions that read arrays accept no others."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(torch, name)
        if name not in ("from_numpy", "as_tensor", "tensor"):
            return original

        def convert(data: Any, *args: Any, **kwargs: Any) -> Tensor:
            if not isinstance(data, TracedArray):
                return original(data, *args, **kwargs)
            return torch.as_tensor(data.tensor.clone() if name == "tensor" else data.tensor, *args, **kwargs)

        return convert


class Substitutions(torch.overrides.TorchFunctionMode):
    """Leads from tensors back to arrays, and rewrites the operations that ONNX lacks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.numpy:
            return TracedArray(args[0])
        if func is torch.special.log_ndtr:
            return (0.5 + 0.5 * torch.erf(args[0] / math.sqrt(2))).log()
        if func is nn.functional.interpolate and args[0].dtype == torch.uint8:
            size = kwargs["size"]
            if size and kwargs["mode"] == "bilinear" and kwargs["antialias"] and not kwargs["align_corners"]:
                return resize_uint8(args[0], *np.broadcast_to(size, 2).tolist())
        return func(*args, **kwargs)


def traced_len(sized: Any) -> Any:
    """Python's own `len` must return an int, which would fix the size of the batch."""
    return sized.shape[0] if isinstance(sized, TracedArray | Tensor) else len(sized)


@contextlib.contextmanager
def tracing(script: ModuleType) -> Iterator[None]:
    """Within this, the script's functions take and return a TracedArray wherever they would an array."""
    names = {
        "np": TracingNumpy(),
        "torch": TracingTorch(),
        "len": traced_len,
        "check_finite": lambda what, x: x,  # a graph cannot raise an error
        "is_one_obs": lambda obs, spaces: False,  # and it always takes a batch
    }
    with mock.patch.dict(vars(script), names), Substitutions():
        yield
