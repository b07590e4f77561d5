"""Batch normalization of a few channels that lie last in memory, where torch's CPU kernel is several times too slow.

Its threads keep their sums in one cache line, and each pass handles one vector. Here many voxels share a row.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_FEW_CHANNELS = 16
_VOXELS_IN_A_ROW = 32


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).reshape(-1, _VOXELS_IN_A_ROW * x.shape[1])


def _as_image(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return rows.view(like.movedim(1, -1).shape).movedim(-1, 1)


def _sums(one: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By channel, of `one` and of its product with `other`. Torch's own kernel makes both in one pass."""
    zeros = one.new_zeros(one.shape[1])
    ones = one.new_ones(one.shape[1])
    arguments = ones, None, None, zeros, ones, True, 0.0, [False, True, True]
    _, products, plain = torch.ops.aten.native_batch_norm_backward(one, other, *arguments)
    return plain.view(_VOXELS_IN_A_ROW, -1).sum(0), products.view(_VOXELS_IN_A_ROW, -1).sum(0)


def _tiled(values: torch.Tensor) -> torch.Tensor:
    return values.repeat(_VOXELS_IN_A_ROW)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> Any:
        rows = _rows(x)
        count = x.numel() // x.shape[1]
        mean = rows.sum(0).view(_VOXELS_IN_A_ROW, -1).sum(0) / count
        centered = rows - _tiled(mean)
        variance = _sums(centered, centered)[1] / count
        inverse = (variance + eps).rsqrt()
        ctx.save_for_backward(centered, weight, inverse)
        ctx.mark_non_differentiable(mean, variance)
        result = torch.empty_like(x)
        torch.addcmul(_tiled(bias), centered, _tiled(weight * inverse), out=_rows(result))
        return result, mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        (centered, weight, inverse) = ctx.saved_tensors
        rows = _rows(gradient)
        (total, products) = _sums(rows, centered)
        count = gradient.numel() // len(weight)
        scale = weight * inverse
        result = torch.addcmul(_tiled(-scale * total / count), rows, _tiled(scale))
        result.addcmul_(centered, _tiled(-scale * inverse**2 * products / count))
        return _as_image(result, gradient), products * inverse, total, None


class NarrowBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Torch's batch normalization for any number of axes, with the same results and the same state."""

    is_plain_batch_norm = True  # so that it may be synchronized over the ranks

    def _check_input_dim(self, x: torch.Tensor) -> None:
        pass

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            state = self.running_mean, self.running_var, self.weight, self.bias
            return nn.functional.batch_norm(x, *state, self.training, self.momentum, self.eps)  # type: ignore[arg-type]
        count = x.numel() // x.shape[1]
        is_slow = self.training and x.is_cpu and x.dtype == torch.float32 and x.shape[1] < _FEW_CHANNELS
        if not is_slow or count % _VOXELS_IN_A_ROW or not x.movedim(1, -1).is_contiguous() or self.momentum is None:
            return super().forward(x)
        result, mean, variance = _Normalize.apply(x, self.weight, self.bias, self.eps)
        buffers: Any = self.running_mean, self.running_var, self.num_batches_tracked
        buffers[0].lerp_(mean, self.momentum)
        buffers[1].lerp_(variance * count / (count - 1), self.momentum)
        buffers[2].add_(1)
        return result
