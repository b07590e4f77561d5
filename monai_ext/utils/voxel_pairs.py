"""Convolutions with few outputs, on a CPU whose vectors hold twice as many: two neighboring voxels share a vector."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

# With a side of 1 or 2, oneDNN gives garbage or crashes: in pairs, and in bfloat16 for other convolutions too.
SHORTEST_SIDE = 4
_MOST_OUTPUTS = 8  # half of an AVX-512 vector


def is_faster_in_pairs(
    x: torch.Tensor, weight: torch.Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """Whether `convolve_pairs` can stand in for the convolution with these arguments, and gains by it."""
    ones = (1,) * (weight.ndim - 2)
    is_plain = stride == dilation == ones and groups == 1 and x.ndim == weight.ndim and x.shape[1] == weight.shape[1]
    keeps_shape = weight.shape[-1] == 3 and padding == tuple((side - 1) / 2 for side in weight.shape[2:])
    can_pair = (
        x.is_cpu and x.shape[-1] % 2 == 0 and min(x.shape[2:]) >= SHORTEST_SIDE and x.movedim(1, -1).is_contiguous()
    )
    return is_plain and keeps_shape and can_pair and len(weight) <= _MOST_OUTPUTS and _has_wide_vectors()


def _has_wide_vectors() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _geometry(weight: torch.Tensor) -> tuple[list[int], list[int], list[int]]:
    """The padding, stride and dilation of the convolution that gives pairs."""
    ones = [1] * (weight.ndim - 2)
    return [side // 2 for side in weight.shape[2:]], [*ones[1:], 2], ones


def _widened(weight: torch.Tensor) -> torch.Tensor:
    """The kernels of both voxels of a pair, over the four voxels that they read."""
    return torch.cat([F.pad(weight, (0, 1)), F.pad(weight, (1, 0))])


def _regrouped(x: torch.Tensor, channels: int) -> torch.Tensor:
    """The same values in memory, with the last axis cut into that many `channels`."""
    return x.movedim(1, -1).reshape(len(x), *x.shape[2:-1], -1, channels).movedim(-1, 1)


def _convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    pairs = torch.mkldnn_convolution(x, _widened(weight), None, *_geometry(weight), 1)
    return _regrouped(pairs, len(weight))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        x, weight = ctx.saved_tensors
        padding, stride, dilation = _geometry(weight)
        pairs = _regrouped(gradient, 2 * len(weight))
        arguments = None, stride, padding, dilation, False, [0] * len(stride), 1, [False, True, False]
        first, second = torch.ops.aten.convolution_backward(pairs, x, _widened(weight), *arguments)[1].chunk(2)
        of_weight = first[..., :-1] + second[..., 1:]
        if not ctx.needs_input_grad[0]:
            return None, of_weight
        mirrored = weight.flip(list(range(2, weight.ndim))).transpose(0, 1)
        return _convolve(gradient, mirrored), of_weight


def convolve_pairs(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The convolution, without a bias, that keeps the shape."""
    return _Convolve.apply(x, weight)
