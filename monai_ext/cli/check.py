"""Find every problem in a data set, summarize it, and write its table of cases."""

from __future__ import annotations

import argparse
import ast
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_ext.errors import DataError, MonaiExtError, SettingError
from monai_ext.utils.bundles import bundle_names

if TYPE_CHECKING:
    from monai_ext.cases.splits import Split
    from monai_ext.cases.table import Table
    from monai_ext.workflow import Task


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError as error:
        raise argparse.ArgumentTypeError(f"{error.msg}, in {text}") from error
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"put quotes around each name and word in {text}") from error


def _word_or_literal(text: str) -> Any:
    return _literal(text) if text.lstrip().startswith("{") else text


_SETTINGS = {
    "split_file": (str, "check this split, not the data set's own"),
    "fold": (lambda text: int(text) if text.isdecimal() else text, "which split of several, from 0; or all"),
    "seed": (int, "of a seeded split"),
    "labels": (_literal, """in segmentation, name -> value, as in "{'liver': 1}" """),
    "missing_structures": (_word_or_literal, "in segmentation, unknown or absent, or a dictionary of those by label"),
    "check_units": (str, "false accepts scans that seem to be in other units"),
    "low_quality_dir": (str, "in restoration and video_sr, the inputs of pairs"),
    "validation_dir": (str, "in restoration, the validation images"),
    "scale": (int, "in restoration, which pairs to take"),
    "held_out": (str, "in video_sr, the validation clips"),
    "class_depth": (int, "in embedding, the level of the identities' folders"),
    "label_column": (str, "in detection, of a table"),
    "mask_column": (str, "in detection, of a table"),
    "image_column": (str, "in detection, of a table"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a folder, a datalist (.json) or a manifest (.csv)")
    parser.add_argument("--task", choices=bundle_names(), default="segmentation", help="by default segmentation")
    parser.add_argument(
        "--table", type=Path, metavar="FILE.csv", help="write the cases as a manifest, to correct and use"
    )
    parser.add_argument("--all", action="store_true", help="give a line to each problem and note, not to each kind")
    for name, (kind, text) in _SETTINGS.items():
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        parser.add_argument(*spellings, type=kind, help=text)


def _given_settings(arguments: argparse.Namespace, task: Task) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in _SETTINGS if getattr(arguments, name) is not None}
    if others := sorted(given.keys() - task.declared):
        raise SettingError(f"--{others[0]} is no setting of {arguments.task}. Leave it out, or give another --task.")
    return given


def _counts(table: Table, split: Split) -> str:
    tests = {*table.test, *split.test}
    unused = set(table.names) - {*split.train, *split.validation} - tests
    text = f"split ({split.source}): {len(split.train)} train, {len(split.validation)} validate, {len(unused)} unused"
    if tests:
        text += f", {len(tests)} test"
    if table.unlabeled_tests:
        text += f"; {len(table.unlabeled_tests)} test without labels, not checked"
    if any(problem.case for problem in table.problems):
        text += ", counting the cases that have problems"
    return text


def _write_table(path: Path, table: Table | None, split: Split | None) -> None:
    from monai_ext.cases.splits import Split
    from monai_ext.cases.writing import write_manifest

    if table is None or not any(case.images for case in table.cases):
        raise DataError(
            f"{path} is not written: rows of Parquet and RecordIO have no paths. Use a split_file for them."
        )
    count = write_manifest(path, table, split or Split([], [], ""))
    print(f"Wrote {count} case(s) to {path}. Correct it if need be, and give it as --dataset_dir.")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.cases.problems import LISTED_NAMES, Problem, grouped
    from monai_ext.cases.splits import FOLDS
    from monai_ext.workflow.run import trial_run
    from monai_ext.workflow.schema import find_task

    failure = None
    task = find_task(arguments.task)
    with trial_run(
        task, {"dataset_dir": arguments.dataset, "device": "cpu", **_given_settings(arguments, task)}
    ) as trial:
        trial.checks_only = True
        try:
            task.open_cases(trial)
        except MonaiExtError as error:
            if trial.table is None:
                raise
            failure = error
    table = trial.table
    split = trial.split
    problems = list(dict.fromkeys(table.problems if table else ()))
    if table is not None:
        is_too_small = split is not None and bool(table.cases) and len(table.usable) < FOLDS
        if failure is not None and is_too_small and not problems:
            table.notes.append(Problem(None, f"The cases are sound, but training would stop: {failure}"))
        elif failure is not None and not (split and problems):
            problems.append(Problem(None, str(failure)))
        print(table.summary or f"{len(table.cases)} cases")
        if split is not None:
            print(_counts(table, split))
    fewest = {"fewest": sys.maxsize} if arguments.all else {}
    for note in grouped(table.notes if table else [], LISTED_NAMES, **fewest):
        print(f"Note: {note}")
    if problems:
        lines = grouped(problems, LISTED_NAMES, **fewest)
        hint = "; --all lists each" if len(lines) < len(problems) else ""
        print(f"{len(problems)} problem(s){hint}:", *lines, sep="\n  - ")
    if arguments.table:
        _write_table(arguments.table, table, split)
    if not problems:
        print("No problems.")
    return int(bool(problems))
