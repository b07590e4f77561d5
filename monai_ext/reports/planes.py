"""A case's truth, prediction and errors, in three planes through its worst error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.reports.backdrops import backdrops, joined
from monai_ext.reports.colors import ERROR_COLORS, ERRORS, NAMED_COLORS, label_color
from monai_ext.reports.views import Planes, finished, tinted
from monai_ext.reports.wording import counted
from monai_ext.reports.worst_error import densest_voxel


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

    def draw(self, image: np.ndarray | None) -> dict[str, Any]:
        """The `images`, `legend` and `remark` for `page.case`, over an `image` on the label maps' grid, or over black.

        An image in color has its three channels first.
        """
        marks = {
            "truth": list(map(self._numbers, self._truth)),
            "prediction": list(map(self._numbers, self._pred)),
            "errors": list(map(self._errors, self._truth, self._pred)),
        }
        true, predicted, wrong = map(joined, marks.values())
        in_truth, in_prediction = self._at_cross
        subject = true == in_truth if in_truth else (predicted == in_prediction) & (predicted > 0)
        views = list(
            zip(self.planes.views, backdrops(self.planes, image, subject), self.planes.annotations(), strict=True)
        )
        colors = np.array(list(map(label_color, range(len(self.names)))), np.uint8)
        images = {}
        for row, maps in marks.items():
            look = (ERROR_COLORS, 0.8) if row == "errors" else (colors, 0.2)
            for caption, plane, (view, backdrop, annotation) in zip(
                self.planes.captions(row), maps, views, strict=True
            ):
                images[caption] = finished(tinted(backdrop, view.nearest(plane.astype(np.int32)), *look), annotation)

        areas = np.bincount(np.append(true, predicted))
        present = sorted(np.flatnonzero(areas[1:]) + 1, key=lambda n: (n not in self._at_cross, -areas[n]))
        legend = {self.names[number]: label_color(int(number)) for number in sorted(present[:NAMED_COLORS])}
        legend |= {f"error: {kind}": color for n, (kind, color) in enumerate(ERRORS.items(), 1) if n in wrong}

        remark = "No voxel is wrong."
        if self.worst:
            remark = (
                f"The cross marks the worst error{self.planes.position()}: {self.names[in_truth]} in the truth, "
                f"{self.names[in_prediction]} in the prediction."
            )
        remark += self.planes.cropping()
        if len(present) > NAMED_COLORS:
            remark += f" The legend leaves out {counted(len(present) - NAMED_COLORS, 'smaller label')}."
        return {"images": images, "legend": legend, "remark": remark}
