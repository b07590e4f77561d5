"""What video files and cines have in common."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.io.dicom.decoding import MAX_FRAME_PIXELS

BT709 = 1  # the codes of ITU-T H.273
UNSPECIFIED = 2
BT601 = 6
LIMITED_RANGE = 1
FULL_RANGE = 2  # FFmpeg's

FrameReader = Callable[[int], torch.Tensor]


class Colors(NamedTuple):
    """How colors are to be stored, in the codes of ITU-T H.273."""

    matrix: int = BT709
    is_full_range: bool = False
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED


class Video:
    """The index of a file's frames. It keeps no file open.

    Attributes:
        times: when each frame is shown, and then when the last one ends, in units of `time_base` seconds.
        rate: the nominal frames per second.
        colors: for a video that is made from this one.
        pixel_aspect: a pixel's width over its height.
        bits: of each stored value. Frames of fewer than 16 are scaled to the whole range of their type.
        notes: what to warn of, each a sentence that follows the file's name.
    """

    times: np.ndarray
    time_base: Fraction
    rate: Fraction
    bits: int

    def __init__(self, path: Path) -> None:
        self.path = path
        self.colors = Colors()
        self.pixel_aspect = Fraction(1)
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self.times) - 1

    def seconds(self) -> np.ndarray:
        """When each frame is shown, counted from the first."""
        return (self.times[:-1] - self.times[0]) * float(self.time_base)

    def reader(self) -> FrameReader:
        """Gives a frame by its number: upright, (1 or 3, rows, columns), and uint8 or, above 8 bits, uint16.

        It is fastest when the numbers rise. It serves one thread of one process.
        """
        raise NotImplementedError

    def _check_size(self, rows: int, columns: int) -> None:
        if not 0 < rows * columns <= MAX_FRAME_PIXELS:
            raise DataError(
                f"{self.path} claims frames of {columns} x {rows} pixels; the limit is {MAX_FRAME_PIXELS:,} pixels. "
                "Its header is damaged, or the video must be cropped."
            )


def channels_first(pixels: np.ndarray) -> torch.Tensor:
    """A copy of (rows, columns) or (rows, columns, channels), which shares no memory with a decoder."""
    return torch.from_numpy(np.array(np.atleast_3d(pixels).transpose(2, 0, 1), order="C"))
