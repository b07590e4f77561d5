"""Whether the structures of a case really overlap, or only share some voxels at their borders."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from monai_ext.cases.scans.reading import Truth

_BORDER_SHARE = 0.05  # of the smaller structure
_BORDER_VOXELS = 8


def real_overlaps(truth: Truth, sizes: Mapping[int, int]) -> list[list[int]]:
    """The pairs of values that share more than a border's voxels, given the `sizes` of the labels as drawn."""
    shown = truth.array.flat[truth.covered[:, 1]]
    pairs = []
    for value in np.unique(truth.covered[:, 0]).tolist():
        others, counts = np.unique(shown[truth.covered[:, 0] == value], return_counts=True)
        for other, count in zip(others.tolist(), counts.tolist(), strict=True):
            smaller = min(sizes[value], sizes[other])
            if 2 * count > smaller or count > max(_BORDER_VOXELS, _BORDER_SHARE * smaller):
                pairs.append([value, other])
    return pairs
