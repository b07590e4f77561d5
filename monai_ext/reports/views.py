"""Planes of a volume on small canvases, in true proportions and as radiologists view it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from monai_ext.reports.figures import as_image, encoded

PLANES = {"axial": 2, "coronal": 1, "sagittal": 0}  # by the axis that each lies across
_LETTERS = ("RL", "AP", "SI")  # of an axis's high end, which is shown on the left or at the top, and of its low end
_SIDE = 288  # of a canvas, in pixels
_MOST_VOXELS = 320  # across it, so that an error of one voxel still shows


class View:
    """Places the planes across one axis of some `Planes` on their canvas, with the high ends at the left and top."""

    def __init__(self, planes: Planes, across: int) -> None:
        self.axes = [axis for axis in range(3) if axis != across]
        self.size = planes.size
        pixels = planes.scale * planes.spacing[self.axes]
        middle = planes.sides[self.axes] / 2
        reach = self.size / pixels / 2
        self._corners = (*middle + reach, *middle - reach)
        self._cross = (middle + reach - (planes.point - planes.first)[self.axes] - 0.5) * pixels

    def _placed(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        return image.transform(self.size, Image.Transform.EXTENT, self._corners, resampling)

    def nearest(self, plane: np.ndarray) -> np.ndarray:
        """(rows, columns) from a plane that `Planes.cut` gave, in uint8 or int32, with 0 around it."""
        return np.asarray(self._placed(Image.fromarray(plane.T), Image.Resampling.NEAREST))

    def smooth(self, plane: np.ndarray) -> Image.Image:
        """An RGB image from such a plane of (channels, ...) in 0..1, with black around it."""
        return self._placed(as_image(plane.swapaxes(1, 2)), Image.Resampling.BILINEAR)

    def annotation(self, has_letters: bool) -> Image.Image:
        """A mask of open cross hairs on the planes' point, and perhaps of the sides' letters."""
        mask = Image.new("L", self.size)
        draw = ImageDraw.Draw(mask)
        x, y = self._cross
        for near, far in ((14, 26), (-14, -26)):
            draw.line((x + near, y, x + far, y), 210, 2)
            draw.line((x, y + near, x, y + far), 210, 2)
        if has_letters:
            width, height = self.size
            places = (9, height / 2), (width - 9, height / 2), (width / 2, 11), (width / 2, height - 11)
            for place, letter in zip(places, "".join(_LETTERS[axis] for axis in self.axes), strict=True):
                draw.text(place, letter, 255, anchor="mm", font_size=18)
        return mask


def _add_scale_bar(mask: Image.Image, pixels_per_mm: float) -> None:
    """Draw the longest round length within a quarter of the image."""
    most = _SIDE / 4 / pixels_per_mm
    power = 10 ** np.floor(np.log10(most))
    length = max((step * power for step in (2, 5) if step * power <= most), default=power)
    draw = ImageDraw.Draw(mask)
    draw.line((6, mask.height - 6, 6 + length * pixels_per_mm, mask.height - 6), 255, 2)
    draw.text((6, mask.height - 28), f"{length:g} mm", 255, font_size=18)


class Planes:
    """The axial, coronal and sagittal planes through a voxel, all at one scale; or the one plane of 2D data.

    They show all voxels or, of a large scan, a cube around that voxel.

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
        self.shape = np.array(shape)
        self.spacing = np.array(spacing, np.float64)
        self.point = point
        self.affine = affine
        self.is_placed = is_placed
        self.axes = next(({name: axis} for name, axis in PLANES.items() if shape[axis] == 1), PLANES)
        finest = min(self.spacing[self.shape > 1], default=1)
        self.sides = np.minimum(shape, np.ceil(_MOST_VOXELS * finest / self.spacing)).astype(int)
        self.first = np.clip(point - self.sides // 2, 0, shape - self.sides)
        width, height = np.max([np.delete(self.sides * self.spacing, axis) for axis in self.axes.values()], axis=0)
        self.scale = _SIDE / max(width, height)
        self.size = _SIDE, max(_SIDE // 2, round(height * self.scale))
        self.views = [View(self, axis) for axis in self.axes.values()]

    def cut(self, volume: np.ndarray) -> list[np.ndarray]:
        """Copies of what each view shows of (..., R, A, S)."""
        parts = list(map(slice, self.first, self.first + self.sides))
        cuts: list[Any] = [(..., *parts[:axis], self.point[axis], *parts[axis + 1 :]) for axis in self.axes.values()]
        return [volume[cut].copy() for cut in cuts]

    def annotations(self) -> list[Image.Image]:
        """For each view, the mask that `finished` takes. The first has the scale bar."""
        masks = [view.annotation(self.is_placed) for view in self.views]
        if self.is_placed:
            _add_scale_bar(masks[0], self.scale)
        return masks

    def titles(self) -> list[str]:
        if len(self.axes) == 1:
            return ["image"]
        return [name if self.is_placed else f"across axis {axis}" for name, axis in self.axes.items()]

    def captions(self, row: str) -> list[str]:
        return [f"{row}, {title}" for title in self.titles()] if len(self.axes) > 1 else [row]

    def position(self) -> str:
        """Words to add to the point's name, if its place is known."""
        if self.affine is None or not self.is_placed:
            return ""
        return " at R {:.0f}, A {:.0f}, S {:.0f} mm".format(*(self.affine @ (*self.point, 1))[:3].round() + 0)

    def cropping(self) -> str:
        """A sentence to add, if the views leave something out."""
        return " Only the part around the cross is shown." if any(self.sides < self.shape) else ""


def tinted(image: Image.Image, marks: np.ndarray, colors: np.ndarray, opacity: float) -> Image.Image:
    """A copy in which all `marks` but 0 are outlined in their row of `colors`, and filled with it by this `opacity`."""
    is_edge = ndimage.morphological_gradient(marks, footprint=ndimage.generate_binary_structure(2, 1)) > 0
    alpha = (marks > 0) * np.where(is_edge, np.uint8(255), np.uint8(255 * opacity))
    return Image.composite(Image.fromarray(colors.take(marks, axis=0)), image, Image.fromarray(alpha))


def finished(
    image: Image.Image, annotation: Image.Image | None = None, is_exact: bool = False, quality: int = 88
) -> str:
    """The image as text, with the `annotation` in white. Unless it `is_exact` it is a JPEG, a fifth as large."""
    if annotation is not None:
        image.paste("black", (1, 1), annotation)
        image.paste("white", (0, 0), annotation)
    return encoded(image, "PNG") if is_exact else encoded(image, "JPEG", quality=quality, subsampling=0)
