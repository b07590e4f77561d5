"""Embeddings that are trained by classifying identities."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn


class CosineEmbedder(nn.Module):
    """In evaluation mode, the embedding that `backbone` gives; in training, its cosine to each class's direction.

    Args:
        backbone: turns images into (batch, `size`).
        size: the length of an embedding.
        num_classes: the number of identities in the training data; the cosines are (batch, `num_classes`).
    """

    def __init__(self, backbone: nn.Module, size: int, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.norm = nn.BatchNorm1d(size, affine=False)
        self.directions = nn.Parameter(torch.randn(num_classes, size) / size**0.5)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        embeddings = self.norm(self.backbone(images))
        return F.linear(F.normalize(embeddings), F.normalize(self.directions)) if self.training else embeddings


class MapProjection(nn.Module):
    """Turns the last feature map of an `encoder`, of this `shape`, into a vector of `size`, without pooling."""

    def __init__(self, encoder: nn.Module, shape: Sequence[int], size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Sequential(nn.BatchNorm2d(shape[0]), nn.Flatten(), nn.Linear(math.prod(shape), size, bias=False))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(images)[-1])
