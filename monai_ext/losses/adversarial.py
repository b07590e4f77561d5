"""The two sides of a GAN's loss, from a discriminator's logits. MONAI's cross-entropy form refuses autocast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def _cross_entropy(logits: torch.Tensor, is_real: bool) -> torch.Tensor:
    return F.softplus(-logits.float() if is_real else logits.float()).mean()


class GeneratorLoss:
    """The cross-entropy of predictions against the verdict that they are real. The target is not used.

    Args:
        discriminator: the network of the trainer's `Companion`.
    """

    def __init__(self, discriminator: nn.Module) -> None:
        self.discriminator = discriminator

    def __call__(self, pred: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return _cross_entropy(self.discriminator(pred), True)


class DiscriminatorLoss:
    """A `Companion`'s loss, with the cross-entropies `real`, of the labels, and `fake`, of the predictions."""

    def __call__(self, discriminator: nn.Module, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            "real": _cross_entropy(discriminator(batch["label"]), True),
            "fake": _cross_entropy(discriminator(batch["pred"]), False),
        }
