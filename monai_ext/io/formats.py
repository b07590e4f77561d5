"""Raster images and volumes behind one pair of functions."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec

from monai_ext.errors import DataError
from monai_ext.io.dicom.headers import stamp_of
from monai_ext.io.label_files import VOLUME_FORMATS, format_name
from monai_ext.io.pixels import count_non_finite, to_array
from monai_ext.io.raster import is_raster, list_rasters, read_raster, write_raster
from monai_ext.io.volumes import (
    Grid,
    describe_formats,
    is_volume,
    list_volumes,
    own_ending,
    read_volume,
    stem,
    volume_files,
    write_volume,
)
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import visible

VOLUME_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".tif", ".dicom")  # of the volumes that are written


@dataclass(frozen=True)
class Image:
    """A file's `values`, channel first, in its own units and type. `grid` is None for a raster image."""

    path: Path
    values: torch.Tensor
    grid: Grid | None

    def with_affine(self) -> torch.Tensor:
        """The values as a MetaTensor if they have a place in space."""
        return self.values if self.grid is None else MetaTensor(self.values, affine=torch.from_numpy(self.grid.affine))


def describe_images() -> str:
    """The formats, for messages."""
    return f"PNG, JPEG, TIFF, BMP or WebP images, and no {describe_formats()}"


def list_images(folder: Path) -> list[Path]:
    """A folder's raster images, then its volumes, among which are TIFF stacks."""
    volumes = dict.fromkeys(list_volumes(folder))
    return [path for path in list_rasters(folder) if path not in volumes] + list(volumes)


def name_of(path: Path) -> str:
    """The file's name without its ending."""
    return path.stem if is_raster(path) and not path.is_dir() else stem(path)


def finite(image: Image) -> Image:
    """Return the image if its values are all finite."""
    if bad := count_non_finite(image.values.numpy()):
        raise DataError(f"{image.path} has {bad:,} NaN or infinite values. Replace them, as np.nan_to_num does.")
    return image


def read_image(path: Path) -> Image:
    """Read a raster image or a volume whose values are all finite."""
    if is_volume(path) or path.is_dir():
        volume = read_volume(path)
        return finite(Image(path, torch.from_numpy(np.ascontiguousarray(volume.array)), volume.grid))
    return finite(Image(path, read_raster(path), None))


def volume_format(name: str, value: object) -> str:
    """Check the setting `output_format` for images."""
    return format_name(name, value, VOLUME_FORMATS)


def volume_ending(source: Path, output_format: str | None) -> str:
    """Of what is made from the volume at `source`: that of the `output_format`, and by default of its own."""
    if output_format is None:
        return own_ending(source)
    ending = VOLUME_FORMATS[volume_format("output_format", output_format)]
    if ending == ".dicom" and own_ending(source) != ".dicom":
        raise DataError(f"{source} is no DICOM series, which output_format dicom refers to. Choose another.")
    return ending


def write_image(
    path_stem: PathLike, values: torch.Tensor, like: Image, dtype: torch.dtype, output_format: str | None = None
) -> Path:
    """Write `values` as the same kind of file as `like`.

    A volume of another size covers the same space, and may get another `output_format`.
    """
    values = values.as_subclass(torch.Tensor)
    if like.grid is None:
        return write_raster(path_stem, values, dtype)
    ratios = np.divide(like.grid.shape, values.shape[1:])
    path = Path(f"{path_stem}{volume_ending(like.path, output_format)}")
    write_volume(path, to_array(values, dtype), like.grid, from_matvec(np.diag(ratios), (ratios - 1) / 2))
    return path


def files_of(path: Path) -> list[Path]:
    """The files that hold an image, a volume or a folder of masks."""
    if path.is_dir() and not is_volume(path):
        return [path, *(file for entry in visible(path) if entry.is_file() for file in volume_files(entry))]
    return volume_files(path)


def file_stamp(paths: Sequence[Path], *more: object) -> str:
    """Changes when any of the files does. The change time also catches a copy that keeps the modification time."""
    facts = list(more)
    for path in (file for listed in paths for file in files_of(listed)):
        if stamp := stamp_of(path):
            facts += [os.path.abspath(path), *stamp]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
