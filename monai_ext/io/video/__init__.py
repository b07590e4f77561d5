"""Video files and DICOM cines, read and written a frame at a time."""

from __future__ import annotations

from pathlib import Path

from monai_ext.io.dicom.headers import cache_key
from monai_ext.io.video.base import Video
from monai_ext.io.video.cines import Cine, is_cine
from monai_ext.io.video.movies import Movie, is_movie
from monai_ext.utils.caching import BoundedCache

_BYTES_PER_FRAME = 24
_BYTES_PER_FILE = 2000
_indexes = BoundedCache(256)


def is_video(path: Path) -> bool:
    """Whether it has a video file's ending, or is a DICOM cine."""
    return is_movie(path) or is_cine(path)


def open_video(path: Path) -> Video:
    """Find the frames of a video file or a cine. That is remembered until the file changes.

    Raises:
        DataError: naming the file, when it is damaged, cut off or holds no frames.
    """

    def index() -> tuple[Video, int]:
        video = Movie(path) if is_movie(path) else Cine(path)
        return video, _BYTES_PER_FILE + _BYTES_PER_FRAME * len(video)

    return _indexes.get(cache_key(path), index)
