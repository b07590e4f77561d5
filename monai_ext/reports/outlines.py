"""A prediction's outlines, in three planes through one of its structures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.reports.backdrops import backdrops, joined
from monai_ext.reports.colors import NAMED_COLORS, label_color
from monai_ext.reports.views import Planes, finished, tinted
from monai_ext.reports.worst_error import densest_voxel

_QUALITY = 60  # of the JPEG files, since a report may have thousands


def draw_outlines(
    image: np.ndarray,
    label_map: np.ndarray,
    labels: Mapping[int, tuple[str, int]],
    focus: int | None,
    spacing: Sequence[float],
    affine: np.ndarray,
    is_placed: bool,
) -> dict[str, Any]:
    """The `images`, `legend` and `remark` for `page.case`.

    Args:
        image: (R, A, S), or with three colors first.
        label_map: (R, A, S).
        labels: by value, the name and the number of its color.
        focus: the value in whose largest lump the planes meet. With None they meet in the middle of the scan.
        spacing: in mm.
        affine: from the indices to RAS+ mm.
        is_placed: the file has an orientation.
    """
    point = None if focus is None else densest_voxel(lambda own, _: own == focus, label_map, label_map, spacing)
    planes = Planes(label_map.shape, spacing, point or tuple(side // 2 for side in label_map.shape), affine, is_placed)
    cuts = planes.cut(label_map)
    values, areas = np.unique(joined(cuts), return_counts=True)
    colors = np.array([label_color(labels.get(value, ("", 0))[1]) for value in values.tolist()], np.uint8)
    grays = backdrops(planes, image, joined(cuts) == focus)
    images = {}
    for name, cut, view, gray, note in zip(
        planes.titles(), cuts, planes.views, grays, planes.annotations(), strict=True
    ):
        marks = view.nearest(((np.searchsorted(values, cut) + 1) * (cut != 0)).astype(np.int32))
        images[name] = finished(tinted(gray, marks, np.vstack([colors[:1], colors]), 0.1), note, quality=_QUALITY)
    by_area = [value for value in values[np.argsort(-areas, kind="stable")].tolist() if value in labels]
    named = sorted(by_area, key=lambda value: value != focus)[:NAMED_COLORS]
    legend = {labels[value][0]: label_color(labels[value][1]) for value in named}
    where = "the middle of the scan" if focus is None else labels[focus][0]
    return {
        "images": images,
        "legend": legend,
        "remark": f"The cross marks {where}{planes.position()}.{planes.cropping()}",
    }
