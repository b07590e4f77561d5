"""Dice plus cross-entropy for partly annotated label maps."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from monai_ext.losses.marginal import merge_unknown


class PartialDiceCELoss(nn.Module):
    """MONAI's `DiceCELoss(softmax=True, to_onehot_y=True, include_background=False)`, with unannotated voxels.

    A voxel whose target is no class index adds nothing to the loss or its gradient. Each sample has a loss
    of its own, so the loss of a batch does not depend on how ranks share it. Labels that are not drawn are given as to
    `PooledDiceCELoss`.

    Args:
        smooth: added to the numerator and the denominator of each Dice.

    Example:
        >>> PartialDiceCELoss()(torch.randn(1, 3, 4, 4), torch.full((1, 1, 4, 4), 255))  # nothing is annotated
        tensor(0.)
    """

    takes_unknown = True

    def __init__(self, smooth: float = 1e-5) -> None:
        super().__init__()
        self.smooth = smooth

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The loss of logits (batch, channels, ...) against class indices (batch, 1, ...).

        Logits (batch, heads, channels, ...) are DynUNet's deep supervision: each head weighs half the one before.
        """
        if logits.ndim == target.ndim + 1:
            heads = logits.unbind(1)
            total: Any = sum(self.forward(head, target) / 2**depth for depth, head in enumerate(heads))
            return total / (2 - 2 ** (1 - len(heads)))
        logits, target = merge_unknown(logits.float().contiguous().flatten(2), target.flatten(2))
        log_p = logits.log_softmax(1)
        target = target.int()
        truth = (target == torch.arange(log_p.shape[1], dtype=torch.int32, device=target.device)[:, None]).float()
        annotated = truth.sum(1, keepdim=True)
        cross_entropy = -(log_p * truth).sum((1, 2)) / annotated.sum((1, 2)).clamp(min=1)
        p = log_p.exp()
        numerator = 2 * (p * truth).sum(2)
        denominator = (p * annotated).sum(2) + truth.sum(2)
        dice = (numerator + self.smooth) / (denominator + self.smooth)
        return (cross_entropy + 1 - dice[:, 1:].mean(1)).mean()
