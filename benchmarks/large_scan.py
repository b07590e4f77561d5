"""The peak memory of the inference bundle on a 512 x 512 CT with 118 labels, at its own spacing, for some lengths."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from monai_ext.tasks.segmentation import Plan
from monai_ext.utils.bundles import BUNDLES

SPACING = [0.8, 0.8, 1.0]


def write_model(folder, labels):
    rule = {"kind": "ct", "low": -1000, "high": 1000, "mean": 0, "std": 300}
    network = {"features": [4, 8], "strides": [2], "kernels": [1, 3], "blocks": [0, 1], "add_skips": True}
    names = {f"l{value}": value for value in range(labels)}
    plan = Plan(names, ["CT"], SPACING, [rule], [64] * 3, "ResidualUNet", network, recipe="short")
    plan.save(folder)
    torch.save(plan.build_network().state_dict(), folder / "model.pt")


def predict(folder, slices, overlap):
    """The peak in GB, and the seconds."""
    plane = np.random.default_rng(0).integers(-1000, 1000, (512, 512, 1), np.int16)
    nib.save(nib.Nifti1Image(np.repeat(plane, slices, 2), np.diag([*SPACING, 1])), folder / "scan.nii")
    command = [
        sys.executable,
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        BUNDLES / "segmentation/configs/inference.json",
    ]
    command += ["--dataset_dir", folder / "scan.nii", "--output_dir", folder, "--windows#overlap", str(overlap)]
    start = time.perf_counter()
    with open(folder / "log", "w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    assert status == 0, (folder / "log").read_text()
    return usage.ru_maxrss / 2**20, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, nargs="+", default=[300, 600, 900])
    parser.add_argument("--labels", type=int, default=118)
    parser.add_argument("--overlap", type=float, default=0.5, help="of the windows; it changes the time alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "models"), arguments.labels)
        for slices in arguments.slices:
            peak, seconds = predict(Path(name), slices, arguments.overlap)
            voxels = 512 * 512 * slices / 2**30
            print(f"{slices} slices: {peak:.2f} GB, {seconds:.0f} s.", flush=True)
            print(
                f"  Voxels in float32 and labels: {5 * voxels:.2f} GB. Logits: {4 * arguments.labels * voxels:.0f} GB."
            )


if __name__ == "__main__":
    main()
