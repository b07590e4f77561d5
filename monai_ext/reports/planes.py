"""A case's truth, prediction and errors, in three planes through its worst error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.labels import LabelTable, color_of
from monai_ext.regions import Regions
from monai_ext.reports.views import Planes, finished, tinted
from monai_ext.reports.wording import counted
from monai_ext.reports.worst_error import densest_voxel

ERRORS = {"missed": (40, 130, 255), "false": (255, 45, 45), "other label": (255, 225, 0)}
ERROR_COLORS = np.array([(0, 0, 0), *ERRORS.values()], np.uint8)
_NAMED_COLORS = 16
_AIR = -800
_SOFT_TISSUE = (-160, 260)  # in Hounsfield units


class _Meaning:
    """What the values of the label maps stand for."""

    def __init__(self, labels: Any, ignore_label: int | None, regions: Regions | None) -> None:
        self.table = LabelTable.of(labels)
        self.ignore_label = ignore_label
        self.regions = regions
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
            only_lacks = pred == 0
            only_adds = truth == 0
        else:
            true = self.regions.codes(truth)
            predicted = self.regions.codes(pred)
            only_lacks = predicted & ~true == 0
            only_adds = true & ~predicted == 0
        return self.is_wrong(truth, pred) * np.select([only_lacks, only_adds], [1, 2], 3)


def _gray_range(values: np.ndarray, subject: np.ndarray) -> tuple[float, float]:
    """Nearly all values or, of a CT, those of soft tissue and of the `subject` in question."""
    low, high = np.quantile(values, (0.005, 0.995))
    if low > _AIR or high < _SOFT_TISSUE[0]:
        return low, high
    first, third = np.quantile(subject, (0.25, 0.75)) if len(subject) else (0, 0)
    return min(_SOFT_TISSUE[0], first - 200), max(_SOFT_TISSUE[1], third + 100)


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
        self.meaning = _Meaning(labels, ignore_label, regions)
        self.shape = truth.shape
        spacing = [*spacing, 1][:3]
        self.worst = densest_voxel(self.meaning.is_wrong, truth, pred, spacing)
        middle = self.worst or densest_voxel(lambda true, _: true != 0, truth, pred, spacing)
        point = middle or tuple(side // 2 for side in self.shape)
        self.planes = Planes(self.shape, spacing, point, affine, is_placed)
        self._true, self._predicted = (self.meaning.numbers(np.array([x[point]]))[0] for x in (truth, pred))
        self._maps = list(zip(self.planes.cut(truth), self.planes.cut(pred), strict=True))

    def _scans(self, image: np.ndarray, marks: Mapping[str, list[np.ndarray]]) -> list[np.ndarray]:
        """The image's (channels, ...) planes as bytes, in one range of values."""
        image = image[..., None] if image.shape[-3:] != self.shape else image
        planes = [np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0) for plane in self.planes.cut(image)]
        planes = [plane.reshape(-1, *plane.shape[-2:]) for plane in planes]
        number, maps = (self._true, marks["truth"]) if self._true else (self._predicted, marks["prediction"])
        subject = [plane[0][(own == number) & (own > 0)] for plane, own in zip(planes, maps, strict=True)]
        low, high = _gray_range(np.concatenate([plane.ravel() for plane in planes]), np.concatenate(subject))
        return [(255 * np.clip((plane - low) / (high - low or 1), 0, 1)).astype(np.uint8) for plane in planes]

    def _images(self, image: np.ndarray | None, marks: Mapping[str, list[np.ndarray]]) -> dict[str, str]:
        views = self.planes.views
        notes = self.planes.annotations()
        scans = [Image.new("RGB", view.size) for view in views]
        if image is not None:
            scans = [view.smooth(scan) for view, scan in zip(views, self._scans(image, marks), strict=True)]
        colors = np.array([color_of(number) for number in range(len(self.meaning.names))], np.uint8)
        images = {}
        for row, maps in marks.items():
            look = (ERROR_COLORS, 0.8) if row == "errors" else (colors, 0.2)
            for caption, view, scan, own, note in zip(
                self.planes.captions(row), views, scans, maps, notes, strict=True
            ):
                images[caption] = finished(tinted(scan, view.nearest(own), *look), note)
        return images

    def _remark(self) -> str:
        if not self.worst:
            return "No voxel is wrong." + self.planes.cropping()
        true, predicted = (self.meaning.names[number] for number in (self._true, self._predicted))
        what = f"{true} in the truth, {predicted} in the prediction"
        return f"The cross marks the worst error{self.planes.position()}: {what}.{self.planes.cropping()}"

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
