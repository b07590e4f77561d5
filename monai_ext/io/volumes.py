"""Volumes in any format, which is chosen by the ending of the file's name or, failing that, by its contents.

To add a format, write a module with the contents of `VolumeFormat`, and list it in `FORMATS`.
"""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from monai_ext.io.geometry import MAX_VOXELS as MAX_VOXELS
from monai_ext.io.geometry import Grid, Volume
from monai_ext.io.raster import is_raster
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import visible

# The first also gets the paths that no format claims.
FORMATS = ["monai_ext.io.nifti", "monai_ext.io.itk", "monai_ext.io.tiff", "monai_ext.io.dicom"]


class VolumeFormat(Protocol):
    """What a format's module holds. Its functions keep the promises of their namesakes below.

    Its `write_volume` gets an array with channels, and always a `voxel_map`.
    It may also hold `own_ending`; `claims(path)`, if the ending does not decide; `list_volumes`, if a volume is not
    a file; and `library()`, which imports an extra.
    """

    NAME: str
    SUFFIXES: tuple[str, ...]  # in lower case, each with its dot

    def volume_files(self, path: Path) -> list[Path]: ...

    def read_grid(self, path: Path) -> Grid: ...

    def read_volume(self, path: Path) -> Volume: ...

    def write_volume(self, path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None: ...


def _formats() -> list[VolumeFormat]:
    return [cast(VolumeFormat, importlib.import_module(name)) for name in FORMATS]


def _suffix(path: PathLike) -> str:
    """The longest of the formats' endings that the name has; empty if it has none."""
    suffixes = (suffix for kind in _formats() for suffix in kind.SUFFIXES)
    return max(filter(str(path).lower().endswith, suffixes), key=len, default="")


def _format_of(path: PathLike) -> VolumeFormat:
    formats = _formats()
    suffix = _suffix(path)
    named = (kind for kind in formats if suffix in kind.SUFFIXES)
    claiming = (kind for kind in formats if hasattr(kind, "claims") and kind.claims(Path(path)))
    return next(named, None) or next(claiming, formats[0])


def describe_formats() -> str:
    """The formats with their endings, for messages."""
    return ", ".join(f"{kind.NAME} ({', '.join(kind.SUFFIXES)})" for kind in _formats())


def has_volume_ending(path: PathLike) -> bool:
    """Whether the name has a format's ending, in any case."""
    return bool(_suffix(path))


def is_volume(path: PathLike) -> bool:
    """Whether a format takes it. A TIFF must be a stack, and DICOM may be a folder or a file with any name."""
    kind = _format_of(path)
    return kind.claims(Path(path)) if hasattr(kind, "claims") else has_volume_ending(path)


def own_ending(path: PathLike) -> str:
    """The ending of a result that goes back in the format of this volume."""
    kind = _format_of(path)
    return kind.own_ending(Path(path)) if hasattr(kind, "own_ending") else ".nii.gz"


def require_library(path: PathLike) -> None:
    """Raise `MissingExtraError` if this volume's format needs an extra that is not installed."""
    if hasattr(kind := _format_of(path), "library"):
        kind.library()


def stem(path: PathLike) -> str:
    """The file's name without folders, of either system, and without the ending of a volume or a 2D image."""
    name = re.split(r"[\\/]", str(path))[-1]
    if name in ("", ".", ".."):
        name = os.path.basename(os.path.abspath(path))
    if suffix := _suffix(name):
        return name[: -len(suffix)]
    return os.path.splitext(name)[0] if is_raster(name) else name


def volume_files(path: Path) -> list[Path]:
    """All the files that hold a volume, given any of them. The one with the header comes first."""
    return _format_of(path).volume_files(path)


def list_volumes(folder: Path) -> list[Path]:
    """The volumes whose files lie in a folder itself.

    One of several files is listed by its header, unless that is missing. A DICOM series is listed as the folder if it
    is the only one there, and else by its first file.
    """
    listers = [kind for kind in _formats() if hasattr(kind, "list_volumes")]
    named = [path for path in visible(folder) if _suffix(path) and _format_of(path) not in listers]
    headers = {path: volume_files(path)[0] for path in named if not path.is_dir() and is_volume(path)}
    files = [path for path, header in headers.items() if _suffix(header) == _suffix(path) or not header.exists()]
    return files + [path for kind in listers for path in kind.list_volumes(folder)]


def read_grid(path: PathLike) -> Grid:
    """Read only where a volume's voxels lie. The errors are those of `read_volume`."""
    return _format_of(path).read_grid(Path(path))


def read_volume(path: PathLike) -> Volume:
    """Read a volume whole, and check it.

    Args:
        path: the file, or any of the files, that hold it; for DICOM also the folder of one series.

    Returns:
        Its `array` (channels, X, Y, Z) in the file's axis order, and its `grid`, with an affine to RAS+ millimeters.

    Raises:
        DataError: naming the file, when it is missing, truncated, fails its checksum or claims over `MAX_VOXELS`.
    """
    return _format_of(path).read_volume(Path(path))


def write_volume(path: PathLike, array: np.ndarray, like: Grid, voxel_map: np.ndarray | None = None) -> None:
    """Write a volume atomically, in the place in space that another has.

    Args:
        path: its ending, such as `.nii.gz`, chooses the format. `.dicom` makes a folder of slices, for which `like`
            must be of a DICOM series.
        array: (X, Y, Z) or (channels, X, Y, Z). It is stored in its own type, unscaled.
        like: the other volume's grid, from a file of any format. NIfTI keeps a NIfTI file's qform, sform and units.
        voxel_map: (4, 4), from the array's voxel indices to those of `like`, if the two grids differ.

    Raises:
        WriteError: when the disk is full or the folder is not writable.
    """
    if voxel_map is None:
        voxel_map = np.eye(4)
    _format_of(path).write_volume(Path(path), array.reshape(-1, *array.shape[-3:]), like, voxel_map)
