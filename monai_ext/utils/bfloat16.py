"""Mixed precision on a CPU, kept from the convolutions that oneDNN gets wrong or is slow at."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_LEAST_DEPTH = 4  # with one or two planes, oneDNN reads memory that it has not written
_VOXELS_IN_A_ROW = 32


def has_bfloat16() -> bool:
    """Whether this processor computes in bfloat16. On any other it is emulated, and slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _with_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Many voxels share a row, so that the gradient of a few channels is a sum of long vectors."""
    voxels = x.movedim(1, -1)
    count = math.gcd(x.numel() // len(bias), _VOXELS_IN_A_ROW)
    rows = voxels.reshape(-1, count * len(bias)) + bias.repeat(count).to(x.dtype)
    return rows.view(voxels.shape).movedim(-1, 1)


class _Repairs(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_transposed = func in (F.conv_transpose2d, F.conv_transpose3d)
        if not (is_transposed or func is F.conv3d) or len(args) < 3:
            return func(*args, **kwargs)
        x, weight, bias, *others = args
        if weight.ndim == 5 and x.shape[-3] < _LEAST_DEPTH:
            with torch.autocast("cpu", enabled=False):
                return func(x.to(weight.dtype), weight, bias, *others, **kwargs)
        if is_transposed and bias is not None and x.ndim == weight.ndim and torch.is_grad_enabled():
            # oneDNN's gradient of this bias takes eight times as long as those of the input and the weight.
            return _with_bias(func(x, weight, None, *others, **kwargs), bias)
        return func(*args, **kwargs)


@contextlib.contextmanager
def cpu_bfloat16(**options: Any) -> Iterator[None]:
    """`torch.autocast` with these `options`, but thin volumes are convolved in float32."""
    with torch.autocast("cpu", **{**options, "dtype": torch.bfloat16}), _Repairs():
        yield
