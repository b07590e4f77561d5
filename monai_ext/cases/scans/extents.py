"""Where a scan's contents and labels lie, and how thick the labels are."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

MARGIN = 2


def content_mask(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Where any channel (X, Y, Z) differs from its first voxel, as the inside of a masked or padded scan does."""
    mask = channels[0] != channels[0][0, 0, 0]
    for channel in channels[1:]:
        mask |= channel != channel[0, 0, 0]
    return mask


def nonzero_mask(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Where any channel (X, Y, Z) is not 0."""
    return functools.reduce(np.logical_or, (channel != 0 for channel in channels))


def content_box(mask: np.ndarray, margin: int = MARGIN) -> list[list[int]]:
    """By axis, the first index and the end of a mask with a `margin`; everything if it is empty.

    MONAI's `generate_spatial_bounding_box` copies the mask, and is over ten times slower on a large scan.
    """
    used = [np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    return [
        [max(0, int(places[0]) - margin), min(side, int(places[-1]) + 1 + margin)] if len(places) else [0, side]
        for places, side in zip(used, mask.shape, strict=True)
    ]


def label_extents(label_map: np.ndarray, values: Sequence[int]) -> tuple[list[list[list[int]]], list[list[int]]]:
    """For each of the `values` that occur in (X, Y, Z), its box, and by axis the number of straight runs through it."""
    if values[-1] > len(values) + 2**12:
        first = int(values[0] > 0)  # find_objects makes a list as long as the largest value
        label_map = np.searchsorted(values, label_map) + first
        values = range(first, first + len(values))
    found = ndimage.find_objects(label_map)
    whole = tuple(map(slice, [0] * 3, label_map.shape))
    boxes = []
    runs = []
    for value in values:
        box = (found[value - 1] if 0 < value <= len(found) else None) or whole  # a label may be covered wholly
        boxes.append([[part.start, part.stop] for part in box])
        mask = label_map[box] == value if value else np.ones((1, 1, 1), bool)
        planes = (np.moveaxis(mask, axis, 0) for axis in range(3))
        runs.append([int(np.count_nonzero(own[0]) + np.count_nonzero(own[1:] > own[:-1])) or 1 for own in planes])
    return boxes, runs
