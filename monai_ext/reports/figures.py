"""Small images as text, for a page that needs no other file."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from monai_ext.labels import color_of
from monai_ext.reports.charts import Points


def as_text(png: bytes) -> str:
    return base64.b64encode(png).decode()


def render(values: np.ndarray, marks: np.ndarray | None = None, size: Sequence[int] | None = None) -> str:
    """A PNG, as text, of (channels, rows, columns) in 0..1. Three channels are RGB; of any others, the first shows.

    Args:
        values: the image.
        marks: (rows, columns) of numbers, at any size. All but 0 are tinted and outlined in their `color_of`.
        size: the rows and columns to show it in.
    """
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")
    image = image if size is None else image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    if marks is not None:
        marks = np.asarray(Image.fromarray(marks.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST))
        is_edge = ndimage.minimum_filter(marks, 3) != ndimage.maximum_filter(marks, 3)
        opacity = ((marks > 0) * np.where(is_edge, 1, 0.2))[..., None]
        colors = np.array([color_of(number) for number in range(marks.max() + 1)])[marks]
        image = Image.fromarray((np.asarray(image) * (1 - opacity) + colors * opacity).astype(np.uint8))
    file = io.BytesIO()
    image.save(file, "PNG")
    return as_text(file.getvalue())


def fitted(sides: Points, longest: int = 320) -> list[int]:
    """Rows and columns in the proportions of `sides`."""
    return np.maximum(1, np.rint(np.multiply(sides, longest / max(sides)))).astype(int).tolist()
