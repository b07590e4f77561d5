"""Compare two methods case by case: differences with intervals, and a corrected test."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the output of score, summarize or an evaluation")
    parser.add_argument("b", type=Path, metavar="B", help="likewise; differences are B minus A")
    parser.add_argument("--output", type=Path, help="for the tables, a report, and figures; without it all is printed")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.evaluation.comparison import compare_sources
    from monai_ext.utils.paths import existing_path

    print(compare_sources(existing_path("A", arguments.a), existing_path("B", arguments.b), arguments.output))
    if arguments.output:
        print(f"All scores are in {arguments.output}.")
    return 0
