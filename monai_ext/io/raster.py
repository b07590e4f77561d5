"""Raster images, in files or in memory, as tensors (channels, rows, columns), at their own bit depth."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence

from monai_ext.errors import DataError
from monai_ext.io.damage import blaming
from monai_ext.io.pixels import to_array
from monai_ext.io.strips import ColorSpace, as_pillow, write_strips
from monai_ext.utils.files import PathLike, atomic_write, read_at
from monai_ext.utils.paths import visible

RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")
_ORIENTATION_KEYS = {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}
_MAX_FILE_BYTES = 2**31
_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255  # the TIFF tags that mark a page as a reduced copy
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Encoded(NamedTuple):
    """The bytes of an image file, and what messages call them."""

    data: bytes
    name: str

    def __str__(self) -> str:
        return self.name


Source = PathLike | Encoded


def is_raster(path: PathLike) -> bool:
    return Path(path).suffix.lower() in RASTER_SUFFIXES


def list_rasters(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if is_raster(path) and not path.is_dir()]


def _pages(image: Any) -> list[int]:
    """The numbers of a TIFF's pages, without thumbnails and the lower levels of a pyramid."""
    if image.format != "TIFF" or not image.is_animated:
        return [0]
    tags = (image.tag_v2 for _ in ImageSequence.Iterator(image))  # it moves `image` from page to page
    is_reduced = [tag.get(_NEW_SUBFILE_TYPE, 0) & 1 or tag.get(_SUBFILE_TYPE) == 2 for tag in tags]
    return [number for number, reduced in enumerate(is_reduced) if not reduced] or [0]


@contextlib.contextmanager
def opened(path: Source, frame: int | None = None) -> Iterator[Any]:
    """The image in Pillow, as `read_raster` chooses it. Whatever goes wrong while it is open is blamed on it."""
    with blaming(path, "cannot be read"), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Pillow still refuses twice that size
        try:
            with Image.open(io.BytesIO(path.data) if isinstance(path, Encoded) else path, formats=_FORMATS) as image:
                pages = _pages(image) if frame is None else [frame]
                if len(pages) > 1:
                    raise DataError(
                        f"{path} has {len(pages)} pages. Save each as an image of its own, or all as a NIfTI volume."
                    )
                image.seek(pages[0])
                yield image
        except Image.DecompressionBombError as error:
            raise DataError(f"{path} is too large: {str(error).split(',')[0]}. Cut it into tiles.") from error
        except Image.UnidentifiedImageError as error:
            raise ValueError("it is no PNG, JPEG, TIFF, BMP or WebP") from error


def count_frames(path: PathLike) -> int:
    """The full-resolution pages of a TIFF; 1 for any other image."""
    with opened(path, 0) as image:
        return len(_pages(image))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else str(tile.args[0])


def upright(image: Any) -> Any:
    """Load the image, and turn it as its EXIF data says. Looking for that data costs as much as a small JPEG."""
    if image.format == "TIFF":
        image.filename = ""  # or Pillow maps a plain file with its sides already swapped, which scrambles the rows
    image.load()
    return ImageOps.exif_transpose(image) if image.format == "TIFF" or _ORIENTATION_KEYS & image.info.keys() else image


def _decode(image: Any, alpha: bool) -> np.ndarray:
    """(channels, rows, columns)."""
    image = upright(image)
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)[None]
    if image.mode in ("I", "F"):
        return np.asarray(image).astype(np.float32)[None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if alpha and image.has_transparency_data:
        return np.asarray(image.convert(f"{mode}A")).transpose(2, 0, 1).copy()
    if image.mode != mode:
        image.info.pop("transparency", None)
        image = image.convert(mode)
    lines = image.tobytes("raw", "RGB;L" if mode == "RGB" else "L")  # each row's channels one after the other
    return np.frombuffer(lines, np.uint8).reshape(image.height, -1, image.width).transpose(1, 0, 2).copy()


def read_raster(path: Source, frame: int | None = None, alpha: bool = False) -> torch.Tensor:
    """Read a gray or RGB image as uint8, uint16 or float32, turned as its EXIF data says.

    Args:
        path: a file, or its bytes.
        frame: the page of a TIFF, from 0. Without it the file must hold one image, apart from reduced copies of it.
        alpha: keep an alpha channel or a palette's transparency, as the last channel. Otherwise it is dropped.

    Raises:
        DataError: naming the file, when it is damaged, has several pages and no `frame` is given, or has more than
            Pillow's limit of about 179 million pixels.
    """
    with opened(path, frame) as image:
        deep_color = image.mode in ("RGB", "RGBA") and bool(image.tile) and _raw_mode(image.tile[0])[-4:-1] == ";16"
        if deep_color and not _raw_mode(image.tile[0]).startswith("RGB"):
            raise DataError(f"{path} is 16-bit gray with alpha, or has separate planes. Save it as plain gray or RGB.")
        array = _decode(image, alpha)
    if deep_color:  # Pillow keeps only the high bytes; told the opposite byte order, it keeps the low ones
        with opened(path, frame) as image:
            for number, tile in enumerate(image.tile):
                mode = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
                image.tile[number] = tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
            array = array.astype(np.uint16) * 256 + _decode(image, alpha)
    return torch.from_numpy(array)


def file_bytes(source: Source) -> bytes:
    return source.data if isinstance(source, Encoded) else read_at(source, 0, _MAX_FILE_BYTES)


def read_cut_jpeg(source: Source) -> torch.Tensor | None:
    """A JPEG that ends early, with the rest gray; None for anything else. Pillow's switch for this is global."""
    with contextlib.suppress(DataError):
        if (data := file_bytes(source)).startswith(b"\xff\xd8"):
            return read_raster(Encoded(data + b"\xff\xd9", str(source)))
    return None


def raster_path(stem: PathLike, dtype: torch.dtype) -> Path:
    return Path(f"{stem}.{'tif' if dtype.is_floating_point else 'png'}")


def write_pages(path: PathLike, images: Sequence[torch.Tensor]) -> None:
    """Write a multi-page TIFF atomically."""
    first, *others = (as_pillow(image.numpy()) for image in images)
    with atomic_write(path) as file:
        first.save(file, "TIFF", save_all=True, append_images=others)


def write_raster(stem: PathLike, image: torch.Tensor, dtype: torch.dtype) -> Path:
    """Write (1 or 3, rows, columns) losslessly and atomically in `dtype`: `<stem>.png`, or `<stem>.tif` for floats."""
    return write_strips(stem, [to_array(image, dtype)], image.shape[1], ColorSpace())
