"""Batch normalization of a few channels that lie last in memory, where torch's CPU kernel is several times too slow.

Its threads keep their sums in one cache line, and each pass handles one vector. Here many voxels share a row.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from monai_ext.utils.channel_rows import VOXELS_IN_A_ROW, moments, rescale, sums, tiled

_FEW_CHANNELS = 16


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).reshape(-1, VOXELS_IN_A_ROW * x.shape[1])


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> Any:
        rows = _rows(x)
        mean, variance = moments(rows, len(weight))
        inverse = (variance + eps).rsqrt()
        ctx.save_for_backward(rows, weight, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        result = torch.empty_like(x)
        rescale(rows, mean, weight * inverse, bias, out=_rows(result))
        return result, mean, variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        inputs, weight, mean, inverse = ctx.saved_tensors
        rows = _rows(gradient)
        total, products = sums(rows, inputs, mean)
        count = gradient.numel() // len(weight)
        scale = (weight * inverse).to(rows.dtype)
        result = torch.empty_like(inputs)
        rescale(inputs, mean, -scale * inverse**2 * products / count, -scale * total / count, out=result)
        result.addcmul_(rows, tiled(scale, rows))
        return result.view(gradient.movedim(1, -1).shape).movedim(-1, 1), products * inverse, total, None


class NarrowBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Torch's batch normalization for any number of axes, with the same results and state, but no second gradient."""

    is_plain_batch_norm = True  # so that it may be synchronized over the ranks

    def _check_input_dim(self, x: torch.Tensor) -> None:
        pass

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            state = self.running_mean, self.running_var, self.weight, self.bias
            return nn.functional.batch_norm(x, *state, self.training, self.momentum, self.eps)  # type: ignore[arg-type]
        count = x.numel() // x.shape[1]
        is_usual = x.dtype in (torch.float32, torch.bfloat16) and self.affine and self.weight.dtype == torch.float32
        is_slow = self.training and x.is_cpu and is_usual and x.shape[1] < _FEW_CHANNELS
        if not is_slow or count % VOXELS_IN_A_ROW or not x.movedim(1, -1).is_contiguous() or self.momentum is None:
            return super().forward(x)
        result, mean, variance = _Normalize.apply(x, self.weight, self.bias, self.eps)
        buffers: Any = self.running_mean, self.running_var, self.num_batches_tracked
        buffers[0].lerp_(mean, self.momentum)
        buffers[1].lerp_(variance * count / (count - 1), self.momentum)
        buffers[2].add_(1)
        return result
