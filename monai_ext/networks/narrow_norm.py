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


def _tiled(values: torch.Tensor) -> torch.Tensor:
    return values.repeat(_VOXELS_IN_A_ROW)


def _sums(one: torch.Tensor, other: torch.Tensor, origin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By channel, of `one` and of `one * (other - origin)`. Torch's kernel makes both in one pass, in float32."""
    ones = origin.new_ones(one.shape[1])
    arguments = ones, None, None, _tiled(origin), ones, True, 0.0, [False, True, True]
    _, products, plain = torch.ops.aten.native_batch_norm_backward(one, other, *arguments)
    return plain.view(_VOXELS_IN_A_ROW, -1).sum(0), products.view(_VOXELS_IN_A_ROW, -1).sum(0)


def _mapped(rows: torch.Tensor, origin: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """`(rows - origin) * scale + shift`, in one pass and in the type of the rows."""
    ones = origin.new_ones(rows.shape[1])
    return torch.native_batch_norm(rows, _tiled(scale), _tiled(shift), _tiled(origin), ones, False, 0.0, 0.0)[0]


def _moments(rows: torch.Tensor, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance by channel."""
    running = torch.zeros(2, rows.shape[1])  # with these, the sums are in float32
    means, variances = (part.view(-1, channels) for part in torch.batch_norm_update_stats(rows, *running, 0.0))
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> Any:
        rows = _rows(x)
        mean, variance = _moments(rows, len(weight))
        inverse = (variance + eps).rsqrt()
        ctx.save_for_backward(rows, weight, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        result = _mapped(rows, mean, weight * inverse, bias)
        return _as_image(result, x).detach(), mean, variance  # a view could not be activated in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        inputs, weight, mean, inverse = ctx.saved_tensors
        rows = _rows(gradient)
        total, products = _sums(rows, inputs, mean)
        count = gradient.numel() // len(weight)
        scale = (weight * inverse).to(rows.dtype)
        result = _mapped(inputs, mean, -scale * inverse**2 * products / count, -scale * total / count)
        result.addcmul_(rows, _tiled(scale))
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
        is_usual = x.dtype in (torch.float32, torch.bfloat16) and self.weight.dtype == torch.float32
        is_slow = self.training and x.is_cpu and is_usual and x.shape[1] < _FEW_CHANNELS
        if not is_slow or count % _VOXELS_IN_A_ROW or not x.movedim(1, -1).is_contiguous() or self.momentum is None:
            return super().forward(x)
        result, mean, variance = _Normalize.apply(x, self.weight, self.bias, self.eps)
        buffers: Any = self.running_mean, self.running_var, self.num_batches_tracked
        buffers[0].lerp_(mean, self.momentum)
        buffers[1].lerp_(variance * count / (count - 1), self.momentum)
        buffers[2].add_(1)
        return result
