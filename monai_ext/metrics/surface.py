"""Per-label boundary scores in millimeters.

SciPy's erosion and a k-d tree alone would double the time of `score` in docs/benchmarks.md.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from monai_ext.labels import LabelTable
from monai_ext.metrics.overlap import Labels, plain_tensor
from monai_ext.regions import NOTHING_COVERED

_NEIGHBORS = 32  # the nearest voxels are looked at directly, which settles most of a fair prediction's boundary
_REACH = 2


def _boundary(mask: np.ndarray) -> np.ndarray:
    """The voxels that have a face on the outside, in a mask with a margin of `_REACH` around it."""
    padded = np.zeros([side + 2 * _REACH for side in mask.shape], bool)
    padded[(slice(_REACH, -_REACH),) * mask.ndim] = mask
    flat = padded.ravel()
    inner = flat.copy()
    for step in padded.strides:
        inner[step:] &= flat[:-step]
        inner[:-step] &= flat[step:]
    flat ^= inner
    return padded


def _in_own_space(spacing: Any, axes: Sequence[int]) -> np.ndarray:
    """For each of the `axes`, a row with a voxel's edge in mm. Those at right angles are laid along the coordinates."""
    edges = (np.diag(spacing) if np.ndim(spacing) == 1 else np.asarray(spacing))[axes].astype(float)
    lengths = np.linalg.norm(edges, axis=1)
    cosines = edges @ edges.T / np.outer(lengths, lengths)
    return np.diag(lengths) if np.allclose(cosines, np.eye(len(axes)), atol=1e-3) else edges


@functools.lru_cache(maxsize=16)
def _shells(edges: tuple[tuple[float, ...], ...]) -> list[tuple[float, np.ndarray]]:
    """By rising distance in mm, the steps to all voxels that far away."""
    steps = np.array(list(np.ndindex(*[2 * _REACH + 1] * len(edges)))) - _REACH
    lengths = np.linalg.norm(steps @ edges, axis=1)
    least_height = 1 / np.linalg.norm(np.linalg.pinv(edges), axis=0).max()  # from one layer of voxels to the next
    limit = min((_REACH + 1) * least_height, np.sort(lengths)[: _NEIGHBORS + 2][-1])
    return [(float(length), steps[lengths == length]) for length in np.unique(lengths[lengths < limit])]


def _distances(ours: np.ndarray, theirs: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """From each voxel of one boundary to the nearest of the other, in mm and in no order."""
    left = np.flatnonzero(ours)
    targets = theirs.ravel()
    found = []
    for length, steps in _shells(tuple(map(tuple, edges))):
        is_near = targets.take((steps @ ours.strides)[:, None] + left).any(0)
        found.append(np.full(np.count_nonzero(is_near), length))
        if not len(left := left[~is_near]):
            return np.concatenate(found)
    far, every = (np.transpose(np.unravel_index(x, ours.shape)) @ edges for x in (left, np.flatnonzero(targets)))
    return np.concatenate([*found, KDTree(every, 32, compact_nodes=False, balanced_tree=False).query(far)[0]])


def boundary_scores(
    pred: np.ndarray, truth: np.ndarray, spacing: Any, tolerance: float, scan_shape: Sequence[int]
) -> tuple[float, float]:
    """HD95 and surface Dice of two masks of one shape, which may be cut from a `scan_shape` to a box around both.

    The `spacing` has a length or an edge for each axis. If only one mask is empty, HD95 is the scan's longest diagonal,
    which is longer than any distance within the scan.
    """
    if not pred.any() and not truth.any():
        return math.nan, math.nan
    axes = long_axes(scan_shape)
    edges = _in_own_space(spacing, axes)
    if not pred.any() or not truth.any():
        diagonals = np.array(list(itertools.product(*((side, -side) for side in np.take(scan_shape, axes))))) @ edges
        return float(np.linalg.norm(diagonals, axis=1).max()), 0.0
    ours, theirs = (_boundary(mask.reshape(np.take(mask.shape, axes))) for mask in (pred, truth))
    distances = _distances(ours, theirs, edges), _distances(theirs, ours, edges)
    is_matched = np.concatenate(distances) <= tolerance * (1 + 1e-6)
    return float(max(np.percentile(side, 95) for side in distances)), float(is_matched.mean())


def long_axes(shape: Sequence[int]) -> list[int]:
    """The axes along which an image extends. One slice is a 2D image, whose faces are no boundary."""
    axes = [axis for axis, side in enumerate(shape) if side > 1]
    return axes if len(shape) == 3 and len(axes) == 2 else list(range(len(shape)))


def around(boxes: Iterable[Sequence[slice]]) -> tuple[slice, ...]:
    """The smallest box that holds all of some."""
    return tuple(slice(min(p.start for p in parts), max(p.stop for p in parts)) for parts in zip(*boxes, strict=True))


def surface_table(
    pred: Any,
    label: Any,
    table: LabelTable,
    spacing: Any,
    tolerance: float,
    ignore_label: int | None,
    covered: np.ndarray = NOTHING_COVERED,
) -> np.ndarray:
    """The `surface_scores` as (2, labels). The true labels include their `covered` voxels."""
    maps = [plain_tensor(x).cpu().reshape(x.shape[-len(spacing) :]) for x in (pred, label)]
    is_scored = ignore_label is None or maps[1].int() != ignore_label
    ours, theirs = ((table.ranks(x) * is_scored).numpy() for x in maps)
    boxes = zip(*(ndimage.find_objects(x, len(table) - 1) for x in (ours, theirs)), strict=True)
    scores = []
    for rank, pair in enumerate(boxes, 1):
        hidden = np.array(np.unravel_index(covered[covered[:, 0] == table.values[rank], 1], ours.shape))
        hidden_box = [slice(index.min(), index.max() + 1) for index in hidden if len(index)]
        box = around(filter(None, (*pair, hidden_box))) or (slice(0, 0),) * ours.ndim
        truth = theirs[box] == rank
        truth[tuple(index - part.start for index, part in zip(hidden, box, strict=True))] = True
        scores.append(boundary_scores(ours[box] == rank, truth, spacing, tolerance, ours.shape))
    return np.transpose(scores)


def surface_scores(
    pred: Any, label: Any, label_names: Labels, spacing: Any, tolerance: float = 1.0, ignore_label: int | None = None
) -> dict[str, dict[str, float]]:
    """HD95 and surface Dice of one case, as MONAI defines them: {score: {name: value}}.

    Both are NaN for a label in neither map. For a label in only one, surface Dice is 0 and HD95 is the scan's
    diagonal.

    Args:
        pred: a label map, with or without a channel axis of one.
        label: the true label map.
        label_names: name -> value.
        spacing: mm per voxel along each spatial axis; for a sheared grid, `affine[:3, :3].T`.
        tolerance: the distance in mm up to which a boundary voxel counts as matched.
        ignore_label: voxels with this true value count as background in both maps.
    """
    table = LabelTable.of(label_names)
    rows = surface_table(pred, label, table, spacing, tolerance, ignore_label).tolist()
    hd95, surface_dice = (dict(zip(table.names[1:], row, strict=True)) for row in rows)
    return {"hd95": hd95, "surface_dice": surface_dice}
