"""Telling the labels of a map from the values that antialiasing, resizing or compression has put between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

CLASS_NUMBERS = 64  # a map of whole numbers below this counts classes, and holds no brightness
FEWEST_BLENDS = 2  # a single thin value may be a label for borders

_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.25  # of cubic interpolation, at most
_NEARLY_WHITE = 0.97
_FLAT_SHARE = 0.1  # of a flat value's pixels, at least this many equal all their neighbors
_SLOPE_SHARE = 0.6
_WIDEST_EDGE = 8  # pixels
_RIM_BRIGHTNESS = 0.85
_MOST_LISTED = 4096


class Levels(NamedTuple):
    """What the gray values of a label map or mask show.

    Attributes:
        values: those that occur, in order; the lowest 4,096 of them.
        is_blended: most of them lie only on the edges of what is drawn.
        is_one_mask: no value but 0 and white fills an area.
        reaches_white: more pixels are white, or nearly so, than have any other bright value.
    """

    values: list[float]
    is_blended: bool
    is_one_mask: bool
    reaches_white: bool

    @property
    def is_soft(self) -> bool:
        """Whether it is one white mask with soft edges."""
        return self.is_blended and self.is_one_mask and self.reaches_white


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
    """Whether the `thin` values form narrow slopes, which fall from what is drawn to the background."""
    highest = float(array.max())
    if not thin.min() <= highest / 2 <= thin.max():
        return False
    middle = np.isin(array, thin[(thin > highest / 8) & (thin < highest * 7 / 8)])
    count = np.count_nonzero(middle)
    if np.count_nonzero(on_slopes(array[None])[middle]) < _SLOPE_SHARE * count:
        return False
    is_bright = array > highest / 2
    if count > _WIDEST_EDGE * np.count_nonzero(is_bright & ~_inner(is_bright)):
        return False
    is_drawn = array > 0
    is_within = _inner(is_drawn)
    rim = array[is_drawn & ~is_within]
    core = array[is_drawn & is_within]
    return bool(rim.size and core.size and rim.mean() < _RIM_BRIGHTNESS * core.mean())


def levels_of(array: np.ndarray) -> Levels:
    """The `Levels` of a 2D or 3D array of finite values."""
    highest = float(array.max())
    white = _white(highest)
    is_fractional = white == 1 and array.dtype.kind == "f"
    stored = array.ravel("K")
    drawn = np.unique(stored[stored != 0])
    if len(drawn) < 2 or (highest < CLASS_NUMBERS and not is_fractional):  # the usual maps, without the slow part
        numbers = drawn if stored.all() else np.union1d(drawn, [0])
        return Levels(numbers[:_MOST_LISTED].tolist(), False, highest in (0, white), highest == white)
    values, counts, is_flat = flat_values(array)
    thin = values[~is_flat & (values > 0) & (values < highest)]
    may_be_blended = len(thin) >= max(FEWEST_BLENDS, is_flat.sum()) and 0 in values[is_flat]
    is_white = np.abs(values / white - 1) <= 1 - _NEARLY_WHITE
    return Levels(
        values[:_MOST_LISTED].tolist(),
        is_blended=bool(may_be_blended) and _are_edges(array, thin),
        is_one_mask=bool((is_white | (values == 0))[is_flat].all()),
        reaches_white=bool(counts[is_white].sum() >= counts[values > highest / 2].max(initial=1)),
    )


def over_half(array: np.ndarray) -> np.ndarray:
    """Where a mask is over half of white, which is 1, 255 or 65,535."""
    return array > _white(float(array.max())) / 2


def hardened(array: np.ndarray) -> np.ndarray:
    """A mask with soft edges as 0 and 1, and any other array as it is."""
    highest = array.max()
    if np.isfinite(array).all() and ((array > 0) & (array < highest)).any() and levels_of(array).is_soft:
        return over_half(array).view(np.uint8)
    return array
