"""Logits for a mask and for the whole image, from one network."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.utils import settings

PARTS = ("backbone", "mask_head", "classifier")
_RARE = -3.0  # the logit that the heads start at: most pixels and patches show nothing


def _head(inputs: int, hidden: int, outputs: int) -> nn.Module:
    last = nn.Conv2d(hidden, outputs, 1)
    nn.init.constant_(last.get_parameter("bias"), _RARE)
    return nn.Sequential(nn.Conv2d(inputs, hidden, 3, padding=1), nn.LeakyReLU(), last)


class PatchDetector(nn.Module):
    """Puts a mask head and a patch classifier on a `backbone` that turns an image into `features` of the same size.

    The result is one tensor (batch, 3, rows, columns) of logits, so that every wrapper and exporter takes it: the mask;
    each patch's marked fraction, repeated over its pixels; and the whole image's class, repeated over all. The last is
    the largest over the patches, so a network that was trained on crops can classify whole images.

    Args:
        backbone: from (batch, channels, rows, columns) to (batch, `features`, rows, columns), such as MONAI's `UNet`.
        features: its output channels.
        patch_size: the side of a patch in pixels, which must divide the image's.
    """

    def __init__(self, backbone: nn.Module, features: int, patch_size: int = 16) -> None:
        super().__init__()
        self.backbone = backbone
        self.patch_size = settings.integer("patch_size", patch_size)
        self.mask_head = _head(features, features, 1)
        self.classifier = _head(2 * features, 32, 2)
        self.frozen: tuple[str, ...] = ()

    def freeze(self, parts: tuple[str, ...]) -> PatchDetector:
        """Fix the weights and running statistics of these `PARTS`, and free the others."""
        self.frozen = tuple(settings.choice("A part", part, PARTS) for part in parts)
        for part in PARTS:
            self.get_submodule(part).requires_grad_(part not in self.frozen)
        return self.train(self.training)

    def train(self, mode: bool = True) -> PatchDetector:
        super().train(mode)
        for part in self.frozen:
            self.get_submodule(part).eval()
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.backbone(images)
        side = self.patch_size
        patches = self.classifier(torch.cat([F.avg_pool2d(features, side), F.max_pool2d(features, side)], 1))
        return self._joined(self.mask_head(features), patches)

    def _joined(self, mask: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        fractions = F.interpolate(patches[:, :1], scale_factor=float(self.patch_size))
        return torch.cat([mask, fractions, patches[:, 1:].amax((2, 3), keepdim=True).expand_as(mask)], 1)


class _Pyramid(nn.Module):
    """Adds feature maps of these `widths` up from the coarsest to the finest, and gives logits at that size."""

    def __init__(self, widths: Sequence[int], outputs: int, hidden: int = 32) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, hidden, 1, bias=False), nn.BatchNorm2d(hidden)) for width in widths
        )
        self.head = _head(hidden, hidden, outputs)

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        *finer, total = (lateral(features) for lateral, features in zip(self.laterals, maps, strict=True))
        for features in reversed(finer):
            total = features + F.interpolate(total, features.shape[2:], mode="bilinear")
        return self.head(F.leaky_relu(total))


class PyramidDetector(PatchDetector):
    """A `PatchDetector` whose `backbone` gives a list of feature maps, the finest first, as a `PretrainedEncoder` does.

    Each head has a decoder of its own. So freezing the backbone fixes no new layer, and training one head leaves the
    other's results alone.

    Args:
        backbone: from (batch, channels, rows, columns) to the maps.
        widths: their channels.
        patch_size: the side of a patch in pixels, which must divide the image's.
    """

    def __init__(self, backbone: nn.Module, widths: Sequence[int], patch_size: int = 16) -> None:
        super().__init__(backbone, 1, patch_size)
        self.mask_head = _Pyramid(widths, 1)
        self.classifier = _Pyramid(widths, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.backbone(images)
        mask, classes = (
            F.interpolate(head(maps), images.shape[2:], mode="bilinear") for head in (self.mask_head, self.classifier)
        )
        return self._joined(mask, F.avg_pool2d(classes, self.patch_size))
