"""A loss that follows the mean PSNR."""

from __future__ import annotations

import torch
from torch import nn

from monai_ext.errors import DataError
from monai_ext.utils import settings


class PSNRLoss(nn.Module):
    """The mean over the samples of 10 log10(1 + mean squared error / `floor`), in dB.

    Each sample counts by its relative error. So harm to a nearly clean image weighs as much as a gain on a poor one,
    beside which an absolute or squared error hardly notices it.

    Args:
        floor: above 0: the mean squared error below which an image counts as right. The default is 43 dB in 0..1.
    """

    def __init__(self, floor: float = 5e-5) -> None:
        super().__init__()
        self.floor = settings.positive("floor", floor)

    def forward(self, pred: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if pred.shape != target.shape:
            raise DataError(f"pred {tuple(pred.shape)} and target {tuple(target.shape)} must have one shape.")
        errors = (pred.float() - target).square().flatten(1).mean(1)
        return 10 * (1 + errors / self.floor).log10().mean()
