"""The last step of every layout: what is done to the rows that it has found, whatever the task."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from monai_ext.cases.folders import sides_beside_training
from monai_ext.cases.manifests import drop_repeated_tests, read_list
from monai_ext.cases.patients import find_patients
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import SPLIT_FILES
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError
from monai_ext.utils.paths import casefold, locate, visible


def _lists_in(folder: Path) -> Iterator[Table]:
    for path in visible(folder):
        is_table = path.suffix.lower() in (".json", ".csv", ".tsv") and path.is_file()
        if is_table and casefold(path.name) not in ("dataset.json", *SPLIT_FILES):
            with contextlib.suppress(DataError):  # it is some other file
                yield read_list(path)


def _heed_lists(table: Table) -> None:
    """A list that only lies in the folder, or in that of a joined data set, chooses no cases.

    But its patients, sides and drawn labels count.
    """
    splitting = []
    folders = dict.fromkeys([table.root, *(case.description.parent for case in table.cases if case.description)])
    for listed in itertools.chain.from_iterable(map(_lists_in, folders)):
        rows = {os.path.abspath(row.images[0]): row for row in reversed(listed.cases)}
        listed.cases = []
        for number, case in enumerate(table.cases):
            if case.images and (row := rows.get(os.path.abspath(case.images[0]))):
                table.cases[number] = case._replace(
                    patient=case.patient or row.patient,
                    split=TEST if row.split == TEST else case.split,
                    annotated=case.annotated or row.annotated,
                )
                listed.cases.append(row._replace(name=case.name))
        if listed.folds or listed.validation:
            splitting.append(listed)
    if len(splitting) == 1 and set(splitting[0].names).issuperset(table.usable):
        table.list_beside = splitting[0]
    else:
        for listed in splitting:
            table.add_note(f"{listed.root} lists cases with a split. That counts only if you give the file.")


def _heed_names(table: Table) -> None:
    """Set the sides that paths give only beside `train`, unless a list or a split file says which cases take which."""
    if table.is_listed or table.splits_by_place or any(locate(table.root, name).is_file() for name in SPLIT_FILES):
        return
    inside = [case for case in table.cases if case.images and case.images[0].is_relative_to(table.root)]
    paths = {case.name: case.images[0].relative_to(table.root) for case in inside}
    sides = sides_beside_training(paths.values())
    for number, case in enumerate(table.cases):
        if not case.split and (path := paths.get(case.name)) in sides:
            table.cases[number] = case._replace(split=sides[path])


def finish(table: Table) -> None:
    """Enter the cases' faults as problems, give each case with a problem a row, and find the patients."""
    if table.is_listed:
        drop_repeated_tests(table, table.root)
    table.problems += [Problem(case.name, case.fault) for case in table.cases if case.fault]
    names = set(table.names)
    lacking = dict.fromkeys(problem.case for problem in table.problems if problem.case not in names)
    table.cases += [Case(name, ()) for name in lacking if name]
    if table.root.is_dir():
        _heed_names(table)
        _heed_lists(table)
    find_patients(table)
