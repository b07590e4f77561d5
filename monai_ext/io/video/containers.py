"""Opening MP4, AVI and Matroska files through PyAV, and telling whether they are whole."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError, require
from monai_ext.io import damage
from monai_ext.io.damage import COPY_AGAIN
from monai_ext.utils.files import read_at

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_NEEDED_PARTS = (b"RIFF", b"mdat", b"moov", b"moof", _SEGMENT)  # cameras append data of their own after these

blaming = functools.partial(damage.blaming, complaint="is damaged, cut off, or no MP4, AVI or MKV file")


def library() -> Any:
    return require("av", "Reading and writing video files", "video")


def open_container(path: Path, formats: Sequence[str] = ("mov", "matroska", "avi")) -> Any:
    """For reading. FFmpeg gets this local file alone: no URL, and nothing that a playlist under its name lists.

    Args:
        path: made absolute, since FFmpeg takes what precedes a colon for a protocol.
        formats: FFmpeg's names of those that it may have.
    """
    options = {"format_whitelist": ",".join(formats), "protocol_whitelist": "file"}
    only = formats[0] if len(formats) == 1 else None
    lenient = {"metadata_errors": "replace"} if library().__version__.startswith("18.") else {}  # later ones always are
    return library().open(str(path.absolute()), format=only, container_options=options, **lenient)


def _part_size(start: bytes) -> tuple[bytes, int]:
    """The kind and the bytes of the top-level box, chunk or element that begins so; 0 if it does not say."""
    if start[:4] == b"RIFF":
        size = int.from_bytes(start[4:8], "little")
        return start[:4], 8 + size
    if start[:4] in (_EBML, _SEGMENT):
        width = 9 - start[4].bit_length()
        unknown = 2 ** (7 * width) - 1  # as in a live recording
        size = int.from_bytes(start[4 : 4 + width], "big") & unknown
        return start[:4], 0 if size == unknown else 4 + width + size
    size, kind, large = struct.unpack(">I4sQ", start)
    return kind, large if size == 1 else size


def check_whole(path: Path) -> None:
    """FFmpeg reads a file that is cut off as a shorter video, without a word."""
    place = 0
    length = path.stat().st_size
    while len(start := read_at(path, place, 16)) == 16:
        kind, size = _part_size(start)
        if place + size > length and kind in _NEEDED_PARTS:
            raise DataError(f"{path} is cut off: it has {length:,} of at least {place + size:,} bytes. {COPY_AGAIN}")
        if size < 8 or place + size > length:
            return
        place += size
