"""The generators of ESRGAN and Real-ESRGAN. Their arguments and state-dict keys are BasicSR's."""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.utils import settings

_TILE_MARGIN = 32  # in trunk pixels. All 23 blocks reach 349, which would make tiles mostly margin.


def _conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _repeated(images: torch.Tensor, factor: int) -> torch.Tensor:
    return F.interpolate(images, scale_factor=float(factor), mode="nearest")


def _channels(num_in_ch: int, num_out_ch: int | None) -> tuple[int, int]:
    count = settings.integer("num_in_ch", num_in_ch)
    return count, count if num_out_ch is None else settings.integer("num_out_ch", num_out_ch)


class _DenseBlock(nn.ModuleDict):
    """Five convolutions, each of which sees the block's input and all results before its own."""

    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        for number, width in enumerate([growth] * 4 + [features]):
            self[f"conv{number + 1}"] = layer = _conv(features + number * growth, width)
            nn.init.normal_(layer.weight, std=0.1 * (2 / layer.weight[0].numel()) ** 0.5)  # a tenth of He's
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        seen = features
        for number, layer in enumerate(self.values()):
            seen = torch.cat([seen, F.leaky_relu(layer(seen), 0.2)], 1) if number < 4 else layer(seen)
        return features + 0.2 * seen


class _ResidualInResidual(nn.Module):
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (_DenseBlock(features, growth) for _ in range(3))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + 0.2 * self.rdb3(self.rdb2(self.rdb1(features)))


class RRDBNet(nn.Module):
    """ESRGAN's generator, for (batch, channels, rows, columns) in 0..1. The defaults are those of RealESRGAN_x4plus.

    Its trunk always enlarges by 4. For a smaller `scale`, squares of input pixels are first folded into channels.

    Args:
        num_in_ch: 3 for RGB.
        num_out_ch: by default as many.
        scale: 1, 2 or 4.
        num_feat: the width of the trunk.
        num_block: its residual-in-residual blocks, each of 15 convolutions.
        num_grow_ch: the channels that each convolution adds within a dense block.

    Attributes:
        multiple: the input's sides must be multiples of this, which is 4 / `scale`.
        reach: the context that a tile gets, in input pixels. With two blocks or more, the network sees farther.

    Example:
        >>> RRDBNet(scale=2, num_feat=8, num_block=1)(torch.rand(1, 3, 8, 6)).shape
        torch.Size([1, 3, 16, 12])
    """

    def __init__(
        self,
        num_in_ch: int = 3,
        num_out_ch: int | None = None,
        scale: int = 4,
        num_feat: int = 64,
        num_block: int = 23,
        num_grow_ch: int = 32,
    ) -> None:
        super().__init__()
        takes, gives = _channels(num_in_ch, num_out_ch)
        features = settings.integer("num_feat", num_feat)
        blocks = settings.integer("num_block", num_block)
        growth = settings.integer("num_grow_ch", num_grow_ch)
        self.multiple = 4 // settings.choice("scale", scale, (1, 2, 4))
        self.reach = self.multiple * min(15 * blocks + 4, _TILE_MARGIN)
        self.conv_first = _conv(takes * self.multiple**2, features)
        self.body = nn.Sequential(*(_ResidualInResidual(features, growth) for _ in range(blocks)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (_conv(features, features) for _ in range(4))
        self.conv_last = _conv(features, gives)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.conv_first(F.pixel_unshuffle(images, self.multiple) if self.multiple > 1 else images)
        features = features + self.conv_body(self.body(features))
        features = F.leaky_relu_(self.conv_up1(_repeated(features, 2)), 0.2)
        features = F.leaky_relu_(self.conv_up2(_repeated(features, 2)), 0.2)
        return self.conv_last(F.leaky_relu_(self.conv_hr(features), 0.2))


class SRVGGNetCompact(nn.Module):
    """Real-ESRGAN's small generator, for (batch, channels, rows, columns) in 0..1.

    A plain stack of convolutions at the input's size learns what repeating each pixel misses.

    Args:
        num_in_ch: 3 for RGB.
        num_out_ch: by default as many. It may differ only if `num_in_ch` is 1.
        num_feat: the width of the layers.
        num_conv: the convolutions between the first and the last: 16 in realesr-animevideov3, 32 in
            realesr-general-x4v3.
        upscale: a whole factor.
        act_type: "prelu", "relu" or "leakyrelu".

    Attributes:
        reach: in input pixels.

    Example:
        >>> SRVGGNetCompact(num_feat=8, num_conv=2, upscale=3)(torch.rand(1, 3, 8, 6)).shape
        torch.Size([1, 3, 24, 18])
    """

    def __init__(
        self,
        num_in_ch: int = 3,
        num_out_ch: int | None = None,
        num_feat: int = 64,
        num_conv: int = 16,
        upscale: int = 4,
        act_type: str = "prelu",
    ) -> None:
        super().__init__()
        takes, gives = _channels(num_in_ch, num_out_ch)
        if takes not in (1, gives):
            raise SettingError(f"The input is added to the output, so num_out_ch must be {takes}; got {gives}.")
        features = settings.integer("num_feat", num_feat)
        inner = settings.integer("num_conv", num_conv, 0)
        activations = {"prelu": nn.PReLU(features), "relu": nn.ReLU(), "leakyrelu": nn.LeakyReLU(0.1)}
        activation = activations[settings.choice("act_type", act_type, activations)]
        self.upscale = settings.integer("upscale", upscale)
        self.reach = inner + 2
        self.multiple = 1
        self.body = nn.Sequential()
        for width in [takes] + [features] * inner:
            self.body.extend([_conv(width, features), copy.deepcopy(activation)])
        self.body.append(_conv(features, gives * self.upscale**2))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _repeated(images, self.upscale) + F.pixel_shuffle(self.body(images), self.upscale)
