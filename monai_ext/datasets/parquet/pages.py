"""Where the values of an uncompressed parquet column lie in its file, so that one can be read without the others."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.utils.files import read_at

_HEADER_BYTES = 2**16
_DATA_PAGE = 0
_DATA_PAGE_V2 = 3
_PLAIN = 0
_MAX_NESTING = 4


class _Header:
    """A page header, in Thrift's compact protocol: nested fields by number. It holds no lists or floats."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.size = 0
        self.fields = self._struct(0)

    def _byte(self) -> int:
        self.size += 1
        return self.block[self.size - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return value
        raise ValueError("an endless number")

    def _signed(self) -> int:
        value = self._unsigned()
        return value >> 1 ^ -(value & 1)

    def _struct(self, depth: int) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while byte := self._byte():
            number = number + (byte >> 4) if byte >> 4 else self._signed()
            kind = byte & 15
            if kind in (4, 5, 6):
                fields[number] = self._signed()
            elif kind == 8:  # bytes, which only the statistics have
                self.size = self._unsigned() + self.size
            elif kind == 12 and depth < _MAX_NESTING:
                fields[number] = self._struct(depth + 1)
            elif kind not in (1, 2):  # a flag is its own type
                raise ValueError("an unknown field")
        return fields


def _length_at(path: Path, offset: int) -> int:
    return int.from_bytes(read_at(path, offset, 4), "little")


def locate_values(path: Path, start: int, size: int, count: int) -> np.ndarray | None:
    """(count, 2): the offset and length of each value in a column chunk of optional, plainly encoded byte strings.

    None if the chunk is anything else or holds another number of values; pyarrow then reads it, or names its fault.
    """
    found: list[tuple[int, int]] = []
    end = start + size
    try:
        while start < end:
            header = _Header(read_at(path, start, _HEADER_BYTES))
            kind = header.fields[1]
            position = start + header.size
            start = position + header.fields[3]
            if kind == _DATA_PAGE and header.fields[5][2] == _PLAIN:
                position += 4 + _length_at(path, position)  # which rows are null
            elif kind == _DATA_PAGE_V2 and header.fields[8][4] == _PLAIN:
                position += header.fields[8][5] + header.fields[8][6]
            else:
                return None
            if not 0 < header.fields[3] <= size or position < 0:
                return None
            while position < start and len(found) <= count:
                found.append((position + 4, _length_at(path, position)))
                position = sum(found[-1])
            if position != start:
                return None
    except (IndexError, KeyError, TypeError, ValueError):
        return None
    return np.array(found, np.int64).reshape(-1, 2) if len(found) == count and start == end else None
