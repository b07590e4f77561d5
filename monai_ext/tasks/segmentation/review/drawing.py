"""A doubtful result in three planes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nibabel.affines import from_matvec

from monai_ext.cases.scans.extents import content_box, content_mask
from monai_ext.io.geometry import Volume, ras_affine, ras_extent
from monai_ext.reports.outlines import draw_outlines
from monai_ext.tasks.segmentation.examples import backdrop_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.review.findings import label_values, ras_prediction
from monai_ext.volumes.preprocessing import index_of


def _most_doubtful(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """Of the structures that were found: a doubted one if there is any, and of those the least confident."""
    found = [row for row in rows if row["voxels"]]
    chosen = min(found, key=lambda row: (not row["reason"], np.nan_to_num(row["confidence"], nan=1)), default=None)
    return None if chosen is None else chosen["label"]


def _label_map_with(name: str | None, plan: Plan, sample: Mapping[Any, Any]) -> tuple[np.ndarray, dict[str, int]]:
    """All labels, with their values by name. Of regions, which may overlap, only the named one."""
    pred = ras_prediction(plan, sample)
    regions = plan.region_table
    if regions is None:
        return pred[0], label_values(plan, sample)
    name = name or regions.names[0]
    return regions.predicted(regions.names.index(name), pred).view(np.uint8), {name: 1}


def draw_doubt(
    plan: Plan, sample: Mapping[Any, Any], scan: Volume, rows: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The outlines of a sample's prediction over its `scan`, through the most doubtful of the structures' `rows`.

    The scan's padding is left out.
    """
    grid = scan.grid
    subject = _most_doubtful(rows)
    label_map, values = _label_map_with(subject, plan, sample)
    image = backdrop_of(scan, sample["path"])
    numbers = {row["label"]: number for number, row in enumerate(rows, 1)}
    shown = {value: (name, numbers[name]) for name, value in values.items()}
    focus = values.get(subject or "")
    box = content_box(content_mask([*image.reshape(-1, *label_map.shape), label_map]))
    part = index_of(box)
    affine = ras_affine(grid) @ from_matvec(np.eye(3), [first for first, _ in box])
    return draw_outlines(image[part], label_map[part], shown, focus, ras_extent(grid)[1], affine, grid.is_placed)
