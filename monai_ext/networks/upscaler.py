"""Networks that learn what interpolation misses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.networks.layers import Conv
from torch import nn

from monai_ext.utils import settings
from monai_ext.utils.interpolation import interpolate_linear


def enlarge(images: torch.Tensor, scale: list[int]) -> torch.Tensor:
    """Bicubic enlargement of 2D images, or trilinear of volumes, by whole factors."""
    if max(scale) == 1:
        return images
    size = [images.shape[2 + axis] * scale[axis] for axis in range(len(scale))]
    return F.interpolate(images, size, mode="bicubic") if len(scale) == 2 else interpolate_linear(images, size)


def with_edges(images: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    """Repeat both ends of an axis `count` times."""
    length = images.shape[axis]
    return images.index_select(axis, torch.arange(-count, length + count, device=images.device).clamp(0, length - 1))


def local_mean(images: torch.Tensor, side: int) -> torch.Tensor:
    """The mean over a box of an odd `side` around each pixel of a batch, with the edges repeated."""
    for axis in range(2, images.dim()):
        length = images.shape[axis]
        padded = with_edges(images, axis, side // 2)
        images = padded.narrow(axis, 0, length).clone()
        for offset in range(1, side):
            images += padded.narrow(axis, offset, length)
    return images / side ** (images.dim() - 2)


def _factors(name: str, value: int | Sequence[int], spatial_dims: int) -> list[int]:
    axes = settings.choice("spatial_dims", spatial_dims, (2, 3))
    return settings.each_axis(settings.integer, name, value, axes)


class _Block(nn.Module):
    def __init__(self, spatial_dims: int, features: int) -> None:
        super().__init__()
        self.first, self.second = (Conv["conv", spatial_dims](features, features, 3, padding=1) for _ in range(2))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.second(F.relu(self.first(features)))


class DetailDecoder(nn.Module):
    """Residual blocks, then a sub-pixel convolution that enlarges by `factors`. It starts out giving zeros."""

    def __init__(self, features: int, blocks: int, out_channels: int, factors: list[int]) -> None:
        super().__init__()
        self.factors = factors
        self.out_channels = out_channels
        count = settings.integer("blocks", blocks, 0)
        self.blocks = nn.Sequential(*(_Block(len(factors), features) for _ in range(count)))
        self.last = Conv["conv", len(factors)](features, out_channels * math.prod(factors), 3, padding=1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        parts = self.last(self.blocks(features))
        axes = len(self.factors)
        sides = list(parts.shape[2:])
        order = [0, 1]
        shape = [parts.shape[0], self.out_channels]
        parts = parts.reshape(shape + self.factors + sides)
        for axis in range(axes):
            order += [2 + axes + axis, 2 + axis]
            shape.append(sides[axis] * self.factors[axis])
        return parts.permute(order).reshape(shape)


class ResidualUpscaler(nn.Module):
    """A small network for 2D and 3D that adds learned detail to its interpolated input, which is in about 0..1.

    It has no normalization layers, so a pixel's result depends only on the input within `reach` of it.

    Args:
        spatial_dims: 2 or 3.
        in_channels: also the number of output channels.
        scale: a whole factor, or one per axis; 1 keeps the size.
        features: the width of the layers.
        blocks: residual blocks of two convolutions.
        stride: the blocks work on a grid that is this much coarser than the input, where they cost less and see more.

    Attributes:
        reach: in input pixels.
        multiple: shifting the input by a multiple of this shifts the output alike.

    Example:
        >>> ResidualUpscaler(2, 3, scale=4)(torch.rand(1, 3, 8, 6)).shape
        torch.Size([1, 3, 32, 24])
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        scale: int | Sequence[int] = 1,
        features: int = 48,
        blocks: int = 4,
        stride: int | Sequence[int] = 1,
    ) -> None:
        super().__init__()
        self.scale = _factors("scale", scale, spatial_dims)
        strides = _factors("stride", stride, spatial_dims)
        kernel = [2 * step + 1 for step in strides]
        features = settings.integer("features", features)
        self.first = Conv["conv", spatial_dims](2 * in_channels, features, kernel, strides, padding=strides)
        factors = [step * factor for step, factor in zip(strides, self.scale, strict=True)]
        self.decoder = DetailDecoder(features, blocks, in_channels, factors)
        self.reach = max(strides) * (2 * blocks + 3) + 1
        self.multiple = math.lcm(*strides)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Fine structure is faint beside the brightness. Given apart and magnified, it is learned several times sooner.
        features = self.first(torch.cat([images - 0.5, 16 * (images - local_mean(images, 3))], 1))
        enlarged = enlarge(images, self.scale)
        detail = self.decoder(features) / 8
        for axis in range(2, images.dim()):
            detail = detail.narrow(axis, 0, enlarged.shape[axis])
        return enlarged + detail


class AfterInterpolation(nn.Module):
    """Makes an upscaler of a network that keeps the size: it sees the interpolated input, and its output is added.

    Args:
        network: from (batch, channels, spatial axes) to the same shape, such as MONAI's `UNet`.
        spatial_dims: 2 or 3.
        scale: a whole factor, or one per axis; 1 keeps the size.
    """

    def __init__(self, network: nn.Module, spatial_dims: int, scale: int | Sequence[int] = 1) -> None:
        super().__init__()
        self.network = network
        self.scale = _factors("scale", scale, spatial_dims)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        enlarged = enlarge(images, self.scale)
        return enlarged + self.network(enlarged)
