"""Write degraded copies of 2D images or scans with their parameters, or a contact sheet of effects by severity."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a 2D image, a volume, or a folder of them")
    parser.add_argument("output", type=Path, help="a folder; with --sheet, a PNG file")
    parser.add_argument(
        "--kind",
        choices=("real-esrgan", "image", "mri", "ct"),
        type=str.lower,
        help="by default real-esrgan for 2D images (image, with --effect, --severity or --sheet), and for scans ct or "
        "mri, by whether they show air in Hounsfield units",
    )
    parser.add_argument("--effect", action="append", help="use only this effect; may be repeated")
    parser.add_argument("--severity", type=int, choices=range(1, 6), help="by default strengths are drawn")
    parser.add_argument("--scale", type=float, help="for real-esrgan; 4 by default")
    parser.add_argument("--preset", choices=("x4plus", "mild"), help="for real-esrgan")
    parser.add_argument("--seed", type=int, default=0, help="with a file's name, it decides the draw")
    parser.add_argument("--sheet", action="store_true", help="show each effect at each severity, on the first input")
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.cli import degrading

    return degrading.write_sheet(arguments) if arguments.sheet else degrading.write_copies(arguments)
