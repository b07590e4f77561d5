"""Starting a network from the weights of a model that has other classes, or has them in another order."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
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

_HANDICAP = 5.0  # taken off the logit of a new class, which at first is nowhere

logger = logging.getLogger(__name__)


def inherited_white(found: int, source: Any) -> int:
    """The white of 16-bit images: the one `found` in the data, or a higher one that the `source` plan has found."""
    return found if source is None or source.white_level == FULL_WHITE else max(found, source.white_level)


def _new_row(name: str, saved: torch.Tensor, axis: int, activation: str) -> torch.Tensor:
    """A tensor's values for a new class, which leave the old classes' predictions as they were.

    Under a softmax the mean of the old classes never wins. Under a sigmoid, a logit without weights is its bias.
    """
    row = saved.mean(axis, keepdim=True)
    if activation == "cosine":
        return torch.randn_like(row) * saved.std()
    if name.endswith("bias"):
        return row - _HANDICAP if activation == "softmax" else torch.full_like(row, -_HANDICAP)
    return torch.zeros_like(row) if activation == "sigmoid" and saved.ndim > 1 else row


def _by_class(
    name: str, saved: torch.Tensor, axes: Sequence[int], rows: Sequence[int | None], activation: str
) -> torch.Tensor:
    """A tensor with the classes on its `axes` in the order of `rows`. Any further axis takes them as inputs."""
    for axis in axes:
        parts = []
        for row in rows:
            if row is not None:
                parts.append(saved.narrow(axis, row, 1))
            elif axis == axes[0]:
                parts.append(_new_row(name, saved, axis, activation))
            else:
                parts.append(torch.zeros_like(saved.narrow(axis, 0, 1)))
        saved = torch.cat(parts, axis)
    return saved


def _in_other_terms(saved: State, axes: Mapping[str, Sequence[int]], activation: str) -> State:
    """The last layers of a network whose classes will now decide by this other `activation`.

    A sigmoid compares a logit with 0, and a softmax with the background's. So for a softmax, a background of 0 is put
    last, and for sigmoids, the background is taken off the others. That leaves out the rivalry among the labels.
    """
    if any(len(own) > 1 or (saved[name].ndim == 1 and not name.endswith("bias")) for name, own in axes.items()):
        raise DataError(
            "The source and this run differ in whether their labels may overlap, and this network's last layers cannot "
            "be changed to that. Use the source's kind of labels, or set keep_overlaps as it had it."
        )
    changed = {}
    for name, (axis,) in axes.items():
        first = saved[name].narrow(axis, 0, 1)
        changed[name] = saved[name] - first if activation == "sigmoid" else torch.cat([saved[name], 0 * first], axis)
    return changed


def _class_axes(state: State, other: State, counts: tuple[int, int]) -> dict[str, list[int]]:
    """By tensor, the axes on which two networks have these two numbers of classes."""
    found = {}
    for name in sorted(state.keys() & other.keys()):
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
        load_weights(network, path, strict=False, key=source.key, adapt=source.plan.translate)
        return

    def rearranged(saved: State) -> State:
        saved = (source.plan.translate or dict)(saved)
        if count != len(rows):
            wanted = {bare(name): value for name, value in network.state_dict().items()}
            axes = _class_axes(saved, wanted, (count, len(rows)))
        elif not (axes := _class_axes(saved, _shapes_with_another_class(source.plan), (count, count + 1))):
            raise DataError(
                f"{path} has the outputs {source.plan.class_names()}, and this run has {plan.class_names()}. It cannot "
                "be told which weights of this network give which. Number the labels as the source has them."
            )
        order = rows
        activation = plan.activation()
        if activation != source.plan.activation():
            saved = saved | _in_other_terms(saved, axes, activation)
            order = [count, *rows[1:]] if activation == "softmax" else rows
            activation = "sigmoid"  # under which a new class's logit is below the background's 0
        return saved | {name: _by_class(name, saved[name], axes[name], order, activation) for name in axes}

    load_weights(network, path, strict=False, key=source.key, adapt=rearranged)
    new = [name for name, row in zip(plan.class_names(), rows, strict=True) if row is None]
    logger.info("The outputs are matched by name. These start afresh: %s.", abbreviate(new) or "none")
    if dropped := [name for row, name in enumerate(source.plan.class_names()) if row not in rows]:
        logger.info("These of init_weights are dropped: %s.", abbreviate(dropped))
