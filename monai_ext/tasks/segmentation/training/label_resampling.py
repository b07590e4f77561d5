"""Resampling a label map as if each label's mask were interpolated linearly, at the cost of only their borders."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from monai_ext.io.geometry import resize_labels
from monai_ext.tasks.segmentation.prediction.decoding import Taps, taps_between

_VOXELS_AT_ONCE = 2**17
_NEAREST_LEAD = 1e-6  # decides a tie


def _has_mixed_neighbors(label_map: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    """(X, Y, Z) on the new grid."""
    least = most = label_map
    for axis, (low, high, _) in enumerate(taps, 1):
        least = np.minimum(least.take(low, axis), least.take(high, axis))
        most = np.maximum(most.take(low, axis), most.take(high, axis))
    return (least != most).any(0)


def _voted(label_map: np.ndarray, taps: Sequence[Taps], where: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """(channels, voxels): of the eight neighbors of each new voxel, the label that has the most weight among them."""
    ends = [
        ((low[index], 1 - share[index]), (high[index], share[index]))
        for (low, high, share), index in zip(taps, where.T, strict=True)
    ]
    corners = list(itertools.product(*ends))
    labels = np.stack([label_map[:, x, y, z] for (x, _), (y, _), (z, _) in corners])
    weights = np.stack([along_x * along_y * along_z for (_, along_x), (_, along_y), (_, along_z) in corners])
    votes = np.stack([((labels == own).all(1) * weights).sum(0) for own in labels])
    votes += _NEAREST_LEAD * (labels == nearest).all(1)
    return np.take_along_axis(labels, votes.argmax(0)[None, None], 0)[0]


def resample_labels(label_map: np.ndarray, shape: Sequence[int], thick_axis: int) -> np.ndarray:
    """(channels, X, Y, Z) at another `shape`. Along the `thick_axis`, unless that is -1, each slice is the nearest.

    The nearest neighbor alone would move borders by up to half a voxel against the interpolated image.
    """
    result = resize_labels(label_map, shape)
    if result is label_map:
        return result
    taps = taps_between(label_map.shape[1:], shape, thick_axis)
    borders = np.argwhere(_has_mixed_neighbors(label_map, taps))
    for first in range(0, len(borders), _VOXELS_AT_ONCE):
        where = borders[first : first + _VOXELS_AT_ONCE]
        place = (slice(None), *where.T)
        result[place] = _voted(label_map, taps, where, result[place])
    return result
