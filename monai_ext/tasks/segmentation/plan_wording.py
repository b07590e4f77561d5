"""The segmentation plan in words, for the log and the report, with its reasons."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai_ext.errors import abbreviate
from monai_ext.io.geometry import sides_text
from monai_ext.models.stored_parts import describe
from monai_ext.reports.page import Noted
from monai_ext.reports.views import PLANES
from monai_ext.reports.wording import in_words

_LISTED = 16
_DIRECTIONS = ("left to right", "back to front", "foot to head")
_NORMALIZATIONS = {
    "volume": "by each scan's own mean and deviation",
    "color": "by each image's own mean and deviation, over all colors",
    "rescale_to_0_1": "each scan's range becomes 0 to 1",
    "rgb_to_0_1": "divided by 255",
}
_BFLOAT16 = "in training steps, on a processor that has it; --amp false keeps float32"
SHORT_NAMES = {"network_name": "network", "memory_gb": "memory", "batch_share": "batch"}
# By the lines of other fields.
_COVERED = (
    "swapped_labels",
    "painted",
    "spellings",
    "takes_pictures",
    "flat_axis",
    "margin",
    "keeps_thick_slices",
    "interpolates_labels",
    "chooses_components",
)


def _listed(names: list[str]) -> str:
    text = abbreviate(names, _LISTED)
    return f"{text} in plan.json" if len(names) > _LISTED else text


def _normalization(rule: Mapping[str, Any]) -> str:
    if "steps" in rule:
        return ", then ".join(map(describe, rule["steps"]))
    if rule["kind"] != "ct":
        return _NORMALIZATIONS.get(rule["kind"], rule["kind"])
    then = "equalized, then" if "levels" in rule else "then"
    return "clipped to {low:g} to {high:g}, {} by the mean {mean:.4g} and deviation {std:.4g}".format(then, **rule)


def _mirroring(plan: Any) -> str:
    directions = ("left to right", "top to bottom") if plan.takes_pictures else _DIRECTIONS
    if plan.axis_order in ("file", "unknown"):
        directions = ("along the file's first axis", "along its second", "along its third")
    text = ", ".join(directions[axis] for axis in plan.flip_axes if axis < len(directions)) or "no"
    if plan.swapped_labels:
        text += f"; exchanging {_listed([' with '.join(pair) for pair in plan.swapped_labels])}"
    return text


def plan_facts(plan: Any) -> dict[str, Noted]:
    """Each choice of a segmentation `plan` with its reason, by the name of its field."""
    slices = "".join(f", in {name} slices" for name, axis in PLANES.items() if axis == plan.flat_axis)
    spacing = sides_text(plan.network_spacing)
    patch = sides_text(plan.network_patch)
    rules = list(map(_normalization, plan.normalization))
    by_channel = "\n".join(f"{channel}: {rule}" for channel, rule in zip(plan.channels, rules, strict=True))
    texts: dict[str, str | None] = {
        "recipe": plan.recipe,
        "labels": _listed([f"{name} ({value})" for name, value in (plan.regions or plan.labels).items() if value]),
        "partly_drawn": _listed(plan.partly_drawn) or None,
        "channels": ", ".join(plan.channels),
        "axis_order": {"RAS": None, "unknown": "file"}.get(plan.axis_order, plan.axis_order),
        "arithmetic": "nnU-Net's crop, splines and windows" if plan.arithmetic == "nnunet" else None,
        "largest_unions": _listed([" and ".join(map(str, union)) for union in plan.largest_unions]) or None,
        "crop": "to the contents" if plan.crop else "no",
        "spacing": f"{spacing} pixels" if plan.takes_pictures else f"{spacing} mm",
        "normalization": rules[0] if len(set(rules)) == 1 else by_channel,
        "patch_size": f"{patch} pixels" if plan.takes_pictures else f"{patch} voxels{slices}",
        "mirror_axes": _mirroring(plan),
        "network_name": plan.network_name,
        "network_args": in_words(plan.network_args),
        "peak_rate": f"{plan.peak_rate:g}, unless learning_rate is set" if "peak_rate" in plan.reasons else None,
        "bfloat16": _BFLOAT16 if plan.bfloat16 and "network_def" not in plan.overlays else None,
        "largest_component": _listed(plan.largest_component) or None,
        **dict.fromkeys(_COVERED),
    }
    if plan.steps:
        texts["batch_share"] = f"{plan.batch_share} patches for each device"
        texts["steps"] = f"{plan.steps:,}"
        texts["memory_gb"] = f"about {plan.memory_gb:.3g} GB for each device"
    return {name: Noted(text, plan.reasons.get(SHORT_NAMES.get(name, name), "")) for name, text in texts.items()}
