"""Starting a network from the weights of a model that has other classes, or has them in another order."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.depth import FULL_WHITE
from monai_ext.models.model import Model
from monai_ext.models.plan import StoredPlan
from monai_ext.seeding import preserved_globals
from monai_ext.utils.state_dicts import State, bare
from monai_ext.utils.weights import load_weights

_ABSENT_LOGIT = -5.0  # of a new region, which at first is nowhere

logger = logging.getLogger(__name__)


def inherited_white(found: int, source: Any) -> int:
    """The white of 16-bit images: the one `found` in the data, or a higher one that the `source` plan has found."""
    return found if source is None or source.white_level == FULL_WHITE else max(found, source.white_level)


def _by_class(
    tensor: torch.Tensor, axes: Sequence[int], rows: Sequence[int | None], fill: float | None
) -> torch.Tensor:
    """A tensor with the classes on these `axes` in the order of `rows`.

    A new class gets `fill`, or else the mean of the old ones, which never wins a softmax. A further axis takes the
    classes as inputs, and there a new one has no weight. So the old classes' outputs stay as they were.
    """
    for axis in axes:
        new = torch.zeros_like(tensor.narrow(axis, 0, 1))
        if axis == axes[0]:
            new += tensor.mean(axis, keepdim=True) if fill is None else fill
        tensor = torch.cat([new if row is None else tensor.narrow(axis, row, 1) for row in rows], axis)
    return tensor


def _class_axes(state: State, other: State, counts: tuple[int, int]) -> dict[str, list[int]]:
    """By tensor, the axes on which two networks have these two numbers of classes."""
    found = {}
    for name in state.keys() & other.keys():
        sides = zip(getattr(state[name], "shape", ()), getattr(other[name], "shape", ()), strict=False)
        if axes := [axis for axis, pair in enumerate(sides) if pair == counts]:
            found[name] = axes
    return found


def _shapes_with_another_class(plan: StoredPlan) -> State:
    wider = plan.with_another_class()
    if wider is None:
        return {}
    if "network_def" in plan.overlays:
        wider.adopt_network(plan)
    with preserved_globals(), contextlib.suppress(SettingError):  # which says that the network cannot be rebuilt
        return wider.build_network().state_dict()
    return {}


def start_from(network: nn.Module, plan: StoredPlan, source: Model) -> None:
    """Load the weights of a `source` into the network of a new `plan`, matching the classes by their names."""
    rows = plan.rows_in(source.plan)
    count = len(source.plan.class_names())
    path = source.weights[0]
    if rows == list(range(count)) or all(row is None for row in rows):
        load_weights(network, path, strict=False, key=source.key)
        return

    def rearranged(saved: State) -> State:
        if count != len(rows):
            wanted = {bare(name): value for name, value in network.state_dict().items()}
            axes = _class_axes(saved, wanted, (count, len(rows)))
        elif not (axes := _class_axes(saved, _shapes_with_another_class(source.plan), (count, count + 1))):
            raise DataError(
                f"{path} has the outputs {source.plan.class_names()}, and this run has {plan.class_names()}. It cannot "
                "be told which weights of this network give which. Number the labels as the source has them."
            )
        changed = {}
        for name, own in axes.items():
            fill = None
            if not plan.has_exclusive_outputs and name.endswith("bias"):
                fill = _ABSENT_LOGIT
            elif not plan.has_exclusive_outputs and saved[name].ndim > 1:
                fill = 0
            changed[name] = _by_class(saved[name], own, rows, fill)
        return saved | changed

    load_weights(network, path, strict=False, key=source.key, adapt=rearranged)
    new = [name for name, row in zip(plan.class_names(), rows, strict=True) if row is None]
    logger.info("The outputs are matched by name. These start afresh: %s.", abbreviate(new) or "none")
