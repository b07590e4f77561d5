"""Arrays kept on disk as `.npy` files: outputs, and caches that are read in blocks."""

from __future__ import annotations

import contextlib
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import WriteError
from monai_ext.utils.files import atomic_write, read_at, write_json

logger = logging.getLogger(__name__)


def _checksum(array: np.ndarray) -> bytes:
    layout = repr((array.shape, array.dtype.str)).encode()
    return zlib.crc32(np.ascontiguousarray(array).data, zlib.crc32(layout)).to_bytes(4, "little")


def save_array(path: Path, array: np.ndarray, durable: bool = True, checksum: bool = False) -> None:
    """Write atomically. `np.save` would hide the reason for a short write.

    A `checksum` follows the values, where `np.load` does not look, so it is replaced together with them.
    """
    array = np.ascontiguousarray(array)
    with atomic_write(path, durable=durable) as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
        if checksum:
            file.write(_checksum(array))


@contextlib.contextmanager
def _unless_deleted() -> Iterator[None]:
    """Pass over a write that fails only because its folder, or its half-written file, is deleted meanwhile."""
    try:
        yield
    except WriteError as error:
        cause = error.__cause__
        if isinstance(cause, FileExistsError):  # from a folder that vanished within mkdir, unless a file is in the way
            is_deleted = os.path.isdir(cause.filename) or not os.path.lexists(cause.filename)
        else:
            is_deleted = isinstance(cause, FileNotFoundError)
        if not is_deleted:
            raise


def save_note(path: Path, value: Any) -> None:
    """Write JSON into a cache, which may be deleted at any moment."""
    with _unless_deleted():
        write_json(path, value, durable=False)


def _is_intact(path: Path) -> bool:
    """Whether a file matches its checksum. One that is missing, or was written without any, is no cause for warning."""
    with contextlib.suppress(Exception):  # a damaged header makes NumPy raise many kinds
        array = np.load(path, mmap_mode="r")
        stored = read_at(path, array.offset + array.nbytes, 5)
        if not stored or stored == _checksum(array):
            return bool(stored)
    if path.exists():
        logger.warning("The cache file %s is damaged, and is made again. If this recurs, check the disk.", path)
    return False


def _maps(paths: Mapping[str, Path]) -> dict[str, np.ndarray]:
    """NumPy would resolve a `Path`, folder by folder, which takes longer than mapping its file."""
    return {part: np.load(str(path), mmap_mode="r") for part, path in paths.items()}


def mapped(
    paths: Mapping[str, Path], build: Callable[[], Mapping[str, np.ndarray]], verify: bool = False
) -> dict[str, np.ndarray]:
    """Memory maps of cache files. They are built if one is missing or cut short, as on a node with its own disk.

    The cache may be deleted at any moment. If that happens while they are written, the arrays are given from memory.

    Args:
        paths: the files, by the names of their arrays.
        build: makes all the arrays.
        verify: also build them if one fails its checksum. This reads them whole, so do it once, at start-up.
    """
    stale = [path for path in paths.values() if verify and not _is_intact(path)]
    if not stale:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return _maps(paths)
    arrays = build()
    with _unless_deleted(), contextlib.suppress(FileNotFoundError):
        for part, path in paths.items():
            save_array(path, arrays[part], durable=False, checksum=True)  # after a power cut, `verify` mends it
        return _maps(paths)
    return {part: np.ascontiguousarray(arrays[part]) for part in paths}
