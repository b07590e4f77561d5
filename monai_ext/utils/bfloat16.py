"""Mixed precision on a CPU, kept from the convolutions that oneDNN gets wrong or is slow at."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from monai_ext.utils.voxel_pairs import SHORTEST_SIDE, convolve_pairs, is_faster_in_pairs

_VOXELS_IN_A_ROW = 32
_PLAIN = (F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose2d, F.conv_transpose3d)


def has_bfloat16() -> bool:
    """Whether this processor computes in bfloat16. On any other it is emulated, and slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _with_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Many voxels share a row, so that the gradient of a few channels is a sum of long vectors."""
    voxels = x.movedim(1, -1)
    count = math.gcd(x.numel() // len(bias), _VOXELS_IN_A_ROW)
    rows = voxels.reshape(-1, count * len(bias)) + bias.repeat(count).to(x.dtype)
    return rows.view(voxels.shape).movedim(-1, 1)


def _convolve(func: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *others: Any) -> Any:
    if min(x.shape[2 - weight.ndim :]) < SHORTEST_SIDE:
        with torch.autocast("cpu", enabled=False):
            return func(x.to(weight.dtype), weight, bias, *others)
    is_usual = type(x) is torch.Tensor and x.ndim == weight.ndim and weight.dtype == torch.float32
    if is_usual and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        if func in _TRANSPOSED and bias is not None:
            # oneDNN's gradient of this bias takes eight times as long as those of the input and the weight.
            return _with_bias(func(x, weight, None, *others), bias)
        if func in _PLAIN and bias is None and len(others) == 4 and is_faster_in_pairs(x, weight, *others):
            return convolve_pairs(x.bfloat16(), weight.bfloat16())
    return func(x, weight, bias, *others)


class _Convolutions(TorchFunctionMode):
    """Takes over those that torch's layers call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PLAIN + _TRANSPOSED and len(args) >= 3 and not kwargs and torch.is_autocast_enabled("cpu"):
            return _convolve(func, *args)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def cpu_bfloat16(**options: Any) -> Iterator[None]:
    """`torch.autocast` with these `options`, but images with a very short side are convolved in float32."""
    with torch.autocast("cpu", **{**options, "dtype": torch.bfloat16}), _Convolutions():
        yield
