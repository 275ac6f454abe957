"""A GPU for machines without one: tensors compute on the CPU, but say that they are on "cuda", and keep its rules.

The mark is on a tensor's storage, so views share it. As on a real GPU, an operation may not mix devices, except that
a scalar or an index may be on the CPU, and NumPy cannot read the GPU's memory.
"""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import optree
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "reshape_as", "expand_as", "backward"}


class DeviceError(RuntimeError):
    pass


def is_on_gpu(x):
    with torch._C.DisableTorchFunction():
        return isinstance(x, Tensor) and getattr(x.untyped_storage(), "on_gpu", False)


def tensors_in(nested):
    leaves = optree.tree_leaves(nested, is_leaf=lambda x: isinstance(x, Tensor))
    return [x for x in leaves if isinstance(x, Tensor)]


def marked(outputs):
    for x in tensors_in(outputs):
        x.untyped_storage().on_gpu = True
    return outputs


def names_gpu(place):
    return is_on_gpu(place) or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))


def move(x, args, kwargs):
    """`Tensor.to`."""
    places = [y for y in (*args, kwargs.pop("device", None)) if isinstance(y, str | torch.device | Tensor)]
    to_gpu = names_gpu(places[0]) if places else is_on_gpu(x)
    args = ["cpu" if isinstance(y, str | torch.device) else y for y in args]
    moved = x.to(*args, **kwargs | {"copy": True} if to_gpu != is_on_gpu(x) else kwargs)
    return marked(moved) if to_gpu else moved


class FakeCuda(TorchFunctionMode):
    learned_on_gpu = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in ("device", "is_cuda", "is_cpu") and args and is_on_gpu(args[0]):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        if name in ("to", "cpu", "cuda"):
            return move(args[0], args[1:] if name == "to" else [name], kwargs)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            raise DeviceError("NumPy cannot read a tensor on the GPU")
        if name == "pin_memory":
            return args[0].clone()
        if name == "backward":
            FakeCuda.learned_on_gpu |= is_on_gpu(args[0])

        inputs = tensors_in([args[:1] if name == "__deepcopy__" else args, kwargs])
        on_gpu = any(map(is_on_gpu, inputs))
        if name in MAY_MIX or func.__name__ == "__set__":
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            inputs = tensors_in(args[2:]) if name == "__setitem__" and isinstance(args[1], Tensor) else []
        elif name == "__setitem__" and not any(map(is_on_gpu, tensors_in(args[1]))):
            return func(*args, **kwargs)  # a copy
        if (device := kwargs.get("device")) is not None:
            on_gpu, inputs, kwargs["device"] = names_gpu(device), [], "cpu"
        if on_gpu and any(not is_on_gpu(x) and x.ndim for x in inputs):
            raise DeviceError(f"{name} got tensors on the GPU and on the CPU")
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "on_gpu", False) != on_gpu:
            raise DeviceError(f"{name} got a generator of another device")
        outputs = func(*args, **kwargs)
        return marked(outputs) if on_gpu else outputs


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = names_gpu(device)
        return generator


@contextlib.contextmanager
def fake_cuda():
    """In this thread, and in those that start meanwhile."""
    run, join_ranks = threading.Thread.run, dist.init_process_group

    def run_with_gpu(thread):
        with FakeCuda():
            run(thread)

    machine = dict(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda _: None,
        get_rng_state=lambda _: None,
        set_rng_state=lambda *_: None,
        is_bf16_supported=lambda **_: False,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**34),
    )
    FakeCuda.learned_on_gpu = False
    with (
        mock.patch.multiple(torch.cuda, **machine),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(threading.Thread, "run", run_with_gpu),
        mock.patch.object(dist, "init_process_group", lambda _, **options: join_ranks("gloo", **options)),
        FakeCuda(),
    ):
        yield FakeCuda
