"""Matching what each case's label file holds, by name or by value, to the labels of its table."""

from __future__ import annotations

from typing import Any

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.scans.drawn import UNKNOWN, annotated_values
from monai_ext.cases.scans.matcher import Matcher
from monai_ext.cases.scans.name_checks import check_spellings
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, by_name_key, name_key, numbered, recognize
from monai_ext.labels import LabelTable
from monai_ext.runtime import SOLO, World
from monai_ext.shared_work import map_shared

Named = dict[str, list[Structure]]  # by case, the structures of a file that has names


def _structures(case: Case) -> list[Structure] | bool:
    """Those of its label file. True for a plain label map, and False if it cannot be read."""
    try:
        found = False if case.label is None else named_structures(case.label)
    except DataError:  # reported when the case is read
        return False
    return True if found is None else found


def _labels_of_files(
    table: LabeledTable, named: Named, plain: list[Case], learned: LabelTable | None
) -> LabelTable | None:
    """The labels of a data set that declares none: those of its parts, its drawn structures, or its `annotated`.

    Names are joined as its parts join them, and as the `learned` labels of a model do.
    """
    declared = [own for own, _ in table.own_labels.values()]
    files = [[Structure(name, value) for name, value in own.as_dict().items() if value] for own in declared]
    for case in table.labeled:
        if case.description not in table.own_labels:
            files.append([item for item in named.get(case.name, ()) if item.is_drawn])
    further: dict[str, str] = {}  # by spelling, the name of its label
    for own in filter(None, [*declared, learned]):
        names = dict(zip(own.values, own.names, strict=True))
        further |= {name: names[value] for name, value in own.spellings.items() if name != names[value]}
    joined = {name_key(spelling): name for spelling, name in further.items()}
    for file in files:
        file[:] = [Structure(joined[key]) if (key := name_key(item.name)) in joined else item for item in file]
    values = numbered(files)
    if values and plain and not table.own_labels:
        table.add_problem(
            f"{plain[0].label} has values, and other cases have names, such as {next(iter(values))}. Say which name "
            'has which value, under "labels" in dataset.json or with --labels.'
        )
    if values:
        by_key = by_name_key(values)
        known = {spelling: by_key[name_key(name)] for spelling, name in further.items() if name_key(name) in by_key}
        return LabelTable(values | known | values)
    listed = [annotated_values(case.annotated) for case in plain if case.annotated]
    if None in listed:
        raise DataError(
            f"{table.root} names labels under annotated, and nothing gives their values. Add them, as in --labels "
            "\"{'liver': 1}\", or give each row its data set's file under dataset_json."
        )
    numbers = {value for own in listed for value in own or () if value}
    return LabelTable({f"label_{value}": value for value in numbers}) if numbers else None


def _require_a_label(structures: list[Structure], labels: LabelTable, table: LabeledTable) -> None:
    """Enter a problem if none of the structures is one of the labels."""
    wanted = {name_key(name) for name, value in labels.spellings.items() if value}
    names = list(dict.fromkeys(structure.name for structure in structures))
    if names and wanted.isdisjoint(map(name_key, names)):
        table.add_problem(
            f"{table.root} has {abbreviate(names)}, and none of the labels {abbreviate(list(labels.names[1:]))}. Give "
            f'its names their values, as in --labels "{{{names[0]!r}: 1}}".'
        )
        table.lacking.clear()


def _doubt_values(table: LabeledTable, plain: list[Case]) -> None:
    """Doubt the `plain` label maps whose values may stand for other labels than they would be taken for."""
    is_joined = any(description is not None for description in table.own_labels)
    unnamed = [case for case in plain if case.description not in table.own_labels]
    if is_joined and unnamed:
        text = (
            f"{unnamed[0].label} is joined with other data sets, and no dataset.json names its values. Put one with "
            '"labels" into its data set\'s folder, or give its row one under dataset_json.'
        )
        table.add_doubt(text)
    if plain and table.replaced is not None and table.labels is not None and not table.own_labels:
        before = by_name_key(table.replaced.spellings)
        moved = [name for name, value in table.labels.spellings.items() if before.get(name_key(name), value) != value]
        if moved:
            text = (
                f"--labels gives {abbreviate(moved)} other values than {table.description_file} does, and label maps "
                "are not renumbered. Give the values that the files have, and correct that file if it is wrong."
            )
            table.add_doubt(text)


def _note_names(table: LabeledTable, named: Named) -> None:
    """Fill the table's `drawn_in`. Names that match each other count as the first."""
    first: dict[str, str] = {}
    for case, structures in named.items():
        for item in structures:
            cases = table.drawn_in.setdefault(first.setdefault(name_key(item.name), item.name), [])
            if item.is_drawn and case not in cases[-1:]:
                cases.append(case)


def assign_values(
    table: LabeledTable,
    missing: Any = None,
    stored: LabelTable | None = None,
    learned: LabelTable | None = None,
    world: World = SOLO,
) -> None:
    """Give each case the values of its labels and its unknown ones, and the table its labels if it has none.

    Args:
        table: the data set.
        missing: the setting `missing_structures`.
        stored: the labels of the run that is resumed. Named structures keep those, unless the table declares others.
        learned: those of the model that is fine-tuned, whose spellings hold unless the table declares labels.
        world: the ranks that share the work.
    """
    found = dict(zip(table.names, map_shared(_structures, table.cases, world, "Listing structures"), strict=True))
    named = {name: structures for name, structures in found.items() if isinstance(structures, list)}
    plain = [case for case in table.cases if found[case.name] is True]
    items = [item for structures in named.values() for item in structures]
    is_declared = table.labels is not None
    if not is_declared and (table.own_labels or not plain):
        table.labels = stored
    declared = [table.labels, learned, *(own for own, _ in table.own_labels.values())]
    recognize(items, [name for labels in declared if labels is not None for name in labels.spellings])
    table.labels = table.labels or _labels_of_files(table, named, plain, learned)
    _note_names(table, named)
    if UNKNOWN in str(missing) and not (named or table.own_labels or any(case.annotated for case in plain)):
        raise SettingError(
            f"missing_structures is for structures by name, and {table.root} has label maps. List the labels that are "
            "drawn in each under annotated, in a manifest; `monai-ext check DATA --table FILE.csv` begins one."
        )
    if table.labels is None:
        return
    if table.ignore_label is None and any(ignore for _, ignore in table.own_labels.values()):
        table.ignore_label = table.labels.values[-1] + 1
    descriptions = dict.fromkeys(case.description for case in table.cases)
    matchers = {own: Matcher(table, table.labels, own, missing) for own in descriptions}
    for description, matcher in matchers.items():
        if description is not None and not matcher.declared:
            text = (
                f"{description} has none of the labels {abbreviate(list(matcher.members))}. Add its names to --labels."
            )
            table.add_doubt(text)
    for number, case in enumerate(table.cases):
        if case.name in named or not plain:  # a fault is then found as that of a file with names
            table.cases[number] = case._replace(structures=tuple(table.labels.spellings.items()))
        try:
            if found[case.name] is not False:
                table.cases[number] = matchers[case.description].completed(case, named.get(case.name))
        except DataError as error:
            table.add_problem(str(error), case.name)
    _doubt_values(table, plain)
    if not plain:
        _require_a_label(items, table.labels, table)
    check_spellings(table, table.labels, is_declared)
