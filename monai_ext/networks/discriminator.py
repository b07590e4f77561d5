"""Real-ESRGAN's discriminator."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import spectral_norm

from monai_ext.errors import SettingError
from monai_ext.utils import settings
from monai_ext.utils.interpolation import interpolate_linear

_LEVELS = 3
_SLOPE = 0.2


class UNetDiscriminator(nn.Module):
    """A U-Net with spectral normalization that gives each pixel of a 2D image a logit of being real.

    Its state dict is that of BasicSR's `UNetDiscriminatorSN`.

    Args:
        in_channels: of the images, whose sides must be at least 8.
        features: at full resolution. They double at each of three halvings.
    """

    def __init__(self, in_channels: int = 3, features: int = 64) -> None:
        super().__init__()
        width = settings.integer("features", features)
        widths = [width * 2**level for level in range(_LEVELS)]
        inner = [nn.Conv2d(narrow, 2 * narrow, 4, 2, 1, bias=False) for narrow in widths]
        inner += [nn.Conv2d(2 * narrow, narrow, 3, padding=1, bias=False) for narrow in reversed(widths)]
        inner += [nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2)]
        first = nn.Conv2d(in_channels, width, 3, padding=1)
        last = nn.Conv2d(width, 1, 3, padding=1)
        for number, layer in enumerate([first, *map(spectral_norm, inner), last]):
            self.add_module(f"conv{number}", layer)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim != 4 or min(images.shape[2:]) < 2**_LEVELS:
            raise SettingError(f"The discriminator takes 2D images of at least 8 x 8, got {tuple(images.shape[2:])}.")
        first, *inner, last = self.children()
        features = F.leaky_relu(first(images), _SLOPE)
        skips = []
        for layer in inner[:_LEVELS]:
            skips.append(features)
            features = F.leaky_relu(layer(features), _SLOPE)
        for layer, skip in zip(inner[_LEVELS:], reversed(skips), strict=False):
            features = skip + F.leaky_relu(layer(interpolate_linear(features, list(skip.shape[2:]))), _SLOPE)
        for layer in inner[2 * _LEVELS :]:
            features = F.leaky_relu(layer(features), _SLOPE)
        return last(features)
