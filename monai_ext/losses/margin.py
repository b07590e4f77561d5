"""ArcFace and CosFace."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.utils import settings

MARGINS = {"arcface": 0.5, "cosface": 0.35}


class MarginLoss(nn.Module):
    """Cross-entropy over cosines (batch, classes), in which the true class must win by a margin.

    Args:
        head: "arcface" adds the margin to the true class's angle; "cosface" takes it from its cosine.
        margin: from 0 to 1.5, for ArcFace in radians; by default the published 0.5 and 0.35.
        scale: the cosines are multiplied by this to give the logits; above 0.
    """

    def __init__(self, head: str = "arcface", margin: float | None = None, scale: float = 64.0) -> None:
        super().__init__()
        self.head = settings.choice("head", head, MARGINS)
        margin = settings.literal(margin)
        self.margin = MARGINS[self.head] if margin is None else settings.number("margin", margin, 0, 1.5)
        self.scale = settings.positive("logit_scale", scale)

    def forward(self, cosines: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        cosines = cosines.float()
        labels = labels.view(-1, 1).long()
        true = cosines.gather(1, labels)
        lowered = true - self.margin
        if self.head == "arcface":
            turned = true * math.cos(self.margin) - (1 - true.square()).clamp(min=1e-7).sqrt() * math.sin(self.margin)
            # Past half a turn the cosine would rise again, and reward moving away from the class.
            lowered = torch.where(true > -math.cos(self.margin), turned, true + math.cos(self.margin) - 1)
        return F.cross_entropy(self.scale * cosines.scatter(1, labels, lowered), labels[:, 0])
