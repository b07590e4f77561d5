"""A doubtful result in three planes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nibabel.affines import from_matvec

from monai_ext.cases.scans.extents import content_box, content_mask
from monai_ext.io.geometry import Volume, ras_affine, ras_extent
from monai_ext.reports.outlines import draw_outlines
from monai_ext.tasks.segmentation.examples import backdrop_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.review.findings import structure_maps


def _most_doubtful(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """Of the structures that were found: a doubted one if there is any, and of those the least confident."""
    found = [row for row in rows if row["voxels"]]
    chosen = min(found, key=lambda row: (not row["reason"], np.nan_to_num(row["confidence"], nan=1)), default=None)
    return None if chosen is None else chosen["label"]


def draw_doubt(
    plan: Plan, sample: Mapping[Any, Any], scan: Volume, rows: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The outlines of a sample's prediction over its `scan`, through the most doubtful of the structures' `rows`.

    The scan's padding is left out.
    """
    grid = scan.grid
    subject = _most_doubtful(rows)
    maps = structure_maps(plan, sample)
    label_map, values = next(own for own in maps if subject in own[1] or subject is None)
    image = backdrop_of(scan, sample["path"])
    numbers = {name: number for number, name in enumerate((row["label"] for row in rows), 1)}
    shown = {value: (name, numbers[name]) for name, value in values.items()}
    focus = None if subject is None else values[subject]
    box = content_box(content_mask([*image.reshape(-1, *label_map.shape), label_map]))
    part: Any = (..., *itertools.starmap(slice, box))
    affine = ras_affine(grid) @ from_matvec(np.eye(3), [first for first, _ in box])
    return draw_outlines(image[part], label_map[part], shown, focus, ras_extent(grid)[1], affine, grid.is_placed)
