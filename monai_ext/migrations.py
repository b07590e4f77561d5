"""Every older stored format, turned into today's at the moment of loading. No other module knows of them.

| Format | Written by |
|---|---|
| Plan 1, checkpoint 1 | 0.1.0 |
| Plan 2, checkpoint 1 | 0.2.0 |
| Plan 3, checkpoint 2 | 0.3.0 |
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.utils.files import read_json

PLAN_FORMAT = 3
CHECKPOINT_FORMAT = 2

# How 0.2.0 described the bundles' own parts, and what today's identity says in their place.
_OWN_PARTS = {
    r"^\$@(plan|schedule)\.\w+\((@plan)?\)$": "planned()",
    r"^\$training_degradation\(.*\)$": "planned()",
    r"^Jitter\(.*\)$": "planned()",
    r"^warmup_linear_decay\(epoch_length=\d+\)$": "planned()",
    r"^make_augmentation\(plan=.*, probabilities=\(\)\)$": "planned()",
    r"^make_augmentation\(plan=.*, (probabilities=.*)\)$": r"planned(\1)",
    r"RandPatchd\(flat_axis=\w+, foreground_prob=0\.(33|66), margin=0\.125, mirror_axes=\[\], [^)]*\)": "planned()",
}
_OTHER_WIRING = re.compile(r"@|RandPatchd\(flat_axis|warmup_linear_decay|make_augmentation|Degrader")


def _class_of(part: str, folder: Path) -> str:
    """The class of the loss or optimizer that 0.2.0 noted in `run.json`, since it chose them by their arguments."""
    with contextlib.suppress(DataError, KeyError, TypeError):
        return str(read_json(folder.parent / "run.json")["parts"][part]).partition("(")[0]
    return ""


def _with_true_for_false(arguments: dict[str, Any]) -> dict[str, Any]:
    """A flag's `false` reached a network as text, which counts as true."""
    return {name: True if value == "false" else value for name, value in arguments.items()}


def _state_shortcuts(fields: dict[str, Any]) -> None:
    """A plan or an identity that does not name them has plain ones, whatever today's planner would choose."""
    if fields.get("network_name") == "ResidualUNet" and "network_args" in fields:
        fields["network_args"].setdefault("norm_shortcuts", False)


def _segmentation(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    recipe = plan.get("recipe")
    if recipe is None:
        return {
            "recipe": "short",
            "loss_kind": "partial",
            "optimizer_kind": "adamw",
            "foreground_prob": 0.33,
            "augmentation": "loader",
            "keeps_thick_slices": False,
            "chooses_components": False,
        }
    optimizer = "sgd" if recipe == "full" else "muon"
    return {
        "loss_kind": "partial" if _class_of("loss", folder) == "PartialDiceCELoss" else "pooled",
        "optimizer_kind": "adamw" if _class_of("optimizer", folder) == "AdamW" else optimizer,
        "foreground_prob": 0.33 if recipe == "full" else 0.66,
    }


def _restoration(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    layout = "marked" if plan.pop("roles_by_path", False) else "plain"
    if not plan.pop("names_by_path", False):
        layout = "every_file"
    is_relative = plan.get("clean_prob") and _class_of("loss", folder) != "CharbonnierLoss"
    return {"layout": layout, "loss_kind": "psnr" if is_relative else "charbonnier"}


def _video(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    plan.pop("video_cases", None)
    return {}


def _detection(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {"empty_masks": plan.get("empty_masks", "positive"), "groups_copies": bool(plan.get("trained_digests"))}


def _embedding(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {"reads_folder_names": bool(plan.get("trained_digests"))}


_CHANGED_FIELDS = {
    "segmentation": _segmentation,
    "restoration": _restoration,
    "video_sr": _video,
    "detection": _detection,
    "embedding": _embedding,
}


def migrate_plan(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of the `plan.json` in `folder`, in today's format. It is changed in place."""
    if plan["task"] == "segmentation":
        plan.setdefault("margin", 0.125)  # such a run warped its patches on the device
        plan.setdefault("interpolates_labels", False)
        _state_shortcuts(plan)
    if plan["format_version"] == PLAN_FORMAT:
        return plan
    if changed := _CHANGED_FIELDS.get(plan["task"]):
        plan |= changed(plan, folder)
    if "network_args" in plan:
        plan["network_args"] = _with_true_for_false(plan["network_args"])
    plan["trained_digests"] = plan.get("trained_digests") or []
    if names := plan.get("overlays", {}).pop("postprocessing", None):  # without the steps' arguments
        plan["overlays"]["unknown_postprocessing"] = names
    return plan | {"format_version": PLAN_FORMAT}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint in today's format. It is changed in place, and only in its identity and seeds."""
    identity = checkpoint["identity"]
    checkpoint.setdefault("loader_seed", 0)  # for a KeyedLoader that has none
    if {"validation set", "mirror_axes"} <= identity.keys():  # a run of the segmentation bundle
        _state_shortcuts(identity)
    if checkpoint["format_version"] == CHECKPOINT_FORMAT:
        return checkpoint
    if "seed" in identity:
        identity.setdefault("loader's seed", identity["seed"])
    if "validation set" in identity:  # which only a bundle's run has
        _migrate_identity(identity)
    elif identity.get("seed") == 0:  # as a KeyedLoader had by default, whatever the script's seed
        del identity["seed"]
    return checkpoint | {"format_version": CHECKPOINT_FORMAT}


def _migrate_identity(identity: dict[str, Any]) -> None:
    if identity.pop("recipe", None) is None:  # its augmentation was in the config, and built nothing
        identity.pop("the config's train#augmentation", None)
    if "network_args" in identity:
        identity["network_args"] = _with_true_for_false(identity["network_args"])
    if identity.get("regions") and identity.get("painted") is None:  # their digests were of bits, and not of values
        identity.pop("data set", None)
        del identity["validation set"]
    if "frame_steps" in identity:  # 0.1.0 had no switches for these
        identity.setdefault("flip", True)
        identity.setdefault("rotate", True)
    for name in [name for name in identity if name.startswith("the config's ")]:
        for pattern, replacement in _OWN_PARTS.items():
            identity[name] = re.sub(pattern, replacement, identity[name])
        identity[name] = identity[name].replace("=false", "=True")
        if _OTHER_WIRING.search(identity[name].replace("$@network.parameters()", "")):
            del identity[name]  # it cannot be told from today's config, so it is not compared


def migrate_scores(scores: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of the `metrics.json` at `path`. 0.1.0 scored only a run's best weights, and did not say so."""
    return {"weights": "models/model.pt", **scores} if path.absolute().parent.name == "eval" else scores


def migrate_example(case: dict[str, Any]) -> dict[str, Any]:
    """A case in `examples.json`, whose images 0.1.0 called pictures."""
    return {"images": case.get("pictures"), **case}
