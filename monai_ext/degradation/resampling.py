"""Resizing. The outer edges of an image stay where they are, so nothing shifts against its labels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.degradation.batches import for_each
from monai_ext.degradation.taps import Taps, apply_taps

RESIZE_MODES = ("area", "bilinear", "bicubic", "antialiased")
FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
_SMALL = 96 * 96  # pixels up to which torch's own kernels beat building the matrices


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    d = np.minimum(np.abs(distance), 2)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


def _around(old: int, new: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs within `reach` of each output's center, and their distances from it."""
    centers = ((np.arange(new) + 0.5) * (old / new) - 0.5)[:, None]
    source = np.floor(centers - reach).astype(int) + 1 + np.arange(math.ceil(2 * reach))
    return source, source - centers


@functools.lru_cache(maxsize=256)
def resize_taps(old: int, new: int, mode: str) -> Taps:
    """Resampling from `old` to `new` samples; see `resize` for the modes."""
    if mode == "area":
        first = np.arange(new)[:, None] * old // new
        end = -(-np.arange(1, new + 1)[:, None] * old // new)
        source = first + np.arange((end - first).max())
        weight = (source < end) / (end - first)
    elif mode == "bilinear":
        source, distance = _around(old, new, 1)
        weight = 1 - np.abs(distance)
    elif mode == "bicubic":
        source, distance = _around(old, new, 2)
        weight = _cubic(distance, -0.75)
    elif mode == "antialiased":
        stretch = max(1.0, old / new)
        source, distance = _around(old, new, 2 * stretch)
        weight = _cubic(distance / stretch, -0.5) * ((source >= 0) & (source < old))
        weight /= weight.sum(axis=1, keepdims=True)
    else:
        raise ValueError(f"mode must be one of {', '.join(RESIZE_MODES)}; got {mode!r}.")
    return Taps(np.minimum(np.maximum(source, 0), old - 1), weight)


def thick_slice_taps(side: int, voxels: float, profile: str) -> Taps | None:
    """Acquire contiguous slices about `voxels` thick, and interpolate them linearly back onto the old grid.

    The thickness is rounded so that a whole number of slices fills the axis. A "box" slice is the mean over its
    thickness; a "gaussian" one has that as its full width at half maximum. None if slices are no thicker than voxels.
    """
    count = max(1, round(side / voxels))
    if count >= side:
        return None
    pitch = side / count
    if profile == "box":
        source, distance = _around(side, count, (pitch + 1) / 2)
        weight = np.clip((pitch + 1) / 2 - np.abs(distance), 0, 1)
    else:
        sigma = pitch / FWHM_PER_SIGMA
        source, distance = _around(side, count, 4 * sigma + 0.5)
        weight = np.exp(-0.5 * (distance / sigma) ** 2) * (np.abs(distance) <= 4 * sigma + 0.5)
    acquire = Taps(source.clip(0, side - 1), weight / weight.sum(axis=1, keepdims=True))
    return acquire.then(resize_taps(count, side, "bilinear"))


def resize(
    images: torch.Tensor,
    size: Sequence[int] | Sequence[Sequence[int]],
    mode: str | Sequence[str],
    sizes: Sequence[Sequence[int]] | None = None,
) -> torch.Tensor:
    """Resize the last two or three axes of a batch.

    Args:
        images: (batch, ..., sides).
        size: the new sides, for all samples or for each.
        mode: for all or each. "area", "bilinear" and "bicubic" are torch's, without antialiasing; "antialiased" is
            Pillow's bicubic. Overshoot is not clipped.
        sizes: the present sides of each sample, if they differ.
    """
    given: Any = size
    targets = [list(own) for own in (given if isinstance(given[0], Sequence) else [given] * len(images))]
    axes = len(targets[0])
    modes = for_each(mode, len(images))
    present = [list(own) for own in sizes or [images.shape[-axes:]] * len(images)]
    if targets == present:
        window: Any = (..., *(slice(max(sides)) for sides in zip(*targets, strict=True)))
        return images[window]
    is_whole = len(images) == 1 and present[0] == list(images.shape[-2:])
    if is_whole and modes[0] in RESIZE_MODES[:3] and max(math.prod(targets[0]), math.prod(present[0])) <= _SMALL:
        return F.interpolate(images.flatten(1, -3), targets[0], mode=modes[0]).view(*images.shape[:-2], *targets[0])
    for axis in range(-axes, 0):
        maps = [resize_taps(old[axis], new[axis], how) for old, new, how in zip(present, targets, modes, strict=True)]
        images = apply_taps(images, axis, maps)
    return images
