"""NRRD and MetaImage volumes, through SimpleITK.

SimpleITK reads the geometry and the voxels. The header's lines are read here too, for promises of docs/formats.md that
it cannot keep: it ignores `space units`, does not say which file holds the voxels, takes whatever memory a cut-off file
claims, and returns noise for a MetaImage that fails its checksum or a list of files that is too short.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import voxel_sizes

from monai_ext.errors import DataError, SettingError, require
from monai_ext.io.damage import COPY_AGAIN, blaming
from monai_ext.io.geometry import LPS, Grid, Volume
from monai_ext.io.streams import MAX_DEFLATE_RATIO, inflated_size
from monai_ext.utils.files import atomic_write, read_at

NAME = "NRRD or MetaImage"
SUFFIXES = (".nrrd", ".seg.nrrd", ".nhdr", ".mha", ".mhd")

_MAX_HEADER_LINES = 100_000
_MAX_LINE_BYTES = 2**16
_FIELD = re.compile(rb"([\w ]+)(?::(?!=)|=)(.*)", re.DOTALL)
_FILE_LIST = re.compile(r"^LIST|%.* | .*%|\0")  # also as a pattern with a range of numbers
_ITK_PREFIX = re.compile(r".*\(0x\w+\): ")
_TEXT_ENCODINGS = ("ascii", "text", "txt")
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001, "nm": 1e-6}
_SPACING_FIELDS = {"spacedirections", "spacings", "elementspacing", "elementsize"}
_PLACE_FIELDS = {"spacedirections", "spaceorigin", "transformmatrix", "offset", "position", "origin", "orientation"}


class _Storage(NamedTuple):
    """The header's fields, in lower case without spaces, and where the voxels begin. They may lie in no one `file`."""

    fields: dict[str, str]
    file: Path | None
    offset: int


def library() -> Any:
    return require("SimpleITK", "Reading and writing NRRD and MetaImage", "itk")


def _is_nrrd(path: Path) -> bool:
    return path.suffix.lower() in (".nrrd", ".nhdr")


def own_ending(path: Path) -> str:
    return ".nrrd" if _is_nrrd(path) else ".mha"


def _storage(path: Path) -> _Storage:
    fields: dict[str, str] = {}
    with blaming(path), open(path, "rb") as file:
        for _ in range(_MAX_HEADER_LINES):
            line = file.readline(_MAX_LINE_BYTES)
            if match := _FIELD.fullmatch(line):
                fields[match[1].decode().lower().replace(" ", "")] = os.fsdecode(match[2].strip())
            if not line or "elementdatafile" in fields or (_is_nrrd(path) and not line.strip()):
                break
        name = fields.get("elementdatafile", fields.get("datafile", "LOCAL"))
        if name.upper() == "LOCAL":
            return _Storage(fields, path, file.tell())
    return _Storage(fields, None if _FILE_LIST.search(name) else path.parent / name, 0)


def volume_files(path: Path) -> list[Path]:
    """The file, and the one with the voxels if that is another."""
    with contextlib.suppress(DataError):
        if path.suffix.lower() in (".nhdr", ".mhd") and (data := _storage(path).file) and data != path:
            return [path, data]
    return [path]


def _check_voxels(path: Path, count: int, itemsize: int) -> None:
    """Refuse a file that does not store `count` voxels of `itemsize` bytes, or fails its checksum."""
    fields, data, offset = _storage(path)
    if data is None:
        raise DataError(f"{path} keeps its voxels in a list of files. Save it as one {own_ending(path)} file.")
    if not data.is_file():
        raise DataError(f"{path} keeps its voxels in {data}, which is missing. Copy both files, and keep their names.")
    encoding = fields.get("encoding", "gzip" if fields.get("compresseddata", "").lower() == "true" else "raw").lower()
    is_exact = all(fields.get(name, "0") == "0" for name in ("lineskip", "byteskip", "headersize"))
    needed = count * itemsize
    size = data.stat().st_size - offset
    with blaming(data), open(data, "rb") as file:
        if encoding in ("gz", "gzip") and is_exact:
            file.seek(offset)
            size = inflated_size(file, needed)
        elif encoding in _TEXT_ENCODINGS or fields.get("binarydata", "true").lower() != "true":
            if size < 2 * count or not read_at(data, offset + size - 1, 1).isspace():
                raise EOFError("its text is too short, or ends within a line")
            return
        elif encoding != "raw":
            size *= MAX_DEFLATE_RATIO
            is_exact = False
        if size < needed:
            raise EOFError(f"it is too short for {count:,} voxels")
        if is_exact and size > needed + 2:  # some writers end the file with a line break
            raise ValueError(f"it holds more than the {needed:,} bytes that its header describes")


@contextlib.contextmanager
def _reader(path: Path) -> Iterator[Any]:
    """A reader that has the header. Whatever goes wrong while it is open is blamed on the file."""
    reader = library().ImageFileReader()
    if not _storage(path).fields.keys() & {"sizes", "dimsize"}:
        raise DataError(f"{path} is not {NAME}, or is cut off in its header. {COPY_AGAIN}")
    try:
        reader.SetImageIO("NrrdImageIO" if _is_nrrd(path) else "MetaImageIO")
        reader.SetFileName(str(path).encode().decode())  # a name that is not UTF-8 would abort the process
        reader.ReadImageInformation()
        yield reader
    except UnicodeError as error:
        raise DataError(f"{path} has a path that is not UTF-8, which ITK cannot open. Rename it.") from error
    except (RuntimeError, MemoryError) as error:
        reason = _ITK_PREFIX.sub("", str(error).strip().rsplit("\n", 1)[-1]) or "it does not fit in memory"
        raise DataError(f"{path} cannot be read ({reason}). {COPY_AGAIN}") from error


def _grid(reader: Any, path: Path) -> Grid:
    sides = reader.GetSize()
    fields = _storage(path).fields
    if "complex" in library().GetPixelIDValueAsString(reader.GetPixelID()):
        raise DataError(f"{path} holds complex voxels. Save one real number per voxel.")
    axes = min(3, len(sides))
    affine = np.eye(4)
    scaled = np.reshape(reader.GetDirection(), (len(sides), -1)) * reader.GetSpacing()
    affine[:axes, :axes] = scaled[:axes, :axes]
    affine[:axes, 3] = reader.GetOrigin()[:axes]
    units = fields.get("spaceunits", fields.get("units", "")).replace('"', " ").lower().split()
    if units:
        lengths = [_MM_PER_UNIT.get(unit, 1.0) for unit in (units if len(units) == 3 else units[:1])]
        affine[:3] *= np.array(lengths)[:, None]
    keys = (key for key in reader.GetMetaDataKeys() if key.startswith("Segment") and key.isascii())
    header = {key: reader.GetMetaData(key) for key in keys}
    shape = (*sides, 1, 1)[:3]
    grid = Grid.of(path, [*shape, *sides[3:], reader.GetNumberOfComponents()], LPS @ affine, header)
    notes = () if fields.keys() & _SPACING_FIELDS else (f"{path} gives no voxel size, and is read with 1 mm.",)
    return replace(grid, notes=notes, is_placed=bool(fields.keys() & _PLACE_FIELDS))


def read_grid(path: Path) -> Grid:
    """Its `header` holds 3D Slicer's fields on segments."""
    with _reader(path) as reader:
        return _grid(reader, path)


def read_volume(path: Path) -> Volume:
    """A fourth axis, or the components of a voxel, become the channels."""
    itk = library()
    with _reader(path) as reader:
        grid = _grid(reader, path)
        sample = itk.Image([1, 1], reader.GetPixelID())
        _check_voxels(path, grid.channels * math.prod(grid.shape), sample.GetSizeOfPixelComponent())
        array = itk.GetArrayFromImage(reader.Execute())
        if reader.GetNumberOfComponents() > 1:
            array = np.moveaxis(array, -1, 0)
    return Volume.of(array.reshape(grid.channels, *grid.shape[::-1]).transpose(0, 3, 2, 1), grid)


def write_volume(
    path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray, fields: Mapping[str, str] | None = None
) -> None:
    """Write one compressed file, with further `fields` in its header."""
    if path.suffix.lower() in (".nhdr", ".mhd"):
        raise SettingError(
            f"{path} would be one of a pair of files, which is not written. End it in {own_ending(path)}."
        )
    itk = library()
    image = itk.GetImageFromArray(array[0].T if len(array) == 1 else array.T, isVector=len(array) > 1)
    affine = LPS @ like.affine @ voxel_map
    spacing = voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    for key, value in (fields or {}).items():
        image.SetMetaData(key, value)
    with atomic_write(path) as file, tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / f"volume{own_ending(path)}"  # ITK writes only to a name, and goes by its ending
        try:
            itk.WriteImage(image, str(scratch), useCompression=True)
            _check_voxels(scratch, array.size, array.itemsize)
        except (RuntimeError, DataError) as error:
            raise OSError(f"there is no room for a copy in {tempfile.gettempdir()}") from error
        file.write(scratch.read_bytes())
