"""A case's truth, prediction and errors, in three planes through its worst error."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.labels import LabelTable, color_of
from monai_ext.regions import Regions
from monai_ext.reports.views import Planes, View, finished, tinted
from monai_ext.reports.wording import counted
from monai_ext.reports.worst_error import densest_voxel

ERRORS = {"missed": (40, 130, 255), "false": (255, 45, 45), "other label": (255, 225, 0)}
ERROR_COLORS = np.array([(0, 0, 0), *ERRORS.values()], np.uint8)
_NAMED_COLORS = 16
_AIR = -800
_SOFT_TISSUE = (-160, 260)  # in Hounsfield units


def _joined(planes: Iterable[np.ndarray]) -> np.ndarray:
    """The values of all planes in one row."""
    return np.concatenate(list(planes), axis=None)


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
        self.table = LabelTable.of(labels)
        self.ignore_label = ignore_label
        self.regions = regions
        self.names = self.table.names if regions is None else ("background", *regions.names)
        spacing = [*spacing, 1][:3]
        self.worst = densest_voxel(self._is_wrong, truth, pred, spacing)
        middle = self.worst or densest_voxel(lambda true, _: true != 0, truth, pred, spacing)
        point = middle or tuple(side // 2 for side in truth.shape)
        self.planes = Planes(truth.shape, spacing, point, affine, is_placed)
        self._at_cross = self._numbers(np.array([truth[point], pred[point]])).tolist()
        self._truth = self.planes.cut(truth)
        self._pred = self.planes.cut(pred)

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        """Each voxel's place in `names`: that of its label, or of the last region that holds it."""
        if self.regions is not None:
            return self.regions.last_of(values)
        return np.searchsorted(self.table.values, values) * np.isin(values, self.table.values)

    def _is_wrong(self, truth: np.ndarray, pred: np.ndarray) -> np.ndarray:
        wrong = truth != pred
        if self.ignore_label is not None:
            wrong &= truth != self.ignore_label
        if self.regions is not None:
            wrong[wrong] = (self.regions.masks(truth[wrong]) != self.regions.masks(pred[wrong])).any(0)
        return wrong

    def _errors(self, truth: np.ndarray, pred: np.ndarray) -> np.ndarray:
        """0 where the prediction is right, and else the kind's number in `ERRORS`, from 1."""
        kinds = [pred == 0, truth == 0]
        if self.regions is not None:
            true = self.regions.masks(truth)
            predicted = self.regions.masks(pred)
            kinds = [(predicted <= true).all(0), (true <= predicted).all(0)]
        return self._is_wrong(truth, pred) * np.select(kinds, [1, 2], 3)

    def _backdrops(self, image: np.ndarray | None, subject: np.ndarray) -> list[Image.Image]:
        """Each view's plane of the image, in one range of values. `subject` says which of their voxels must show."""
        if image is None:
            return [Image.new("RGB", self.planes.size)] * len(self.planes.views)
        cuts = self.planes.cut(image.reshape(-1, *self.planes.shape))
        planes = [np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0) for plane in cuts]
        low, high = _gray_range(_joined(planes), _joined(plane[0] for plane in planes)[subject])
        scaled = [(plane - low) / (high - low or 1) for plane in planes]
        return list(map(View.smooth, self.planes.views, scaled))

    def draw(self, image: np.ndarray | None) -> dict[str, Any]:
        """The `images`, `legend` and `remark` for `page.case`, over an `image` on the label maps' grid, or over black.

        An image in color has its three channels first.
        """
        marks = {
            "truth": list(map(self._numbers, self._truth)),
            "prediction": list(map(self._numbers, self._pred)),
            "errors": list(map(self._errors, self._truth, self._pred)),
        }
        true, predicted, wrong = map(_joined, marks.values())
        in_truth, in_prediction = self._at_cross
        subject = true == in_truth if in_truth else (predicted == in_prediction) & (predicted > 0)
        views = list(zip(self.planes.views, self._backdrops(image, subject), self.planes.annotations(), strict=True))
        colors = np.array(list(map(color_of, range(len(self.names)))), np.uint8)
        images = {}
        for row, maps in marks.items():
            look = (ERROR_COLORS, 0.8) if row == "errors" else (colors, 0.2)
            for caption, plane, (view, backdrop, annotation) in zip(
                self.planes.captions(row), maps, views, strict=True
            ):
                images[caption] = finished(tinted(backdrop, view.nearest(plane.astype(np.int32)), *look), annotation)

        areas = np.bincount(np.append(true, predicted))
        present = sorted(np.flatnonzero(areas[1:]) + 1, key=lambda n: (n not in self._at_cross, -areas[n]))
        legend = {self.names[number]: color_of(int(number)) for number in sorted(present[:_NAMED_COLORS])}
        legend |= {f"error: {kind}": color for n, (kind, color) in enumerate(ERRORS.items(), 1) if n in wrong}

        remark = "No voxel is wrong."
        if self.worst:
            remark = (
                f"The cross marks the worst error{self.planes.position()}: {self.names[in_truth]} in the truth, "
                f"{self.names[in_prediction]} in the prediction."
            )
        remark += self.planes.cropping()
        if len(present) > _NAMED_COLORS:
            remark += f" The legend leaves out {counted(len(present) - _NAMED_COLORS, 'smaller label')}."
        return {"images": images, "legend": legend, "remark": remark}
