"""Finding the place where two label maps differ most."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

_BLOCKS = 40  # along the longest side


def densest_voxel(
    test: Callable[[np.ndarray, np.ndarray], np.ndarray], truth: np.ndarray, pred: np.ndarray, spacing: Any
) -> tuple[int, ...] | None:
    """The voxel that passes the `test` with the most others around it that do; None if none does.

    So a missed lump counts for more than a thin rim of the same volume. It takes one pass over the maps, slab by slab.

    Args:
        test: gives a mask from the same part of both maps.
        truth: (X, Y, Z).
        pred: likewise.
        spacing: the size of a voxel.
    """
    order = np.argsort(-np.abs(truth.strides), kind="stable")  # slabs are then contiguous, in any orientation
    truth = truth.transpose(order)
    pred = pred.transpose(order)
    sizes = np.take(spacing, order)
    block = max(sizes * truth.shape) / _BLOCKS
    steps = np.rint(block / sizes).clip(1, truth.shape).astype(int)
    starts = [np.arange(0, side, step) for side, step in zip(truth.shape, steps, strict=True)]
    counts = np.empty([len(axis) for axis in starts], np.float32)
    for number, start in enumerate(starts[0]):
        slab = slice(start, start + steps[0])
        flat = test(truth[slab], pred[slab]).sum(axis=0, dtype=np.uint32)
        counts[number] = np.add.reduceat(np.add.reduceat(flat, starts[1], axis=0), starts[2], axis=1)
    if not counts.any():
        return None
    # The wider blur finds the middle of a region that is wrong throughout.
    near, far = (ndimage.gaussian_filter(counts, width * block / (steps * sizes), mode="constant") for width in (1, 3))
    corner = np.unravel_index(np.where(counts > 0, near + far / 10, -1).argmax(), counts.shape) * steps
    part = tuple(map(slice, corner, corner + steps))
    voxels = np.argwhere(test(truth[part], pred[part]))
    voxel = corner + voxels[np.square((voxels - voxels.mean(axis=0)) * sizes).sum(axis=1).argmin()]
    return tuple(voxel[np.argsort(order)].tolist())
