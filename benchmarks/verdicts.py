"""How many failed and how many sound results a segmentation model marks for review.

CASES is a list of cases in DATA that the model has neither learned nor been validated on. Each is predicted as it is,
and spoiled in each of several ways. Scans in other units are predicted too, where inference would refuse them.
"""

import argparse
import json
import logging
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage, stats

from monai_ext.inference import Predictor


def _contrast(image, label):
    return np.subtract(*np.quantile(image[ndimage.binary_dilation(label > 0, iterations=3)], (0.9, 0.1)))


def noise(strength):
    return lambda image, label, rng: (image + strength * _contrast(image, label) * rng.normal(size=image.shape), label)


def blur(voxels):
    return lambda image, label, rng: (ndimage.gaussian_filter(image, voxels), label)


def inverted(image, label, rng):
    return image.min() + np.quantile(image, 0.999) - image, label


def turned(axes, quarters):
    return lambda image, label, rng: (np.rot90(image, quarters, axes), np.rot90(label, quarters, axes))


def cut(axis, share):
    """It ends where this share of the labeled voxels is left. What is cut off counts as missed."""

    def spoil(image, label, rng):
        return image.take(range(int(np.quantile(np.nonzero(label)[axis], share))), axis), label

    return spoil


def other_scan(path, keeps_its_values):
    """A random part of another scan, of the case's shape. Unless it keeps its values, it gets the case's histogram."""
    other = nibabel.load(path).get_fdata(dtype=np.float32)

    def spoil(image, label, rng):
        whole = ndimage.zoom(other, np.maximum(1, 1.15 * np.divide(image.shape, other.shape)), order=1)
        start = (np.subtract(whole.shape, image.shape) * rng.uniform(0.3, 0.7, 3)).astype(int)
        part = whole[tuple(map(slice, start, start + image.shape))]
        if not keeps_its_values:
            part = np.sort(image, axis=None)[stats.rankdata(part, "min") - 1].reshape(image.shape)
        return part, np.zeros_like(label)

    return spoil


def spoilings(anatomy, modality):
    return {
        "none": lambda image, label, rng: (image, label),
        "noise": noise(0.3),
        "strong noise": noise(1.5),
        "blur": blur(1.5),
        "strong blur": blur(4),
        "inverted contrast": inverted,
        "turned a quarter": turned((1, 2), 1),
        "turned a quarter, other axes": turned((0, 1), 1),
        "upside down": turned((0, 2), 2),
        "back to front": turned((0, 1), 2),
        "cut field of view": cut(1, 0.3),
        "cut field of view, other axis": cut(2, 0.3),
        "other anatomy": other_scan(anatomy, keeps_its_values=True),
        "other anatomy, same histogram": other_scan(anatomy, keeps_its_values=False),
        "other modality": other_scan(modality, keeps_its_values=True),
    }


def mean_dice(pred, truth):
    """Over the labels that either has. A rightly empty result counts as 0 too, since its scan is a wrong one."""
    pred = np.pad(pred, [(0, whole - side) for whole, side in zip(truth.shape, pred.shape, strict=True)])
    masks = [(pred == value, truth == value) for value in np.union1d(pred, truth) if value]
    return np.mean([2 * np.sum(ours & true) / (ours.sum() + true.sum()) for ours, true in masks] or [0])


def judge_all(predictor, data, names, kinds):
    rows = []
    for number, name in enumerate(names):
        (path,) = (data / "imagesTr").glob(f"{name}[._]*")
        scan = nibabel.load(path)
        label = np.asarray(nibabel.load(data / "labelsTr" / f"{name}.nii.gz").dataobj)
        for kind, spoil in kinds.items():
            image, truth = spoil(scan.get_fdata(dtype=np.float32), label, np.random.default_rng(number))
            result = predictor(np.ascontiguousarray(image, np.float32), affine=scan.affine)
            confidences = [row["confidence"] for row in result.meta["structures"] if row["voxels"]]
            row = {"case": name, "kind": kind, "dice": mean_dice(result.numpy()[0], truth)}
            row["confidence"] = np.mean(confidences or [0])
            rows.append(row | {key: result.meta[key] for key in ("review", "reason")})
    return rows


def share(rows):
    return f"{sum(row['review'] for row in rows)} of {len(rows)}"


def report(rows):
    print(f"{'':32}{'Mean Dice':>10}{'Failed, marked':>18}{'Others, marked':>18}")
    for kind in dict.fromkeys(row["kind"] for row in rows):
        own = [row for row in rows if row["kind"] == kind]
        failed = share([row for row in own if row["dice"] < 0.5])
        others = share([row for row in own if row["dice"] >= 0.5])
        print(f"{kind:32}{np.mean([row['dice'] for row in own]):10.3f}{failed:>18}{others:>18}")
    sound = [row for row in rows if row["kind"] == "none" and row["dice"] >= 0.5]
    print(f"Marked: {share([row for row in rows if row['dice'] < 0.5])} failed, and {share(sound)} sound.")
    ranks = stats.spearmanr([row["confidence"] for row in sound], [row["dice"] for row in sound])
    print(
        f"Spearman's correlation of confidence with Dice among the sound: {ranks.statistic:.2f} (p {ranks.pvalue:.2g})."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="with imagesTr and labelsTr")
    parser.add_argument("cases", type=Path, help="a JSON list of names")
    parser.add_argument("--anatomy", type=Path, required=True, help="a scan of the same modality, and another region")
    parser.add_argument("--modality", type=Path, required=True, help="a scan of another modality")
    parser.add_argument("--rows", type=Path, help="a JSON file for each result's row")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model = Predictor(arguments.model, overrides={"check_units": False})
    cases = json.loads(arguments.cases.read_text())
    results = judge_all(model, arguments.data, cases, spoilings(arguments.anatomy, arguments.modality))
    if arguments.rows:
        arguments.rows.write_text(json.dumps(results, indent=1))
    report(results)
