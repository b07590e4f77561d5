"""A video that is written by several ranks, and by several calls if one is killed."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io.video import open_video
from monai_ext.io.video.writing import write_part, write_video
from monai_ext.utils.files import atomic_write, remove_partial_files

DEFAULT_CRF = 17
PART_FRAMES = 60


class StagedVideo:
    """Frames wait in a folder as arrays until they fill a part, which is then encoded in their place.

    Parts begin at fixed frames, so the file is the same whoever wrote which, and memory and disk hold few raw frames.

    Args:
        folder: for the frames and parts.
        source: the video that they are made from.
        crf: see `write_part`.
    """

    def __init__(self, folder: Path, source: Path, crf: float) -> None:
        self.folder = folder
        self.like = open_video(source)
        self.crf = crf

    def _frame(self, number: int) -> Path:
        return self.folder / f"{number:06d}.npy"

    def _part(self, number: int) -> Path:
        """That holds this frame."""
        return self.folder / f"{number - number % PART_FRAMES:06d}.h264"

    def _numbers(self, number: int) -> range:
        """Of the part that holds this frame."""
        start = number - number % PART_FRAMES
        return range(start, min(start + PART_FRAMES, len(self.like)))

    def missing(self) -> list[int]:
        """The frames that are not there."""
        names = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
        return [
            n for n in range(len(self.like)) if self._part(n).name not in names and self._frame(n).name not in names
        ]

    def _encode(self, number: int) -> None:
        paths = [self._frame(other) for other in self._numbers(number)]
        if not self._part(number).exists():
            write_part(self._part(number), map(np.load, paths), self.like, self.crf)
        for path in paths:
            path.unlink(missing_ok=True)

    def add(self, number: int, pixels: np.ndarray) -> None:
        """Save a frame (1 or 3, rows, columns)."""
        if not self._part(number).exists():
            with atomic_write(self._frame(number)) as file:
                np.save(file, pixels)
        numbers = self._numbers(number)
        if number == numbers[-1] and all(self._frame(other).exists() for other in numbers):
            self._encode(number)

    def finish(self, path: Path) -> None:
        """Once no rank adds any more, write the video, and clear the folder."""
        starts = range(0, len(self.like), PART_FRAMES)
        if not (missing := self.missing()):
            for start in starts:
                self._encode(start)
            whole = self.folder / f".whole{path.suffix}"  # here, so that what a kill leaves of it is cleared too
            write_video(whole, [self._part(start) for start in starts], self.like)
            os.replace(whole, path)
        elif not path.exists():  # which it does if a killed call came this far
            raise DataError(f"{self.folder} lacks frame {missing[0]}. Run the same command again.")
        for leftover in (*self.folder.glob("[0-9]*.npy"), *self.folder.glob("[0-9]*.h264")):
            leftover.unlink()
        remove_partial_files(self.folder, exclusive=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
