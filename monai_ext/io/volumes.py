"""Volumes in any format, which is chosen by the ending of the file's name.

To add a format, write a module with the contents of `VolumeFormat`, and list it in `FORMATS`.
"""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from monai_ext.io.geometry import MAX_VOXELS as MAX_VOXELS
from monai_ext.io.geometry import Grid, Volume
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import visible

FORMATS = ["monai_ext.io.nifti"]  # the first also gets the names that no format claims


class VolumeFormat(Protocol):
    """What a format's module holds. Its functions keep the promises of their namesakes below."""

    NAME: str
    SUFFIXES: tuple[str, ...]  # in lower case, each with its dot

    def volume_files(self, path: Path) -> list[Path]: ...

    def read_grid(self, path: Path) -> Grid: ...

    def read_volume(self, path: Path) -> Volume: ...

    def write_volume(self, path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray | None) -> None: ...


def _formats() -> list[VolumeFormat]:
    return [cast(VolumeFormat, importlib.import_module(name)) for name in FORMATS]


def _suffix(path: PathLike) -> str:
    """The longest of the formats' endings that the name has; empty if it has none."""
    suffixes = (suffix for kind in _formats() for suffix in kind.SUFFIXES)
    return max(filter(str(path).lower().endswith, suffixes), key=len, default="")


def _format_of(path: PathLike) -> VolumeFormat:
    formats, suffix = _formats(), _suffix(path)
    return next((kind for kind in formats if suffix in kind.SUFFIXES), formats[0])


def describe_formats() -> str:
    """The formats with their endings, for messages."""
    return ", ".join(f"{kind.NAME} ({', '.join(kind.SUFFIXES)})" for kind in _formats())


def is_volume(path: PathLike) -> bool:
    """Whether the name has a format's ending, in any case."""
    return bool(_suffix(path))


def stem(path: PathLike) -> str:
    """The file's name without folders, of either system, and without its format's ending."""
    name = re.split(r"[\\/]", str(path))[-1]
    return name[: len(name) - len(_suffix(name))]


def volume_files(path: Path) -> list[Path]:
    """All the files that hold a volume, given any of them. The one with the header comes first."""
    return _format_of(path).volume_files(path)


def list_volumes(folder: Path) -> list[Path]:
    """The volumes in a folder. One of several files is listed by its header, unless that is missing."""
    headers = {path: volume_files(path)[0] for path in visible(folder) if is_volume(path) and not path.is_dir()}
    return [path for path, header in headers.items() if _suffix(header) == _suffix(path) or not header.exists()]


def read_grid(path: PathLike) -> Grid:
    """Read only where a volume's voxels lie. The errors are those of `read_volume`."""
    return _format_of(path).read_grid(Path(path))


def read_volume(path: PathLike) -> Volume:
    """Read a volume whole, and check it.

    Args:
        path: the file, or any of the files, that hold it.

    Returns:
        Its `array` (channels, X, Y, Z) in the file's axis order, and its `grid`, with an affine to RAS+ millimeters.

    Raises:
        DataError: naming the file, when it is missing, truncated, fails its checksum or claims over `MAX_VOXELS`.
    """
    return _format_of(path).read_volume(Path(path))


def write_volume(path: PathLike, array: np.ndarray, like: Grid, voxel_map: np.ndarray | None = None) -> None:
    """Write a volume atomically, in the place in space that another has.

    Args:
        path: its ending, such as `.nii.gz`, chooses the format.
        array: (X, Y, Z) or (channels, X, Y, Z). It is stored in its own type, unscaled.
        like: the other volume's grid, from a file of any format. NIfTI keeps a NIfTI file's qform, sform and units.
        voxel_map: (4, 4), from the array's voxel indices to those of `like`, if the two grids differ.

    Raises:
        WriteError: when the disk is full or the folder is not writable.
    """
    _format_of(path).write_volume(Path(path), array, like, voxel_map)
