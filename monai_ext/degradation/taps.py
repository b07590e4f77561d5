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


def _reach(maps: Sequence[Taps], bounds: np.ndarray, extreme: np.ufunc) -> np.ndarray:
    """The first or last input that any map reads, in each tile of outputs."""
    longest, *others = sorted(maps, key=lambda taps: -len(taps.source))
    reach = extreme.reduceat(longest.source.ravel(), bounds * longest.source.shape[1])
    for taps in others:
        own = extreme.reduceat(taps.source.ravel(), bounds[bounds < len(taps.source)] * taps.source.shape[1])
        reach[: len(own)] = extreme(reach[: len(own)], own)
    return reach


def _band(maps: Sequence[Taps], tile: int, device: torch.device) -> Band:
    length = max(len(taps.source) for taps in maps)
    bounds = np.arange(0, length, tile)
    first, last = (_reach(maps, bounds, extreme) for extreme in (np.minimum, np.maximum))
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
    axis, side = axis % images.ndim, images.shape[axis]
    known = [taps or identity_taps(side) for taps in maps]
    after = math.prod(images.shape[axis + 1 :])
    loops = loops_for(images) if after >= _LONG_LINE and len(known) == 1 else None
    if loops and known[0].source.max() < side:
        length = len(known[0].source)
        result = new_empty(images, (*images.shape[:axis], length, *images.shape[axis + 1 :]))
        loops.apply_taps(as_array(images, -1, side, after), *known[0].arrays, as_array(result, -1, length, after))
        return result
    single_on_cpu = len(known) == 1 and images.is_cpu
    blocks, starts, tile = known[0].band if single_on_cpu else _band(known, _BATCH_TILE, images.device)
    length, span = blocks.shape[1:]
    source = images.reshape(len(known), -1, side, after)
    whole = result = new_empty(source, (*source.shape[:2], length, after))
    if not single_on_cpu:
        for start, block, target in zip(starts, blocks.split(tile, 1), result.split(tile, 2), strict=True):
            band = source.narrow(2, start, span)
            target.copy_((band[..., 0] @ block.mT)[..., None] if after == 1 else block[:, None] @ band)
    elif after == 1:
        rows = max(256, _CACHED_VALUES // side)
        tiles = blocks[0].T.split(tile, 1)
        source = source.reshape(-1, side)
        result = result.view(-1, length)
        for lines, targets in zip(source.split(rows), result.split(rows), strict=True):
            for start, block, target in zip(starts, tiles, targets.split(tile, 1), strict=True):
                torch.mm(lines.narrow(1, start, span), block, out=target)
    else:
        source, blocks = source[0], blocks.expand(source.shape[1], -1, -1)
        for start, block, target in zip(starts, blocks.split(tile, 1), result[0].split(tile, 1), strict=True):
            torch.bmm(block, source.narrow(1, start, span), out=target)
    return whole.view(*images.shape[:axis], length, *images.shape[axis + 1 :])
