"""Linear maps along one axis, such as blur and resampling, applied as banded matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from monai_ext.degradation.batches import border_index, new_empty, upload
from monai_ext.degradation.compiled import as_array, loops_for

_TILE = 32  # outputs per matrix product; each reads only its own band, so the cost per voxel is the same at any size
_BATCH_TILE = 256
_CACHED_VALUES = 2**18
_LONG_LINE = 32  # values after the axis, from which a compiled loop beats the matrix products


class Band(NamedTuple):
    """Maps as dense `blocks` (maps, outputs, span); each `tile` of outputs reads from its entry in `starts`."""

    blocks: torch.Tensor
    starts: list[int]
    tile: int


@dataclass(frozen=True)
class Taps:
    """Output i is the sum over t of `weight[i, t] * input[source[i, t]]`."""

    source: np.ndarray
    weight: np.ndarray

    @functools.cached_property
    def band(self) -> Band:
        return _band([self], _TILE, torch.device("cpu"))

    @functools.cached_property
    def narrow_band(self) -> Band:
        return _band([self], _TILE // 2, torch.device("cpu"))

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`source` and `weight` as the compiled loops take them."""
        return np.array(self.source, np.int64, order="C"), np.array(self.weight, np.float32, order="C")

    def then(self, later: Taps) -> Taps:
        """The one map that equals this one followed by `later`."""
        count = len(later.source)
        source = self.source[later.source].reshape(count, -1)
        weight = (self.weight[later.source] * later.weight[..., None]).reshape(count, -1)
        first = source.min(axis=1, keepdims=True)
        width = int((source - first).max()) + 1
        places = source - first + width * np.arange(count)[:, None]
        merged = np.bincount(places.ravel(), weight.ravel(), count * width)
        return Taps(np.minimum(first + np.arange(width), source.max()), merged.reshape(count, width))


def identity_taps(side: int) -> Taps:
    return Taps(np.arange(side)[:, None], np.ones((side, 1)))


@functools.lru_cache(maxsize=32)
def gaussian_taps(side: int, sigma: float, radius: int, border: str = "replicate") -> Taps:
    """A Gaussian of `sigma` samples, cut at `radius`."""
    offsets = np.arange(-radius, radius + 1)
    weight = np.exp(-0.5 * (offsets / max(sigma, 1e-6)) ** 2)
    source = border_index(np.arange(side)[:, None] + offsets, side, border)
    return Taps(source, np.broadcast_to(weight / weight.sum(), source.shape))


def _band(maps: Sequence[Taps], tile: int, device: torch.device) -> Band:
    length = max(len(taps.source) for taps in maps)
    last = np.zeros(math.ceil(length / tile), int)  # the last and the first input that any map reads, in each tile
    first = np.full_like(last, np.iinfo(int).max)
    for taps in maps:
        tiles = np.arange(len(taps.source)) // tile
        np.minimum.at(first, tiles, taps.source.min(1))
        np.maximum.at(last, tiles, taps.source.max(1))
    span = int((last - first).max()) + 1
    first = np.minimum(first, last.max() + 1 - span)
    offsets = (np.arange(length) * span - first.repeat(tile)[:length])[:, None]
    blocks = [np.bincount((t.source + offsets[: len(t.source)]).ravel(), t.weight.ravel(), length * span) for t in maps]
    return Band(upload(blocks, device).view(len(maps), length, span), first.tolist(), tile)


def apply_taps(images: torch.Tensor, axis: int, maps: Sequence[Taps | None]) -> torch.Tensor:
    """Apply a map along `axis` of a batch: one for each sample, or one for all. None leaves a sample as it is.

    Where the maps differ in their number of outputs, the shorter results are followed by zeros.
    """
    if not any(maps):
        return images
    axis %= images.ndim
    side = images.shape[axis]
    known = [taps or identity_taps(side) for taps in maps]
    length = max(len(taps.source) for taps in known)
    after = math.prod(images.shape[axis + 1 :])
    result = new_empty(images, (*images.shape[:axis], length, *images.shape[axis + 1 :]))
    is_single = len(known) == 1 and images.is_cpu
    if is_single and after >= _LONG_LINE and known[0].source.max() < side and (loops := loops_for(images)):
        loops.apply_taps(as_array(images, -1, side, after), *known[0].arrays, as_array(result, -1, length, after))
        return result
    blocks, starts, tile = known[0].band if is_single else _band(known, _BATCH_TILE, images.device)
    span = blocks.shape[2]
    source = images.reshape(len(known), -1, side, after)
    target = result.view(len(known), -1, length, after)
    if after > 1:
        for start, block, out in zip(starts, blocks.split(tile, 1), target.split(tile, 2), strict=True):
            torch.matmul(block[:, None], source.narrow(2, start, span), out=out)
        return result
    count = max(256, _CACHED_VALUES // side) if images.is_cpu else source.shape[1]
    tiles = blocks.mT.split(tile, 2)
    for lines, outputs in zip(source[..., 0].split(count, 1), target[..., 0].split(count, 1), strict=True):
        for start, block, out in zip(starts, tiles, outputs.split(tile, 2), strict=True):
            torch.bmm(lines.narrow(2, start, span), block, out=out)
    return result
