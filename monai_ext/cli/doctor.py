"""Test in about a minute whether this machine, or this torchrun job, can train and resume."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-dir", "--output_dir", type=Path, default=Path(), help="where training will write")
    parser.add_argument("--device", help="as in the bundles; by default CUDA, else MPS, else the CPU")
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds after which a check counts as hung")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.diagnostics.examination import Examination
    from monai_ext.utils import settings

    device = int(arguments.device) if (arguments.device or "").isdecimal() else arguments.device
    return Examination(arguments.output_dir, device, settings.positive("--timeout", arguments.timeout)).run()
