"""Have nnU-Net write the tests' model folders, on generated scans. It needs nnunetv2; see `nnunet_models.py`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks import nnunet_models
from benchmarks.nnunet_models import Grid, Recipe

LABELS = {"background": 0, "organ": 1, "core": 2}


def blobs(root, index):
    """Smooth blobs with bright cores, in an ellipsoid that has a hole and a margin of zeros."""
    rng = np.random.default_rng(index)
    field = ndimage.gaussian_filter(rng.normal(size=(20, 24, 18)), 2.5)
    labels = np.digitize(field, np.quantile(field, (0.65, 0.88))).astype(np.uint8)
    image = np.rint(60 + 50 * labels + rng.normal(0, 8, labels.shape)).astype(np.int16)
    radius = sum(axis**2 for axis in np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape), indexing="ij"))
    is_inside = (radius < 1.6) & (radius > 0.1)
    margin = [(4, 0), (1, 2), (0, 3)]
    return [np.pad(image * is_inside, margin)], np.pad(labels * is_inside, margin), np.eye(4)


RECIPES = {
    "thick_old": Recipe(
        blobs,
        (4, 16, 12),
        description={"labels": LABELS},
        trainer="nnUNetTrainer_onlyMirror01",
        folds=(0, 1),
        old_schema=True,
        training_grid=Grid(step=(4, 1, 1)),
        held_out_grids=(Grid((0.9, 1.1, 0.95), (4, 1, 1)), Grid((1.1, 0.9, 1.2), (2, 1, 1))),
        seconds=4,
    ),
    "residual_regions": Recipe(
        blobs,
        (12, 16, 24),
        (1.2, 1.1, 1.3),
        channels=("CT",),
        description={
            "labels": {"background": 0, "whole": [1, 2], "core": 2},
            "regions_class_order": [1, 2],
            "overwrite_image_reader_writer": "NibabelIOWithReorient",
        },
        trainer="nnUNetTrainerNoMirroring",
        residual=True,
        held_out_grids=(Grid(order="PIR"), Grid((0.9, 1.1, 0.95), order="LPS")),
        seconds=10,
    ),
    "slices": Recipe(
        blobs,
        (16, 12),
        description={"labels": LABELS},
        trainer="nnUNetTrainerBN",
        training_grid=Grid(order="SLA"),
        held_out_grids=(Grid((1.2, 0.9, 1.1), order="SLA"),),
        seconds=3,
    ),
}


def main(target):
    nnunet_models.RECIPES = RECIPES
    nnunet_models.FEATURES = [4, 8, 8]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work")
        nnunet_models.write(None, work, list(RECIPES))
        for path in work.glob("*/model/fold_*/checkpoint_final.pth"):
            checkpoint = torch.load(path, weights_only=False)  # which this script has just had written
            torch.save(checkpoint | {"optimizer_state": None}, path)
        left_out = shutil.ignore_patterns("*.txt", "debug.json", "*_best.pth", "*fingerprint.json")
        shutil.copytree(work, target, ignore=left_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    main(parser.parse_args().target)
