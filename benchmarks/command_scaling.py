"""The processor time and extra memory of segmentation's commands, with ten times the cases, slices or labels.

The scans are noise with a box for each label. Training makes one step, so its time is that of checking, planning and
validating. The prediction is by that model. `score` and `compare` get the true boxes, moved by a voxel or two.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.timing import extra_memory
from monai_ext.cli import main

USUAL = {"cases": 10, "slices": 24, "labels": 6}
SIDE = 48
BOXES_IN_A_ROW = 8
TRAINING = ["--max_epochs", 1, "--epoch_length", 1, "--patch_size", "[24,24,16]", "--batch_size", 2]
TRAINING += ["--spacing", 1, "--mirror_axes", "[]", "--device", "cpu"]


def write_data(root, cases, slices, labels):
    rng = np.random.default_rng(0)
    width = SIDE // BOXES_IN_A_ROW
    truth = np.zeros((SIDE, SIDE, slices), np.uint8)
    for value in range(1, labels + 1):
        x, y = width * np.array(divmod(value - 1, BOXES_IN_A_ROW))
        truth[x + 1 : x + width, y + 1 : y + width, slices // 4 : -slices // 4] = value
    for number in range(cases):
        volumes = {"data/images": rng.normal(100 + truth, 20).astype(np.int16), "data/labels": truth}
        volumes |= {name: np.roll(truth, rng.integers(1, 3), 0) for name in ("a", "b")}
        for folder, array in volumes.items():
            (root / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), root / folder / f"case{number}.nii.gz")


def measure(*words):
    """The seconds and MB of a command in this process."""

    def call():
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
            code = main(list(map(str, words)))
        assert not code, printed.getvalue()

    start = time.process_time()
    memory = extra_memory(call)
    return time.process_time() - start, memory


def measure_all(sizes):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_data(root, **sizes)
        truth = root / "data" / "labels"
        found = {
            "train": measure("train", "segmentation", root / "data", root / "run", *TRAINING),
            "evaluate": measure("evaluate", root / "run", "--device", "cpu"),
            "predict": measure("predict", root / "run", root / "data" / "images", root / "results", "--device", "cpu"),
        }
        for name in ("a", "b"):
            found["score"] = measure("score", root / name, truth, "--output", root / f"scores_{name}")
        found["compare"] = measure("compare", root / "scores_a", root / "scores_b", "--output", root / "comparison")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", nargs="+", choices=USUAL, default=USUAL)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    measure_all(USUAL)  # pays for the imports
    usual = measure_all(USUAL)
    for size in arguments.grow:
        for command, (seconds, memory) in measure_all(USUAL | {size: 10 * USUAL[size]}).items():
            usual_seconds, usual_memory = usual[command]
            print(
                f"{command}, {10 * USUAL[size]} {size}: {seconds / usual_seconds:.1f} times {usual_seconds:.1f} s, "
                f"and {memory:.0f} MB for {usual_memory:.0f}",
                flush=True,
            )
