"""2D images as volumes of one slice, for work that takes both. Columns and rows are X and Y, in pixels of 1 mm."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io.color_masks import colors_in, is_gray, read_color_mask, read_mask_pixels
from monai_ext.io.dicom.folders import is_radiograph
from monai_ext.io.geometry import LPS, Grid, Volume
from monai_ext.io.raster import is_raster, opened, read_raster
from monai_ext.io.soft_edges import over_half
from monai_ext.io.strips import as_pillow
from monai_ext.io.volumes import is_volume, list_volumes, read_grid, read_volume
from monai_ext.utils.files import atomic_write
from monai_ext.utils.paths import visible

_TURNED = (5, 6, 7, 8)  # the EXIF orientations that exchange rows and columns
_ORIENTATION = 0x0112


class Coding(NamedTuple):
    """How a mask's pixels become label values.

    Attributes:
        colors: if there are any, the value for each color.
        white: if above 0, the value for all that is over half of white.
    """

    colors: tuple[tuple[str, int], ...] = ()
    white: int = 0


AS_STORED = Coding()


def is_plane(path: Path) -> bool:
    """Whether it is a PNG, a JPEG or the like, and no TIFF stack; or a DICOM radiograph."""
    return (is_raster(path) and not path.is_dir() and not is_volume(path)) or is_radiograph(path)


def list_scans(folder: Path) -> list[Path]:
    """A folder's volumes or, if it has none, its 2D images."""
    return list_volumes(folder) or list(filter(is_plane, visible(folder)))


def as_volume(pixels: np.ndarray) -> Volume:
    """Of (channels, rows, columns)."""
    channels, rows, columns = pixels.shape
    return Volume.of(pixels.transpose(0, 2, 1)[..., None], Grid((columns, rows, 1), channels, LPS, is_placed=False))


def grid_of(path: Path | str) -> Grid:
    """`read_grid`, for a 2D image too."""
    if not is_plane(path := Path(path)):
        return read_grid(path)
    if is_radiograph(path):
        return Grid(read_grid(path).shape, 1, LPS, is_placed=False)
    with opened(path) as image:
        is_turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _TURNED
        columns, rows = image.size[::-1] if is_turned else image.size
        has_one_channel = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    return Grid((columns, rows, 1), 1 if has_one_channel else 3, LPS, is_placed=False)


def read_any(path: Path) -> Volume:
    """`read_volume`, for a 2D image too."""
    if is_radiograph(path):
        return Volume.of(read_volume(path).array, grid_of(path))
    return as_volume(read_raster(path).numpy()) if is_plane(path) else read_volume(path)


def _read_gray(path: Path) -> Volume:
    pixels = read_mask_pixels(path)
    if not is_gray(pixels):
        colors_in(path)  # which says what is wrong with a photograph
        raise DataError(f"{path} is in color. Save it with one number for each label, in gray or with a palette.")
    return as_volume(pixels[:1])


def read_label_map(path: Path, coding: Coding = AS_STORED) -> Volume:
    """`read_any`, where a palette's indices are the values, and three equal channels count as one."""
    if coding.colors:
        return as_volume(read_color_mask(path, dict(coding.colors)))
    volume = _read_gray(path) if is_plane(path) and not is_radiograph(path) else read_any(path)
    if coding.white:
        return Volume.of(over_half(volume.array) * np.min_scalar_type(coding.white).type(coding.white), volume.grid)
    return volume


def write_plane(path: Path, label_map: np.ndarray) -> None:
    """Write the label map (X, Y, 1) of a 2D image as a PNG of 8 or 16 bits, or as a TIFF."""
    highest = int(label_map.max())
    is_png = path.suffix.lower() == ".png"
    if is_png and highest >= 2**16:
        raise DataError(f"{path} cannot hold the value {highest}. Set output_format to tif.")
    dtype = np.min_scalar_type(highest) if highest < 2**16 else np.int32
    with atomic_write(path) as file:
        as_pillow(label_map.T.astype(dtype)).save(file, "PNG" if is_png else "TIFF")
