"""Train and evaluate a bundle on generated data, offline, in about a minute."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from monai_ext.utils.bundles import bundle_names

_EPOCH_LENGTH = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", default="segmentation", choices=bundle_names())
    parser.add_argument("--output-dir", "--output_dir", type=Path, help="by default runs/demo/BUNDLE")
    parser.add_argument("--max-epochs", "--max_epochs", type=int, default=6)


def _generate(bundle: str, folder: Path) -> list[str]:
    """Write the demo's data, and return the settings that go with it."""
    from monai_ext.datasets.synthetic import abdomens, drawings

    write, count, settings = {
        "segmentation": (abdomens.write_abdomens, 20, "--spacing 4 --patch_size [32,32,24] --batch_size 4"),
        "restoration": (drawings.write_slides, 30, "--degradation bicubic --scale 2 --noise 10"),
        "video_sr": (drawings.write_clips, 15, "--scale 2 --noise 10 --patch_size 48"),
        "detection": (drawings.write_marked_slides, 80, ""),
        "embedding": (drawings.write_signs, 60, "--batch_size 32"),
    }[bundle]
    write(folder, count)  # type: ignore[operator]
    return ["--epoch_length", str(_EPOCH_LENGTH), "--val_interval", "2", *settings.split()]


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output_dir or Path("runs", "demo", arguments.bundle)
    data = output / "data"
    training = [*_generate(arguments.bundle, data), "--max_epochs", str(arguments.max_epochs)]
    for command in (["train", arguments.bundle, str(data), str(output), *training], ["evaluate", str(output)]):
        print(f"$ monai-ext {shlex.join(command)}", flush=True)
        if code := subprocess.call([sys.executable, "-m", "monai_ext", *command]):
            return code
    print(f"Done: open {output / 'report.html'}. Beside it are models/, eval/ and predictions/.")
    return 0
