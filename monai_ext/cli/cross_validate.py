"""Train all folds, resumably, and summarize them."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from monai_ext.cli import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag, such as --max_epochs 50, is a setting of each fold's training."
    parser.allow_abbrev = False
    parser.set_defaults(settings=[])
    parser.add_argument("--dataset_dir", "--dataset-dir", type=Path, required=True)
    parser.add_argument("--output_dir", "--output-dir", type=Path, required=True, help="gets fold_0, ... and summary")
    parser.add_argument("--bundle", help="a bundle's name (segmentation), or your own's folder")
    parser.add_argument("--split_file", "--split-file", help="by default the data set's folds, or else seeded")
    parser.add_argument("--folds", type=int, nargs="+", help="train only these now, as one job of several")
    parser.add_argument("--processes", type=int, default=1, help="for each fold, started by torchrun")
    parser.add_argument("--time_limit", "--time-limit", help="seconds or HH:MM:SS for all training in this call")
    summarize.add_evaluation_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from fire.parser import DefaultParseValue

    from monai_ext.evaluation.folds import CrossValidation
    from monai_ext.evaluation.launching import Bundle
    from monai_ext.utils.paths import existing_path
    from monai_ext.utils.settings import duration, integer

    bundle = Bundle.find(arguments.bundle, "segmentation", arguments.overlay)
    data = existing_path("dataset_dir", arguments.dataset_dir)
    output = arguments.output_dir.expanduser()
    flags = [*arguments.settings, *([f"--device={arguments.device}"] if arguments.device else [])]
    limit = arguments.time_limit and duration("time_limit", DefaultParseValue(arguments.time_limit))
    folds = CrossValidation(
        bundle, data, output, arguments.split_file, flags, integer("processes", arguments.processes)
    )
    if code := folds.train(arguments.folds, limit):
        print(f"Stopped with exit code {code}. The same command goes on from here.", file=sys.stderr)
        return code
    if left := folds.unfinished():
        print(f"The folds {left} are still to finish. The call that finishes the last one summarizes them.")
        return 0
    return summarize.report(list(folds.folders.values()), output / "summary", arguments)
