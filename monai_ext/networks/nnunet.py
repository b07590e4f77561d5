"""The U-Nets that nnU-Net v2 trains, with a plain or a residual encoder."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.networks.layers import Conv, Norm, Pool
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.utils import settings


class _Layer(nn.Module):
    """A convolution and its norm, and a leaky ReLU unless the `slope` is None."""

    def __init__(
        self,
        given: int,
        width: int,
        kernel: Sequence[int],
        stride: Sequence[int] | int = 1,
        *,
        norm: str,
        bias: bool,
        slope: float | None,
    ) -> None:
        super().__init__()
        axes = len(kernel)
        self.conv = Conv[Conv.CONV, axes](given, width, kernel, stride, [(side - 1) // 2 for side in kernel], bias=bias)
        self.norm = Norm[norm, axes](width, affine=True)
        self.activation = nn.Identity() if slope is None else nn.LeakyReLU(slope, inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.norm(self.conv(x)))


class _ResidualBlock(nn.Module):
    """Two layers beside a shortcut, which averages over a stride and projects to another width."""

    def __init__(
        self, given: int, width: int, kernel: Sequence[int], stride: Sequence[int], layer: Callable[..., _Layer]
    ) -> None:
        super().__init__()
        self.conv1 = layer(given, width, kernel, stride)
        self.conv2 = layer(width, width, kernel, slope=None)
        self.pool = Pool[Pool.AVG, len(kernel)](stride, stride) if math.prod(stride) > 1 else nn.Identity()
        self.skip = nn.Identity() if given == width else layer(given, width, [1] * len(kernel), bias=False, slope=None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv1.activation(self.conv2(self.conv1(x)) + self.skip(self.pool(x)))


class NnUNet(nn.Module):
    """nnU-Net's `PlainConvUNet` or `ResidualEncoderUNet`, with the finest of its heads.

    Args:
        spatial_dims: 2 or 3.
        in_channels: of the image.
        out_channels: of the logits.
        features: the channels of each level, from the finest.
        kernels: of each level, by axis.
        strides: into each level, by axis. The input's sides must be multiples of their products.
        blocks: of each level of the encoder: its layers or, if it `is_residual`, its blocks of two.
        decoder_blocks: the layers of each level of the decoder, from the coarsest.
        is_residual: of the encoder.
        norm: "instance" or "batch".
        bias: whether the convolutions have one.
        slope: of the leaky ReLUs.

    Example:
        >>> NnUNet(2, 1, 3, [4, 8], [[3, 3], [3, 3]], [[1, 1], [2, 2]], [2, 2], [2])(torch.rand(1, 1, 8, 6)).shape
        torch.Size([1, 3, 8, 6])
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int],
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        blocks: Sequence[int],
        decoder_blocks: Sequence[int],
        is_residual: bool = False,
        norm: str = "instance",
        bias: bool = True,
        slope: float = 0.01,
    ) -> None:
        super().__init__()
        levels = len(features)
        if not levels == len(kernels) == len(strides) == len(blocks) == len(decoder_blocks) + 1:
            raise SettingError(f"With {levels} features, give as many kernels, strides and blocks.")
        norm = settings.choice("norm", norm, ("instance", "batch"))
        layer = functools.partial(_Layer, norm=norm, bias=bias, slope=slope)
        block: Callable[..., nn.Module] = functools.partial(_ResidualBlock, layer=layer) if is_residual else layer
        self.stem = layer(in_channels, features[0], kernels[0]) if is_residual else nn.Identity()
        self.encoder = nn.ModuleList()
        given = features[0] if is_residual else in_channels
        for width, kernel, stride, count in zip(features, kernels, strides, blocks, strict=True):
            more = [block(width, width, kernel, [1] * spatial_dims) for _ in range(count - 1)]
            self.encoder.append(nn.Sequential(block(given, width, kernel, stride), *more))
            given = width
        self.ups = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for level, count in zip(reversed(range(levels - 1)), decoder_blocks, strict=True):
            width = features[level]
            stride = strides[level + 1]
            self.ups.append(Conv[Conv.CONVTRANS, spatial_dims](features[level + 1], width, stride, stride, bias=bias))
            more = [layer(width, width, kernels[level]) for _ in range(count - 1)]
            self.decoder.append(nn.Sequential(layer(2 * width, width, kernels[level]), *more))
        self.head = Conv[Conv.CONV, spatial_dims](features[0], out_channels, 1)

    def last_features(self, x: torch.Tensor) -> torch.Tensor:
        """What `last_layer` turns into the logits."""
        x = self.stem(x)
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        x = skips.pop()
        for up, stage in zip(self.ups, self.decoder):  # noqa: B905 (TorchScript knows no `strict`)
            x = stage(torch.cat([up(x), skips.pop()], 1))
        return x

    def last_layer(self) -> Any:
        return self.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.last_features(x))
