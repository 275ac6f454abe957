"""torch's antialiased bilinear scaling of uint8 images, in operations that ONNX has.

ONNX's Resize rounds differently, and a policy that standardises each pixel can magnify a difference of one grey level.
"""

import numpy as np
import torch
from torch import Tensor


def filter_weights(old: int, new: int) -> np.ndarray:
    """[old, new]: what each pixel of a line gives to each pixel of the scaled line, in torch's 16-bit fixed point."""
    scale = old / new
    distances = np.arange(old)[:, None] + 0.5 - scale * (np.arange(new) + 0.5)
    weights = np.maximum(0, 1 - np.abs(distances) / max(scale, 1))  # a triangle, widened when shrinking
    weights /= weights.sum(0)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * 2 ** (bits + 1)) >= 2**15), 22)
    return np.floor(0.5 + weights * 2**bits) / 2**bits


def resize_uint8(images: Tensor, height: int, width: int) -> Tensor:
    """Scale [batch, channels, height, width]: along the width, then along the height, rounding after each."""
    pixels = images.double()  # in which these sums are exact
    for size in (width, height):
        if pixels.shape[-1] != size:
            weights = torch.tensor(filter_weights(int(pixels.shape[-1]), size))
            pixels = (pixels @ weights + 0.5).floor()
        pixels = pixels.transpose(-1, -2)
    return pixels.clamp(0, 255).to(torch.uint8)
