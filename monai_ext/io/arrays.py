"""Arrays kept on disk as `.npy` files, and read in blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from monai_ext.utils.files import atomic_write


def save_array(path: Path, array: np.ndarray, durable: bool = True) -> None:
    """Write atomically. `np.save` would hide the reason for a short write."""
    array = np.ascontiguousarray(array)
    with atomic_write(path, durable=durable) as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.tobytes())


def mapped(paths: Mapping[str, Path], build: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Memory maps of the files. They are built if one is missing or cut short, as on a node with its own disk."""
    try:
        return {part: np.load(path, mmap_mode="r") for part, path in paths.items()}
    except (OSError, ValueError, EOFError):
        arrays = build()
    for part, path in paths.items():
        save_array(path, arrays[part])
    return {part: np.load(path, mmap_mode="r") for part, path in paths.items()}
