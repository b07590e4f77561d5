"""Train a model, or go on with one."""

from __future__ import annotations

import argparse
from pathlib import Path

from monai_ext.cli.launch import add_bundle_arguments, run_bundle
from monai_ext.utils.bundles import bundle_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", help=f"{', '.join(bundle_names())}, or the folder of your own bundle")
    parser.add_argument("data", metavar="DATA", type=Path, help="a folder, a datalist (.json) or a manifest (.csv)")
    parser.add_argument("output", metavar="OUT", type=Path, help="the run's folder")
    add_bundle_arguments(parser, has_model=False)


def run(arguments: argparse.Namespace) -> int:
    paths = {"dataset_dir": arguments.data, "output_dir": arguments.output}
    return run_bundle(arguments.task, arguments.task, "train", paths, arguments)
