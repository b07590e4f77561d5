"""Faster forms of the operations in which a 3D network spends its time on a CPU, for prediction alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from monai_ext.inferers.winograd import WinogradConvolution
from monai_ext.utils.channel_rows import moments, rescale
from monai_ext.utils.voxel_pairs import convolve_pairs, is_faster_in_pairs

_WINOGRAD_CHANNELS = 32  # with fewer, or in a smaller plane, its transforms cost what it saves
_WINOGRAD_PLANE = 16 * 16
_ALIGNMENT = 64  # in bytes
_SPARE_VALUES = 1024


def _new(*shape: int) -> torch.Tensor:
    """In float32, not filled. Unlike one of torch's, its freed memory fits the next tensor of that size."""
    count = math.prod(shape)
    block = np.empty(count + _SPARE_VALUES, np.float32)
    first = -block.ctypes.data % _ALIGNMENT // block.itemsize
    return torch.from_numpy(block[first : first + count]).view(shape)


def _is_channels_last(x: Any) -> bool:
    is_plain = type(x) is torch.Tensor and x.is_cpu and x.is_floating_point()
    return is_plain and x.ndim == 5 and x.movedim(1, -1).is_contiguous()


def _is_float32(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _are_triples(*values: Any) -> bool:
    return all(isinstance(value, tuple) and len(value) == 3 for value in values)


def _conv3d(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> torch.Tensor | None:
    if (
        not _is_float32(x, weight)
        or not _are_triples(stride, padding, dilation)
        or not torch.backends.mkldnn.is_available()
    ):
        return None
    if bias is None and is_faster_in_pairs(x, weight, stride, padding, dilation, groups):
        return convolve_pairs(x, weight)
    is_plain = stride == dilation == (1, 1, 1) and groups == 1 and weight.shape[1] == x.shape[1]
    keeps_shape = weight.shape[2:] == (3, 3, 2 * padding[-1] + 1) and padding[:2] == (1, 1)
    is_large = min(weight.shape[:2]) >= _WINOGRAD_CHANNELS and x.shape[3] * x.shape[4] >= _WINOGRAD_PLANE
    if not (is_plain and keeps_shape and is_large):
        # For a small batch of one, torch would pass oneDNN over, and take up to seven times as long.
        return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
    convolve = WinogradConvolution(weight, bias, x.shape[2:])
    result = _new(len(x), *x.shape[2:], len(weight))
    for volume, own_result in zip(x.movedim(1, -1), result, strict=True):
        convolve(volume, own_result)
    return result.movedim(-1, 1)


def _conv_transpose3d(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> torch.Tensor | None:
    """Where the kernel is as large as the stride, each voxel gives a block of its own, by one product of matrices."""
    is_plain = padding == extra == (0, 0, 0) and dilation == (1, 1, 1) and groups == 1
    if not (is_plain and weight.shape[2:] == stride and len(weight) == x.shape[1] and _is_float32(x, weight)):
        return None
    volumes = x.movedim(1, -1)
    count, depth, height, width = volumes.shape[:4]
    blocks = _new(count, depth, stride[0], height, stride[1], width, stride[2] * weight.shape[1])
    biases = None if bias is None else bias.repeat(stride[2])
    for plane, row in itertools.product(range(stride[0]), range(stride[1])):
        blocks[:, :, plane, :, row] = F.linear(volumes, weight[:, :, plane, row].permute(2, 1, 0).flatten(0, 1), biases)
    return blocks.view(count, depth * stride[0], height * stride[1], width * stride[2], -1).movedim(-1, 1)


def _instance_norm(
    x: torch.Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, *, eps: float, **_: Any
) -> torch.Tensor | None:
    """In place. Torch's own would copy its input out of the layout, and leave the next convolution to copy it back."""
    if running_mean is not None or x.dtype == torch.float64:
        return None
    channels = x.shape[1]
    weight = torch.ones(channels) if weight is None else weight.float()
    bias = torch.zeros(channels) if bias is None else bias.float()
    for rows in x.movedim(1, -1).flatten(1, 2).flatten(2):
        mean, variance = moments(rows, channels)
        rescale(rows, mean, weight * (variance + eps).rsqrt(), bias, out=rows)
    return x


class CpuKernels(TorchFunctionMode):
    """Inside it, and without gradients, any network runs faster on volumes that have their channels last in memory.

    The results are torch's, to rounding. The network itself is not changed.

    Args:
        is_known: the network takes tensors in any layout, and never uses the input of an instance norm again. Any
            other network gets only the faster convolution, which keeps the layout.
    """

    def __init__(self, is_known: bool = False) -> None:
        super().__init__()
        self.is_known = is_known

    def _faster(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The result of a call as torch's layers make it, if there is a faster way to it."""
        if func is F.conv3d and len(args) == 7 and _is_channels_last(args[0]):
            return _conv3d(*args)
        if self.is_known and func is F.conv_transpose3d and len(args) == 8 and _is_channels_last(args[0]):
            return _conv_transpose3d(*args)
        if self.is_known and func is F.instance_norm and _is_channels_last(args[0]):
            return _instance_norm(*args, **kwargs)
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_left_to_torch = torch.compiler.is_compiling() or torch.is_grad_enabled()
        result = None if is_left_to_torch else self._faster(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if result is None else result
