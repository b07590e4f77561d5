"""The loss of a `PatchDetector`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.utils import settings


def poly_focal_loss(logits: torch.Tensor, target: torch.Tensor, gamma: float = 2.0) -> torch.Tensor:
    """The Poly-1 focal loss of each logit against a target in 0..1."""
    chance = logits.sigmoid()
    missed = chance + target - 2 * chance * target
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none") * missed**gamma + missed ** (gamma + 1)


def _mask_loss(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    chance = logits.sigmoid()
    dice = (2 * (chance * mask).sum((1, 2)) + 1) / ((chance + mask).sum((1, 2)) + 1)
    entropy = F.binary_cross_entropy_with_logits(logits, mask, reduction="none").mean((1, 2))
    return entropy + (1 - dice) * (mask.amax((1, 2)) > 0)


class DetectionLoss(nn.Module):
    """Cross-entropy and Dice of the mask, Poly-1 focal loss of the patches, and cross-entropy of the image's score.

    The target is laid out like the network's output: the mask, each patch's marked share and the image's label. One
    that is -1 is unknown, and adds nothing. A known mask gives the shares. Each sample is scored by itself, so ranks
    may share a batch in any way.

    Args:
        patch_size: the network's.
        mask_weight: of the mask's term.
        patch_weight: of the patches' term.
        image_weight: of the image's term.
        adapt: ignore the target, and teach the mask head the network's own patch predictions.
    """

    def __init__(
        self,
        patch_size: int = 16,
        mask_weight: float = 1.0,
        patch_weight: float = 1.0,
        image_weight: float = 0.5,
        adapt: bool = False,
    ) -> None:
        super().__init__()
        self.patch_size = settings.integer("patch_size", patch_size)
        self.adapt = settings.flag("adapt", adapt)
        self.weights = [settings.number("A loss weight", w, 0) for w in (mask_weight, patch_weight, image_weight)]

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        output = output.float()
        side = self.patch_size
        patches = output[:, 1, ::side, ::side]
        if self.adapt:
            shares = F.avg_pool2d(output[:, 0].sigmoid(), side).clamp(1e-6, 1 - 1e-6)
            return F.binary_cross_entropy_with_logits(shares.logit(), patches.detach().sigmoid())
        known = target.amin((2, 3)) >= 0
        target = target.clamp(min=0)
        # Each part is read from its whole plane, since a transform may have moved it and padded its edges with 0.
        shares = F.avg_pool2d(torch.where(known[:, :1, None], target[:, 0], target[:, 1]), side)
        terms = (
            _mask_loss(output[:, 0], target[:, 0]),
            poly_focal_loss(patches, shares).mean((1, 2)),
            F.binary_cross_entropy_with_logits(output[:, 2, 0, 0], target[:, 2].amax((1, 2)), reduction="none"),
        )
        return (torch.stack([w * term for w, term in zip(self.weights, terms, strict=True)], 1) * known).sum(1).mean()
