"""Choosing the axes that are flipped, and the labels that then change places."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_ext.cases.scans.sides import sided_pairs
from monai_ext.errors import SettingError
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.laterality import MOST_COMPARED_LABELS, Positions
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger


def _safe_axes(plan: Plan, positions: Positions, may_flip_sides: bool, is_picture: bool) -> tuple[list[int], str]:
    """The axes along which no label ends on a wrong side, and the reason."""
    axes = []
    if may_flip_sides and plan.flat_axis != 0:
        axes.append(0)
    if is_picture and not positions.has_order(1):
        axes.append(1)
    if len(positions.values) > MOST_COMPARED_LABELS:
        return axes, f"over {MOST_COMPARED_LABELS} labels are not searched for left and right"
    return (
        axes,
        "no label ends on a wrong side" if may_flip_sides else "labels keep to one side and have no partner there",
    )


def _has_named_pairs(plan: Plan, pairs: Sequence[Sequence[int]]) -> bool:
    """Whether the `pairs` of values include all labels whose names differ only in left and right."""
    found = list(map(set, pairs))
    return all({plan.labels[left], plan.labels[right]} in found for left, right in sided_pairs(plan.labels))


def with_mirroring(
    plan: Plan, positions: Positions, given: Any, is_picture: bool, allowed: Sequence[int] | None
) -> Plan:
    """The `plan` with its flips.

    Args:
        plan: has the labels.
        positions: of those in the training cases.
        given: the setting `mirror_axes`.
        is_picture: the cases are 2D images.
        allowed: in a new run, the axes to choose among. None for a resumed run, which keeps what it was given.
    """
    names = {value: name for name, value in plan.labels.items()}
    pairs = positions.left_and_right()
    if pairs and (plan.regions or plan.augmentation == "loader"):  # where no labels can be exchanged
        pairs = None
    if given is None or str(given).lower() == "auto":
        axes, reason = _safe_axes(plan, positions, pairs is not None and _has_named_pairs(plan, pairs), is_picture)
        if allowed is not None and not set(axes) <= set(allowed):
            axes = [axis for axis in axes if axis in allowed]
            reason = "no more than init_weights were trained with"
    else:
        axes = [settings.choice("mirror_axes", axis, range(3)) for axis in np.ravel(given).tolist()]
        reason = "as set"
    axes = [axis for axis in axes if axis != plan.flat_axis]
    if 0 in axes and pairs is None:
        if allowed is not None and (twins := positions.twins()):
            raise SettingError(
                f"mirror_axes has 0, which would put {names[twins[0][0]]} where {names[twins[0][1]]} lies. With these "
                "labels the two cannot be exchanged in a flip, so the model would confuse them. "
                "Leave 0 out of mirror_axes."
            )
        job_logger.warning("mirror_axes has 0, so labels that keep to one side are trained on both.")
    swapped = []
    if 0 in axes and pairs:
        swapped = [[names[value] for value in pair] for pair in pairs]
        axes = [axis for axis in axes if axis != 0]
    reasons = plan.reasons | {"mirror_axes": reason}
    return dataclasses.replace(plan, mirror_axes=axes, swapped_labels=swapped, reasons=reasons)


def with_mirroring_of(source: Plan, plan: Plan, positions: Positions) -> Plan:
    """The `plan` with the flips of an nnU-Net model, which exchanges no labels. New ones may forbid left and right."""
    new = {name for name, row in zip(plan.outputs, plan.rows_in(source), strict=True) if row is None}
    names = {value: name for name, value in plan.labels.items()}
    sided = {names[value] for pair in positions.twins() for value in pair}.union(*sided_pairs(plan.labels))
    axes = [axis for axis in source.mirror_axes if axis != plan.flat_axis and (axis or new.isdisjoint(sided))]
    reasons = plan.reasons | {"mirror_axes": "those of init_weights"}
    return dataclasses.replace(plan, mirror_axes=axes, swapped_labels=[], reasons=reasons)
