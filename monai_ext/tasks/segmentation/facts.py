"""The segmentation plan in the report's words, with its reasons."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai_ext.errors import abbreviate
from monai_ext.io.geometry import sides_text
from monai_ext.reports.page import Noted
from monai_ext.reports.views import PLANES
from monai_ext.tasks.segmentation.plan import Plan

_LISTED = 16
_DIRECTIONS = ("left to right", "back to front", "foot to head")
_NORMALIZATIONS = {
    "volume": "by each scan's own mean and deviation",
    "color": "by each image's own mean and deviation, over all colors",
    "rescale_to_0_1": "each scan's range becomes 0 to 1",
    "rgb_to_0_1": "divided by 255",
}
_REASONS = {"network_name": "network", "memory_gb": "memory", "batch_share": "batch"}
_COVERED = ("swapped_labels", "painted", "takes_pictures", "flat_axis")  # by the lines of other fields


def _listed(names: list[str]) -> str:
    return abbreviate(names, _LISTED) + " in plan.json" * (len(names) > _LISTED)


def _normalization(rule: Mapping[str, Any]) -> str:
    if rule["kind"] != "ct":
        return _NORMALIZATIONS.get(rule["kind"], rule["kind"])
    equalized = "equalized, " * ("levels" in rule)
    return "clipped to {low:g} to {high:g}, {}then by the mean {mean:.4g} and deviation {std:.4g}".format(
        equalized, **rule
    )


def plan_facts(plan: Plan) -> dict[str, Noted]:
    """By field."""
    labels = [f"{name} ({value})" for name, value in plan.labels.items() if value]
    directions = ("left to right", "top to bottom") if plan.takes_pictures else _DIRECTIONS
    exchanged = _listed([" with ".join(pair) for pair in plan.swapped_labels])
    mirrored = ", ".join(directions[axis] for axis in plan.flip_axes if axis < len(directions)) or "no"
    slices = "".join(f", in {name} slices" for name, axis in PLANES.items() if axis == plan.flat_axis)
    spacing = [plan.spacing[axis] for axis in plan.axes]
    rules = list(map(_normalization, plan.normalization))
    by_channel = "\n".join(f"{channel}: {rule}" for channel, rule in zip(plan.channels, rules, strict=True))
    texts: dict[str, str | None] = {
        "labels": _listed(labels),
        "spacing": f"{sides_text(spacing)} {'pixels' if plan.takes_pictures else 'mm'}",
        "normalization": rules[0] if len(set(rules)) == 1 else by_channel,
        "patch_size": sides_text(plan.network_patch) + (" pixels" if plan.takes_pictures else f" voxels{slices}"),
        "network_name": plan.network_name,
        "mirror_axes": mirrored + f"; exchanging {exchanged}" * bool(exchanged),
        "crop": "to the contents" if plan.crop else "no",
        **dict.fromkeys(_COVERED),
    }
    if plan.recipe is not None:
        texts["batch_share"] = f"{plan.batch_share} patches for each device"
        texts["memory_gb"] = f"about {plan.memory_gb:.3g} GB for each device"
    if plan.largest_component:
        texts["largest_component"] = _listed(plan.largest_component)
    return {name: Noted(text, plan.reasons.get(_REASONS.get(name, name), "")) for name, text in texts.items()}
