"""Giving values to the structures of label files that go by name."""

from __future__ import annotations

from collections.abc import Mapping

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, name_key, numbered, recognize
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.runtime import SOLO, World
from monai_ext.utils.work import map_shared


def _structures(case: Case) -> list[Structure] | None:
    if case.label is None:
        return []
    try:
        return named_structures(case.label)
    except DataError:  # reported when the case is read
        return []


def _none_is_a_label(structures: list[Structure], labels: Mapping[str, int], layout: LabeledTable) -> list[Problem]:
    wanted = {name_key(name): name for name, value in labels.items() if value}
    names = list(dict.fromkeys(structure.name for structure in structures))
    if not names or any(name_key(name) in wanted for name in names):
        return []
    text = (
        f"{layout.root} has {abbreviate(names)}, and none of the labels {abbreviate(list(wanted.values()))}. Give its "
        f'names their values, as in --labels "{{{names[0]!r}: 1}}".'
    )
    return [Problem(None, text)]


def assign_values(
    layout: LabeledTable, others: Mapping[str, int] | None = None, world: World = SOLO, keep_overlaps: bool = False
) -> None:
    """Set the `structures` of the cases that have named ones, by the layout's labels and `others`.

    A layout without labels gets those of the files. To `keep_overlaps`, the labels become regions, and their
    values bits.
    """
    found = map_shared(_structures, layout.cases, world, "Listing structures")
    named = [(case, structures) for case, structures in zip(layout.cases, found, strict=True) if structures is not None]
    items = [item for _, structures in named for item in structures]
    recognize(items, [*(layout.labels.names if layout.labels else ()), *(others or ())])
    if layout.labels is None and (own := numbered([structures for _, structures in named])):
        layout.labels = LabelTable(own)
        if plain := next(
            (case for case, structures in zip(layout.cases, found, strict=True) if structures is None), None
        ):
            text = f"{plain.label} has values, and {named[0][0].label} has names. Say which name has which value"
            layout.problems.append(Problem(None, f'{text}, under "labels" in dataset.json or with --labels.'))
    if keep_overlaps and layout.labels is not None:
        if len(named) < len(found) or layout.ignore_label is not None:
            raise SettingError(
                "keep_overlaps is for structures by name, such as masks in a folder, with no ignore label."
            )
        bits = {name: 2**number for number, name in enumerate(layout.labels.names[1:])}
        layout.regions = Regions({name: [bit] for name, bit in bits.items()})
        layout.labels = LabelTable(bits)
        others = None
    labels = {"background": 0, **(layout.labels.as_dict() if layout.labels else {}), **(others or {})}
    if len(named) == len(found):
        layout.problems += _none_is_a_label(items, labels, layout)
    values = dict(labels)
    if layout.ignore_label is not None:
        values["ignore"] = layout.ignore_label
    for number, structures in enumerate(found):
        if structures is not None:
            layout.cases[number] = layout.cases[number]._replace(
                structures=tuple(values.items()), keeps_overlaps=keep_overlaps
            )
