"""A U-Net with a residual encoder, whose strides and kernels may differ by axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from monai.networks.layers import Conv, Norm
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.networks.narrow_norm import NarrowBatchNorm
from monai_ext.utils import settings
from monai_ext.utils.bfloat16 import cpu_bfloat16, has_bfloat16

_NORMS = ("batch", "instance")


def _normalized(layer: Any, norm: str) -> nn.Sequential:
    if norm == "batch":
        return nn.Sequential(layer, NarrowBatchNorm(layer.out_channels))
    return nn.Sequential(layer, Norm[Norm.INSTANCE, len(layer.kernel_size)](layer.out_channels, affine=True))


def _convolution(given: int, made: int, kernel: Sequence[int], stride: Any, norm: str) -> nn.Sequential:
    padding = [side // 2 for side in kernel]
    layer = Conv[Conv.CONV, len(kernel)](given, made, tuple(kernel), stride, tuple(padding), bias=False)
    return _normalized(layer, norm)


def _activated(layers: nn.Sequential) -> nn.Sequential:
    return layers.append(nn.LeakyReLU(inplace=True))


class _Block(nn.Module):
    def __init__(
        self, given: int, made: int, kernel: Sequence[int], stride: Sequence[int], norm: str, norm_shortcut: bool
    ) -> None:
        super().__init__()
        self.first = _activated(_convolution(given, made, kernel, tuple(stride), norm))
        self.second = _convolution(made, made, kernel, 1, norm)
        self.skip: nn.Module = nn.Identity()
        if given != made or max(stride) > 1:
            layer = Conv[Conv.CONV, len(kernel)](given, made, tuple(stride), tuple(stride), bias=not norm_shortcut)
            self.skip = _normalized(layer, norm) if norm_shortcut else layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.leaky_relu(self.second(self.first(x)) + self.skip(x), inplace=True)


class _Up(nn.Module):
    def __init__(
        self, given: int, made: int, kernel: Sequence[int], stride: Sequence[int], norm: str, add: bool
    ) -> None:
        super().__init__()
        self.add = add
        self.enlarge = Conv[Conv.CONVTRANS, len(kernel)](given, made, *[tuple(stride)] * 2)
        self.mix = _activated(_convolution(made if add else 2 * made, made, kernel, 1, norm))

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        x = self.enlarge(x)
        return self.mix(x + skip if self.add else torch.cat([x, skip], 1))


class ResidualUNet(nn.Module):
    """Residual blocks on the way down, and one convolution for each level on the way up.

    A head is one 1 x 1 convolution, so it costs in proportion to the number of labels. With several `heads`, training
    gives a list of logits from the finest level down; evaluation always gives the finest alone.

    Args:
        spatial_dims: 2 or 3.
        in_channels: of the image.
        out_channels: of the logits.
        features: the channels of each level, from the finest.
        strides: from each level to the next, by axis. The input's sides must be multiples of their products.
        kernels: of each level, by axis; by default 3.
        blocks: the residual blocks of each level; by default one. The finest level may have none.
        norm: "batch" or "instance".
        add_skips: add the encoder's features to the decoder's, which halves the decoder's cost, and do not join them.
        heads: for deep supervision, the number of levels that give logits.
        norm_shortcuts: normalize each block's shortcut that is a convolution. Without that, their gains multiply from
            level to level, and a wide network's features outgrow fp16.

    Attributes:
        trains_in_bfloat16: on a CPU that has it. The logits, and all of an evaluation, stay in float32.

    Example:
        >>> ResidualUNet(2, 1, 3, features=[4, 8], strides=[[2, 2]])(torch.rand(2, 1, 8, 6)).shape
        torch.Size([2, 3, 8, 6])
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int] = (16, 32, 64),
        strides: Sequence[Any] = (2, 2),
        kernels: Sequence[Any] | None = None,
        blocks: Sequence[int] | None = None,
        norm: str = "batch",
        add_skips: bool = False,
        heads: int = 1,
        norm_shortcuts: bool = False,
    ) -> None:
        super().__init__()
        self.trains_in_bfloat16 = False
        levels = len(features)
        norm = settings.choice("norm", norm, _NORMS)
        add_skips = settings.flag("add_skips", add_skips)
        block = functools.partial(_Block, norm=norm, norm_shortcut=settings.flag("norm_shortcuts", norm_shortcuts))
        kernels = kernels or [3] * levels
        blocks = blocks or [1] * levels
        if not levels == len(strides) + 1 == len(kernels) == len(blocks):
            raise SettingError(f"With {levels} features, give {levels - 1} strides, and {levels} kernels and blocks.")
        steps = [settings.per_axis("strides", stride, spatial_dims) for stride in (1, *strides)]
        sides = [settings.per_axis("kernels", kernel, spatial_dims) for kernel in kernels]
        self.encoder = nn.ModuleList()
        for level, width in enumerate(features):
            if level:
                first = block(features[level - 1], width, sides[level], steps[level])
            else:
                first = _activated(_convolution(in_channels, width, sides[0], 1, norm))  # type: ignore[assignment]
            more = (block(width, width, sides[level], steps[0]) for _ in range(blocks[level] - bool(level)))
            self.encoder.append(nn.Sequential(first, *more))
        self.decoder = nn.ModuleList(
            _Up(features[level + 1], features[level], sides[level], steps[level + 1], norm, add_skips)
            for level in reversed(range(levels - 1))
        )
        count = max(1, min(settings.integer("heads", heads), levels - 1))
        self.heads = nn.ModuleList(Conv[Conv.CONV, spatial_dims](width, out_channels, 1) for width in features[:count])

    def _decoded(self, x: torch.Tensor) -> list[torch.Tensor]:
        """The decoder's features, from the finest level down."""
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        outputs = [skips.pop()]
        for up in self.decoder:
            outputs.insert(0, up(outputs[0], skips.pop()))
        return outputs

    def last_features(self, x: torch.Tensor) -> torch.Tensor:
        """What `last_layer` turns into the finest logits."""
        return self._decoded(x)[0]

    def last_layer(self) -> Any:
        return self.heads[0]

    def _logits(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Of each head."""
        outputs = self._decoded(x)
        return [head(outputs[level]) for level, head in enumerate(self.heads)]

    @torch.jit.unused
    def _training_logits(self, x: torch.Tensor) -> list[torch.Tensor]:
        is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (self.trains_in_bfloat16 and x.is_cpu and is_float32 and has_bfloat16()):
            return self._logits(x)
        with cpu_bfloat16(is_tuned=True):
            return [logits.float() for logits in self._logits(x)]

    def forward(self, x: torch.Tensor) -> Any:
        if not self.training:
            return self.heads[0](self.last_features(x))
        logits = self._logits(x) if torch.jit.is_scripting() else self._training_logits(x)
        if len(logits) == 1:
            return logits[0]
        return logits
