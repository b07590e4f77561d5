"""What another tool's model does not say of its training data: how it was stored, and which cases it had."""

from __future__ import annotations

from typing import Any

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.splits import Split
from monai_ext.errors import DataError
from monai_ext.models.files import has_plan
from monai_ext.tasks.segmentation.axis_order import FILE, UNKNOWN, shared_order
from monai_ext.utils.paths import casefold
from monai_ext.workflow.run import Run


def settle_axis_order(run: Run, table: LabeledTable) -> None:
    """Open the model that is to be fine-tuned in the order of the new cases, unless its own is known."""
    if run.source is None or run.source.plan.axis_order not in (FILE, UNKNOWN):
        return
    if has_plan(run.source.folder):
        raise DataError(
            f"{run.source.folder} has no axis order. Give init_weights the folder that it was exported from."
        )
    run.settings["axis_order"] = shared_order((case.images[0] for case in table.labeled), advice="")
    del run.source


def _may_be_training_data(run: Run, table: LabeledTable, split: Split) -> bool:
    """In an evaluation any `imagesTr` may be. In fine-tuning, it must look like the model's data, or share a case."""
    if run.mode != "train":
        scored = (case for case in table.labeled if case.name in split.validation)
        return any(casefold(case.images[0].parent.name) == "imagestr" for case in scored)
    origin: Any = run.source_plan.origin or (None, {})
    name, description = origin
    is_alike = bool(description) and {key.lower(): value for key, value in description.items()} == table.description
    listed = {*run.source_plan.validation_cases, *description.get("dataset", ())}
    return is_alike or not listed.isdisjoint(table.names) or table.root.resolve().name == name


def refuse_perhaps_learned(run: Run, table: LabeledTable, split: Split) -> None:
    """Enter a problem if an nnU-Net model does not list its cases, and the `split` may validate on some of them."""
    model = run.source if run.mode == "train" else run.model
    if model is None or model.plan.arithmetic != "nnunet" or model.plan.train_cases:
        return
    split_file = run.settings["split_file"]
    fold = run.settings["fold"]
    is_own_fold = split_file not in (None, "seeded") and model.folder.name == f"fold_{fold or 0}"
    is_held_out = not model.is_ensemble and (is_own_fold or set(split.validation) <= set(model.plan.validation_cases))
    is_meant = split_file in ("all", "test") or fold == "all"
    if not (is_held_out or is_meant) and _may_be_training_data(run, table, split):
        otherwise = "--fold all" if run.mode == "train" else "--split_file all"
        table.add_problem(
            "The model does not list the cases that it was trained on, and those to be scored may be among them. Give "
            f"one fold's folder, its splits_final.json as --split_file, and its number as --fold. Or use {otherwise}."
        )
