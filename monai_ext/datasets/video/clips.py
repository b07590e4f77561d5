"""Decoding the frames of clips through a bounded cache."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.cases.layouts.clips import Clip
from monai_ext.errors import DataError
from monai_ext.io.depth import sampled_white
from monai_ext.io.formats import read_image
from monai_ext.io.pixels import is_scaled
from monai_ext.io.raster import read_raster
from monai_ext.io.video import open_video
from monai_ext.io.video.base import FrameReader
from monai_ext.utils.caching import BoundedCache

_OPEN_VIDEOS = 4  # each decoder holds some frames of its own
_SAMPLED_FRAMES = 8  # of each clip


def _read_cine(clip: Clip) -> tuple[torch.Tensor, int]:
    """(frames, 1, X, Y), scaled to 0..1 by the whole clip's range, and their size in bytes."""
    array = read_image(clip.path).values.numpy()
    ends = array if clip.range_from is None else read_image(clip.range_from).values.numpy()
    low = float(ends.min())
    frames = np.moveaxis(array, 3, 1).reshape(-1, 1, *array.shape[1:3]).astype(np.float32, order="C")
    return torch.from_numpy((frames - low) / (float(ends.max()) - low or 1)), frames.nbytes


def _read_frame(path: Path, page: int | None = None) -> tuple[torch.Tensor, int]:
    frame = read_raster(path, page)
    if not is_scaled(frame):
        raise DataError(f"{path} holds floats or signed numbers that are not in 0..1. Scale them, or save 16 bits.")
    return frame, frame.nbytes


class FrameCache(BoundedCache):
    """Decoded frames in their own type. A volume can only be read whole, and is one entry.

    Args:
        megabytes: the bound.
        most_frames: a second bound, on the frames of videos, for reading them once from start to end.
    """

    def __init__(self, megabytes: float, most_frames: int | None = None) -> None:
        super().__init__(megabytes)
        self.most_frames = most_frames
        self._readers: dict[tuple[int, int, Path], FrameReader] = {}

    def __reduce__(self) -> Any:
        return type(self), (self.megabytes, self.most_frames)

    def _decode(self, path: Path, number: int) -> tuple[torch.Tensor, int]:
        key = os.getpid(), threading.get_ident(), path  # a forked worker shares its parent's place in an open file
        with self._lock:
            reader = self._readers.pop(key, None)
        reader = reader or open_video(path).reader()
        frame = reader(number)
        with self._lock:
            self._readers = dict([*self._readers.items(), (key, reader)][-_OPEN_VIDEOS:])
        return frame, max(frame.nbytes, int(self.megabytes * 2**20 // self.most_frames) if self.most_frames else 0)

    def frames(self, clip: Clip, numbers: Sequence[int]) -> list[torch.Tensor]:
        """They are read in rising order, since a video cannot be decoded backwards."""
        found = {number: self.frame(clip, number) for number in sorted(set(numbers))}
        return [found[number] for number in numbers]

    def frame(self, clip: Clip, number: int) -> torch.Tensor:
        """(channels, rows, columns). Do not change it."""
        if clip.is_folder:
            file = clip.path / clip.frames[number]
            return self.get(file, lambda: _read_frame(file))
        number += clip.start
        if clip.is_video:
            return self.get((clip.path, number), lambda: self._decode(clip.path, number))
        if clip.is_volume:
            return self.get((clip.path, clip.range_from), lambda: _read_cine(clip))[number]
        return self.get((clip.path, number), lambda: _read_frame(clip.path, number))


def states_white(clip: Clip) -> bool:
    """Whether its frames are scaled as they are read, as those of a volume or of a 10-bit video are."""
    return clip.is_volume or (clip.is_video and open_video(clip.path).bits < 16)


def white_level_of(clips: Sequence[Clip]) -> int:
    """The value of white in the 16-bit frames of those `clips` that do not state it, judged by a sample."""
    cache = FrameCache(0)
    frames = [
        (clip, number)
        for clip in clips
        if not states_white(clip)
        for number in range(0, len(clip), len(clip) // _SAMPLED_FRAMES + 1)
    ]
    return sampled_white(lambda place: cache.frame(*place), frames)
