"""Deep supervision with any loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.losses import DeepSupervisionLoss
from torch import nn

from monai_ext.errors import SettingError


def _shrunk(target: torch.Tensor, sides: torch.Size) -> torch.Tensor:
    """Nearest neighbor, for any type."""
    for axis, (old, new) in enumerate(zip(target.shape[2:], sides, strict=True), 2):
        if old != new:
            target = target.index_select(axis, (2 * torch.arange(new, device=target.device) + 1) * old // (2 * new))
    return target


def heads_of(output: Any, axes: int) -> list[torch.Tensor]:
    """The logits among a network's outputs, finest first. DynUNet stacks them, and others give a list."""
    if isinstance(output, torch.Tensor):
        return list(output.unbind(1)) if output.ndim == axes + 1 else [output]
    first, *others = output.values() if isinstance(output, Mapping) else output
    heads = heads_of(first, axes)
    alike = (other for other in others if isinstance(other, torch.Tensor) and other.ndim == axes)
    return heads + [other for other in alike if other.shape[1] == heads[0].shape[1]]


class AllHeadsLoss(nn.Module):
    """Applies a loss to each head of a network, against the target at that head's size.

    Each head weighs half the one before, and the weights add up to 1. Outputs that are no logits are left out.

    Args:
        loss: takes logits and a target. MONAI's `DeepSupervisionLoss`, or a loss with a true `takes_all_outputs`
            attribute, gets the network's output as it is.
    """

    takes_all_outputs = True

    def __init__(self, loss: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.inner_loss = loss

    def _of_head(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        try:
            return self.inner_loss(logits, target)
        except (AssertionError, ValueError) as error:
            if not type(self.inner_loss).__module__.startswith("monai.") or "shape" not in str(error):
                raise
            raise SettingError(
                f"The loss cannot compare logits of {tuple(logits.shape)} with labels of {tuple(target.shape)}: "
                f"{error} Set its to_onehot_y to true for labels, and to false for regions."
            ) from error

    def forward(self, output: Any, target: torch.Tensor) -> torch.Tensor:
        if getattr(self.inner_loss, "takes_all_outputs", False):
            return self.inner_loss(output, target)
        heads = heads_of(output, target.ndim)
        if len(heads) == 1:
            return self._of_head(heads[0], target)
        if isinstance(self.inner_loss, DeepSupervisionLoss):
            return self.inner_loss(heads, target)
        total: Any = sum(self._of_head(head, _shrunk(target, head.shape[2:])) / 2**n for n, head in enumerate(heads))
        return total / (2 - 2 ** (1 - len(heads)))
