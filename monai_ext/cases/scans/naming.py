"""Giving values to the structures of label files that go by name."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, name_key, numbered, recognize
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.runtime import SOLO, World
from monai_ext.shared_work import map_shared


def _structures(case: Case) -> list[Structure] | None:
    if case.label is None:
        return []
    try:
        return named_structures(case.label)
    except DataError:  # reported when the case is read
        return []


def _require_a_label(structures: list[Structure], labels: Mapping[str, int], table: LabeledTable) -> None:
    """Enter a problem if none of the structures is one of the labels."""
    wanted = {name_key(name): name for name, value in labels.items() if value}
    names = list(dict.fromkeys(structure.name for structure in structures))
    if names and wanted.keys().isdisjoint(map(name_key, names)):
        table.add_problem(
            f"{table.root} has {abbreviate(names)}, and none of the labels {abbreviate(list(wanted.values()))}. Give "
            f'its names their values, as in --labels "{{{names[0]!r}: 1}}".'
        )


def assign_values(
    table: LabeledTable, others: Mapping[str, int] | None = None, world: World = SOLO, keep_overlaps: bool = False
) -> None:
    """Set the `structures` of the cases that have named ones, by the table's labels and `others`.

    A table without labels gets those of the files. To `keep_overlaps`, the labels become regions, and their
    values bits.
    """
    cases = table.cases
    found = map_shared(_structures, cases, world, "Listing structures")
    named = {number: structures for number, structures in enumerate(found) if structures is not None}
    items = list(itertools.chain(*named.values()))
    recognize(items, [*(table.labels.names if table.labels else ()), *(others or ())])
    if table.labels is None and (own := numbered(list(named.values()))):
        table.labels = LabelTable(own)
        if None in found:
            table.add_problem(
                f"{cases[found.index(None)].label} has values, and {cases[min(named)].label} has names. Say which name "
                'has which value, under "labels" in dataset.json or with --labels.'
            )
    if keep_overlaps and table.labels is not None:
        if None in found or table.ignore_label is not None:
            raise SettingError(
                "keep_overlaps is for structures by name, such as masks in a folder, with no ignore label."
            )
        bits = {name: 2**number for number, name in enumerate(table.labels.names[1:])}
        table.regions = Regions({name: [bit] for name, bit in bits.items()})
        table.labels = LabelTable(bits)
        others = None
    values = {"background": 0, **(table.labels.as_dict() if table.labels else {}), **(others or {})}
    if None not in found:
        _require_a_label(items, values, table)
    if table.ignore_label is not None:
        values["ignore"] = table.ignore_label
    for number in named:
        cases[number] = cases[number]._replace(structures=tuple(values.items()), keeps_overlaps=keep_overlaps)
