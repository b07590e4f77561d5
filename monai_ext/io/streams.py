"""Measuring compressed data in little memory, before a library that would unpack all of it gets the file."""

from __future__ import annotations

import zlib
from typing import Any

MAX_DEFLATE_RATIO = 1032
_CHUNK = 2**22


def inflated_size(file: Any, limit: int, is_raw: bool = False) -> int:
    """The unpacked size of gzip or zlib streams, or of one raw stream, from the file's position to just over `limit`.

    Raises:
        EOFError: when a stream ends early.
        zlib.error: when it is damaged, or fails its checksum.
    """
    size = 0
    data = file.read(_CHUNK)
    while data and size < limit:
        stream = zlib.decompressobj(-zlib.MAX_WBITS if is_raw else zlib.MAX_WBITS | 32)
        while not stream.eof and size <= limit:
            part = stream.decompress(data, _CHUNK)
            size += len(part)
            data = stream.unused_data or stream.unconsumed_tail or file.read(_CHUNK)
            if not (part or data or stream.eof):
                raise EOFError("its compressed stream ends early")
        if is_raw:
            break
    return size
