"""The pixels of 2D masks, and their colors, which are written as in "#800000"."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import opened, read_raster, upright
from monai_ext.io.soft_edges import CLASS_NUMBERS, FEWEST_BLENDS, flat_values, hardened, on_slopes

BLACK = "#000000"
WHITE = "#ffffff"
NAMING_EXAMPLE = "--labels \"{'background': '#000000', 'tumor': '#800000'}\""

_MOST_COLORS = 256


class Colors(NamedTuple):
    """What the colors of a mask show.

    Attributes:
        counts: the pixels of each.
        flat: those that fill an area.
        blends: those that lie only between two others.
        is_numbers: all are dark grays, which are the values of a plain label map.
    """

    counts: dict[str, int]
    flat: list[str]
    blends: list[str]
    is_numbers: bool


class Palette(NamedTuple):
    """The `colors` of the indices that a mask with a palette uses, and the index that it uses `most`."""

    colors: dict[str, str]
    most: str


def palette_in(path: Path) -> Palette | None:
    """None unless the 2D mask has a palette."""
    with opened(path) as image:
        if image.mode != "P":
            return None
        counts = image.histogram()
        table = [*(image.getpalette() or ()), *[0] * 768]
    colors = {str(index): "#" + bytes(table[3 * index : 3 * index + 3]).hex() for index in np.flatnonzero(counts)}
    return Palette(colors, str(np.argmax(counts)))


def is_gray(pixels: np.ndarray) -> bool:
    """Whether all of the channels of (channels, rows, columns) are equal."""
    return bool((pixels == pixels[:1]).all())


def _on_black(pixels: np.ndarray, alpha: np.ndarray, path: Path) -> np.ndarray:
    """The `pixels`, with black where they are transparent. If all that shows is black, that becomes white."""
    shows = hardened(alpha) > 0
    if shows.all() or (not shows.any() and (pixels != pixels[:, :1, :1]).any()):  # the alpha channel is not used
        return pixels
    pixels = pixels * shows
    if not pixels.any():
        return np.broadcast_to(shows * np.uint8(255), pixels.shape)
    if 0 < np.count_nonzero(shows & ~pixels.any(0)) < np.count_nonzero(~shows) and not is_gray(pixels):
        raise DataError(
            f"{path} has black beside other colors on a transparent ground, and both would be the background. If black "
            "is a label, give it another color; if not, make it transparent."
        )
    return pixels


def read_mask_pixels(path: Path, in_color: bool = False) -> np.ndarray:
    """A 2D mask as (1 or 3, rows, columns). A palette gives its indices, unless it is read `in_color`."""
    with opened(path) as image:
        if image.format == "JPEG":
            raise DataError(f"{path} is a JPEG, which changes the values of labels. Save the label maps as PNG.")
        if image.mode in ("P", "1") and not in_color:
            return np.array(upright(image), np.uint8)[None]
        has_alpha = image.mode in ("P", "LA", "RGBA")
    pixels = read_raster(path, alpha=has_alpha).numpy()
    return _on_black(pixels[:-1], pixels[-1], path) if len(pixels) in (2, 4) else pixels


def _codes(pixels: np.ndarray, path: Path) -> np.ndarray:
    """The color of each pixel as one number."""
    if pixels.max() > 255 or pixels.dtype.kind == "f":
        raise DataError(f"{path} has more than 8 bits for a color. Save it in 8 bits, or with a number for each label.")
    red, green, blue = np.broadcast_to(pixels, (3, *pixels.shape[1:])).astype(np.int32)
    return red << 16 | green << 8 | blue


def _written(codes: np.ndarray, path: Path) -> list[str]:
    if len(codes) > _MOST_COLORS:
        raise DataError(
            f"{path} has {len(codes):,} colors, as a photograph or a mask with blended edges has. Save it with one "
            "flat color for each label, without antialiasing, and check that image and mask are not exchanged."
        )
    return [f"#{code:06x}" for code in codes.tolist()]


def colors_in(path: Path) -> Colors:
    """The `Colors` of a 2D mask, which may be gray or have a palette."""
    pixels = read_mask_pixels(path, in_color=True)
    codes = _codes(pixels, path)
    values, counts, is_flat = flat_values(codes)
    colors = np.array(_written(values, path))
    between = np.bincount(np.searchsorted(values, codes[on_slopes(pixels)]), minlength=len(values))
    return Colors(
        dict(zip(colors.tolist(), counts.tolist(), strict=True)),
        flat=colors[is_flat].tolist(),
        blends=colors[~is_flat & (2 * between > counts)].tolist(),
        is_numbers=is_gray(pixels) and bool(pixels.max() < CLASS_NUMBERS),
    )


def is_color_mask(path: Path) -> bool:
    """Whether a 2D image consists of a few flat colors."""
    try:
        colors = colors_in(path)
    except DataError:
        return False
    flat = sum(colors.counts[color] for color in colors.flat)
    return len(colors.blends) < FEWEST_BLENDS and 2 * flat > sum(colors.counts.values())


def read_color_mask(path: Path, values: Mapping[str, int]) -> np.ndarray:
    """The label map (1, rows, columns) of a 2D mask whose colors have these `values`."""
    codes = _codes(read_mask_pixels(path, in_color=True), path)
    occurring = np.unique(codes)
    colors = _written(occurring, path)
    if unknown := [color for color in colors if color not in values]:
        raise DataError(
            f"{path} has colors that are no label's: {abbreviate(unknown)}. Remove them, or name each color, as in "
            f"{NAMING_EXAMPLE}."
        )
    own = [values[color] for color in colors]
    return np.array(own, np.min_scalar_type(max(own)))[np.searchsorted(occurring, codes)][None]
