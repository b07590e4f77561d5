"""A loss of several named terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.utils import settings


class WeightedLosses(nn.Module):
    """Gives each loss times its weight, by name. `SupervisedTrainerMGPU` adds them up, and logs each.

    Args:
        losses: by name, functions of the prediction and the target.
        weights: by name; 1 for a loss that has none. One of weight 0 is not computed.

    Example:
        >>> loss = WeightedLosses({"l1": nn.L1Loss(), "l2": nn.MSELoss()}, {"l2": 0.5})
        >>> loss(torch.zeros(1), torch.full([1], 4.0))
        {'l1': tensor(4.), 'l2': tensor(8.)}
    """

    def __init__(self, losses: Mapping[str, Callable[..., Any]], weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        given = dict(weights or {})
        if unknown := [name for name in given if name not in losses]:
            raise SettingError(f"weights names {unknown}, but the losses are {list(losses)}. Correct the name.")
        checked = {name: settings.number(f"The weight of {name}", given.get(name, 1), 0) for name in losses}
        self.terms = {name: (weight, losses[name]) for name, weight in checked.items() if weight}
        if not self.terms:
            raise SettingError("At least one loss needs a weight above 0.")
        self.held = nn.ModuleList(loss for loss in losses.values() if isinstance(loss, nn.Module))

    def forward(self, pred: Any, target: Any) -> dict[str, torch.Tensor]:
        return {name: weight * loss(pred, target) for name, (weight, loss) in self.terms.items()}
