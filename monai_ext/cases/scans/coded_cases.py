"""Giving each case of a segmentation data set the coding of its mask. Joined data sets each have their own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.colors import BACKGROUND, IGNORE
from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.scans.codings import Codings
from monai_ext.cases.scans.drawn import annotated_values
from monai_ext.cases.table import Case
from monai_ext.labels import LabelTable
from monai_ext.runtime import SOLO, World


def _prefer_colors_of(model: Any, table: LabeledTable) -> None:
    """Forget the labels that are only other names for a model's colors. Their values would not be the model's."""
    for description, colors in list(table.colors.items()):
        own = {color: name for color, name in colors.items() if name not in (BACKGROUND, IGNORE)}
        if own and own.keys() <= model.colors.keys() and not set(own.values()) <= model.table.spellings.keys():
            table.own_labels.pop(description, None)
            table.colors[description] = colors | {color: model.colors[color] for color in own}


def _known(table: LabeledTable, description: Path | None, cases: Sequence[Case], model: Any) -> Codings:
    """What the data set and the model say of the masks of some cases, which share a `description`."""
    declared, ignore = table.own_labels.get(description, (table.labels or (model and model.table), table.ignore_label))
    if declared:
        labels = {name: value for name, value in declared.as_dict().items() if value}
    else:
        listed = (annotated_values(case.annotated) or () for case in cases)
        labels = {f"label_{value}": value for values in listed for value in values if value}
    colors = model.colors if model and not labels.keys().isdisjoint(model.colors.values()) else {}
    return Codings(description or table.root, labels, ignore, colors | table.colors.get(description, {}))


def assign_codings(
    table: LabeledTable, model: Any = None, cache_dir: Path | None = None, world: World = SOLO
) -> dict[str, str]:
    """Set the `coding` of the cases. A table without labels gets one for each color of its masks.

    Args:
        table: its problems and notes grow.
        model: the plan of the model that is resumed or evaluated, whose `table` of labels and `colors` hold.
        cache_dir: where what was found in the files is remembered.
        world: the ranks that share the reading.

    Returns:
        The label for each color that has one meaning in all cases.
    """
    if model is not None:
        _prefer_colors_of(model, table)
    groups = group_by(table.labeled, lambda case: case.description if case.description in table.own_labels else None)
    coded = {}
    meanings: dict[str, set[str]] = {}
    for description, cases in groups.items():
        codings = _known(table, description, cases, model)
        codings.choose([case.label for case in cases if case.label], (), cache_dir, world)
        for color, name in codings.colors.items():
            meanings.setdefault(color, set()).add(name)
        for note in codings.notes:
            table.add_note(note)
        for case in cases:
            if case.label in codings.faults:
                table.add_problem(codings.faults[case.label], case.name)
            if case.label in codings.of_file:
                coded[case.name] = case._replace(coding=codings.of_file[case.label])
        if table.labels is not None or description is not None or not (codings.colors and codings.labels):
            continue
        if len(groups) == 1:
            table.labels = LabelTable(codings.labels)
        else:
            table.own_labels |= {case.description: (LabelTable(codings.labels), None) for case in cases}
    table.cases = [coded.get(case.name, case) for case in table.cases]
    return {color: name for color, (name, *others) in meanings.items() if not others}
