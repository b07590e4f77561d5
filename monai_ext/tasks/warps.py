"""Random turns, zooms and shears of pictures."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.degradation.batches import upload


def draw_warp(rng: np.random.RandomState, strength: float) -> np.ndarray:
    """A 2 x 2 matrix. At strength 1 it turns by up to 15 degrees, zooms by 20%, and stretches and shears by 10%."""
    angle, zoom, stretch, shear = rng.uniform(-strength, strength, 4) * (np.radians(15), 0.2, 0.1, 0.1)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return np.exp(zoom) * turn @ np.array([[np.exp(stretch), shear], [0, np.exp(-stretch)]])


def warped(
    pictures: torch.Tensor, warps: np.ndarray, centres: np.ndarray, size: list[int], padding: str
) -> torch.Tensor:
    """Sample pictures of `size` from a batch. `warps` turn offsets from their middles into offsets from `centres`.

    All positions are (row, column) in pixels, from the picture's outer corner.
    """
    sides = np.array(pictures.shape[2:])
    theta = np.concatenate([warps * size / sides[:, None], (2 * centres / sides - 1)[..., None]], axis=2)
    by_columns = upload(theta[:, ::-1][:, :, [1, 0, 2]], pictures.device)
    grid = F.affine_grid(by_columns, [len(pictures), 1, *size], align_corners=False)
    return F.grid_sample(pictures.float(), grid, "bilinear", padding, align_corners=False)
