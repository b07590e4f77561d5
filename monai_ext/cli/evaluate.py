"""Score a model, by default on its own held-out cases."""

from __future__ import annotations

import argparse
from pathlib import Path

from monai_ext.cli import summarize
from monai_ext.cli.launch import add_bundle_arguments, model_settings, run_bundle
from monai_ext.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser, has_model=True)
    parser.add_argument("data", metavar="DATA", type=Path, nargs="?", help="by default the data that it was trained on")
    parser.add_argument("--output_dir", "--output-dir", type=Path, help="by default the folder of the run")


def _summarize(folds: list[Path], arguments: argparse.Namespace) -> int:
    """An ensemble has learned all of its own data, so each fold is scored by itself."""
    parser = argparse.ArgumentParser(prog="monai-ext evaluate")
    summarize.add_evaluation_arguments(parser)
    arguments.dataset_dir = None
    parser.parse_args(arguments.settings, arguments)
    print("Each fold is scored on its own held-out cases. To score the ensemble, give DATA or --split_file test.")
    return summarize.report(folds, (arguments.output_dir or arguments.model) / "summary", arguments)


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.models.files import find_weights, read_record, read_settings

    task, paths = model_settings(arguments)
    runs = [weights.absolute().parent.parent for weights in find_weights(arguments.model)]
    is_split = any(flag.startswith(("--split", "--fold")) for flag in arguments.settings)
    if runs[1:] and arguments.data is None and not is_split and (runs[0] / "run.json").is_file():
        return _summarize(runs, arguments)
    data = arguments.data or read_settings(runs[0]).get("dataset_dir")
    has_start = "working_dir" in read_record(runs[0] / "run.json")
    if not (arguments.data or (data and (has_start or Path(data).is_absolute()))):
        raise SettingError(f"{arguments.model} does not say where the data that it was trained on lies. Give the DATA.")
    output = arguments.output_dir
    if output is None and not (runs[0] / "run.json").is_file():
        raise SettingError(f"{arguments.model} is no run that could take the scores. Give a folder as --output_dir.")
    if output is None:
        output = runs[0].parent if runs[1:] else runs[0]
    paths |= {"dataset_dir": data, "output_dir": output}
    return run_bundle(arguments.bundle, task, "evaluate", paths, arguments)
