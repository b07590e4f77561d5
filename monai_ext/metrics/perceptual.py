"""A feature distance, beside PSNR and SSIM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_ext.metrics.base import pred_and_label
from monai_ext.metrics.fidelity import FidelityScores
from monai_ext.metrics.overlap import plain_tensor

_TILE_SIDE = 512


def _tiles(image: torch.Tensor) -> list[torch.Tensor]:
    rows, columns = (math.ceil(side / _TILE_SIDE) for side in image.shape[-2:])
    return [tile for band in image.tensor_split(rows, -2) for tile in band.tensor_split(columns, -1)]


class PerceptualScores(FidelityScores):
    """`FidelityScores`, and each 2D image's `feature_distance` from its target. Lower is better.

    A large image is cut into nearly equal tiles of at most 512 pixels a side, whose distances are averaged.

    Args:
        distance: of two batches, such as a `VGGPerceptualLoss`. It is run on the device where it is.
        y_channel, crop_border, levels: for PSNR and SSIM.
        output_transform: picks prediction and target, batched or decollated, from the engine's output.
    """

    def __init__(
        self,
        distance: nn.Module,
        y_channel: bool = False,
        crop_border: int = 0,
        levels: int | None = None,
        output_transform: Callable[[Any], Any] = pred_and_label,
    ) -> None:
        self.distance = distance
        super().__init__(y_channel, crop_border, levels, output_transform)

    @torch.no_grad()
    def _distance(self, image: Any, target: Any) -> float:
        held = itertools.chain(self.distance.parameters(), self.distance.buffers())
        device = next((tensor.device for tensor in held), None)
        pairs = zip(_tiles(plain_tensor(image).clamp(0, 1)), _tiles(plain_tensor(target)), strict=True)
        tiles = [self.distance(*(tile[None].to(device, torch.float32) for tile in pair)) for pair in pairs]
        return torch.stack(tiles).mean().item()

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        distances = [[self._distance(image, target)] for image, target in zip(pred, label, strict=True)]
        return torch.cat([super().measure(pred, label, batch), torch.tensor(distances, dtype=torch.float64)], 1)

    def case_scores(self, records: np.ndarray) -> dict[str, np.ndarray]:
        return {**super().case_scores(records[:, :-1]), "feature_distance": records[:, -1]}
