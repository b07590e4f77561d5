"""Generated images for demos and tests: cells on a slide, clips of them, marks to find, and signs to tell apart."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from monai_ext.utils.files import PathLike, atomic_write

_FINE = 3  # shapes are drawn this much larger and then reduced, which smooths their edges


def _save(image: Image.Image, folder: PathLike, name: str) -> None:
    with atomic_write(Path(folder, f"{name}.png")) as file:
        image.save(file, "PNG")


def _slide(rng: np.random.RandomState, side: int) -> Image.Image:
    """Stained cells on an uneven background, `_FINE` times larger than `side`."""
    shade = ndimage.zoom(rng.uniform(190, 240, (4, 4, 3)), (side * _FINE / 4, side * _FINE / 4, 1), order=1)
    image = Image.fromarray(shade.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for _ in range(side * side // 250):
        center = rng.uniform(0, side * _FINE, 2)
        radii = rng.uniform(4, 9, 2) * _FINE
        for share, low, high in ((1, (190, 110, 150), (235, 170, 200)), (0.4, (60, 30, 110), (110, 70, 160))):
            color = tuple(rng.randint(low, high).tolist())
            draw.ellipse([*(center - share * radii), *(center + share * radii)], color, (120, 60, 120), _FINE)
    return image


def write_slides(folder: PathLike, count: int, side: int = 96) -> Path:
    """Clean RGB images."""
    for number in range(count):
        _save(_slide(np.random.RandomState(number), side).reduce(_FINE), folder, f"slide_{number:03d}")
    return Path(folder)


def write_clips(folder: PathLike, count: int, frames: int = 8, side: int = 64) -> Path:
    """Folders of frames in which a slide drifts by fractions of a pixel."""
    for number in range(count):
        rng = np.random.RandomState(number)
        slide = _slide(rng, side + 4 * frames)
        speed = rng.choice([-5, -4, -2, -1, 1, 2, 4, 5], 2)
        for frame in range(frames):
            left, top = (2 * frames * _FINE + speed * frame).tolist()
            image = slide.crop((left, top, left + side * _FINE, top + side * _FINE))
            _save(image.reduce(_FINE), folder, f"clip_{number:03d}/{frame:03d}")
    return Path(folder)


def write_marked_slides(folder: PathLike, count: int, side: int = 64) -> Path:
    """`images/`, of which every other one has a brown stain, and `masks/` for those."""
    for number in range(count):
        rng = np.random.RandomState(number)
        image = np.array(_slide(rng, side).reduce(_FINE))
        if number % 2:
            offsets = np.indices((side, side)).T - rng.uniform(0.15, 0.85, 2) * side
            mask = np.square(offsets / rng.uniform(0.06, 0.16, 2) / side).sum(-1) < 1
            image[mask] = np.rint(0.4 * image[mask] + (90, 60, 20))
            _save(Image.fromarray(mask).convert("L"), folder, f"masks/slide_{number:03d}")
        _save(Image.fromarray(image), folder, f"images/slide_{number:03d}")
    return Path(folder)


def write_signs(folder: PathLike, classes: int, each: int = 8, side: int = 32) -> Path:
    """A folder for each sign, which is a scribble, with shaky copies of it."""
    for number in range(classes):
        rng = np.random.RandomState(number)
        stroke = rng.uniform(0.15, 0.85, (6, 2))
        for copy in range(each):
            image = Image.new("L", (side * _FINE,) * 2, 255)
            points = (stroke + rng.normal(0, 0.025, stroke.shape) + rng.normal(0, 0.04, 2)) * side * _FINE
            ImageDraw.Draw(image).line(points.ravel().tolist(), 0, max(1, side * _FINE // 16), "curve")
            _save(image.reduce(_FINE), folder, f"sign_{number:03d}/{copy:02d}")
    return Path(folder)
