"""Mixed precision on a CPU, kept from the convolutions that oneDNN gets wrong or is slow at."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from monai_ext.utils.channel_rows import VOXELS_IN_A_ROW
from monai_ext.utils.voxel_pairs import SHORTEST_SIDE, convolve_pairs, is_faster_in_pairs

_PLAIN = (F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose2d, F.conv_transpose3d)


@torch.compiler.assume_constant_result
def has_bfloat16() -> bool:
    """Whether this processor computes in bfloat16. On any other it is emulated, and slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _with_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Many voxels share a row, so that the gradient of a few channels is a sum of long vectors."""
    voxels = x.movedim(1, -1)
    count = math.gcd(x.numel() // len(bias), VOXELS_IN_A_ROW)
    rows = voxels.reshape(-1, count * len(bias)) + bias.repeat(count).to(x.dtype)
    return rows.view(voxels.shape).movedim(-1, 1)


def _tuned(func: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *others: Any) -> Any:
    """A convolution as torch's layers call it, in the form that trains fastest."""
    if func in _TRANSPOSED and bias is not None:
        # oneDNN's gradient of this bias takes eight times as long as those of the input and the weight.
        return _with_bias(func(x, weight, None, *others), bias)
    if func in _PLAIN and bias is None and is_faster_in_pairs(x, weight, *others):
        return convolve_pairs(x.bfloat16(), weight.bfloat16())
    return func(x, weight, bias, *others)


class _Convolutions(TorchFunctionMode):
    def __init__(self, is_tuned: bool) -> None:
        super().__init__()
        self.is_tuned = is_tuned

    def _convolve(self, func: Any, input: Any, weight: Any, bias: Any = None, *others: Any, **options: Any) -> Any:
        axes = weight.ndim - 2
        if min(input.shape[-axes:]) < SHORTEST_SIDE and input.dtype != torch.float64:
            with torch.autocast("cpu", enabled=False):
                return func(input.float(), weight.float(), None if bias is None else bias.float(), *others, **options)
        if self.is_tuned and not options and type(input) is torch.Tensor and not torch.compiler.is_compiling():
            return _tuned(func, input, weight, bias, *others)
        return func(input, weight, bias, *others, **options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PLAIN + _TRANSPOSED and torch.is_autocast_enabled("cpu"):
            return self._convolve(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def cpu_bfloat16(is_tuned: bool = False, **options: Any) -> Iterator[None]:
    """`torch.autocast` with these `options`, but images with a very short side are convolved in float32.

    Args:
        is_tuned: also take the faster forms of narrow convolutions. It is for batches in a network of torch's layers
            that computes nothing again in its backward pass.
    """
    with torch.autocast("cpu", **{**options, "dtype": torch.bfloat16}), _Convolutions(is_tuned):
        yield
