"""List each embedding's nearest neighbors, and the groups of duplicates."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="EMBEDDINGS", help="an inference's output_dir, or a .npy file")
    parser.add_argument("--output", type=Path, required=True, help="a new folder, for neighbors.csv and duplicates.csv")
    parser.add_argument("--count", type=int, default=5, help="of neighbors for each row; by default 5")
    parser.add_argument(
        "--duplicates", type=float, default=0.99, metavar="COSINE", help="where duplicates begin; by default 0.99"
    )


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.evaluation.neighbors import write_neighbors
    from monai_ext.utils.paths import existing_path

    source = existing_path("EMBEDDINGS", arguments.source)
    print(write_neighbors(source, arguments.output.expanduser(), arguments.count, arguments.duplicates))
    return 0
