"""NIfTI-1 and NIfTI-2 volumes, single or as a `.hdr`/`.img` pair, read whole and checked.

NiBabel parses the headers. The bytes are read here, because NiBabel stops before a gzip stream's checksum and takes
whatever memory a header asks for.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nibabel as nib
import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.io.geometry import COPY_AGAIN, Grid, Volume, check_affine, check_sides, sides_text
from monai_ext.utils.files import PathLike, atomic_write
from monai_ext.utils.paths import locate

NAME = "NIfTI"
SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz")

_MAX_HEADER_BYTES = 2**28
_CHUNK = 2**24
_PAIR = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)
_HEADERS = {b"n+1": nib.Nifti1Header, b"ni1": nib.Nifti1Header, b"n+2": nib.Nifti2Header, b"ni2": nib.Nifti2Header}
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
    try:
        with open(path, "rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except EOFError as error:
        raise DataError(f"{path} is truncated: its gzip stream ends early. {COPY_AGAIN}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged: its gzip data or checksum is wrong ({error}). {COPY_AGAIN}") from error
    except IsADirectoryError as error:
        raise DataError(f"{path} is a folder with no DICOM files. Give a volume's file.") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error


def _contradictions(grid: Grid, pixdim: np.ndarray) -> Iterator[str]:
    """Where the header's three accounts of the geometry differ, other programs may take another than this one."""
    header = grid.header
    read_as = f"It is read with voxels of {sides_text(grid.spacing)} mm."
    if (pixdim <= 0).any():
        yield f"has the pixdim {sides_text(pixdim)}, which is no voxel size. {read_as}"
    elif header["sform_code"]:
        sform = Grid(grid.shape, 1, header.get_sform())
        if not np.allclose(pixdim, sform.spacing[: len(pixdim)], rtol=0.01) and not grid.is_sheared:
            yield f"has the pixdim {sides_text(pixdim)}, which contradicts its sform. {read_as}"
        elif header["qform_code"] and not grid.is_sheared:  # a qform cannot hold a shear
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):
                if how := sform.mismatch(Grid(grid.shape, 1, header.get_qform())):
                    yield f"has a qform that contradicts its sform: {how}. The sform is used."


def _parse(block: bytes, path: Path) -> Grid:
    kind = _HEADERS.get(block[344:347]) or _HEADERS.get(block[4:7])
    if kind is None or len(block) < kind.sizeof_hdr:
        what = "is empty" if not block else "is a Git LFS pointer" if block.startswith(b"version ") else "is not NIfTI"
        raise DataError(f"{path} {what}, or is cut off in its header. Fetch it again, or convert it to NIfTI.")
    try:
        with np.errstate(all="ignore"):
            header: Any = kind(block[: kind.sizeof_hdr], check=False)
            stated = header["pixdim"][1:4].copy()
            header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *np.where(stated == 0, 1, np.abs(stated))]
            sides = [int(side) for side in header.get_data_shape()]
            dtype = header.get_data_dtype()
            affine = header.get_best_affine()
            affine[:3] *= MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
            header.get_slope_inter()
            offset = int(header["vox_offset"])
    except Exception as error:  # NiBabel raises several kinds for nonsense in a header
        raise DataError(f"{path} has an invalid header ({error!r}). {COPY_AGAIN}") from error
    check_sides(path, sides)
    if not 0 <= offset <= _MAX_HEADER_BYTES:
        raise DataError(f"{path} has an invalid header, which puts the voxels at byte {offset}. {COPY_AGAIN}")
    if dtype.kind not in "iuf":
        raise DataError(f"{path} holds color or complex voxels ({dtype}). Save one real number per voxel.")
    if sum(side > 1 for side in sides[3:]) > 1:
        raise DataError(f"{path} has the shape {tuple(sides)}. Save a 3D volume, or a 4D one with the channels last.")
    check_affine(path, affine)
    x, y, z = [*sides, 1, 1][:3]
    grid = Grid((x, y, z), math.prod(sides[3:]), affine, header)
    return replace(grid, notes=tuple(f"{path} {text}" for text in _contradictions(grid, stated[: len(sides)])))


def read_grid(path: PathLike) -> Grid:
    """The affine is the sform if that is set, else the qform."""
    path = volume_files(Path(path))[0]
    with _opened(path) as file:
        return _parse(file.read(nib.Nifti2Header.sizeof_hdr), path)


def read_volume(path: PathLike) -> Volume:
    """Trailing axes of length 1 are dropped, and a fourth axis becomes the channels."""
    grid = read_grid(path)
    files = volume_files(Path(path))
    dtype = grid.header.get_data_dtype()
    offset = int(grid.header["vox_offset"])
    if len(files) == 1:
        offset = max(offset, grid.header.single_vox_offset)
    needed = grid.channels * math.prod(grid.shape) * dtype.itemsize
    raw = bytearray()
    with _opened(files[-1]) as file:
        file.seek(offset)
        while chunk := file.read(min(_CHUNK, needed - len(raw))):  # memory follows the data, not the header's claim
            raw += chunk
        if len(file.read(_CHUNK)) == _CHUNK:  # reading past the end is what verifies the checksum
            raise DataError(f"{files[-1]} holds far more data than its header describes. {COPY_AGAIN}")
    if len(raw) < needed:
        raise DataError(f"{files[-1]} is truncated: it has {len(raw):,} of {needed:,} bytes of voxels. {COPY_AGAIN}")
    digest = hashlib.sha256(raw)
    slope, intercept = grid.header.get_slope_inter()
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


def _copy_geometry(source: Any, header: Any, voxel_map: np.ndarray | None) -> None:
    """Keep the qform, the sform and the units apart, as `source` has them."""
    for field in _GEOMETRY:
        header[field] = source[field]
    if voxel_map is not None:
        qform, code = source.get_qform(coded=True)
        moved = source.get_best_affine() @ voxel_map
        header.set_qform(moved if qform is None else qform @ voxel_map, code)
        header.set_sform(moved, int(source["sform_code"]) or (0 if code else "aligned"))


def write_volume(path: PathLike, array: np.ndarray, like: Grid, voxel_map: np.ndarray | None = None) -> None:
    """Write a single file, which is compressed if its name ends in `.gz`."""
    if str(path).lower().endswith((".hdr", ".img", ".hdr.gz", ".img.gz")):
        raise SettingError(f"{path} would be one of a pair of files, which is not written. End it in .nii.gz.")
    if array.ndim == 4:
        array = array[0] if len(array) == 1 else np.moveaxis(array, 0, 3)
    if isinstance(like.header, nib.Nifti1Header):
        image = (nib.Nifti2Image if isinstance(like.header, nib.Nifti2Header) else nib.Nifti1Image)(
            array, None, dtype=array.dtype
        )
        _copy_geometry(like.header, image.header, voxel_map)
    else:
        image = nib.Nifti1Image(array, like.affine if voxel_map is None else like.affine @ voxel_map, dtype=array.dtype)
        image.header.set_xyzt_units("mm")
        image.set_sform(image.affine, "scanner")
        image.set_qform(image.affine, "unknown" if like.is_sheared else "scanner")
    content = image.to_bytes()
    with atomic_write(path) as file:
        file.write(gzip.compress(content, compresslevel=3, mtime=0) if str(path).lower().endswith(".gz") else content)
