"""Find every problem in a segmentation data set, and summarize it."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a Decathlon or nnU-Net v2 folder, or one with images/ and labels/")
    parser.add_argument("--split-file", "--split_file", type=Path, help="check this split, not the data set's own")
    parser.add_argument("--fold", type=int, default=0, help="which split of several, from 0")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.datasets.cases import Problem, list_problems
    from monai_ext.datasets.splits import Split, choose_split
    from monai_ext.datasets.volumes.check import case_names, check_data_set
    from monai_ext.datasets.volumes.layouts import read_layout
    from monai_ext.errors import MonaiExtError

    layout = read_layout(arguments.dataset)
    names = case_names(layout)
    try:
        split = choose_split(layout.root, names, arguments.split_file, arguments.fold, 0, layout.validation)
    except MonaiExtError as error:
        layout.problems.append(Problem(None, str(error)))
        split = Split([], [], "unreadable")
    left_out = sorted(set(names) - {*split.train, *split.validation})
    findings = check_data_set(layout, split._replace(train=split.train + left_out))
    print(findings.summary())
    print(f"split ({split.source}): {len(split.train)} train, {len(split.validation)} validate, {len(left_out)} unused")
    for note in findings.notes:
        print(f"Note: {note}")
    if findings.problems:
        print(f"{len(findings.problems)} problem(s):\n{list_problems(findings.problems)}")
        return 1
    print("No problems.")
    return 0
