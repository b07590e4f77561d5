"""Planes of a volume on small canvases, in true proportions and as radiologists view it."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from monai_ext.reports.figures import as_text

PLANES = {"axial": 2, "coronal": 1, "sagittal": 0}  # by the axis that each lies across
_LETTERS = ("RL", "AP", "SI")  # of an axis's high end, which is shown on the left or at the top, and of its low end
_SIDE = 288  # of a canvas, in pixels
_MOST_VOXELS = 320  # across it, so that an error of one voxel still shows


@functools.cache
def _font() -> Any:
    return ImageFont.load_default(18)


class View:
    """Places the planes across one axis on a canvas.

    Args:
        across: the axis, of R, A and S.
        window: (3, 2), by axis the first voxel and the end of what is shown.
        pixels: by axis, the canvas's pixels for one voxel.
        size: the canvas's width and height.
    """

    def __init__(self, across: int, window: np.ndarray, pixels: np.ndarray, size: tuple[int, int]) -> None:
        self.axes = [n for n in range(3) if n != across]
        self.window = window
        self.pixels = pixels
        self.size = size

    def _positions(self, side: int) -> np.ndarray:
        """Along the canvas's width (0) or height (1), where each pixel's middle lies, in voxels."""
        axis = self.axes[side]
        count = self.size[side]
        return self.window[axis].mean() - (np.arange(count) + 0.5 - count / 2) / self.pixels[axis]

    def _indices(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        positions = self._positions(side)
        (first, end) = self.window[self.axes[side]]
        return np.floor(positions - first).clip(0, end - first - 1).astype(int), (first <= positions) & (
            positions < end
        )

    def nearest(self, plane: np.ndarray) -> np.ndarray:
        """(rows, columns) from the window's part of a plane, with 0 around it."""
        (columns, has_column) = self._indices(0)
        (rows, has_row) = self._indices(1)
        return plane.T.take(rows, axis=0).take(columns, axis=1) * np.outer(has_row, has_column)

    def smooth(self, plane: np.ndarray) -> Image.Image:
        """An RGB image from the window's part of a plane of (channels, ...) bytes, with black around it."""
        source = Image.fromarray(np.ascontiguousarray(plane.T if len(plane) == 3 else plane[0].T))
        steps = 1 / self.pixels[self.axes]
        left, top = np.array([self._positions(0)[0], self._positions(1)[0]]) + steps / 2 - self.window[self.axes, 0]
        matrix = (-steps[0], 0, left, 0, -steps[1], top)
        return source.transform(self.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR).convert("RGB")

    def annotation(self, point: Sequence[int], has_letters: bool, bar: tuple[float, str] | None) -> Image.Image:
        """A mask of open cross hairs on a voxel, the sides' letters, and a scale `bar` of some pixels with its text."""
        mask = Image.new("L", self.size)
        (width, height) = self.size
        draw = ImageDraw.Draw(mask)
        x, y = (int(np.abs(self._positions(side) - point[axis] - 0.5).argmin()) for side, axis in enumerate(self.axes))
        for near, far in ((14, 26), (-14, -26)):
            draw.line((x + near, y, x + far, y), 210, 2)
            draw.line((x, y + near, x, y + far), 210, 2)
        places = ((9, height / 2), (width - 9, height / 2), (width / 2, 11), (width / 2, height - 11))
        for place, letter in zip(places, "".join(_LETTERS[axis] for axis in self.axes) * has_letters, strict=False):
            draw.text(place, letter, 255, _font(), "mm")
        if bar is not None:
            draw.line((6, height - 6, 6 + bar[0], height - 6), 255, 2)
            draw.text((6, height - 28), bar[1], 255, _font())
        return mask


def _window(shape: Sequence[int], spacing: np.ndarray, point: Sequence[int]) -> np.ndarray:
    """(3, 2): all voxels or, of a large scan, a cube around the point."""
    finest = min((size for size, side in zip(spacing, shape, strict=True) if side > 1), default=1)
    sides = np.minimum(shape, np.ceil(_MOST_VOXELS * finest / spacing)).astype(int)
    first = np.clip(point - sides // 2, 0, shape - sides)
    return np.stack([first, first + sides], axis=1)


def _scale_bar(pixels_per_mm: float) -> tuple[float, str]:
    """The longest round length within a quarter of the image."""
    most = _SIDE / 4 / pixels_per_mm
    power = 10 ** np.floor(np.log10(most))
    length = power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length * pixels_per_mm, f"{length:g} mm"


class Planes:
    """The axial, coronal and sagittal planes through a voxel, all at one scale; or the one plane of 2D data.

    Args:
        shape: of the volume, in R, A, S order.
        spacing: in mm.
        point: the voxel.
        affine: from the volume's indices to RAS+ mm, if known.
        is_placed: its file has an orientation. If not, no sides, planes or lengths are named.
    """

    def __init__(
        self, shape: Sequence[int], spacing: Any, point: Sequence[int], affine: np.ndarray | None, is_placed: bool
    ) -> None:
        self.shape = shape
        self.point = point
        self.affine = affine
        self.is_placed = is_placed
        self.axes = dict([(name, axis) for name, axis in PLANES.items() if shape[axis] == 1][:1]) or PLANES
        self.window = _window(shape, spacing := np.array(spacing, np.float64), point)
        lengths = np.diff(self.window)[:, 0] * spacing
        width, height = np.max([np.delete(lengths, axis) for axis in self.axes.values()], axis=0)
        self.scale = _SIDE / max(width, height)
        size = _SIDE, max(_SIDE // 2, round(height * self.scale))
        self.views = [View(axis, self.window, spacing * self.scale, size) for axis in self.axes.values()]

    def cut(self, volume: np.ndarray) -> list[np.ndarray]:
        """Copies of what each view shows of (..., R, A, S)."""
        parts = [slice(*ends) for ends in self.window]
        cuts: list[Any] = [(..., *parts[:axis], self.point[axis], *parts[axis + 1 :]) for axis in self.axes.values()]
        return [volume[cut].copy() for cut in cuts]

    def annotations(self) -> list[Image.Image]:
        bar = _scale_bar(self.scale) if self.is_placed else None
        return [view.annotation(self.point, self.is_placed, None if n else bar) for n, view in enumerate(self.views)]

    def captions(self, row: str) -> list[str]:
        titles = [name if self.is_placed else f"across axis {axis}" for name, axis in self.axes.items()]
        return [f"{row}, {title}" for title in titles] if len(titles) > 1 else [row]

    def position(self) -> str:
        """Words to add to the point's name, if its place is known."""
        if self.affine is None or not self.is_placed:
            return ""
        return " at R {:.0f}, A {:.0f}, S {:.0f} mm".format(*(self.affine @ (*self.point, 1))[:3].round() + 0)

    def cropping(self) -> str:
        """A sentence to add, if the views leave something out."""
        return " Only the part around the cross is shown." * bool((self.shape > np.diff(self.window).T).any())


def tinted(image: Image.Image, marks: np.ndarray, colors: np.ndarray, opacity: float) -> Image.Image:
    """A copy in which all `marks` but 0 are outlined in their row of `colors`, and filled with it by this `opacity`."""
    is_edge = np.zeros(marks.shape, bool)
    for edges, values in ((is_edge, marks), (is_edge.T, marks.T)):
        differs = values[1:] != values[:-1]
        edges[1:] |= differs
        edges[:-1] |= differs
    alpha = (marks > 0) * np.where(is_edge, np.uint8(255), np.uint8(255 * opacity))
    return Image.composite(Image.fromarray(colors.take(marks, axis=0)), image, Image.fromarray(alpha))


def finished(image: Image.Image, annotation: Image.Image | None = None, is_exact: bool = False) -> str:
    """The image as text, with the `annotation` in white. Unless it `is_exact` it is a JPEG, a fifth as large."""
    if annotation is not None:
        image.paste("black", (1, 1), annotation)
        image.paste("white", (0, 0), annotation)
    file = io.BytesIO()
    if is_exact:
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=88, subsampling=0)
    return as_text(file.getvalue())
