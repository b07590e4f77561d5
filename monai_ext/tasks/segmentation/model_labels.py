"""Matching the labels that a data set declares to those of a trained model."""

from __future__ import annotations

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.scans.spellings import likely_spellings
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.structures import by_name_key, name_key
from monai_ext.labels import LabelTable
from monai_ext.tasks.segmentation.plan import Plan


def take_values(table: LabeledTable, plan: Plan) -> None:
    """Structures that overlap are known by their names alone, so they keep the values that the plan has."""
    assert table.labels is not None
    if table.labels.names == plan.table.names and table.labels.values != plan.table.values:
        table.own_labels.setdefault(None, (table.labels, table.ignore_label))
        table.labels = plan.table


def _linked_by_value(table: LabeledTable, declared: LabelTable, model: LabelTable, is_given: bool) -> dict[str, int]:
    """The declared names that the model lacks, where its label of that value has no name or is spelled alike."""
    known = {name_key(name) for name in model.spellings}
    matched = {value for name, value in declared.spellings.items() if value and name_key(name) in known}
    names = dict(zip(model.values, model.names, strict=True))
    linked = {}
    differing = []
    for name, value in declared.as_dict().items():
        if not value or value in matched or value not in names:
            continue
        if f"label_{value}" in (name, names[value]) or likely_spellings({name: (), names[value]: ()}):
            linked[name] = value
        else:
            differing.append(f"{value} is {name} there and {names[value]} in the model")
    if differing and not (is_given and (matched or linked)):
        raise DataError(
            f"{table.root} and the model name their labels differently: {abbreviate(differing)}. Give --labels. There, "
            "add the model's name with the same value where the two are one structure. The others are not scored."
        )
    return linked


def match_labels(table: LabeledTable, plan: Plan, is_given: bool) -> None:
    """Give a data set the labels of the model that it scores. Its own, which a setting may have given, go by name."""
    spellings = plan.table.spellings
    declared = table.labels
    if declared is not None:
        values = by_name_key(spellings)
        moved = [name for name, value in declared.spellings.items() if values.get(name_key(name), value) != value]
        if moved and plan.painted is not None:
            raise DataError(
                f"{table.root} gives other values than the model to {abbreviate(moved)}; the model has {plan.labels}. "
                "Convert the label maps to those values."
            )
        if not moved:
            spellings = spellings | _linked_by_value(table, declared, plan.table, is_given)
        table.own_labels.setdefault(None, (declared, table.ignore_label))
    table.labels = LabelTable(spellings)
    table.regions = None if plan.keeps_overlaps else plan.region_table
    is_free = table.ignore_label is not None and table.ignore_label not in plan.table.values
    table.ignore_label = table.ignore_label if is_free else plan.ignore_label
