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
from monai_ext.io.dicom.decoding import decoded_frames
from monai_ext.io.dicom.folders import header_of
from monai_ext.io.dicom.headers import (
    DAMAGED,
    OTHER,
    blaming,
    frame_count,
    is_dicom,
    library,
    optional_numbers,
    read_start,
    text,
)
from monai_ext.io.video.base import FrameReader, Video, channels_first
from monai_ext.utils.files import read_at

_PIXEL_ELEMENTS = (
    *("Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation"),
)
_PALETTE_ELEMENTS = range(0x00281101, 0x00281225)
_RATES = ("CineRate", "RecommendedDisplayFrameRate")
_MOVING = ("US", "IVUS", "XA", "RF", "ES")
_TICKS = 90_000
_USUAL_RATE = 25
_SHORTEST_MS = 1
_LONGEST_MS = 3_600_000
_ITEM_BYTES = 8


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
            dataset, length, self._start, _ = read_start(path)
            self._keep_description(dataset)
            self._count = frame_count(dataset)
            self._check_length(length)
            self._keep_times(dataset)
            sides = optional_numbers(dataset, "PixelAspectRatio") or optional_numbers(dataset, "PixelSpacing")
            if len(sides) == 2 and min(sides) > 0:
                self.pixel_aspect = Fraction(sides[1] / sides[0]).limit_denominator(1000) or Fraction(1)
            if text(dataset, "BurnedInAnnotation") == "YES":
                self.notes.append("says that text in its frames identifies the patient. That text stays in them.")
        self.frame(0)

    def _keep_description(self, dataset: Any) -> None:
        self._like = like = library().Dataset()
        for tag in dataset.keys():  # noqa: SIM118 - iterating over a data set would convert the patient's elements
            if tag in _PALETTE_ELEMENTS or library().datadict.keyword_for_tag(tag) in _PIXEL_ELEMENTS:
                like[tag] = dataset[tag]
        uid = library().uid
        usual = uid.ImplicitVRLittleEndian if dataset.original_encoding[0] else uid.ExplicitVRLittleEndian
        like.file_meta = library().dataset.FileMetaDataset()
        like.file_meta.TransferSyntaxUID = syntax = dataset.file_meta.get("TransferSyntaxUID", usual)
        if syntax.is_deflated or syntax in uid.MPEGTransferSyntaxes or not syntax.is_little_endian:
            raise DataError(f"{self.path} is stored as {syntax.name}. Export it plain little endian, or as an MP4.")
        if like.BitsAllocated not in (8, 16) or not 1 <= like.BitsStored <= like.BitsAllocated:
            raise DataError(f"{self.path} stores {like.BitsStored} of {like.BitsAllocated} bits. Export 8 or 16.")
        self.bits = like.BitsStored
        self._check_size(like.Rows, like.Columns)
        samples = 2 if like.PhotometricInterpretation == "YBR_FULL_422" else like.SamplesPerPixel
        self._frame_bytes = (
            0 if syntax.is_encapsulated else like.Rows * like.Columns * samples * like.BitsAllocated // 8
        )

    def _check_length(self, length: int | None) -> None:
        if length is None:
            raise EOFError("it ends before its pixels")
        if self._frame_bytes:
            found = min(length, self.path.stat().st_size - self._start) // self._frame_bytes
        else:
            with open(self.path, "rb") as file:
                file.seek(self._start)
                library().encaps.parse_basic_offsets(file)
                found, places = library().encaps.parse_fragments(file)
                size = int.from_bytes(read_at(self.path, places[-1] + 4, 4), "little")
                found -= places[-1] + _ITEM_BYTES + size > self.path.stat().st_size
            self._places = np.array(places) if found == self._count else None
        if found < self._count:
            raise EOFError(f"it has {found:,} of {self._count:,} frames")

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
        if self._frame_bytes:
            return read_at(self.path, self._start + number * self._frame_bytes, self._frame_bytes)
        encaps = library().encaps
        with open(self.path, "rb") as file:
            if self._places is None:  # frames of several fragments
                file.seek(self._start)
                return encaps.encapsulate([encaps.get_frame(file, number, number_of_frames=self._count)])
            file.seek(self._places[number])
            return encaps.encapsulate([next(encaps.generate_fragments(file))])

    def frame(self, number: int) -> torch.Tensor:
        """See `reader`."""
        with blaming(self.path):
            one = library().Dataset()
            one.update(self._like)
            one.file_meta = self._like.file_meta
            one.PixelData = self._stored(number)
            values = next(decoded_frames(one, self.path, as_rgb=True))
            if one.PhotometricInterpretation == "PALETTE COLOR":
                colors = library().pixels.apply_color_lut(values, one)[..., :3]
                return channels_first((colors >> 8 * (colors.itemsize - 1)).astype(np.uint8))
            top = 2**one.BitsStored - 1
            dtype = np.uint8 if one.BitsStored <= 8 else np.uint16
            values = values.astype(np.float32) + (top + 1) // 2 * (values.dtype.kind == "i")
            values = top - values if one.PhotometricInterpretation == "MONOCHROME1" else values
            return channels_first(np.rint(values.clip(0, top) * (np.iinfo(dtype).max / top)).astype(dtype))

    def reader(self) -> FrameReader:
        return self.frame
