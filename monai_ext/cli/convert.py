"""Turn a volume into another format, labels into masks, or RecordIO files, pairs and class folders into each other.

What SOURCE and TARGET are decides which. Raster images are copied as they are, and not encoded again.
"""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "a volume or DICOM folder; labels; a .rec file; a .bin, bcolz array or pair list; or class folders"
    parser.add_argument("source", type=Path, help=sources)
    targets = "a new file such as OUT.nii.gz; a new or empty folder; for class folders, the list to write"
    parser.add_argument("target", type=Path, help=targets)
    parser.add_argument("--reference", type=Path, help="for labels, the image that they were drawn on")
    parser.add_argument("--pairs", type=int, default=6000, help="how many to draw from class folders (6000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--class-depth", "--class_depth", type=int, help="the level of the folders that are classes")
    parser.add_argument("--picture-root", "--picture_root", type=Path, help="where a pair list's paths start")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.cli.converting import convert_volume
    from monai_ext.datasets import ClassFolders, RecordIOImages, VerificationPairs
    from monai_ext.datasets.identity import conversion
    from monai_ext.datasets.identity.bcolz import is_bcolz
    from monai_ext.datasets.identity.recordio import find_recordio
    from monai_ext.utils.files import remove_partial_versions
    from monai_ext.utils.paths import existing_path

    source = existing_path("source", arguments.source)
    target = arguments.target
    remove_partial_versions([target])
    if done := convert_volume(source, target, arguments.reference and existing_path("reference", arguments.reference)):
        print(done)
    elif file := find_recordio(source):
        print(conversion.recordio_to_folders(RecordIOImages(file), target))
    elif source.is_file() or is_bcolz(source):
        print(conversion.pairs_to_images(VerificationPairs(source, arguments.picture_root, normalize=False), target))
    else:
        folders = ClassFolders(source, arguments.class_depth)
        print(conversion.folders_to_pairs(folders, target, arguments.pairs, arguments.seed))
    return 0
