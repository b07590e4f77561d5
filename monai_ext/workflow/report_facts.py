"""A run's title, plan and settings, in a reader's words."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.io.geometry import sides_text
from monai_ext.models.plan import StoredPlan
from monai_ext.models.stored_parts import describe
from monai_ext.reports.page import Noted
from monai_ext.reports.wording import in_words, title_of
from monai_ext.utils.files import read_json
from monai_ext.workflow.run import Run

_NAMELESS = {"", "data", "dataset", "datalist", "manifest", "images", "train", "val", "test"}
_SIDES = ("image_size", "crop_size", "patch_size", "scale")
_TITLES = {
    "batch_share": "Planned batch",
    "centre_only": "Middle frames only",
    "degradation_args": "Degradation arguments",
    "hounsfield": "Hounsfield units",
    "largest_component": "Largest part only",
    "memory_gb": "Memory",
    "mirror_axes": "Mirroring",
    "network_args": "Network arguments",
    "network_name": "Network",
    "num_classes": "Identities",
    "train_cases": "Trained on",
    "validation_cases": "Validated on",
}


def _data_name(path: Path) -> str:
    """That in its `dataset.json`, else its own unless that says nothing."""
    with contextlib.suppress(DataError, KeyError, TypeError):
        if isinstance(name := read_json(path / "dataset.json")["name"], str) and name.strip():
            return name.strip()
    name = path.stem if path.is_file() else path.resolve().name
    return "" if name.casefold() in _NAMELESS else name


def title_for(run: Run, plan: StoredPlan) -> str:
    """The task and the data."""
    given = run.settings.get("dataset_dir")
    name = _data_name(Path(str(given)).expanduser()) if given else ""
    task = run.task.title or title_of(plan.task)
    return f"{task} on {name}" if name else f"{task} report"


def plan_facts(run: Run, plan: StoredPlan) -> dict[str, Noted]:
    """The plan's choices, with the task's own wording where it has one, and the sizes of the split."""
    facts = {
        name: Noted(sides_text(value) if name in _SIDES and isinstance(value, list) else in_words(value))
        for name, value in plan.identity().items()
        if value not in (None, [], {})
    }
    facts |= run.task.plan_facts(plan)
    if "network_def" in plan.overlays:
        facts["network_name"] = Noted(describe(plan.overlays["network_def"]), "the config's, in place of the plan's")
        facts.pop("network_args", None)
    for side in ("train_cases", "validation_cases"):
        if cases := getattr(plan, side, None):
            facts[side] = Noted(f"{len(cases):,} of the {run.task.split_by}")
    return {_TITLES.get(name) or title_of(name): fact for name, fact in facts.items() if fact.value is not None}


def setting_facts(run: Run, record: Mapping[str, Any]) -> dict[str, str]:
    """The settings in force, by their flags' names, over those of the training that `record` describes."""
    settings = {**record.get("settings", {}), **{k: v for k, v in run.settings.items() if v is not None}}
    return {name: in_words(value) for name, value in settings.items() if value is not None}
