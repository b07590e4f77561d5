"""Train and evaluate a bundle on generated data, offline, in about a minute."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from monai_ext.cli.new import BUNDLES, bundle_names

_EPOCH_LENGTH = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", default="segmentation", choices=bundle_names())
    parser.add_argument("--output-dir", "--output_dir", type=Path, help="by default runs/demo/BUNDLE")
    parser.add_argument("--max-epochs", "--max_epochs", type=int, default=6)


def _generate(bundle: str, folder: Path) -> list[str]:
    """Write the demo's data, and return the settings that go with it."""
    from monai_ext.datasets.synthetic import abdomens, drawings, phantoms

    write, count, settings = {
        "segmentation": (abdomens.write_abdomens, 20, "--spacing 4 --patch_size [32,32,24] --batch_size 4"),
        "restoration": (drawings.write_slides, 30, "--degradation bicubic --scale 2 --noise 10"),
        "video_sr": (drawings.write_clips, 15, "--scale 2 --noise 10 --patch_size 48"),
        "detection": (drawings.write_marked_slides, 80, ""),
        "embedding": (drawings.write_signs, 60, "--batch_size 32"),
    }[bundle]
    if bundle == "segmentation" and (folder / "images" / "phantom_000.nii").exists():
        print(f"{folder} has an earlier release's coarse phantoms, so its run goes on. For scans, set --output-dir.")
        write = phantoms.write_phantoms
        count = 30
        settings = ""
    write(folder, count)  # type: ignore[operator]
    return ["--epoch_length", str(_EPOCH_LENGTH), "--val_interval", "2", *settings.split()]


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output_dir or Path("runs", "demo", arguments.bundle)
    if str(output).startswith(("$", "@", "%")):  # MONAI would evaluate it
        output = output.absolute()
    configs = BUNDLES / arguments.bundle / "configs"
    training = [*_generate(arguments.bundle, output / "data"), "--max_epochs", str(arguments.max_epochs)]
    train = str(configs / "train.json")
    evaluate = str(configs / "evaluate.json")
    for config, extra in ((train, training), (json.dumps([train, evaluate]), [])):
        command = ["-m", "monai.bundle", "run", "--config_file", config]
        command += ["--dataset_dir", str(output / "data"), "--output_dir", str(output), *extra]
        print(f"$ python {shlex.join(command)}", flush=True)
        if code := subprocess.call([sys.executable, "-W", "ignore:parsing config_file", *command]):
            return code
    print(f"Done: open {output / 'report.html'}. Beside it are models/, eval/ and predictions/.")
    return 0
