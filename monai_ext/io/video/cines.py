"""DICOM files whose frames follow each other in time, as in ultrasound and angiography.

Only the elements that describe the pixels and their times are kept, so nothing of the patient can pass on.
"""

from __future__ import annotations

import contextlib
import math
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError, MonaiExtError
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.decoding import decoded_frames
from monai_ext.io.dicom.folders import header_of
from monai_ext.io.dicom.headers import (
    DAMAGED,
    OTHER,
    frame_count,
    is_dicom,
    library,
    optional_numbers,
    read_start,
    text,
)
from monai_ext.io.pixels import to_type
from monai_ext.io.video.base import FrameReader, Video, channels_first
from monai_ext.utils.files import read_at

_IMAGE_GROUP = 0x0028  # the elements that describe the pixels
_RATES = ("CineRate", "RecommendedDisplayFrameRate")
_MOVING = ("US", "IVUS", "XA", "RF", "ES")
_TICKS = 90_000
_USUAL_RATE = 25
_SHORTEST_MS = 1
_LONGEST_MS = 3_600_000


def is_cine(path: Path) -> bool:
    """Whether it has several frames that are no volume's, and states their times or is of a modality that films."""
    with contextlib.suppress(MonaiExtError):
        if is_dicom(path) and header_of(path).kind in (OTHER, DAMAGED):
            with blaming(path):
                dataset = read_start(path).dataset
                is_timed = any(text(dataset, keyword) for keyword in ("FrameTime", "FrameTimeVector", *_RATES))
                return frame_count(dataset) > 1 and (is_timed or text(dataset, "Modality") in _MOVING)
    return False


def _milliseconds(dataset: Any, count: int) -> list[float] | None:
    """How long each frame is shown."""
    gaps = optional_numbers(dataset, "FrameTimeVector")[1:]
    stated = [
        gaps + gaps[-1:],
        optional_numbers(dataset, "FrameTime")[:1] * count,
        *([1000 / rate for rate in optional_numbers(dataset, keyword)[:1] if rate] * count for keyword in _RATES),
    ]
    valid = (ms for ms in stated if len(ms) == count and _SHORTEST_MS <= min(ms) <= max(ms) <= _LONGEST_MS)
    return next(valid, None)


class Cine(Video):
    """Gray frames are scaled from the range that their stored bits allow, with no window. White is high."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with blaming(path):
            start = read_start(path)
            dataset = start.dataset
            self._pixels = start.pixels()
            self._pixels.options.update(number_of_frames=1, extended_offsets=None)  # frames are decoded one by one
            self._description = dataset.group_dataset(_IMAGE_GROUP)
            self._count = frame_count(dataset)
            self.bits = dataset.BitsStored
            self._check_encoding()
            self.frame(self._count - 1)  # which a file that is cut off lacks
            self._keep_times(dataset)
            sides = optional_numbers(dataset, "PixelAspectRatio") or optional_numbers(dataset, "PixelSpacing")
            if len(sides) == 2 and min(sides) > 0:
                self.pixel_aspect = Fraction(sides[1] / sides[0]).limit_denominator(1000) or Fraction(1)
            if text(dataset, "BurnedInAnnotation") == "YES":
                self.notes.append("says that text in its frames identifies the patient. That text stays in them.")
        self.frame(0)

    def _check_encoding(self) -> None:
        syntax = self._pixels.syntax
        image = self._description
        if syntax.is_deflated or syntax in library().uid.MPEGTransferSyntaxes or not syntax.is_little_endian:
            raise DataError(f"{self.path} is stored as {syntax.name}. Export it plain little endian, or as an MP4.")
        if image.BitsAllocated not in (8, 16) or not 1 <= self.bits <= image.BitsAllocated:
            raise DataError(f"{self.path} stores {self.bits} of {image.BitsAllocated} bits. Export 8 or 16.")
        self._check_size(image.Rows, image.Columns)

    def _keep_times(self, dataset: Any) -> None:
        if (shown := _milliseconds(dataset, self._count)) is None:
            self.notes.append(f"states no valid frame time, and is taken to have {_USUAL_RATE} frames a second.")
            shown = [1000 / _USUAL_RATE] * self._count
        ticks = np.array(shown) * _TICKS / 1000
        if math.isclose(min(shown), max(shown)):  # rounding each time on its own would make the rate vary
            ticks = ticks.round()
        self.times = np.append(0, ticks.cumsum()).round().astype(np.int64)
        self.time_base = Fraction(1, _TICKS)
        self.rate = Fraction(_TICKS, round(float(np.median(ticks))))

    def _stored(self, number: int) -> bytes:
        """A frame's bytes, as a file of that one frame would hold them."""
        offset, length, syntax, _ = self._pixels
        if syntax.is_encapsulated:
            encaps = library().encaps
            with open(self.path, "rb") as file:
                file.seek(offset)
                return encaps.encapsulate([encaps.get_frame(file, number, number_of_frames=self._count)])
        image = self._description
        samples = 2 if image.PhotometricInterpretation == "YBR_FULL_422" else image.SamplesPerPixel
        size = image.Rows * image.Columns * samples * image.BitsAllocated // 8
        return read_at(self.path, offset + number * size, min(size, length - number * size))

    def frame(self, number: int) -> torch.Tensor:
        """See `reader`."""
        with blaming(self.path):
            values = next(decoded_frames(self._stored(number), self._pixels, self.path, as_rgb=True))
            meaning = self._description.PhotometricInterpretation
            if meaning == "PALETTE COLOR":
                colors = library().pixels.apply_color_lut(values, self._description)[..., :3]
                return channels_first((colors >> 8 * (colors.itemsize - 1)).astype(np.uint8))
        top = 2**self.bits - 1
        dtype = np.uint8 if self.bits <= 8 else np.uint16
        levels = values.astype(np.float32)
        if values.dtype.kind == "i":
            levels += (top + 1) // 2
        if meaning == "MONOCHROME1":
            levels = top - levels
        return channels_first(to_type(levels * (np.iinfo(dtype).max / top), dtype))

    def reader(self) -> FrameReader:
        return self.frame
