"""Sliding windows whose sums are handed on slab by slab, so that memory does not grow with the image."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from monai.data.utils import compute_importance_map
from monai.utils import ensure_tuple_rep

Box = Sequence[range]
Head = tuple[torch.Tensor, torch.Tensor]
Predict = Callable[[torch.Tensor], Iterable[torch.Tensor]]


def _starts(side: int, size: int, overlap: float) -> list[int]:
    """As MONAI places them: evenly, with the last pushed back inside. A window that is too large is centered."""
    if side <= size:
        return [-((size - side) // 2)]
    step = max(1, int(size * (1 - overlap)))
    return [*range(0, side - size, step), side - size]


def _spread_starts(side: int, size: int, overlap: float) -> list[int]:
    """As nnU-Net places them: with at least that overlap, and equally far apart from one end to the other."""
    if side <= size:
        return _starts(side, size, overlap)
    gaps = math.ceil((side - size) / (size * (1 - overlap)))
    return [round((side - size) / gaps * number) for number in range(gaps + 1)]


def _voxel_gaussian(size: Sequence[int], sigma_scale: Sequence[float] | float) -> torch.Tensor:
    """nnU-Net's weights. They peak on a voxel, and are no smaller than half precision can hold."""
    weights = torch.tensor(10.0)
    for side, scale in zip(size, ensure_tuple_rep(sigma_scale, len(size)), strict=True):
        weights = weights[..., None] * torch.exp(-0.5 * ((torch.arange(side) - side // 2) / (scale * side)) ** 2)
    return weights.clamp(min=2**-24)


def _within(box: Box, origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(part.start - first, part.stop - first) for part, first in zip(box, origin, strict=True))


def _common(one: Box, other: Box) -> list[range]:
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]


class Windows:
    """The windows over one image, with the weights of MONAI's `SlidingWindowInferer`.

    Args:
        image: (channels, X, Y, Z).
        predict: gives one or more versions of the logits (windows, `outputs`, x, y, z) of a batch, to be averaged.
        outputs: the number of channels of the logits.
        size: of a window.
        overlap: of neighboring windows, as a share, by axis.
        batch: the windows in one call of `predict`.
        mode: "gaussian" or "constant".
        sigma_scale: the Gaussian's deviation, as a share of the size.
        like_nnunet: the windows lie where nnU-Net puts them, and have its Gaussian.
        head: the weight (outputs, features) and the bias of a network's last layer, where `predict` gives that layer's
            input. The layer is linear, so it is applied once, to the average.
        device: of the sums.

    Attributes:
        channels: of the sums.
        count: of the windows.
        on_progress: gets the share of a window that has just been added.
    """

    def __init__(
        self,
        image: torch.Tensor,
        predict: Predict,
        outputs: int,
        size: Sequence[int],
        overlap: Sequence[float],
        batch: int,
        mode: str,
        sigma_scale: Sequence[float] | float,
        like_nnunet: bool,
        head: Head | None,
        device: torch.device,
    ) -> None:
        self.image = image
        self.predict = predict
        self.outputs = outputs
        self.size = list(size)
        self.batch = batch
        self.shape = list(image.shape[1:])
        place = _spread_starts if like_nnunet else _starts
        self.starts = [place(*parts) for parts in zip(self.shape, size, overlap, strict=True)]
        if like_nnunet and mode == "gaussian":
            weights = _voxel_gaussian(size, sigma_scale)
        else:
            weights = compute_importance_map(tuple(size), mode, sigma_scale)
        self.weights = weights.to(device, non_blocking=True)
        self.head = None if head is None else [part.to(device) for part in head]
        self.channels = outputs if head is None else head[0].shape[1]
        self.count = math.prod(map(len, self.starts))
        self.on_progress: Callable[[float], None] = lambda share: None

    def logits_of(self, averages: torch.Tensor) -> torch.Tensor:
        """(..., outputs) for the averages (..., channels)."""
        if self.head is None:
            return averages
        with torch.autocast(averages.device.type.replace("meta", "cpu"), enabled=False):
            return F.linear(averages, *self.head)

    def box(self, start: Sequence[int]) -> list[range]:
        return [range(first, first + side) for first, side in zip(start, self.size, strict=True)]

    def cut(self, start: Sequence[int]) -> torch.Tensor:
        """One window of the image; what lies outside is 0."""
        pads: list[int] = []
        for part, side in zip(self.box(start), self.shape, strict=True):
            pads = [-part.start, part.stop - side, *pads]  # a negative pad crops
        return F.pad(self.image, pads)


class Column:
    """The averaged logits in a `box` of the image, which `read` gives along `axis`, in slabs of up to `thickness`.

    It holds the sums of one window's depth and one slab. Windows that reach into other columns are run there again.
    """

    def __init__(self, windows: Windows, box: Box, axis: int, thickness: int) -> None:
        self.windows = windows
        self.box = list(box)
        self.axis = axis
        self._cleared = box[axis].start
        near = [
            [first for first in starts if first < part.stop and first + side > part.start]
            for starts, part, side in zip(windows.starts, box, windows.size, strict=True)
        ]
        self._waiting = deque(sorted(itertools.product(*near), key=lambda start: start[axis]))
        self._depth = min(len(box[axis]), windows.size[axis] + thickness)
        sides = [self._depth if number == axis else len(part) for number, part in enumerate(box)]
        self._sums = torch.zeros(*sides, windows.channels, device=windows.weights.device)
        self._weights = torch.zeros(*sides, 1, device=windows.weights.device)

    def _pieces(self, box: Box) -> Iterator[tuple[list[range], tuple[slice, ...]]]:
        """The parts of a box, with their places in the sums, which wrap around along the axis."""
        origin = [part.start for part in self.box]
        first = box[self.axis].start
        end = box[self.axis].stop
        while first < end:
            origin[self.axis] = first - (first - self.box[self.axis].start) % self._depth
            piece = list(box)
            piece[self.axis] = range(first, min(end, origin[self.axis] + self._depth))
            yield piece, _within(piece, origin)
            first = piece[self.axis].stop

    def _span(self, first: int, end: int) -> list[range]:
        return [range(first, end) if number == self.axis else part for number, part in enumerate(self.box)]

    def _add(self, starts: Sequence[Sequence[int]]) -> None:
        windows = self.windows
        kept = self._span(self._cleared, self.box[self.axis].stop)
        for version in windows.predict(torch.stack([windows.cut(start) for start in starts])):
            for logits, start in zip(version.movedim(1, -1).to(self._sums.device), starts, strict=True):
                for piece, place in self._pieces(_common(windows.box(start), kept)):
                    part = _within(piece, start)
                    weights = windows.weights[part][..., None]
                    self._sums[place].addcmul_(logits[part], weights)
                    self._weights[place].add_(weights)
            del version, logits  # or the next version would be made while this one is held
        for box in map(windows.box, starts):
            in_image = _common(box, list(map(range, windows.shape)))
            windows.on_progress(math.prod(map(len, _common(box, self.box))) / math.prod(map(len, in_image)))

    def read(self, first: int, end: int) -> torch.Tensor:
        """(x, y, z, outputs) of these planes. Neither number may be lower than in the call before."""
        for _, place in self._pieces(self._span(self._cleared, min(first, self._cleared + self._depth))):
            self._sums[place].zero_()
            self._weights[place].zero_()
        self._cleared = first
        due = []
        while self._waiting and self._waiting[0][self.axis] < end:
            start = self._waiting.popleft()
            if start[self.axis] + self.windows.size[self.axis] > first:
                due.append(start)
        for number in range(0, len(due), self.windows.batch):
            self._add(due[number : number + self.windows.batch])
        parts = [self._sums[place] / self._weights[place] for _, place in self._pieces(self._span(first, end))]
        return self.windows.logits_of(parts[0] if len(parts) == 1 else torch.cat(parts, self.axis))
