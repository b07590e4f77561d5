"""A smooth absolute error."""

from __future__ import annotations

import torch
from torch import nn

from monai_ext.errors import DataError
from monai_ext.utils import settings


class CharbonnierLoss(nn.Module):
    """The mean of sqrt(error^2 + `epsilon`^2): the absolute error, rounded off within about `epsilon` of zero.

    Args:
        epsilon: above 0, in the units of the prediction and the target, which must have one shape.
    """

    def __init__(self, epsilon: float = 1e-3) -> None:
        super().__init__()
        self.epsilon = settings.positive("epsilon", epsilon)

    def forward(self, pred: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if pred.shape != target.shape:
            raise DataError(f"pred {tuple(pred.shape)} and target {tuple(target.shape)} must have one shape.")
        return ((pred.float() - target).square() + self.epsilon**2).sqrt().mean()
