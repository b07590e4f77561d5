"""`monai-ext score` beside MONAI's metrics, from two folders of label maps to Dice, IoU, HD95 and surface Dice.

    python benchmarks/score.py DATA/totalseg_abdomen

MONAI's side gets one-hot channels for only the labels that occur. Ours also counts lesions and writes its tables.
"""

import argparse
import contextlib
import csv
import io
import os
import tempfile
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.metrics import DiceMetric, HausdorffDistanceMetric, MeanIoU, SurfaceDiceMetric
from monai.transforms import LoadImage
from scipy import ndimage
from timing import describe_machine, extra_memory, interleaved

from monai_ext.cli import main as monai_ext
from monai_ext.io.nifti import label_names

TOLERANCE = 3.0  # mm, which is one voxel


def write_case(source, root, seed):
    """The prediction is the truth under a smooth random warp, with a stray blob for a quarter of the labels."""
    rng, image = np.random.default_rng(seed), nib.load(source)
    truth = np.asarray(image.dataobj)
    fields = ndimage.gaussian_filter(rng.normal(size=(3, *truth.shape)), (0, 4, 4, 4))
    pred = ndimage.map_coordinates(truth, np.indices(truth.shape) + fields / fields.std(), order=0, mode="nearest")
    for value in np.unique(truth)[1::4]:
        places = np.argwhere(truth == value)
        start = (places[rng.integers(len(places))] + rng.integers(-20, 21, 3)).clip(0, np.subtract(truth.shape, 3))
        pred[tuple(map(slice, start, start + 3))] = value
    for side, array in (("truth", truth), ("pred", pred)):
        (root / side).mkdir(exist_ok=True)
        nib.save(nib.Nifti1Image(array, image.affine, image.header), root / side / f"case_{seed}.nii.gz")


def stock(root):
    """By case, score and label's value."""
    load, found = LoadImage(ensure_channel_first=True, dtype=torch.uint8), {}
    for path in sorted((root / "truth").iterdir()):
        truth, pred = load(path), load(root / "pred" / path.name)
        spacing, truth, pred = truth.pixdim.tolist(), truth.as_tensor(), pred.as_tensor()
        values = torch.cat([truth, pred]).unique()[1:]
        pair = [(x == values.view(-1, 1, 1, 1))[None] for x in (pred, truth)]
        scores = {
            "dice": DiceMetric(ignore_empty=False)(*pair),
            "iou": MeanIoU(ignore_empty=False)(*pair),
            "hd95": HausdorffDistanceMetric(True, percentile=95)(*pair, spacing=spacing),
            "surface_dice": SurfaceDiceMetric([TOLERANCE] * len(values), True)(*pair, spacing=spacing),
        }
        found[path.name.removesuffix(".nii.gz")] = {
            (kind, value): score
            for kind, row in scores.items()
            for value, score in zip(values.tolist(), row[0].tolist(), strict=True)
        }
    return found


def ours(root, *flags):
    words = ["score", root / "pred", root / "truth", "--output", root / "out", "--surface-tolerance", TOLERANCE, *flags]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert monai_ext(list(map(str, words))) == 0


def check_agreement(root, names):
    theirs, differences = stock(root), []
    with open(root / "out" / "cases.csv", newline="") as file:
        for row in csv.DictReader(file):
            for (kind, value), score in theirs[row["case"]].items():
                cell = row[f"{kind}_{names[value]}"]
                assert bool(cell) == np.isfinite(score), (kind, value)
                differences += [abs(float(cell) - score)] if cell else []
    assert max(differences) < 1e-4
    print(f"{len(differences)} scores agree to {max(differences):.1g}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # or ours would score several cases at a time
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        root, source = Path(folder), arguments.folder / "ct_labels.nii.gz"
        for seed in range(arguments.cases):
            write_case(source, root, seed)
        contestants = {
            "score --no-report": lambda: ours(root, "--no-report"),
            "score": lambda: ours(root),
            "MONAI": lambda: stock(root),
        }
        times = interleaved(contestants, arguments.rounds)
        check_agreement(root, label_names(source))
        for name, seconds in times.items():
            memory = extra_memory(contestants[name])
            print(f"{name:<18}{seconds:7.2f} s  MONAI takes {times['MONAI'] / seconds:5.1f}x {memory:6.0f} MB")


if __name__ == "__main__":
    main()
