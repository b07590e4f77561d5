"""Write a trained model as a bundle that needs only MONAI, and check it against the run."""

from __future__ import annotations

import argparse
import logging
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="RUN",
        type=Path,
        nargs="+",
        help="a run's output_dir; a cross-validation's, or several, make an ensemble",
    )
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--onnx", action="store_true", help="add an ONNX model with free spatial axes")
    parser.add_argument("--weights", default="model.pt", help="model.pt is the best, and model_final.pt the last")
    parser.add_argument(
        "--overlay", type=Path, help="the config with the network_def or its imports, if the plan cannot build it"
    )
    parser.add_argument("--check", type=Path, metavar="INPUT", help="compare with the run on this input too")
    parser.add_argument("--bundle", help="the folder of your own bundle; by default the installed one")
    parser.add_argument("--axis_order", "--axis-order", help="for an nnU-Net model: a training file, or its order")
    parser.add_argument("--device", help="for the comparison; by default CUDA, MPS or the CPU")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.evaluation.launching import verbatim
    from monai_ext.inference import export

    names = ("onnx", "weights", "overlay", "check", "device", "bundle", "axis_order")
    options = {name: getattr(arguments, name) for name in names}
    print("Converting the model, and comparing it with the run.", flush=True)
    logging.disable(logging.INFO)
    try:
        folder = export(arguments.model, arguments.folder, **options)
    finally:
        logging.disable(logging.NOTSET)
    config = shlex.quote(str(folder / "configs" / "inference.json"))
    root = str(folder)
    if root.startswith(("$", "@", "%")) or "#" in root:
        root = verbatim(root)
    print(f"The export gives the run's results. {folder / 'docs' / 'README.md'} is its model card. Run it with:")
    print(
        f"  python -m monai.bundle run --config_file {config} --bundle_root {shlex.quote(root)} "
        "--dataset_dir DATA --output_dir OUT"
    )
    print("Before you share it, put in your own LICENSE, and the authors and copyright in configs/metadata.json.")
    return 0
