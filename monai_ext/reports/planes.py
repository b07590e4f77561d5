"""A case's truth, prediction and errors, in three planes through its worst error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.labels import LabelTable, color_of
from monai_ext.regions import Regions
from monai_ext.reports.views import PLANES, View, finished, tinted
from monai_ext.reports.wording import counted
from monai_ext.reports.worst_error import densest_voxel

ERRORS = {"missed": (40, 130, 255), "false": (255, 45, 45), "other label": (255, 225, 0)}
_SIDE = 288  # of an image, in pixels
_MOST_VOXELS = 320  # across an image, so that an error of one voxel still shows
_NAMED_COLORS = 16
_AIR, _SOFT_TISSUE = -800, (-160, 260)  # in Hounsfield units


class _Meaning:
    """What the values of the label maps stand for."""

    def __init__(self, labels: Any, ignore_label: int | None, regions: Regions | None) -> None:
        self.table, self.ignore_label, self.regions = LabelTable.of(labels), ignore_label, regions
        self.names = self.table.names if regions is None else ("background", *regions.names)

    def numbers(self, values: np.ndarray) -> np.ndarray:
        """Each voxel's place in `names`: that of its label, or of the last region that holds it."""
        if self.regions is not None:
            return np.frexp(self.regions.codes(values).astype(np.float32))[1]
        places = np.searchsorted(self.table.values, values).clip(0, len(self.table) - 1)
        return places * (np.take(self.table.values, places) == values)

    def is_wrong(self, truth: np.ndarray, pred: np.ndarray) -> np.ndarray:
        wrong = truth != pred
        if self.ignore_label is not None:
            wrong &= truth != self.ignore_label
        if self.regions is not None:
            wrong[wrong] = self.regions.codes(truth[wrong]) != self.regions.codes(pred[wrong])
        return wrong

    def errors(self, truth: np.ndarray, pred: np.ndarray) -> np.ndarray:
        """0 where the prediction is right, and else the kind's number in `ERRORS`, from 1."""
        if self.regions is None:
            only_lacks, only_adds = pred == 0, truth == 0
        else:
            true, predicted = self.regions.codes(truth), self.regions.codes(pred)
            only_lacks, only_adds = predicted & ~true == 0, true & ~predicted == 0
        return self.is_wrong(truth, pred) * np.select([only_lacks, only_adds], [1, 2], 3)


def _window(shape: Sequence[int], spacing: np.ndarray, point: Sequence[int]) -> np.ndarray:
    """(3, 2): all voxels or, of a large scan, a cube around the point."""
    finest = min((size for size, side in zip(spacing, shape, strict=True) if side > 1), default=1)
    sides = np.minimum(shape, np.ceil(_MOST_VOXELS * finest / spacing)).astype(int)
    first = np.clip(point - sides // 2, 0, shape - sides)
    return np.stack([first, first + sides], axis=1)


def _gray_range(values: np.ndarray, subject: np.ndarray) -> tuple[float, float]:
    """Nearly all values or, of a CT, those of soft tissue and of the `subject` in question."""
    low, high = np.quantile(values, (0.005, 0.995))
    if low > _AIR or high < _SOFT_TISSUE[0]:
        return low, high
    first, third = np.quantile(subject, (0.25, 0.75)) if len(subject) else (0, 0)
    return min(_SOFT_TISSUE[0], first - 200), max(_SOFT_TISSUE[1], third + 100)


def _scale_bar(pixels_per_mm: float) -> tuple[float, str]:
    """The longest round length within a quarter of the image."""
    most = _SIDE / 4 / pixels_per_mm
    power = 10 ** np.floor(np.log10(most))
    length = power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length * pixels_per_mm, f"{length:g} mm"


class ErrorPlanes:
    """The planes of two label maps through the densest cluster of wrong voxels. It holds no more of them than that.

    A volume gets an axial, a coronal and a sagittal plane, all at one scale. 2D data gets its one plane.

    Args:
        truth: the label map, (R, A, S) or (R, A).
        pred: likewise.
        spacing: in mm, for each of their axes.
        labels: name -> value.
        ignore_label: voxels with this true value are never wrong.
        regions: if given, these are shown in place of the labels.
        affine: from these arrays' indices to RAS+ mm, so that the remark can give the error's position.
        is_placed: the file has an orientation. If not, no sides or planes are named.
    """

    def __init__(
        self,
        truth: np.ndarray,
        pred: np.ndarray,
        spacing: Sequence[float],
        labels: Mapping[Any, Any] | Sequence[str] | LabelTable,
        *,
        ignore_label: int | None = None,
        regions: Regions | None = None,
        affine: np.ndarray | None = None,
        is_placed: bool = True,
    ) -> None:
        truth, pred = np.atleast_3d(truth, pred)
        self.meaning, self.affine, self.is_placed = _Meaning(labels, ignore_label, regions), affine, is_placed
        self.shape, self.spacing = truth.shape, np.array([*spacing, 1][:3], np.float64)
        self.worst = densest_voxel(self.meaning.is_wrong, truth, pred, self.spacing)
        middle = self.worst or densest_voxel(lambda true, _: true != 0, truth, pred, self.spacing)
        self.point = middle or tuple(side // 2 for side in self.shape)
        self.window = _window(self.shape, self.spacing, self.point)
        self.planes = dict([(name, axis) for name, axis in PLANES.items() if self.shape[axis] == 1][:1]) or PLANES
        self._true, self._predicted = (self.meaning.numbers(np.array([x[self.point]]))[0] for x in (truth, pred))
        self._maps = [(truth[cut].copy(), pred[cut].copy()) for cut in self._cuts()]

    def _cuts(self) -> list[tuple[Any, ...]]:
        parts = [slice(*ends) for ends in self.window]
        return [(..., *parts[:axis], self.point[axis], *parts[axis + 1 :]) for axis in self.planes.values()]

    def _scans(self, image: np.ndarray, marks: Mapping[str, list[np.ndarray]]) -> list[np.ndarray]:
        """The image's (channels, ...) planes as bytes, in one range of values."""
        image = image[..., None] if image.shape[-3:] != self.shape else image
        planes = [np.nan_to_num(image[cut].astype(np.float32), posinf=0, neginf=0) for cut in self._cuts()]
        planes = [plane.reshape(-1, *plane.shape[-2:]) for plane in planes]
        number, maps = (self._true, marks["truth"]) if self._true else (self._predicted, marks["prediction"])
        subject = [plane[0][(own == number) & (own > 0)] for plane, own in zip(planes, maps, strict=True)]
        low, high = _gray_range(np.concatenate([plane.ravel() for plane in planes]), np.concatenate(subject))
        return [(255 * np.clip((plane - low) / (high - low or 1), 0, 1)).astype(np.uint8) for plane in planes]

    def _images(self, image: np.ndarray | None, marks: Mapping[str, list[np.ndarray]]) -> dict[str, str]:
        lengths = np.diff(self.window)[:, 0] * self.spacing
        width, height = np.max([np.delete(lengths, axis) for axis in self.planes.values()], axis=0)
        scale = _SIDE / max(width, height)
        size = _SIDE, max(_SIDE // 2, round(height * scale))
        views = [View(axis, self.window, self.spacing * scale, size) for axis in self.planes.values()]
        scans = [Image.new("RGB", size)] * 3 if image is None else [*map(View.smooth, views, self._scans(image, marks))]
        bars = [_scale_bar(scale) if self.is_placed else None, None, None]
        notes = [view.annotation(self.point, self.is_placed, bar) for view, bar in zip(views, bars, strict=False)]
        titles = [name if self.is_placed else f"across axis {axis}" for name, axis in self.planes.items()]
        colors = np.array([color_of(number) for number in range(len(self.meaning.names))], np.uint8)
        images = {}
        for row, maps in marks.items():
            look = (np.array([(0, 0, 0), *ERRORS.values()], np.uint8), 0.8) if row == "errors" else (colors, 0.2)
            for title, view, scan, own, note in zip(titles, views, scans, maps, notes, strict=False):
                caption = row if len(views) == 1 else f"{row}, {title}"
                images[caption] = finished(tinted(scan, view.nearest(own), *look), note)
        return images

    def _remark(self) -> str:
        text, where, names = "No voxel is wrong.", "", self.meaning.names
        if self.affine is not None and self.is_placed:
            where = " at R {:.0f}, A {:.0f}, S {:.0f} mm".format(*(self.affine @ (*self.point, 1))[:3].round() + 0)
        if self.worst:
            what = f"{names[self._true]} in the truth, {names[self._predicted]} in the prediction"
            text = f"The cross marks the worst error{where}: {what}."
        return text + " Only the part around the cross is shown." * bool((self.shape > np.diff(self.window).T).any())

    def draw(self, image: np.ndarray | None) -> dict[str, Any]:
        """The `images`, `legend` and `remark` for `page.case`, over an `image` on the label maps' grid, or over black.

        An image in color has its three channels first.
        """
        marks = {
            "truth": [self.meaning.numbers(true) for true, _ in self._maps],
            "prediction": [self.meaning.numbers(predicted) for _, predicted in self._maps],
            "errors": [self.meaning.errors(*maps) for maps in self._maps],
        }
        true, predicted, wrong = (np.concatenate([plane.ravel() for plane in maps]) for maps in marks.values())
        areas = np.bincount(np.append(true, predicted))
        present = sorted(
            np.flatnonzero(areas[1:]) + 1, key=lambda n: (n not in (self._true, self._predicted), -areas[n])
        )
        legend = {self.meaning.names[number]: color_of(int(number)) for number in sorted(present[:_NAMED_COLORS])}
        legend |= {f"error: {kind}": color for n, (kind, color) in enumerate(ERRORS.items(), 1) if n in wrong}
        remark = self._remark()
        if len(present) > _NAMED_COLORS:
            remark += f" The legend leaves out {counted(len(present) - _NAMED_COLORS, 'smaller label')}."
        return {"images": self._images(image, marks), "legend": legend, "remark": remark}


def error_planes(
    image: np.ndarray | None, truth: np.ndarray, pred: np.ndarray, spacing: Sequence[float], labels: Any, **options: Any
) -> dict[str, Any]:
    """`ErrorPlanes.draw` at once."""
    return ErrorPlanes(truth, pred, spacing, labels, **options).draw(image)
