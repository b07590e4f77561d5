"""The processor time of `monai-ext check --table` on a data set of each task, beside one a tenth its size."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from monai_ext.cli import main
from monai_ext.utils.bundles import bundle_names

MASK = np.pad(np.ones((4, 4, 4), np.uint8), 2)


def write_case(task, root, name, rng):
    def save(path, array):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if array.ndim == 3:
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), root / path)
        else:
            Image.fromarray(array).save(root / path)

    if task == "segmentation":
        save(f"images/{name}.nii", rng.integers(0, 255, MASK.shape, np.uint8))
        save(f"labels/{name}.nii", MASK)
    elif task in ("restoration", "detection"):
        save(f"images/{name}.png", rng.integers(0, 255, (8, 8), np.uint8))
        if task == "detection":
            save(f"masks/{name}.png", MASK[4])
    else:
        for number in range(2):
            save(f"{name}/{number}.png", rng.integers(0, 255, (8, 8), np.uint8))


def seconds(task, count):
    """Each subject has two sessions."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        for number in range(count):
            write_case(task, data, f"sub-{number // 2}_ses-{number % 2}", rng)
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            code = main(["check", str(data), "--task", task, "--table", str(Path(folder, "cases.csv"))])
        assert code == 0, printed.getvalue()
        return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--tasks", nargs="+", default=bundle_names())
    arguments = parser.parse_args()
    for task in arguments.tasks:
        seconds(task, 40)  # pays for the imports
        few = seconds(task, arguments.cases // 10)
        many = seconds(task, arguments.cases)
        print(
            f"{task}: {few:.1f} s for {arguments.cases // 10:,} cases, and {many / few:.1f}x for {arguments.cases:,}",
            flush=True,
        )
