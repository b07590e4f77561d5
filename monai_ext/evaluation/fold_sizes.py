"""The length and the size of plan that all folds of a cross-validation take from the first one to begin."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from monai_ext.models.files import read_plan, read_settings

_LENGTH = ("epoch_length", "batch_size")
_SIZES = ("recipe", "spacing", "patch_size", "network_name", "network_args", "max_epochs")


def first_begun(folds: Iterable[Path]) -> Path | None:
    """The first of these folders whose training has begun, and so has recorded its plan and its length."""
    return next((fold for fold in folds if (fold / "run.json").is_file()), None)


def settings_like(fold: Path) -> dict[str, Any]:
    """The settings that give a new run as many steps as this one, on batches and a network of the same size.

    Its labels may overlap if this one's do, so that the two can form an ensemble.
    """
    settings = read_settings(fold)
    plan = read_plan(fold / "models")
    shared = {name: settings[name] for name in _LENGTH if settings.get(name) is not None}
    if plan.get("task") == "segmentation":  # whose sizes may follow from a timing
        keeps_overlaps = bool(plan.get("regions")) and plan.get("painted") is None
        shared["plan_sizes"] = {name: plan.get(name) for name in _SIZES} | {"keeps_overlaps": keeps_overlaps}
    return shared
