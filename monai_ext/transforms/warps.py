"""Random rotations, zooms and shears of 2D images."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.degradation.batches import upload


def draw_warp(rng: np.random.RandomState, strength: float) -> np.ndarray:
    """A 2 x 2 matrix. At strength 1 it rotates by up to 15 degrees, zooms by 20%, and stretches and shears by 10%."""
    angle, zoom, stretch, shear = rng.uniform(-strength, strength, 4) * (np.radians(15), 0.2, 0.1, 0.1)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return np.exp(zoom) * rotation @ np.array([[np.exp(stretch), shear], [0, np.exp(-stretch)]])


def warped(images: torch.Tensor, warps: np.ndarray, centers: np.ndarray, size: list[int], padding: str) -> torch.Tensor:
    """Sample images of `size` from a batch. `warps` map offsets from their middles to offsets from `centers`.

    All positions are (row, column) in pixels, from the image's outer corner.
    """
    sides = np.array(images.shape[2:])
    theta = np.concatenate([warps * size / sides[:, None], (2 * centers / sides - 1)[..., None]], axis=2)
    by_columns = upload(theta[:, ::-1][:, :, [1, 0, 2]], images.device)
    grid = F.affine_grid(by_columns, [len(images), 1, *size], align_corners=False)
    return F.grid_sample(images.float(), grid, "bilinear", padding, align_corners=False)
