"""Several data sets in one folder or list, each with a `dataset.json` of its own."""

from __future__ import annotations

import contextlib
from pathlib import Path

from monai_ext.cases.description import parse_labels
from monai_ext.cases.layouts.tree import Tree
from monai_ext.cases.manifests import drop_repeated_tests, place_of, read_list
from monai_ext.cases.splits import SPLIT_FILES
from monai_ext.cases.table import TEST, VALIDATION, Case, Table
from monai_ext.errors import DataError, SettingError
from monai_ext.utils.paths import locate

_USE_A_MANIFEST = "To join data sets with their splits, list their cases in a manifest."


def _holds_only_names(source: Path) -> bool:
    """Whether passing over a `dataset.json` or `meta.csv` loses no test case and no value to ignore."""
    if source.suffix != ".json":
        return False
    try:
        listed = read_list(source)
    except DataError:
        return True
    labels = str(listed.description.get("labels")).lower()
    return "ignore" not in labels and not any(case.split == TEST and case.label for case in listed.cases)


def _follow(source: Path, tree: Tree) -> None:
    """Give the cases beside a `dataset.json` that file. Where it lists cases, it says which are used, and how."""
    listed = read_list(source)
    drop_repeated_tests(listed, source)
    rows = {place_of(row.label): row for row in listed.cases if row.label}
    if listed.validation or listed.folds or any(locate(source.parent, name).is_file() for name in SPLIT_FILES):
        tree.add_note(f"{source.parent} has a split of its own, which is not used. {_USE_A_MANIFEST}")
    cases: list[Case] = []
    for case in tree.cases:
        if case.label is None or case.description or not case.label.is_relative_to(source.parent):
            cases.append(case)
        elif row := rows.get(place_of(case.label)):
            split = TEST if row.split == TEST else case.split
            cases.append(case._replace(description=source, split=split, patient=row.patient, annotated=row.annotated))
        elif any(row.split != TEST for row in rows.values()):
            tree.add_note(f"{source} does not list {case.label}, which is left out.")
        else:
            cases.append(case._replace(description=source))
    tree.cases = cases


def follow_inner_lists(tree: Tree) -> None:
    """Give each case the `dataset.json` of its own data set, if the folder holds several."""
    for source in sorted(tree.inner_lists, key=lambda path: -len(path.parts)):  # the nearest counts
        text = f"{source} is not read, so its labels and split are not used. To use them, give {source.parent}."
        others = [case for case in tree.cases if case.label and not case.label.is_relative_to(source.parent)]
        is_one_set = len(tree.inner_lists) == 1 and all(case.split in (VALIDATION, TEST) for case in others)
        if source.suffix == ".json" and others and not is_one_set:
            _follow(source, tree)
        elif len(tree.inner_lists) == 1 and _holds_only_names(source):
            tree.add_note(text)
        else:
            tree.add_doubt(f"{text} {_USE_A_MANIFEST}")


def doubt_unstated_descriptions(table: Table) -> None:
    """Doubt a list whose label files lie in data sets that declare different labels, and that names none of those."""
    labels: dict[str, Path] = {}
    folders = {
        folder for case in table.cases if case.label and not case.description for folder in case.label.parents[:2]
    }
    for source in sorted(locate(folder, "dataset.json") for folder in folders):
        with contextlib.suppress(DataError, SettingError):
            if source.is_file() and (declared := read_list(source).description.get("labels")):
                labels.setdefault(repr(parse_labels(declared)[0]).lower(), source)
    if len(labels) > 1 and not table.description.get("labels"):
        one, other, *_ = labels.values()
        text = f"{one} and {other} declare different labels. In {table.root}, give each row its own under dataset_json."
        table.add_doubt(text)
