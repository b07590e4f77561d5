"""TIFF stacks, through tifffile. Columns, rows and pages are X, Y and Z, and run left, back and up as in ITK."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from nibabel.affines import voxel_sizes

from monai_ext.errors import DataError
from monai_ext.io.damage import blaming
from monai_ext.io.geometry import LPS, Grid, Volume
from monai_ext.io.raster import opened
from monai_ext.io.streams import MAX_DEFLATE_RATIO, inflated_size
from monai_ext.utils.files import atomic_write, read_at, read_json

NAME = "TIFF stacks"
SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")

_MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("in", "inch"), 25.4),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"), 0.001),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("å", "\\u00c5", "\\u212b", "angstrom"), 1e-7),
    "pm": 1e-9,
}
_DEFLATE = (tifffile.COMPRESSION.ADOBE_DEFLATE, tifffile.COMPRESSION.DEFLATE)
_MAX_RATIOS: dict[int, int] = {
    **{tifffile.COMPRESSION.NONE: 1, tifffile.COMPRESSION.PACKBITS: 64, tifffile.COMPRESSION.LZW: 2731},
    **dict.fromkeys(_DEFLATE, MAX_DEFLATE_RATIO),
}
_LARGE_STRIP = 2**18  # bytes, which could unpack to 256 MB


def _check_whole(tiff: Any, path: Path) -> None:
    """tifffile takes a chain of pages that breaks off for a shorter stack."""
    link = read_at(path, tiff.pages.next_page_offset, tiff.tiff.offsetsize)
    last = tiff.pages[-1]
    end = max(offset + count for offset, count in zip(last.dataoffsets, last.databytecounts, strict=True))
    if link != bytes(tiff.tiff.offsetsize) or end > tiff.filehandle.size:
        raise EOFError(f"it ends after {len(tiff.pages)} page(s)")


def _check_planes(tiff: Any, path: Path) -> None:
    """tifffile fills in the planes that OME's metadata claims, and passes over those that ImageJ's does."""
    first = tiff.pages.first
    count = len(tiff.pages)
    if tiff.is_ome:
        sides = re.findall(r"""\sSize[ZCT]=["'](\d+)""", tiff.ome_metadata)[:3]
        stated = math.prod(map(int, sides))
        count *= first.samplesperpixel
    else:
        stated = int((tiff.imagej_metadata or {}).get("images", 1))
        if count == 1 and first.is_contiguous:  # ImageJ describes only the first page of a large stack
            count = (tiff.filehandle.size - first.dataoffsets[0]) // first.nbytes
    if count < stated:
        raise DataError(
            f"{path} is truncated: it has {count:,} of {stated:,} planes. Save the whole stack in one file."
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with blaming(path), tifffile.TiffFile(path) as tiff:
        _check_whole(tiff, path)
        _check_planes(tiff, path)
        yield tiff


def _series(tiff: Any) -> list[Any]:
    """Without thumbnails. A stack that was written page by page has a series for each page."""
    return [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series


def _axes(tiff: Any, path: Path) -> tuple[str, list[int]]:
    """The letters and sides of the stored array."""
    first, *others = _series(tiff)
    if any(other.shape != first.shape for other in others):
        raise DataError(f"{path} has {len(others) + 1} images of different sizes. Save each as a file of its own.")
    if others:
        return f"I{first.axes}", [len(others) + 1, *first.shape]
    return first.axes, list(first.shape)


def claims(path: Path) -> bool:
    """Whether it is a TIFF of several pages, or too damaged to tell."""
    if not path.name.lower().endswith(SUFFIXES):
        return False
    try:
        with _opened(path) as tiff:
            return any(side > 1 and axis not in "YXS" for axis, side in zip(*_axes(tiff, path), strict=True))
    except DataError:
        return os.access(path, os.R_OK) and path.is_file() and read_at(path, 0, 2) in (b"II", b"MM")


def own_ending(path: Path) -> str:
    return ".tif"


def volume_files(path: Path) -> list[Path]:
    """The stack, and nnU-Net's `<case>.json` with its spacing if there is one."""
    names = (path.stem, re.sub(r"_\d{4}$", "", path.stem))
    for name in names:
        if (note := path.with_name(f"{name}.json")).is_file():
            return [path, note]
    return [path]


def _in_mm(sides: Sequence[float], units: Sequence[object]) -> list[float] | None:
    """None unless all the units are lengths, which "pixel" is not."""
    names = [re.sub(r"(?<=ch)es$|s$", "", str(unit).strip().lower()) for unit in units]
    if not _MM_PER_UNIT.keys() >= set(names):
        return None
    return [side * _MM_PER_UNIT[name] for side, name in zip(sides, names, strict=True)]


def _spacing(tiff: Any, path: Path) -> list[float] | None:
    """In mm along X, Y and Z."""
    for note in volume_files(path)[1:]:
        if isinstance(content := read_json(note), dict) and "spacing" in content:
            sides = content["spacing"] if isinstance(content["spacing"], list) else []
            if len(sides) != 3 or not all(isinstance(side, int | float) and side > 0 for side in sides):
                raise DataError(f'{note} must give the "spacing" as three numbers above 0: pages, rows, columns.')
            return [float(side) for side in sides[::-1]]
    if tiff.is_ome:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        if all(f"PhysicalSize{axis}" in pixels for axis in "XYZ"):
            units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
            return _in_mm([pixels[f"PhysicalSize{axis}"] for axis in "XYZ"], units)
    imagej = tiff.imagej_metadata or {}
    if unit := imagej.get("unit"):  # ImageJ gives those of Y and Z only where they differ
        per_unit = tiff.pages.first.resolution
        sides = [1 / per_unit[0], 1 / per_unit[1], abs(imagej.get("spacing", 1))]
        return _in_mm(sides, [unit, imagej.get("yunit", unit), imagej.get("zunit", unit)])
    return None


def _order(tiff: Any, path: Path) -> tuple[list[int], Grid]:
    """The stored axes in the order channels, X, Y, Z, and the grid."""
    axes, sides = _axes(tiff, path)
    others = [number for number, axis in enumerate(axes) if axis not in "XY"]
    depth = [number for number in others if axes[number] == "Z"] or [n for n in others if axes[n] not in "CS"][:1]
    channels = [number for number in others if number not in depth]
    if sum(sides[number] > 1 for number in channels) > 1 or _series(tiff)[0].dtype.kind not in "biuf":
        raise DataError(f"{path} has the axes {axes} of {sides}. Save one stack of real numbers, with any channels.")
    spacing = _spacing(tiff, path)
    shape = sides[axes.index("X")], sides[axes.index("Y")], math.prod(sides[number] for number in depth)
    grid = Grid.of(path, [*shape, *(sides[number] for number in channels)], LPS @ np.diag([*(spacing or [1] * 3), 1]))
    note = f'{path} gives no voxel size, and is read with 1 mm. To set it, put {{"spacing": [z, y, x]}} in a .json'
    notes = [] if spacing else [f"{note} file of the same name."]
    if not depth and "C" in axes:
        notes.append(f"{path} calls its pages channels, and is read as one slice. If they are slices, save it as ZYX.")
    grid = replace(grid, notes=tuple(notes), is_placed=False)
    return [*channels, axes.index("X"), axes.index("Y"), *depth], grid


def read_grid(path: Path) -> Grid:
    """The voxel size is from a `.json` beside it, OME's or ImageJ's metadata, or else 1 mm."""
    with _opened(path) as tiff:
        return _order(tiff, path)[1]


def _check_strips(series: Any, path: Path) -> None:
    """tifffile takes the memory for any shape, fills in missing strips, and unpacks one however large it gets."""
    page = series.keyframe
    room = path.stat().st_size * _MAX_RATIOS.get(page.compression, math.inf)
    if series.size * page.bitspersample / 8 > room or len(page.dataoffsets) < math.prod(page.chunked):
        raise EOFError(f"it is too short for the shape {series.shape}")
    limit = 2 * math.prod(page.chunks) * series.dtype.itemsize
    for stored in series if page.compression in _DEFLATE else ():
        for offset, count in zip(stored.dataoffsets, stored.databytecounts, strict=True):
            if count > _LARGE_STRIP and inflated_size(io.BytesIO(read_at(path, offset, count)), limit) > limit:
                raise ValueError("it unpacks to far more than its header describes")


def _decode(series: Any, path: Path) -> np.ndarray:
    _check_strips(series, path)
    page = series.keyframe
    if page.compression in tifffile.TIFF.DECOMPRESSORS:
        return series.asarray()
    array = np.empty((len(series), *page.shape), series.dtype)
    with opened(path, 0) as image:  # Pillow has LZW and JPEG, for which tifffile needs a large package
        for number, stored in enumerate(series):
            image.seek(stored.index)
            array[number] = np.asarray(image)
    return array


def read_volume(path: Path) -> Volume:
    """Colors, or a hyperstack's fourth axis, become the channels."""
    with _opened(path) as tiff:
        order, grid = _order(tiff, path)
        parts = [_decode(series, path) for series in _series(tiff)]
        array = (parts[0] if len(parts) == 1 else np.stack(parts)).reshape(_axes(tiff, path)[1])
    array = array.transpose(order).reshape(grid.channels, *grid.shape)
    return Volume.of(array.astype(np.uint8) if array.dtype == bool else array, grid)


def write_volume(path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None:
    """Write an OME-TIFF, which keeps the voxel size but no place or direction."""
    metadata: dict[str, Any] = {"axes": "CZYX"}
    for axis, side in zip("XYZ", voxel_sizes(like.affine @ voxel_map).tolist(), strict=True):
        metadata |= {f"PhysicalSize{axis}": side, f"PhysicalSize{axis}Unit": "mm"}
    with atomic_write(path) as file:
        tifffile.imwrite(
            file,
            array.transpose(0, 3, 2, 1),
            bigtiff=array.nbytes > 2**31,
            metadata=metadata,
            ome=True,
            compression="zlib",
            photometric="minisblack",
        )
