"""The last step of every layout: what is done to the rows that it has found, whatever the task."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from monai_ext.cases.manifests import read_list
from monai_ext.cases.patients import find_patients
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import SPLIT_FILES
from monai_ext.cases.table import TEST, VALIDATION, Case, Table
from monai_ext.errors import DataError
from monai_ext.utils.paths import casefold, visible


def _lists_in(folder: Path) -> Iterator[Table]:
    for path in visible(folder):
        is_table = path.suffix.lower() in (".json", ".csv", ".tsv") and path.is_file()
        if is_table and casefold(path.name) not in ("dataset.json", *SPLIT_FILES):
            with contextlib.suppress(DataError):  # it is some other file
                yield read_list(path)


def heed_list(table: Table, listed: Table) -> None:
    """A list that was not given chooses no cases. But its patients count, and its test cases must not train."""
    rows = {os.path.abspath(row.images[0]): row for row in reversed(listed.cases)}
    is_telling = False
    for number, case in enumerate(table.cases):
        row = rows.get(os.path.abspath(case.images[0])) if case.images else None
        if row is None:
            continue
        is_telling |= row.fold is not None or row.split == VALIDATION
        if row.patient and not case.patient:
            table.cases[number] = case._replace(patient=row.patient)
        if row.split == TEST and case.split != TEST:
            text = f"{listed.root} lists it as a test case. Give that file as dataset_dir, or move it away."
            table.doubts.append(Problem(case.name, text))
    if is_telling:
        text = f"{listed.root} lists cases with a split. That counts only if you give the file."
        table.notes.append(Problem(None, text))


def finish(table: Table) -> None:
    """Enter the cases' faults as problems, give each case with a problem a row, and find the patients."""
    table.problems += [Problem(case.name, case.fault) for case in table.cases if case.fault]
    names = set(table.names)
    lacking = dict.fromkeys(problem.case for problem in table.problems if problem.case not in names)
    table.cases += [Case(name, ()) for name in lacking if name]
    if table.root.is_dir():
        for listed in _lists_in(table.root):
            heed_list(table, listed)
    find_patients(table)
