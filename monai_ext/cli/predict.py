"""Predict with a model, or with the ensemble of a cross-validation."""

from __future__ import annotations

import argparse
from pathlib import Path

from monai_ext.cli.launch import add_bundle_arguments, model_settings, run_bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser, has_model=True)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a file, a folder or a list")
    parser.add_argument("output", metavar="OUT", type=Path, help="gets predictions/, and tables of what to review")


def run(arguments: argparse.Namespace) -> int:
    task, paths = model_settings(arguments)
    paths |= {"dataset_dir": arguments.input, "output_dir": arguments.output}
    return run_bundle(arguments.bundle, task, "inference", paths, arguments)
