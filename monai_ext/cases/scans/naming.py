"""Matching what each case's label file holds, by name or by value, to the labels of its table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.drawn import UNKNOWN, annotated_labels, annotated_values, meanings_by_label
from monai_ext.cases.scans.name_checks import check_spellings
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, name_key, numbered, recognize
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


def _labels_of_files(table: LabeledTable, named: Named, plain: list[Case]) -> LabelTable | None:
    """The labels of a data set that declares none: those of its parts, its drawn structures, or its `annotated`."""
    files = []
    joined: dict[str, str] = {}  # by `name_key`, the label that a data set's further spelling stands for
    for own, _ in table.own_labels.values():
        files.append([Structure(name, value) for name, value in own.as_dict().items() if value])
        for name, value in own.spellings.items():
            if name not in own.names:
                joined[name_key(name)] = own.names[own.values.index(value)]
    for case in table.labeled:
        if case.description not in table.own_labels:
            files.append([item for item in named.get(case.name, ()) if item.is_drawn])
    values = numbered([[item for item in file if name_key(item.name) not in joined] for file in files])
    if values and plain and not table.own_labels:
        table.add_problem(
            f"{plain[0].label} has values, and other cases have names, such as {next(iter(values))}. Say which name "
            'has which value, under "labels" in dataset.json or with --labels.'
        )
    if values:
        by_key = {name_key(name): value for name, value in values.items()}
        return LabelTable(values | {key: by_key.get(name_key(name), 0) for key, name in joined.items()})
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


class _Matcher:
    """Completes the cases that share their own labels, or that have none but the table's."""

    def __init__(self, table: LabeledTable, labels: LabelTable, description: Any, missing: Any) -> None:
        self.table = table
        self.members = {name: [value] for name, value in labels.as_dict().items() if value}
        self.values = {"background": 0, **labels.spellings}
        by_key = {name_key(name): value for name, value in self.values.items()}
        own, own_ignore = table.own_labels.get(description, (labels, table.ignore_label))
        self.recoding = dict.fromkeys(own.values, 0)
        for name, value in own.spellings.items():
            if value:
                self.recoding[value] = self.recoding[value] or by_key.get(name_key(name), 0)
        for name, value in own.spellings.items():
            if name_key(name) not in by_key:
                self.values[name] = self.recoding[value]
        names = dict(zip(labels.values, labels.names, strict=True))
        self.names = {name_key(name): names[value] for name, value in self.values.items() if value}
        self.own_names = {stored: names[value] for stored, value in self.recoding.items() if value}
        self.declared = set(self.own_names.values())
        if table.regions is not None:
            self.members = table.regions.members
            self.names |= {name_key(name): name for name in self.members}
        if table.ignore_label is not None:
            self.values["ignore"] = table.ignore_label
            if own_ignore is not None:
                self.recoding[own_ignore] = table.ignore_label
        self.meanings = meanings_by_label(missing, self.names)
        self.labels = labels.as_dict()
        others = [*table.drawn_in, *self.values, *(table.replaced.spellings if table.replaced else ())]
        self.listed_names = dict.fromkeys(map(name_key, others), "") | self.names
        self.listed_values = dict.fromkeys(self.recoding, "") | self.own_names

    def _known(self, case: Case, structures: list[Structure] | None) -> set[str]:
        """The labels that the case has drawn, or that are known to be absent from it."""
        if case.annotated:
            listed = annotated_labels(case.annotated, self.listed_names, self.listed_values)
            return listed & self.declared if structures is None and self.table.regions is None else listed
        if structures is None:
            return self.declared
        if not structures and str(case.label).lower().endswith(".nrrd"):  # as Slicer saves only background
            return {label for label in self.declared if self.meanings.get(label) != UNKNOWN}
        known = {self.names.get(name_key(item.name), "") for item in structures if item.is_drawn}
        for label in self.labels:
            if label in self.declared - known:
                if label not in self.meanings:
                    self.table.lacking.setdefault(label, []).append(case.name)
                if self.meanings.get(label) != UNKNOWN:
                    known.add(label)
        return known

    def completed(self, case: Case, structures: list[Structure] | None) -> Case:
        """The case with its unknown labels, and with the values for its `structures` or its label map."""
        known = self._known(case, structures)
        drawn = {self.labels[name] for name in known if name in self.labels}
        unknown = [name for name, values in self.members.items() if name not in known and not drawn.issuperset(values)]
        erased = set() if self.table.regions else {self.labels[name] for name in unknown}

        def kept(values: Mapping[Any, int]) -> tuple[Any, ...]:
            return tuple((key, 0 if value in erased else value) for key, value in values.items())

        case = case._replace(unknown=tuple(unknown))
        if structures is not None:
            return case._replace(structures=kept(self.values))
        recoding = kept(self.recoding)
        return case._replace(recoding=recoding) if any(old != new for old, new in recoding) else case


def _doubt_values(table: LabeledTable, plain: list[Case]) -> None:
    """Doubt the `plain` label maps whose values may stand for other labels than they would be taken for."""
    is_joined = any(description is not None for description in table.own_labels)
    unnamed = [case for case in plain if case.description not in table.own_labels]
    if is_joined and unnamed:
        text = (
            f"{unnamed[0].label} is joined with other data sets, and no dataset.json names its values. Put one with "
            '"labels" into its data set\'s folder, or give its row one under dataset_json.'
        )
        table.doubts.append(Problem(None, text))
    if plain and table.replaced is not None and table.labels is not None and not table.own_labels:
        before = {name_key(name): value for name, value in table.replaced.spellings.items()}
        moved = [name for name, value in table.labels.spellings.items() if before.get(name_key(name), value) != value]
        if moved:
            text = (
                f"--labels gives {abbreviate(moved)} other values than {table.description_file} does, and label maps "
                "are not renumbered. Give the values that the files have, and correct that file if it is wrong."
            )
            table.doubts.append(Problem(None, text))


def _note_names(table: LabeledTable, named: Named) -> None:
    """Fill the table's `drawn_in`. Names that match each other count as the first."""
    first: dict[str, str] = {}
    for case, structures in named.items():
        for item in structures:
            cases = table.drawn_in.setdefault(first.setdefault(name_key(item.name), item.name), [])
            if item.is_drawn and case not in cases[-1:]:
                cases.append(case)


def assign_values(
    table: LabeledTable, missing: Any = None, stored: LabelTable | None = None, world: World = SOLO
) -> None:
    """Give each case the values of its labels and its unknown ones, and the table its labels if it has none.

    Args:
        table: the data set.
        missing: the setting `missing_structures`.
        stored: the labels of the run that is resumed. Named structures keep those, unless the table declares others.
        world: the ranks that share the work.
    """
    found = dict(zip(table.names, map_shared(_structures, table.cases, world, "Listing structures"), strict=True))
    named = {name: structures for name, structures in found.items() if isinstance(structures, list)}
    plain = [case for case in table.cases if found[case.name] is True]
    items = [item for structures in named.values() for item in structures]
    is_declared = table.labels is not None
    if not is_declared and (table.own_labels or not plain):
        table.labels = stored
    declared = [table.labels, *(own for own, _ in table.own_labels.values())]
    recognize(items, [name for labels in declared if labels is not None for name in labels.spellings])
    table.labels = table.labels or _labels_of_files(table, named, plain)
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
    matchers = {own: _Matcher(table, table.labels, own, missing) for own in descriptions}
    for description, matcher in matchers.items():
        if description is not None and not matcher.declared:
            text = (
                f"{description} has none of the labels {abbreviate(list(matcher.members))}. Add its names to --labels."
            )
            table.doubts.append(Problem(None, text))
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
