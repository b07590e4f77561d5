"""Copy a bundle into a folder of your own."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.utils.files import atomic_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", choices=bundle_names())
    parser.add_argument("folder", type=Path, help="a new or empty folder")


def run(arguments: argparse.Namespace) -> int:
    source = BUNDLES / arguments.bundle
    target = arguments.folder
    with atomic_folder(target) as folder:
        for part in ("configs", "docs"):
            shutil.copytree(source / part, folder / part)
        shutil.copy(source / "LICENSE", folder)
        shutil.copy(BUNDLES / "common.md", folder / "docs")
        manual = folder / "docs" / "README.md"
        manual.write_bytes(manual.read_bytes().replace(b"(../../common.md)", b"(common.md)"))
    print(f"Train with:\n  python -m monai.bundle run --config_file {target / 'configs' / 'train.json'} ", end="")
    print("--dataset_dir DATA --output_dir OUTPUT")
    return 0
