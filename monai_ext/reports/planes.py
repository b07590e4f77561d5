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


def _scans(image: np.ndarray, box: np.ndarray, point: Sequence[int], axes: Sequence[int]) -> list[np.ndarray]:
    """The image's (channels, ...) planes through the point, as bytes, in one range of values."""
    shares = (np.add(point, 0.5) - box[:, 0]) / (box[:, 1] - box[:, 0])
    place = np.clip(shares * image.shape[1:], 0, np.subtract(image.shape[1:], 1)).astype(int)
    planes = [np.nan_to_num(np.moveaxis(image, axis + 1, 0)[place[axis]].astype(np.float32)) for axis in axes]
    values = np.concatenate([plane.ravel()[:: 1 + plane.size // 2**16] for plane in planes])
    low, high = np.quantile(values, (0.005, 0.995))
    return [(255 * np.clip((plane - low) / (high - low or 1), 0, 1)).astype(np.uint8) for plane in planes]


def _scale_bar(pixels_per_mm: float) -> tuple[float, str]:
    """The longest round length within a quarter of the image."""
    most = _SIDE / 4 / pixels_per_mm
    power = 10 ** np.floor(np.log10(most))
    length = power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length * pixels_per_mm, f"{length:g} mm"


def _remark(true: str, predicted: str, position: np.ndarray | None) -> str:
    where = "" if position is None else " at R {:.0f}, A {:.0f}, S {:.0f} mm".format(*position.round() + 0)
    return f"The cross marks the worst error{where}: {true} in the truth, {predicted} in the prediction."


def error_planes(
    image: np.ndarray | None,
    truth: np.ndarray,
    pred: np.ndarray,
    spacing: Sequence[float],
    labels: Mapping[Any, Any] | Sequence[str] | LabelTable,
    *,
    ignore_label: int | None = None,
    regions: Regions | None = None,
    box: Any = None,
    affine: np.ndarray | None = None,
    is_placed: bool = True,
) -> dict[str, Any]:
    """The `images`, `legend` and `remark` for `page.case`, through the densest cluster of wrong voxels.

    A volume gets an axial, a coronal and a sagittal plane, all at one scale. 2D data gets its one plane.

    Args:
        image: (R, A, S), or (3, R, A, S) in color, at any resolution; or None for black.
        truth: the label map, (R, A, S) or (R, A).
        pred: likewise.
        spacing: in mm, for each of their axes.
        labels: name -> value.
        ignore_label: voxels with this true value are never wrong.
        regions: if given, these are shown in place of the labels.
        box: by axis, the first index and the end of the part that the image covers; by default all.
        affine: from these arrays' indices to RAS+ mm, so that the remark can give the error's position.
        is_placed: the file has an orientation. If not, no sides or planes are named.
    """
    if truth.ndim == 2:
        image, truth, pred = None if image is None else image[..., None], truth[..., None], pred[..., None]
    meaning, sizes = _Meaning(labels, ignore_label, regions), np.array([*spacing, 1][:3], np.float64)
    worst = densest_voxel(meaning.is_wrong, truth, pred, sizes.tolist())
    point = worst or densest_voxel(lambda true, _: true != 0, truth, pred, sizes.tolist())
    point = point or tuple(side // 2 for side in truth.shape)
    planes = dict([(name, axis) for name, axis in PLANES.items() if truth.shape[axis] == 1][:1]) or PLANES
    window = _window(truth.shape, sizes, point)
    extents = np.array([np.delete(np.diff(window)[:, 0] * sizes, axis) for axis in planes.values()]).max(axis=0)
    scale = _SIDE / extents.max()
    size = _SIDE, max(_SIDE // 2, round(extents[1] * scale))
    box = np.array([(0, side) for side in truth.shape] if box is None else box)
    scans = None if image is None else _scans(image.reshape(-1, *image.shape[-3:]), box, point, list(planes.values()))
    colors = np.array([color_of(number) for number in range(len(meaning.names))], np.uint8)
    error_colors = np.array([(0, 0, 0), *ERRORS.values()], np.uint8)
    rows: dict[str, dict[str, str]] = {"truth": {}, "prediction": {}, "errors": {}}
    areas, kinds = np.zeros(len(colors), int), set[int]()
    for number, (name, across) in enumerate(planes.items()):
        view = View(across, window, sizes * scale, size)
        cut = tuple(point[axis] if axis == across else slice(*window[axis]) for axis in range(3))
        scan = Image.new("RGB", size) if scans is None else view.smooth(scans[number], box)
        annotation = view.annotation(point, is_placed, _scale_bar(scale) if is_placed and not number else None)
        title = name if is_placed else f"across axis {across}"
        maps = meaning.numbers(truth[cut]), meaning.numbers(pred[cut]), meaning.errors(truth[cut], pred[cut])
        for (row, images), marks in zip(rows.items(), maps, strict=True):
            look = (error_colors, 0.8) if row == "errors" else (colors, 0.25)
            caption = row if len(planes) == 1 else f"{row}, {title}"
            images[caption] = finished(tinted(scan, view.nearest(marks), *look), annotation)
        areas += sum(np.bincount(marks.ravel(), minlength=len(areas)) for marks in maps[:2])
        kinds |= set(np.unique(maps[2]).tolist())

    true, predicted = (int(meaning.numbers(np.array([values[point]]))[0]) for values in (truth, pred))
    present = sorted(np.flatnonzero(areas[1:]) + 1, key=lambda n: (n not in (true, predicted), -areas[n]))
    legend = {meaning.names[number]: color_of(int(number)) for number in sorted(present[:_NAMED_COLORS])}
    legend |= {f"error: {kind}": color for number, (kind, color) in enumerate(ERRORS.items(), 1) if number in kinds}
    position = None if affine is None or not is_placed else (affine @ (*point, 1))[:3]
    remark = _remark(meaning.names[true], meaning.names[predicted], position) if worst else "No voxel is wrong."
    if (np.diff(window)[:, 0] < truth.shape).any():
        remark += " Only the part around the cross is shown."
    if len(present) > _NAMED_COLORS:
        remark += f" The legend leaves out {counted(len(present) - _NAMED_COLORS, 'smaller label')}."
    images = {caption: text for row in rows.values() for caption, text in row.items()}
    return {"images": images, "legend": legend, "remark": remark}
