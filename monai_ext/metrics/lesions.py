"""Counting the separate lesions that a prediction finds, invents and misses."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from monai_ext.errors import DataError
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.utils import settings

LESION_IOU = 0.1


class LesionCounts(NamedTuple):
    """Matched pairs (`tp`), and the predicted (`fp`) and the true lesions (`fn`) that are in none."""

    tp: int
    fp: int
    fn: int


def _without_gaps(masks: list[np.ndarray]) -> list[np.ndarray]:
    """With one slice of each run of empty ones, so that a far stray voxel does not make a whole scan's work."""
    either = masks[0] | masks[1]
    for axis in range(either.ndim):
        is_kept = either.any(tuple(other for other in range(either.ndim) if other != axis))
        is_kept[1:] |= is_kept[:-1].copy()
        if is_kept.any() and not is_kept.all():
            either, *masks = (x.compress(is_kept, axis) for x in (either, *masks))
    return masks


def lesion_counts(pred: Any, label: Any, min_iou: float = LESION_IOU) -> LesionCounts:
    """Match the lesions of two masks one to one, in as many pairs as possible.

    A lesion is a connected part, of any size; voxels that touch at a corner are connected. So a prediction that
    joins two true lesions finds one of them, and one that splits a lesion in two has a false positive.

    Args:
        pred: a mask, with any number of axes.
        label: the true mask.
        min_iou: two lesions can be a pair if they overlap, with at least this intersection over union.

    Example:
        >>> lesion_counts([1, 1, 0, 1, 0, 0], [1, 0, 0, 0, 0, 1])
        LesionCounts(tp=1, fp=1, fn=1)
    """
    min_iou = settings.number("min_iou", min_iou, 0, 1)
    masks = [np.atleast_1d(plain_tensor(x).cpu().numpy().astype(bool, copy=False).squeeze()) for x in (pred, label)]
    if masks[0].shape != masks[1].shape:
        raise DataError(f"pred {masks[0].shape} and label {masks[1].shape} must be masks of one shape.")
    masks = _without_gaps(masks)
    (ours, predicted), (theirs, true) = (ndimage.label(x, np.ones((3,) * x.ndim)) for x in masks)
    both = masks[0] & masks[1]
    pairs, common = np.unique(ours[both].astype(np.int64) * (true + 1) + theirs[both], return_counts=True)
    rows, columns = np.divmod(pairs, true + 1)
    union = np.bincount(ours[masks[0]])[rows] + np.bincount(theirs[masks[1]])[columns] - common
    fits = common / union >= min_iou
    if (matched := int(fits.sum())) > 1:
        graph = sparse.csr_matrix((fits[fits], (rows[fits], columns[fits])))
        matched = int((maximum_bipartite_matching(graph) >= 0).sum())
    return LesionCounts(matched, predicted - matched, true - matched)
