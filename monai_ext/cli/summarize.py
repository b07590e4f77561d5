"""Pool the folds of a cross-validation, from their last weights, with intervals."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path


def add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `cross-validate` has too."""
    overlay = "a config file of your own, or the name of one of the bundle's, such as long.json; may be repeated"
    parser.add_argument("--overlay", type=Path, action="append", default=[], help=overlay)
    parser.add_argument("--device", help="by default CUDA, MPS or the CPU")
    parser.add_argument("--surface-tolerance", "--surface_tolerance", type=float, help="of the surface Dice, in mm (1)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or one with a cases.csv")
    parser.add_argument("--output", type=Path, required=True, help="for the tables, a report, and figures")
    parser.add_argument("--dataset-dir", "--dataset_dir", type=Path, help="by default where it was in training")
    parser.add_argument("--bundle", help="the folder of your own bundle; by default the installed one")
    add_evaluation_arguments(parser)


def report(runs: Sequence[Path], output: Path, arguments: argparse.Namespace) -> int:
    """Summarize, and print the headline score's table."""
    from monai_ext.evaluation.launching import Bundle
    from monai_ext.evaluation.pooling import summarize_runs
    from monai_ext.utils.locking import locked

    given = {name: getattr(arguments, name) for name in ("device", "surface_tolerance")}
    given["dataset_dir"] = arguments.dataset_dir and str(arguments.dataset_dir)
    settings = {name: value for name, value in given.items() if value is not None}
    with locked(output):
        text = summarize_runs(
            runs, output, lambda task: Bundle.find(arguments.bundle, task, arguments.overlay), settings
        )
    print(text)
    print(f"All scores are in {output}.")
    return 0


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.utils.paths import existing_path

    runs = [existing_path("A run", path) for path in arguments.runs]
    if len(runs) == 1 and not (runs[0] / "models").is_dir():
        runs = sorted(filter(Path.is_dir, runs[0].glob("fold_*"))) or runs
    return report(runs, arguments.output, arguments)
