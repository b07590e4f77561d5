"""The peak memory of the restoration bundle's inference on a large photograph at x4, with a tiny network."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import png
import torch
from PIL import Image

from monai_ext.tasks.restoration import Plan
from monai_ext.utils.bundles import BUNDLES

SCALE = 4


def write_model(folder):
    network = {"features": 4, "blocks": 0}
    plan = Plan(3, [SCALE] * 2, "bicubic", 0, {}, False, [128, 128], "ResidualUpscaler", network)
    plan.save(folder)
    torch.save(plan.build_network().state_dict(), folder / "model.pt")


def predict(folder, columns, rows):
    """The peak in GB, the seconds, and the log."""
    blotches = np.random.default_rng(0).integers(256, size=(rows // 8, columns // 8, 3), dtype=np.uint8)
    Image.fromarray(blotches).resize((columns, rows)).save(folder / "photo.jpg")
    command = [sys.executable, "-m", "monai.bundle", "run", "--dataset_dir", folder / "photo.jpg"]
    command += ["--config_file", BUNDLES / "restoration/configs/inference.json", "--output_dir", folder]
    start = time.perf_counter()
    with open(folder / "log", "w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    assert status == 0, (folder / "log").read_text()
    return usage.ru_maxrss / 2**20, time.perf_counter() - start, (folder / "log").read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=8256)
    parser.add_argument("--rows", type=int, default=5504)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "models"))
        peak, seconds, log = predict(Path(name), arguments.columns, arguments.rows)
        with open(result := Path(name, "predictions", "photo.png"), "rb") as file:
            columns, rows, _, _ = png.Reader(file=file).read()
        print(f"To {columns} x {rows}: a peak of {peak:.2f} GB, {seconds:.0f} s, {log.count('Tile ')} progress lines.")
        print(f"  The file: {result.stat().st_size / 2**30:.2f} GB. As floats: {12 * columns * rows / 2**30:.1f} GB.")


if __name__ == "__main__":
    main()
