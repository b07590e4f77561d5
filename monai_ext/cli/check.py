"""Find every problem in a segmentation data set, and summarize it."""

from __future__ import annotations

import argparse
import ast
import sys
from pathlib import Path


def _fold(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a folder of labeled scans, a datalist (.json) or a manifest (.csv)")
    parser.add_argument("--split-file", "--split_file", type=Path, help="check this split, not the data set's own")
    parser.add_argument("--fold", type=_fold, help="which split of several, from 0; or all")
    parser.add_argument("--labels", type=ast.literal_eval, help="""name -> value, as in "{'liver': 1}" """)
    parser.add_argument("--all", action="store_true", help="give a line to each problem and note, not to each kind")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.cases.layouts.labeled import read_layout
    from monai_ext.cases.problems import LISTED_NAMES, Problem, grouped
    from monai_ext.cases.splits import Grouping, Split, choose_split
    from monai_ext.datasets.volumes.check import case_names, check_data_set
    from monai_ext.datasets.volumes.naming import assign_values
    from monai_ext.errors import MonaiExtError

    layout = read_layout(arguments.dataset, arguments.labels)
    assign_values(layout)
    names, grouping = case_names(layout, with_test=False), Grouping(layout.folds, layout.patients)
    try:
        split = choose_split(layout.root, names, arguments.split_file, arguments.fold, 0, layout.validation, grouping)
    except MonaiExtError as error:
        layout.problems.append(Problem(None, str(error)))
        split = Split([], [], "unreadable")
    left_out = sorted(set(names) - {*split.train, *split.validation})
    findings = check_data_set(layout, split._replace(train=split.train + left_out + layout.test))
    print(findings.summary())
    counts = f"{len(split.train)} train, {len(split.validation)} validate, {len(left_out)} unused"
    if layout.test:
        counts += f", {len(layout.test)} test"
    if layout.unlabeled_tests:
        counts += f"; {layout.unlabeled_tests} test without labels, not checked"
    if not findings.sound.keys() >= set(names):
        counts += ", counting the cases that have problems"
    print(f"split ({split.source}): {counts}")
    fewest = {"fewest": sys.maxsize} if arguments.all else {}
    for note in (*split.notes, *grouped(findings.oddities, LISTED_NAMES, **fewest)):
        print(f"Note: {note}")
    if findings.problems:
        lines = grouped(findings.problems, LISTED_NAMES, **fewest)
        hint = "; --all lists each" if len(lines) < len(set(findings.problems)) else ""
        print(f"{len(findings.problems)} problem(s){hint}:", *lines, sep="\n  - ")
        return 1
    print("No problems.")
    return 0
