"""Writing a 2D image a few rows at a time, so that it never has to be in memory as a whole."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import png
import tifffile
from PIL import Image, PngImagePlugin

from monai_ext.utils.files import PathLike, atomic_write

_CLASSIC_TIFF_BYTES = 2**32 - 2**25


class ColorSpace(NamedTuple):
    """An ICC profile, and the chunks by which a PNG states its gamma and primaries."""

    profile: bytes | None = None
    chunks: tuple[tuple[bytes, bytes], ...] = ()


class _PngWriter(png.Writer):
    """pypng's writer, which also states a color space."""

    def __init__(self, space: ColorSpace, **options: Any) -> None:
        super().__init__(**options)
        self.space = space

    def write_preamble(self, file: IO[bytes]) -> None:
        super().write_preamble(file)
        chunks = dict(self.space.chunks)
        if self.space.profile:
            chunks.pop(b"sRGB", None)
            chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(self.space.profile)
        for kind, data in chunks.items():
            png.write_chunk(file, kind, data)


def as_pillow(pixels: np.ndarray) -> Image.Image:
    """A Pillow image of (channels, rows, columns)."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def write_strips(stem: PathLike, strips: Iterable[np.ndarray], rows: int, space: ColorSpace) -> Path:
    """Write losslessly and atomically: `<stem>.png`, or `<stem>.tif` for floats.

    Pillow writes a PNG that comes in one strip. pypng, whose files are up to twice as large, writes those that come in
    several, and 16 bits in several channels.

    Args:
        stem: the path without its ending.
        strips: each (channels, some rows, columns) of uint8, uint16 or floats. Of 2 or 4 channels, the last is alpha.
        rows: of all strips together.
        space: the color space to state.
    """
    strips = iter(strips)
    first = next(strips)
    channels, _, columns = first.shape
    interleaved = (strip.transpose(1, 2, 0) for strip in itertools.chain([first], strips))
    path = Path(f"{stem}.{'tif' if first.dtype.kind == 'f' else 'png'}")
    with atomic_write(path) as file:
        if path.suffix == ".png" and first.shape[1] == rows and (first.dtype == np.uint8 or channels == 1):
            info = PngImagePlugin.PngInfo()
            for kind, data in space.chunks:
                info.add(kind, data)
            as_pillow(first).save(file, "PNG", pnginfo=info, icc_profile=space.profile)
        elif path.suffix == ".png":
            writer = _PngWriter(
                space,
                size=(columns, rows),
                bitdepth=8 * first.itemsize,
                greyscale=channels < 3,
                alpha=channels % 2 == 0,
            )
            stored = first.dtype.newbyteorder(">")
            writer.write_packed(file, (row.astype(stored).tobytes() for strip in interleaved for row in strip))
        else:
            tifffile.imwrite(
                file,
                (np.ascontiguousarray(strip, np.float32) for strip in interleaved),
                shape=(rows, columns, channels) if channels > 1 else (rows, columns),
                dtype=np.float32,
                bigtiff=4 * channels * rows * columns > _CLASSIC_TIFF_BYTES,
                photometric="rgb" if channels > 2 else "minisblack",
                iccprofile=space.profile,
                metadata=None,
            )
    return path
