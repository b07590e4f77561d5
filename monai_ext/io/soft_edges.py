"""Telling the labels of a map from the values that antialiasing, resizing or compression has put between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

CLASS_NUMBERS = 64  # a map of whole numbers below this counts classes, and holds no brightness
FEWEST_BLENDS = 2  # a single thin value may be a label for borders

_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.25  # of cubic interpolation, at most
_NEARLY_WHITE = 0.97
_FLAT_SHARE = 0.1  # of a flat value's pixels, at least this many equal all their neighbors
_LEAST_IN_A_HALF = 0.2  # of the blends, among the dark ones and among the bright ones
_ROUGH_SHARE = 0.3  # of the blended pixels, at most this many are mid-gray and on no slope
_STRAY_SHARE = 0.05  # of the mid-gray pixels, at most this many lie far from the outline
_WIDEST_EDGE = 20  # pixels
_RIM_BRIGHTNESS = 0.85
_MOST_LISTED = 4096


class Levels(NamedTuple):
    """What the gray values of a label map or mask show.

    Attributes:
        values: those that occur, in order; the lowest 4,096 of them.
        is_one_mask: no value but 0 and white fills an area.
        is_blended: most of the values lie only on the edges of what is drawn.
        is_soft: those are the narrow edges of one white mask.
    """

    values: list[float]
    is_one_mask: bool
    is_blended: bool = False
    is_soft: bool = False


def _with_neighbors(array: np.ndarray, first_axis: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each axis, the value before each pixel and the one after it. Beyond the border, that is its own."""
    for axis in range(first_axis, array.ndim):
        if array.shape[axis] > 1:
            rows = np.moveaxis(array, axis, 0)
            padded = np.concatenate([rows[:1], rows, rows[-1:]])
            yield np.moveaxis(padded[:-2], 0, axis), np.moveaxis(padded[2:], 0, axis)


def _inner(array: np.ndarray) -> np.ndarray:
    """Where a pixel equals all its neighbors."""
    inner = np.ones_like(array, bool)
    for before, after in _with_neighbors(array):
        inner &= (before == array) & (after == array)
    return inner


def flat_values(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values that occur, their counts, and whether each fills an area."""
    values, counts = np.unique(array, return_counts=True)
    on_rims = np.bincount(np.searchsorted(values, array[~_inner(array)]), minlength=len(values))
    return values, counts, counts - on_rims >= _FLAT_SHARE * counts


def on_slopes(pixels: np.ndarray) -> np.ndarray:
    """Where a pixel of (channels, ...) lies between its two neighbors along some axis, and equals neither."""
    found = np.zeros(pixels.shape[1:], bool)
    for before, after in _with_neighbors(pixels, 1):
        is_between = (np.minimum(before, after) <= pixels) & (pixels <= np.maximum(before, after))
        found |= is_between.all(0) & (before != pixels).any(0) & (after != pixels).any(0)
    return found


def _white(highest: float) -> int:
    return next((white for white in _WHITES if highest <= _OVERSHOOT * white), _WHITES[-1])


def _are_edges(array: np.ndarray, thin: np.ndarray) -> bool:
    """Whether the `thin` values are both dark and bright, and fall from what is drawn to the background."""
    half = float(array.max()) / 2
    if min(np.mean(thin <= half), np.mean(thin >= half)) < _LEAST_IN_A_HALF:
        return False
    is_drawn = array > 0
    is_within = _inner(is_drawn)
    rim = array[is_drawn & ~is_within]
    core = array[is_drawn & is_within]
    return bool(rim.size and core.size and rim.mean() < _RIM_BRIGHTNESS * core.mean())


def _is_narrow(is_middle: np.ndarray, is_bright: np.ndarray) -> bool:
    """Whether the mid-gray pixels keep to a band along the outline of the bright ones, as those of a scan do not."""
    outline = is_bright & ~_inner(is_bright)
    count = np.count_nonzero(is_middle)
    width = count / np.count_nonzero(outline)
    if width > _WIDEST_EDGE:
        return False
    band = ndimage.maximum_filter(outline, 2 * int(width / 2) + 5)
    return bool(np.count_nonzero(is_middle & ~band) <= _STRAY_SHARE * max(count, np.count_nonzero(outline)))


def levels_of(array: np.ndarray) -> Levels:
    """The `Levels` of a 2D or 3D array of finite values."""
    stored = array.ravel("K")
    drawn = np.unique(stored[stored != 0])
    listed = (drawn if stored.all() else np.union1d(drawn, [0]))[:_MOST_LISTED].tolist()
    if array.dtype.kind == "f" and len(drawn) > 1:  # or the faint tail of a blur would have most of the values
        scale = 255 if _white(drawn[-1]) == 1 else 1
        array = np.rint(scale * array.clip(0))
    highest = float(array.max())
    white = _white(highest)
    if len(drawn) < 2 or highest < CLASS_NUMBERS:
        return Levels(listed, highest in (0, white))
    values, counts, is_flat = flat_values(array)
    thin = values[~is_flat & (values > 0) & (values < highest)]
    is_white = np.abs(values / white - 1) <= 1 - _NEARLY_WHITE
    is_one_mask = bool((is_white | (values == 0))[is_flat].all())
    if len(thin) < max(FEWEST_BLENDS, is_flat.sum()) or 0 not in values[is_flat] or not _are_edges(array, thin):
        return Levels(listed, is_one_mask)
    is_thin = np.isin(array, thin)
    is_middle = is_thin & (array > highest / 8) & (array < highest * 7 / 8)
    if np.count_nonzero(is_middle & ~on_slopes(array[None])) > _ROUGH_SHARE * np.count_nonzero(is_thin):
        return Levels(listed, is_one_mask)
    is_mostly_white = counts[is_white].sum() >= counts[values > highest / 2].max()
    is_soft = is_one_mask and is_mostly_white and _is_narrow(is_middle, array > highest / 2)
    return Levels(listed, is_one_mask, True, bool(is_soft))


def over_half(array: np.ndarray) -> np.ndarray:
    """Where a mask is over half of white, which is 1, 255 or 65,535."""
    return array > _white(float(array.max())) / 2


def hardened(array: np.ndarray) -> np.ndarray:
    """A mask with soft edges as 0 and 1, and any other array as it is."""
    highest = array.max()
    if np.isfinite(array).all() and ((array > 0) & (array < highest)).any() and levels_of(array).is_soft:
        return over_half(array).view(np.uint8)
    return array
