"""What stands in, during an export, for the operations that ONNX lacks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def filter_weights(old: int, new: int) -> np.ndarray:
    """[old, new]: what each pixel of a line gives to each pixel of the scaled line, in torch's 16-bit fixed point."""
    scale = old / new
    distances = np.arange(old)[:, None] + 0.5 - scale * (np.arange(new) + 0.5)
    weights = np.maximum(0, 1 - np.abs(distances) / max(scale, 1))  # a triangle, widened when shrinking
    weights /= weights.sum(0)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * 2 ** (bits + 1)) >= 2**15), 22)
    return np.floor(0.5 + weights * 2**bits) / 2**bits


def resize_uint8(images: Tensor, height: int, width: int) -> Tensor:
    """Scale [batch, channels, height, width]: along the width, then along the height, rounding after each.

    ONNX's Resize rounds differently from torch's antialiased bilinear scaling, and a policy that standardises each
    pixel can magnify a difference of one grey level.
    """
    pixels = images.double()  # in which these sums are exact
    old_height, old_width = map(int, pixels.shape[-2:])
    if old_width != width:
        pixels = (pixels @ torch.tensor(filter_weights(old_width, width)) + 0.5).int().double()
    if old_height != height:  # onnxruntime 1.16 cannot multiply float64 pixels that were transposed
        pixels = (torch.tensor(filter_weights(old_height, height).T.copy()) @ pixels + 0.5).int().double()
    return pixels.float().clamp(0, 255).to(torch.uint8)


class Substitutions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.interpolate and args[0].dtype == torch.uint8:
            size = kwargs["size"]
            if size and kwargs["mode"] == "bilinear" and kwargs["antialias"] and not kwargs["align_corners"]:
                return resize_uint8(args[0], *np.broadcast_to(size, 2).tolist())
        if func in (torch.concatenate, torch.concat) and args:  # the exporter mixes types only in `cat`
            return torch.cat(*args, **kwargs)
        return func(*args, **kwargs)


def symbolic_len(sized: Any) -> Any:
    """Python's own `len` must return an int, which would fix the size of the batch."""
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)
