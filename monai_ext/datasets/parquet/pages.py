"""Where the values of an uncompressed parquet column lie in its file, so that one can be read without the others.

pyarrow cannot tell: its metadata ends at the column chunk, and it reads no less than a row group. The manual promises
that plain tables are read row by row with no cache, in 40 MB for 120,000 rows, and their stored runs are shuffled in
full. Both need the page headers, which are read here.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, BinaryIO

# Thrift's types. Those between the flags and the bytes are numbers.
_LAST_FLAG = 2
_BYTES = 8
_STRUCT = 12
# The fields of a page header.
_SIZE = 3
_DATA_PAGE = 5
_DATA_PAGE_V2 = 8
_PLAIN = 0


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        has_more, digit = divmod(ord(file.read(1)), 128)
        value += digit << shift
        if not has_more:
            break
    return value


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """Fields by number, in Thrift's compact protocol. A page header has no lists, floats or negative numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := ord(file.read(1)):
        step, kind = divmod(byte, 16)
        number += step
        if kind == _STRUCT:
            fields[number] = _read_struct(file)
        elif kind == _BYTES:
            file.seek(_read_varint(file), os.SEEK_CUR)
        elif kind > _LAST_FLAG:
            fields[number] = _read_varint(file) // 2  # the lowest bit is the sign
    return fields


def _skip_value(file: BinaryIO) -> tuple[int, int]:
    """Move past bytes that follow their length, and return their offset and that length."""
    length = int.from_bytes(file.read(4), "little")
    return file.seek(length, os.SEEK_CUR) - length, length


def locate_values(path: Path, start: int, size: int, count: int) -> list[tuple[int, int]] | None:
    """The offset and length of each value in a column chunk of optional, plainly encoded byte strings.

    None if the chunk is anything else or holds another number of values; pyarrow then reads it, or names its fault.
    """
    found: list[tuple[int, int]] = []
    with contextlib.suppress(Exception), open(path, "rb", buffering=0) as file:  # damage raises many kinds
        file.seek(start)
        while file.tell() < start + size:
            header = _read_struct(file)
            end = file.tell() + header[_SIZE]
            if page := header.get(_DATA_PAGE_V2):
                encoding = page[4]
                file.seek(page[5] + page[6], os.SEEK_CUR)  # which rows are null
            else:
                encoding = header[_DATA_PAGE][2]
                _skip_value(file)  # likewise
            while file.tell() < end and len(found) < count:
                found.append(_skip_value(file))
            if encoding != _PLAIN or file.tell() != end:
                return None
        if len(found) == count and file.tell() == start + size:
            return found
    return None
