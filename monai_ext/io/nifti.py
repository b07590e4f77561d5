"""NIfTI-1 and NIfTI-2 volumes, single or as a `.hdr`/`.img` pair, read whole and checked.

NiBabel recognizes and parses the headers. `nibabel.load` cannot keep three promises of docs/formats.md, so the voxels
are read here: it stops before a gzip stream's checksum, takes whatever memory a cut-off file claims, and repairs a
`pixdim` before there can be a note on it.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib
import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.io.damage import blaming
from monai_ext.io.geometry import Grid, Volume, sides_text
from monai_ext.utils.files import atomic_write
from monai_ext.utils.paths import locate

NAME = "NIfTI"
SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz")

_MAX_HEADER_BYTES = 2**28
_CHUNK = 2**24
_PAIR = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # the header's codes for meters and microns
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def volume_files(path: Path) -> list[Path]:
    """The file itself, or both files of a pair, header first."""
    if not (pair := _PAIR.fullmatch(path.name)):
        return [path]
    files = []
    for suffix in (".hdr", ".img"):
        plain, zipped = (locate(path.parent, pair[1] + suffix + ending) for ending in ("", ".gz"))
        files.append(zipped if zipped.exists() and not plain.exists() else plain)
    return files


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file, unpacked if it is gzip whatever its name. It is blamed for whatever goes wrong while it is open."""
    if path.is_dir():
        raise DataError(f"{path} is a folder with no DICOM files. Give a volume's file.")
    with blaming(path), open(path, "rb") as file, np.errstate(all="ignore"):
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _contradiction(grid: Grid, pixdim: np.ndarray) -> str | None:
    """How the header's three accounts of the geometry differ. Other programs may take another than this one."""
    header = grid.header
    read_as = f"It is read with voxels of {sides_text(grid.spacing)} mm."
    if (pixdim <= 0).any():
        return f"has the pixdim {sides_text(pixdim)}, which is no voxel size. {read_as}"
    if header["sform_code"] and not grid.is_sheared:  # neither pixdim nor a qform can hold a shear
        sform = replace(grid, affine=header.get_sform())
        if not np.allclose(pixdim, sform.spacing[: len(pixdim)], rtol=0.01):
            return f"has the pixdim {sides_text(pixdim)}, which contradicts its sform. {read_as}"
        with contextlib.suppress(ValueError):
            if header["qform_code"] and (how := sform.mismatch(replace(grid, affine=header.get_qform()))):
                return f"has a qform that contradicts its sform: {how}. The sform is used."
    return None


def _header(block: bytes, path: Path) -> Any:
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(block):
            return kind(block[: kind.sizeof_hdr], check=False)
    raise DataError(
        f"{path} is not NIfTI: it may be empty, a Git LFS pointer, or cut off in its header. Fetch it again, or "
        "convert it to NIfTI."
    )


def _grid(header: Any, path: Path) -> Grid:
    pixdim = header["pixdim"][1:4].copy()
    header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *np.where(pixdim == 0, 1, np.abs(pixdim))]
    sides = header.get_data_shape()
    if not 0 <= header.get_data_offset() <= _MAX_HEADER_BYTES:
        raise ValueError(f"its header puts the voxels at byte {header.get_data_offset()}")
    if header.get_data_dtype().kind not in "iuf":
        raise DataError(f"{path} holds color or complex voxels. Save one real number per voxel.")
    affine = header.get_best_affine()
    affine[:3] *= MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    grid = Grid.of(path, sides, affine, header)
    notes = [_contradiction(grid, pixdim[: len(sides)])]
    is_oriented = bool(header["sform_code"] or header["qform_code"])
    if not is_oriented:
        notes.append("has neither a qform nor an sform, so its orientation is a guess. It is read as L, A, S.")
    return replace(grid, notes=tuple(f"{path} {note}" for note in notes if note), is_oriented=is_oriented)


def read_grid(path: Path) -> Grid:
    """The affine is the sform if that is set, else the qform."""
    path = volume_files(path)[0]
    with _opened(path) as file:
        return _grid(_header(file.read(nib.Nifti2Header.sizeof_hdr), path), path)


def read_volume(path: Path) -> Volume:
    """Trailing axes of length 1 are dropped, and a fourth axis becomes the channels."""
    grid = read_grid(path)
    files = volume_files(path)
    dtype = grid.header.get_data_dtype()
    offset = grid.header.get_data_offset()
    if len(files) == 1:
        offset = max(offset, grid.header.single_vox_offset)
    needed = grid.channels * math.prod(grid.shape) * dtype.itemsize
    raw = bytearray()
    with _opened(files[-1]) as file:
        file.seek(offset)
        while chunk := file.read(min(_CHUNK, needed - len(raw))):  # memory follows the data, not the header's claim
            raw += chunk
        if len(file.read(_CHUNK)) == _CHUNK:  # reading past the end is what verifies the checksum
            raise ValueError("it holds far more data than its header describes")
        if len(raw) < needed:
            raise EOFError(f"it has {len(raw):,} of {needed:,} bytes of voxels")
        slope, intercept = grid.header.get_slope_inter()
    digest = hashlib.sha256(raw)
    digest.update(repr((grid.shape, dtype.str, grid.affine.round(5).tolist(), slope, intercept)).encode())
    array = np.frombuffer(raw, dtype).reshape((*grid.shape, grid.channels), order="F")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    if slope is not None and (slope, intercept) != (1, 0):
        with np.errstate(all="ignore"):
            array = array.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    return Volume(np.moveaxis(array, 3, 0), grid, digest.hexdigest()[:24])


def label_names(path: Path) -> dict[int, str]:
    """The names that TotalSegmentator and Caret put in a header extension, by value; often there are none."""
    with contextlib.suppress(Exception):  # the names are optional, and extensions hold anything
        for extension in nib.load(path).header.extensions:  # type: ignore[attr-defined]
            if b"<Label " in (content := extension.content.strip(b"\0 \r\n")):
                return {int(tag.attrib["Key"]): str(tag.text) for tag in ElementTree.fromstring(content).iter("Label")}
    return {}


def _copy_geometry(source: Any, header: Any, voxel_map: np.ndarray) -> None:
    """Keep the qform, the sform and the units apart, as `source` has them."""
    for field in _GEOMETRY:
        header[field] = source[field]
    if not np.array_equal(voxel_map, np.eye(4)):
        qform, code = source.get_qform(coded=True)
        moved = source.get_best_affine() @ voxel_map
        header.set_qform(moved if qform is None else qform @ voxel_map, code)
        header.set_sform(moved, int(source["sform_code"]) or (0 if code else "aligned"))


def write_volume(path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None:
    """Write a single file, which is compressed if its name ends in `.gz`."""
    if _PAIR.fullmatch(path.name):
        raise SettingError(f"{path} would be one of a pair of files, which is not written. End it in .nii.gz.")
    array = array[0] if len(array) == 1 else np.moveaxis(array, 0, 3)
    if isinstance(like.header, nib.Nifti1Header):
        kind = nib.Nifti2Image if isinstance(like.header, nib.Nifti2Header) else nib.Nifti1Image
        image = kind(array, None, dtype=array.dtype)
        _copy_geometry(like.header, image.header, voxel_map)
    else:
        image = nib.Nifti1Image(array, like.affine @ voxel_map, dtype=array.dtype)
        image.header.set_xyzt_units("mm")
        image.set_sform(image.affine, "scanner")
        image.set_qform(image.affine, "unknown" if like.is_sheared else "scanner")
    content = image.to_bytes()
    with atomic_write(path) as file:
        file.write(gzip.compress(content, compresslevel=3, mtime=0) if path.suffix.lower() == ".gz" else content)
