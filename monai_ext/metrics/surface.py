"""Per-label boundary scores in millimeters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from monai_ext.labels import LabelTable
from monai_ext.metrics.overlap import Labels, plain_tensor


def _boundaries(ranks: np.ndarray, count: int, spacing: Sequence[float]) -> list[np.ndarray | None]:
    """For each rank from 1, the positions in mm of its voxels that have a face on the outside."""
    points: list[np.ndarray | None] = []
    for rank, box in enumerate(ndimage.find_objects(ranks, count), start=1):
        if box is None:
            points.append(None)
            continue
        inside = ranks[box] == rank
        edge = inside & ~ndimage.binary_erosion(inside)
        points.append((np.argwhere(edge) + [side.start for side in box]) * np.asarray(spacing, np.float64))
    return points


def surface_scores(
    pred: Any, label: Any, label_names: Labels, spacing: Any, tolerance: float = 1.0, ignore_label: int | None = None
) -> dict[str, dict[str, float]]:
    """HD95 and surface Dice of one case, as MONAI defines them: {score: {name: value}}.

    Both are NaN for a label in neither map. For a label in only one, surface Dice is 0 and HD95 is NaN.

    Args:
        pred: a label map, with or without a channel axis of one.
        label: the true label map.
        label_names: name -> value.
        spacing: mm per voxel along each spatial axis.
        tolerance: the distance in mm up to which a boundary voxel counts as matched.
        ignore_label: voxels with this true value count as background in both maps.
    """
    table, spacing = LabelTable.of(label_names), [float(side) for side in spacing]
    maps = [plain_tensor(x).cpu().reshape(x.shape[-len(spacing) :]) for x in (pred, label)]
    if len(spacing) == 3 and maps[0].shape.count(1) == 1:  # one slice is a 2D image, whose faces are no boundary
        spacing, maps = (
            [side for side, n in zip(spacing, maps[0].shape, strict=True) if n > 1],
            [x.squeeze() for x in maps],
        )
    ranks = [table.ranks(x) if ignore_label is None else table.ranks(x) * (maps[1].int() != ignore_label) for x in maps]
    scores: dict[str, dict[str, float]] = {"hd95": {}, "surface_dice": {}}
    predicted, true = (_boundaries(x.numpy(), len(table) - 1, spacing) for x in ranks)
    for name, ours, theirs in zip(table.names[1:], predicted, true, strict=True):
        if ours is None or theirs is None:
            scores["hd95"][name], scores["surface_dice"][name] = math.nan, math.nan if ours is theirs else 0.0
            continue
        distances = KDTree(theirs).query(ours)[0], KDTree(ours).query(theirs)[0]
        scores["hd95"][name] = float(max(np.percentile(side, 95) for side in distances))
        scores["surface_dice"][name] = float(np.mean(np.concatenate(distances) <= tolerance * (1 + 1e-6)))
    return scores
