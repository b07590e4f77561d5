"""bcolz arrays of images, read with Blosc alone."""

from __future__ import annotations

import math
import struct
from pathlib import Path

import numpy as np
import torch

from monai_ext.errors import DataError, require
from monai_ext.utils.files import read_at, read_json

MAX_CHUNK_BYTES = 2**28
_TYPES = ("float32", "float64", "float16", "uint8")
_PREFIX = 16  # bytes before a chunk's Blosc frame
_AGAIN = "Fetch the array again."


def is_bcolz(path: Path) -> bool:
    return (path / "meta" / "storage").is_file()


class BcolzArray:
    """The rows of an array (images, 3, rows, columns). One chunk at a time is held in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        sizes, storage = (read_json(path / "meta" / name) for name in ("sizes", "storage"))
        try:
            self.shape = tuple(sizes["shape"])
            self.chunk_rows = storage["chunklen"]
            dtype = storage["dtype"]
        except (KeyError, TypeError) as error:
            raise DataError(f"{path / 'meta'} lacks the shape, dtype or chunklen. {_AGAIN}") from error
        whole = all(type(number) is int and 0 < number < 2**31 for number in (*self.shape, self.chunk_rows))
        if not whole or len(self.shape) != 4 or self.shape[1] != 3 or dtype not in _TYPES:
            raise DataError(f"{path} is {self.shape} of {dtype}. It must be (images, 3, rows, columns) of numbers.")
        self.dtype = np.dtype(dtype)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self._row_bytes * min(self.chunk_rows, len(self)) > MAX_CHUNK_BYTES:
            raise DataError(f"{path} claims chunks over the limit of {MAX_CHUNK_BYTES >> 20} MB. {_AGAIN}")
        self._held = -1, np.empty(0)

    def __len__(self) -> int:
        return self.shape[0]

    def _chunk(self, number: int) -> np.ndarray:
        path = self.path / "data" / f"__{number}.blp"
        rows = min(self.chunk_rows, len(self) - number * self.chunk_rows)
        header = read_at(path, 0, 2 * _PREFIX).ljust(2 * _PREFIX, b"\0")
        decoded, size = struct.unpack_from("<I4xI", header, _PREFIX + 4)
        if header[:4] != b"blpk" or decoded != rows * self._row_bytes or size != path.stat().st_size - _PREFIX:
            raise DataError(f"{path} is cut short, or does not hold the {rows} rows that it should. {_AGAIN}")
        blosc = require("blosc", "Reading bcolz arrays")
        try:
            raw = blosc.decompress(read_at(path, _PREFIX, size))
        except Exception as error:  # Blosc has an exception class of its own, in its extension
            raise DataError(f"{path} is damaged: {error}. {_AGAIN}") from error
        return np.frombuffer(raw, self.dtype).reshape(rows, *self.shape[1:])

    def __getitem__(self, index: int) -> torch.Tensor:
        """An image in RGB, as uint8 or float32."""
        number, row = divmod(index, self.chunk_rows)
        held = self._held
        if held[0] != number:
            held = number, self._chunk(number)
            self._held = held
        return torch.from_numpy(held[1][row, ::-1].astype(np.uint8 if self.dtype == np.uint8 else np.float32))

    def blank_rows(self) -> int:
        """How many rows at the end of the last chunk are all 0, as a writer that never flushed leaves them."""
        last = self._chunk((len(self) - 1) // self.chunk_rows)
        return len(last) - len(np.trim_zeros([row.any() for row in last], "b"))
