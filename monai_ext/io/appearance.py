"""What decides how an image file looks, beside its gray or RGB values: transparency and color space."""

from __future__ import annotations

import io
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import png
from PIL import ImageCms

from monai_ext.io.raster import opened, read_raster, upright
from monai_ext.io.strips import ColorSpace

_COLOR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_PROFILE_SPACE = slice(16, 20)  # in an ICC profile's header
_LOW_DEPTH_STEPS = {"L;2": 85, "L;4": 17}  # Pillow stretches such pixels to 8 bits, but not their transparent value


class WholeImage(NamedTuple):
    """`colors` (1 or 3, rows, columns), `alpha` (1, rows, columns) of the same type if there is any, and warnings."""

    colors: np.ndarray
    alpha: np.ndarray | None = None
    notes: tuple[str, ...] = ()


def _fitting_profile(image: Any, channels: int) -> bytes | None:
    profile = image.info.get("icc_profile") or b""
    return profile if profile[_PROFILE_SPACE] == (b"RGB " if channels > 2 else b"GRAY") else None


def read_color_space(path: Path, channels: int) -> ColorSpace:
    """As much of a file's color space as applies to an image with so many `channels`, alpha included."""
    with opened(path) as image:
        chunks: tuple[tuple[bytes, bytes], ...] = ()
        if image.format == "PNG":
            with open(path, "rb") as file:
                header = itertools.takewhile(lambda chunk: chunk[0] != b"IDAT", png.Reader(file=file).chunks())
                chunks = tuple(chunk for chunk in header if chunk[0] in _COLOR_CHUNKS)
        return ColorSpace(_fitting_profile(image, channels), chunks)


def _from_cmyk(image: Any, path: Path) -> WholeImage:
    inks = upright(image)
    try:
        profile = io.BytesIO(image.info.get("icc_profile") or b"")
        colors = ImageCms.profileToProfile(inks, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
        how = "sRGB by its color profile"
    except ImageCms.PyCMSError:
        colors = inks.convert("RGB")
        how = "RGB by a rough formula, since it has no usable color profile"
    return WholeImage(
        np.asarray(colors).transpose(2, 0, 1).copy(), notes=(f"{path} is CMYK, and is converted to {how}.",)
    )


def _with_color_key(colors: np.ndarray, key: Any) -> np.ndarray:
    """A PNG without an alpha channel may name one color that is transparent."""
    is_visible = (colors != np.reshape(key, (-1, 1, 1))).any(0, keepdims=True)
    return np.concatenate([colors, is_visible.astype(colors.dtype) * np.iinfo(colors.dtype).max])


def _planes(path: Path) -> np.ndarray:
    """The colors, followed by any alpha."""
    with opened(path) as image:
        layout = image.tile[0].args if image.format == "PNG" else None
        if layout == "LA;16B":  # Pillow would keep 8 bits, so have it give each pixel's four bytes as they are
            image.tile = [tile._replace(args="RGBA") for tile in image.tile]
            return np.ascontiguousarray(np.asarray(upright(image)).view(">u2").transpose(2, 0, 1), np.uint16)
        key = image.info.get("transparency") if image.mode != "P" else None
    if key is None:
        return read_raster(path, alpha=True).numpy()
    return _with_color_key(read_raster(path).numpy(), np.multiply(key, _LOW_DEPTH_STEPS.get(str(layout), 1)))


def split_alpha(planes: np.ndarray) -> WholeImage:
    """Of two or four channels, the last is alpha."""
    return WholeImage(planes) if len(planes) % 2 else WholeImage(planes[:-1], planes[-1:])


def read_whole(path: Path) -> WholeImage:
    """Read as `read_raster` does, but keep transparency of any kind as alpha, and convert CMYK by its profile."""
    with opened(path) as image:
        if image.mode == "CMYK":
            return _from_cmyk(image, path)
        whole = split_alpha(_planes(path))
        notes = []
        if image.info.get("icc_profile") and not _fitting_profile(image, len(whole.colors)):
            notes.append(f"{path} has a color profile for other channels than its own, which is left out.")
        if image.format in ("PNG", "WEBP", "GIF") and getattr(image, "is_animated", False):
            notes.append(f"{path} is an animation, of which only the first frame is read.")
    return whole._replace(notes=tuple(notes))


def has_transparency(path: Path) -> bool:
    """Whether any pixel is less than opaque."""
    with opened(path) as image:
        if not image.has_transparency_data:
            return False
    alpha = read_whole(path).alpha
    return alpha is not None and bool(alpha.min() < np.iinfo(alpha.dtype).max)
