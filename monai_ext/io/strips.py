"""Writing a 2D image a few rows at a time, so that it never has to be in memory as a whole."""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import png
import tifffile

from monai_ext.io.appearance import ColorSpace
from monai_ext.utils.files import PathLike, atomic_write

_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # PNG's, by the number of channels
_UP_FILTER = 2
_CLASSIC_TIFF_BYTES = 2**32 - 2**25


def _filtered(strips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """PNG's scanlines: the number of the filter, then each byte's difference from the one above."""
    above: np.ndarray | int = 0
    for strip in strips:
        rows = np.stack(list(strip), -1, dtype=strip.dtype.newbyteorder(">")).view(np.uint8).reshape(strip.shape[1], -1)
        lines = np.full((len(rows), 1 + rows.shape[1]), _UP_FILTER, np.uint8)
        lines[0, 1:] = rows[0] - above
        lines[1:, 1:] = rows[1:] - rows[:-1]
        above = rows[-1]
        yield lines


def _write_png(file: IO[bytes], strips: Iterable[np.ndarray], header: bytes, space: ColorSpace) -> None:
    chunks = [(b"IHDR", header), *(chunk for chunk in space.chunks if chunk[0] != b"sRGB" or not space.profile)]
    if space.profile:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(space.profile)))
    png.write_chunks(file, chunks)
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)  # on photographs as small as the default, and far quicker
    for lines in _filtered(strips):
        if data := compressor.compress(lines.data):
            png.write_chunk(file, b"IDAT", data)
    png.write_chunk(file, b"IDAT", compressor.flush())
    png.write_chunk(file, b"IEND")


def write_strips(stem: PathLike, strips: Iterable[np.ndarray], rows: int, space: ColorSpace) -> Path:
    """Write losslessly and atomically: `<stem>.png`, or `<stem>.tif` for floats. Pillow needs the whole image for that.

    Args:
        stem: the path without its ending.
        strips: each (channels, some rows, columns) of uint8, uint16 or floats. Of 2 or 4 channels, the last is alpha.
        rows: of all strips together.
        space: the color space to state.
    """
    strips = iter(strips)
    first = next(strips)
    (channels, _, columns) = first.shape
    strips = itertools.chain([first], strips)
    path = Path(f"{stem}.{'tif' if first.dtype.kind == 'f' else 'png'}")
    with atomic_write(path) as file:
        if path.suffix == ".png":
            header = struct.pack(">2I5B", columns, rows, 8 * first.itemsize, _COLOR_TYPES[channels], 0, 0, 0)
            _write_png(file, strips, header, space)
        else:
            tifffile.imwrite(
                file,
                (np.ascontiguousarray(strip.transpose(1, 2, 0), np.float32) for strip in strips),
                shape=(rows, columns, channels)[: 2 + (channels > 1)],
                dtype=np.float32,
                bigtiff=4 * channels * rows * columns > _CLASSIC_TIFF_BYTES,
                photometric="rgb" if channels > 2 else "minisblack",
                iccprofile=space.profile,
                metadata=None,
            )
    return path
