"""Turn a RecordIO file into class folders, pairs into images and a list, or class folders into a pair list.

What SOURCE is decides which. Images are copied as they are, and not encoded again.
"""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a .rec file; a .bin, bcolz array or pair list; or class folders")
    parser.add_argument("target", type=Path, help="a new or empty folder; for class folders, the list to write")
    parser.add_argument("--pairs", type=int, default=6000, help="how many to draw from class folders (6000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--class-depth", "--class_depth", type=int, help="the level of the folders that are classes")
    parser.add_argument("--picture-root", "--picture_root", type=Path, help="where a pair list's paths start")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.datasets import ClassFolders, RecordIOImages, VerificationPairs
    from monai_ext.datasets.identity import conversion
    from monai_ext.datasets.identity.bcolz import is_bcolz
    from monai_ext.datasets.identity.recordio import find_recordio
    from monai_ext.utils.paths import existing_path

    source, target = existing_path("source", arguments.source), arguments.target
    if file := find_recordio(source):
        print(conversion.recordio_to_folders(RecordIOImages(file), target))
    elif source.is_file() or is_bcolz(source):
        print(conversion.pairs_to_images(VerificationPairs(source, arguments.picture_root, normalize=False), target))
    else:
        folders = ClassFolders(source, arguments.class_depth)
        print(conversion.folders_to_pairs(folders, target, arguments.pairs, arguments.seed))
    return 0
