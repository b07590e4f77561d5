"""Small images as text, for a page that needs no other file."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image


def as_text(file: bytes) -> str:
    return base64.b64encode(file).decode()


def as_image(values: np.ndarray) -> Image.Image:
    """An RGB image of (channels, rows, columns) in 0..1. Three channels are RGB; of any others, the first shows."""
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")


def encoded(image: Image.Image, kind: str, **options: int) -> str:
    """An image's file as text. The `kind` and the `options` are Pillow's."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return as_text(file.getvalue())


def render(values: np.ndarray) -> str:
    """A PNG, as text, of (channels, rows, columns) in 0..1. Three channels are RGB; of any others, the first shows."""
    return encoded(as_image(values), "PNG")


def fitted(sides: Sequence[float], longest: int) -> list[int]:
    """Rows and columns in the proportions of `sides`."""
    return np.maximum(1, np.rint(np.multiply(sides, longest / max(sides)))).astype(int).tolist()
