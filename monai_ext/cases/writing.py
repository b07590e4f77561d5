"""Writing a table of cases as a manifest, which a user can correct and give as `dataset_dir`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from monai_ext.cases.groups import join
from monai_ext.cases.splits import Split
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import SettingError
from monai_ext.utils.files import csv_text, read_text, write_text


def _from_folder(path: Path | None, folder: Path) -> str:
    """The path from the manifest's folder, in a form that neither a spreadsheet nor the reader takes for more."""
    if path is None:
        return ""
    relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    return relative if relative[0].isalnum() or relative[0] == "." else f"./{relative}"


def _sides(table: Table, split: Split) -> Mapping[str, str | int]:
    """By case that trains or validates, its fold or else its side."""
    if split.folds:
        return split.folds
    if set(split.validation) <= set(split.train):  # no case is held out whole
        return dict.fromkeys(table.usable, "")
    if split.source.startswith("the data set's fold"):
        return dict.fromkeys(split.train, -1) | table.folds
    return dict.fromkeys(split.train, "train") | dict.fromkeys(split.validation, "val")


def _files(case: Case, folder: Path) -> dict[str, str]:
    cells = {"image": ""}
    for number, path in enumerate(case.images, 1):
        cells["image" if number == 1 else f"image{number}"] = _from_folder(path, folder)
    return cells | {"label": _from_folder(case.label, folder), "low_quality": _from_folder(case.low_quality, folder)}


def write_manifest(path: Path, table: Table, split: Split) -> int:
    """Write a row for each case of the split and each test case, and return their number.

    Patients are numbered, so that the file holds no id. A file with other contents is not replaced.
    """
    sides = {**dict.fromkeys([*table.test, *split.test], TEST), **_sides(table, split)}
    sides |= {case.name: TEST for case in table.unlabeled_tests}
    faulty = dict(table.problems)
    cases = table.cases + table.unlabeled_tests
    marks = [(case.name, ("patient", case.patient)) for case in cases if case.patient]
    groups = join([case.name for case in cases], [*marks, *split.groups.items()])
    doubts = dict(table.doubts)  # which a manifest would settle by listing the case
    patients: dict[str, str] = {}
    rows = []
    for case in cases:
        if case.name not in sides or (case.name in faulty and not case.images):
            continue
        patient = patients.setdefault(groups[case.name], f"P{len(patients) + 1}")
        facts: dict[str, str | int] = {"identity": case.identity, "patient": patient, "split": "", "fold": ""}
        facts["fold" if isinstance(sides[case.name], int) else "split"] = sides[case.name]
        facts["annotated"] = case.annotated
        facts["dataset_json"] = _from_folder(case.description or table.description_file, path.parent)
        facts["problem"] = doubts.get(case.name, "")
        # An identity's files are no channels, and get a row each.
        parts = [case._replace(images=(image,)) for image in case.images] if case.identity else [case]
        rows += [{"case": case.name, **_files(part, path.parent), **facts} for part in parts]
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    used = [key for key in keys if key in ("image", "split") or any(row.get(key, "") != "" for row in rows)]
    text = csv_text([{key: row.get(key, "") for key in used} for row in rows])
    if path.exists() and read_text(path) != text:
        raise SettingError(f"{path} exists, and may hold your corrections. Remove it, or give --table another file.")
    write_text(path, text)
    return len(rows)
