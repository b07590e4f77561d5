"""Logits for a mask and for the whole image, from one network."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.utils import settings

PARTS = ("backbone", "mask_head", "classifier")
_RARE = -3.0  # the logit that the heads start at: most pixels and patches show nothing


def _head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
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
        self.mask_head, self.classifier = _head(features, features, 1), _head(2 * features, 32, 2)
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
        features, side = self.backbone(images), self.patch_size
        patches = self.classifier(torch.cat([F.avg_pool2d(features, side), F.max_pool2d(features, side)], 1))
        mask = self.mask_head(features)
        fractions = F.interpolate(patches[:, :1], scale_factor=float(side))
        return torch.cat([mask, fractions, patches[:, 1:].amax((2, 3), keepdim=True).expand_as(mask)], 1)
