"""From logits on one grid to labels on another, block by block, without interpolating where the label is certain."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.degradation.batches import upload
from monai_ext.regions import BITS

_VALUES_AT_ONCE = 2**22
_SLAB_VALUES = 2**25
_VALUES_PER_NEW_VOXEL = 4  # that the decoder holds


class Taps(NamedTuple):
    """Along one axis: for each new voxel its two old neighbors, and the weight of the second."""

    low: np.ndarray
    high: np.ndarray
    share: np.ndarray

    @classmethod
    def between(cls, old: int, new: int, nearest: bool = False) -> Taps:
        """For two grids whose outer faces coincide."""
        doubled = (2 * np.arange(new) + 1) * old
        low, rest = np.divmod((doubled - new).clip(0, 2 * new * (old - 1)), 2 * new)
        if nearest:
            low = doubled // (2 * new)
            rest = 0 * rest
        return cls(low, low + (rest > 0), rest / (2 * new))

    def part(self, wanted: range) -> tuple[range, Taps]:
        """The old voxels that some new ones need, and the taps counted from the first of those."""
        low, high, share = (values[wanted.start : wanted.stop] for values in self)
        return range(int(low[0]), int(high[-1]) + 1), Taps(low - low[0], high - low[0], share)


def taps_between(old: Sequence[int], new: Sequence[int], thick_axis: int = -1) -> list[Taps]:
    """By axis, for two shapes. Along the `thick_axis`, unless that is -1, each slice is the nearest one."""
    sides = zip(old, new, strict=True)
    return [Taps.between(*ends, nearest=axis == thick_axis) for axis, ends in enumerate(sides)]


def interpolated(values: torch.Tensor, taps: Sequence[Taps]) -> torch.Tensor:
    """(x, y, z, channels) on the new grid."""
    for axis, (low, high, share) in enumerate(taps):
        if share.any() or not np.array_equal(low, np.arange(values.shape[axis])):
            ends = (values.index_select(axis, upload(index, values.device, np.int64)) for index in (low, high))
            values = next(ends).lerp_(next(ends), upload(share, values.device).view(-1, *[1] * (3 - axis)))
    return values


def largest_channel(logits: torch.Tensor) -> torch.Tensor:
    """`argmax` over the last axis. On a CPU it is NumPy's, which is vectorized."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _smallest_type(largest: int) -> Any:
    return np.uint8 if largest < 256 else np.min_scalar_type(-largest - 1)


class Decoder:
    """Gives each voxel the label that it would get if all channels were interpolated linearly.

    Where a new voxel's old neighbors agree, so does any mix of their logits. Only the other voxels are interpolated.

    Args:
        values: the label value for each channel. The largest channel wins.

    Attributes:
        channels: of the result.
        dtype: its type.
    """

    channels = 1

    def __init__(self, values: Sequence[int]) -> None:
        self.values = torch.from_numpy(np.array(values, _smallest_type(max(values))))
        self.dtype = self.values.dtype

    def _codes(self, logits: torch.Tensor) -> torch.Tensor:
        return largest_channel(logits).int()

    def _mixed(self, logits: torch.Tensor, taps: Sequence[Sequence[torch.Tensor]], where: torch.Tensor) -> torch.Tensor:
        rows = where.new_zeros(len(where), 1)
        weights = logits.new_ones(len(where), 1)
        for side, (ends, shares), index in zip(logits.shape, taps, where.unbind(1), strict=False):
            rows = (rows[:, :, None] * side + ends[index][:, None]).flatten(1)
            weights = (weights[:, :, None] * shares[index][:, None]).flatten(1)
        return self._codes(F.embedding_bag(rows, logits.flatten(0, 2), per_sample_weights=weights, mode="sum"))

    def _decide(self, logits: torch.Tensor, taps: Sequence[Taps]) -> torch.Tensor:
        """The codes (x, y, z) on the new grid, on the host."""
        logits = logits.float().contiguous()
        device = logits.device
        on_device = []
        least = most = self._codes(logits)
        for axis, (low, high, share) in enumerate(taps):
            count = 2 if share.any() else 1
            ends = upload(np.stack([low, high][:count], 1), device, np.int64)
            on_device.append((ends, upload(np.stack([1 - share, share][:count], 1), device)))
            least = torch.minimum(*(least.index_select(axis, ends[:, end]) for end in (0, -1)))
            most = torch.maximum(*(most.index_select(axis, ends[:, end]) for end in (0, -1)))
        is_open = least != most
        chunks = is_open.nonzero().split(max(1, _VALUES_AT_ONCE // max(64, logits.shape[-1])))
        if decided := [self._mixed(logits, on_device, where) for where in chunks if len(where)]:
            least.masked_scatter_(is_open, torch.cat(decided))
        return least.cpu()

    def __call__(self, logits: torch.Tensor, taps: Sequence[Taps]) -> torch.Tensor:
        """The result (channels, x, y, z), on the host, for logits (x, y, z, outputs)."""
        return self.values[self._decide(logits, taps)][None]


class PaintingDecoder(Decoder):
    """For regions: gives the `painted` value of the last channel that is above the `threshold`."""

    def __init__(self, painted: Sequence[int], threshold: float) -> None:
        super().__init__([0, *painted])
        self.threshold = threshold

    def _codes(self, logits: torch.Tensor) -> torch.Tensor:
        numbers = torch.arange(1, logits.shape[-1] + 1, dtype=torch.int32, device=logits.device)
        return ((logits > self.threshold) * numbers).amax(-1)


class BitDecoder(Decoder):
    """For `count` structures that may overlap: gives a bit for each that is above the `threshold`."""

    def __init__(self, count: int, threshold: float) -> None:
        super().__init__([2 ** min(count, BITS) - 1])
        self.channels = -(-count // BITS)
        self.threshold = threshold

    def _codes(self, logits: torch.Tensor) -> torch.Tensor:
        bits = 2 ** torch.arange(logits.shape[-1], dtype=torch.int32, device=logits.device)
        return ((logits > self.threshold) * bits).sum(-1, dtype=torch.int32)

    def __call__(self, logits: torch.Tensor, taps: Sequence[Taps]) -> torch.Tensor:
        return torch.stack([self._decide(part, taps).to(self.dtype) for part in logits.split(BITS, -1)])


Reader = Callable[[int, int], torch.Tensor]


def slab_thickness(old: Sequence[range], new: Sequence[range], axis: int, channels: int) -> int:
    """The old planes along `axis` that are decoded at once, for one box on both grids."""
    values = max(channels * math.prod(map(len, old)), _VALUES_PER_NEW_VOXEL * math.prod(map(len, new)))
    return max(3, _SLAB_VALUES * len(old[axis]) // values)


def decode(
    open_column: Callable[[Sequence[range], int], Reader],
    decoder: Decoder,
    taps: Sequence[Taps],
    axis: int,
    tiles: Sequence[int],
    channels: int,
) -> torch.Tensor:
    """The label values (channels, X, Y, Z) on the new grid.

    Args:
        open_column: for a box of the old grid and a slab's thickness, gives a function that reads its slabs in order.
        decoder: decides.
        taps: by axis.
        axis: the slabs follow each other along this one.
        tiles: by axis, into how many columns the image is cut; 1 for `axis`.
        channels: of the logits.
    """
    shape = [len(own.low) for own in taps]
    labels = torch.empty([decoder.channels, *shape], dtype=decoder.dtype)
    edges = [np.unique(np.linspace(0, side, count + 1).astype(int)) for side, count in zip(shape, tiles, strict=True)]
    for new in itertools.product(*(itertools.starmap(range, itertools.pairwise(own.tolist())) for own in edges)):
        box, near = map(list, zip(*(own.part(wanted) for own, wanted in zip(taps, new, strict=True)), strict=True))
        thickness = slab_thickness(box, new, axis, channels)
        read = open_column(box, thickness)
        first = 0
        place = [slice(part.start, part.stop) for part in new]
        while first < shape[axis]:
            end = int(np.searchsorted(taps[axis].high, taps[axis].low[first] + thickness))
            old, near[axis] = taps[axis].part(range(first, end))
            place[axis] = slice(first, end)
            first = end
            labels[(slice(None), *place)] = decoder(read(old.start, old.stop), near)
        del read  # before the next column takes its memory
    return labels


def decode_logits(logits: torch.Tensor, decoder: Decoder, taps: Sequence[Taps]) -> torch.Tensor:
    """The label values on the new grid, for logits (channels, X, Y, Z) that are all there."""
    whole = logits.movedim(0, -1)
    axis = int(np.argmax(np.array(logits.shape[1:]) > 1))

    def open_column(box: Sequence[range], _: int) -> Reader:
        place = [slice(None) if number == axis else slice(part.start, part.stop) for number, part in enumerate(box)]
        return lambda first, end: whole[tuple(place)].narrow(axis, first, end - first)

    return decode(open_column, decoder, taps, axis, [1] * 3, len(logits))
