"""Dice after equal steps with all labels and with only some drawn in each training case, on fully drawn cases."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.utils.files import write_csv

EPOCHS = 20


def drawn_in(count, values, how, seed):
    """(cases, labels): with "one", each case has one label in turn. With "half", each label is in a random half."""
    if how == "one":
        return np.arange(count)[:, None] % len(values) == np.arange(len(values))
    rng = np.random.default_rng(seed)
    return np.stack([rng.permutation(count) < count // 2 for _ in values], 1)


def write_manifest(path, table, train, validation, drawn, is_stated):
    """Copies of the training cases' label maps lose the labels that are not `drawn`."""
    values = np.array(table.labels.values[1:])
    rows = []
    for case, flags in zip(train, drawn, strict=True):
        source = nibabel.load(case.label)
        label_map = np.asarray(source.dataobj).astype(np.uint8)
        label = path.with_suffix("") / case.label.name
        label.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(label_map * np.isin(label_map, values[flags]), source.affine), label)
        annotated = ";".join(map(str, values[flags])) or "none"
        rows.append({"image": case.images[0], "label": label, "split": "train", "annotated": annotated})
    for case in validation:
        rows.append({"image": case.images[0], "label": case.label, "split": "val", "annotated": "all"})
    for row in rows:
        row["dataset_json"] = table.description_file
        row["annotated"] = row["annotated"] if is_stated else "all"
    write_csv(path, rows)


def main(data, work, how, cases, steps, seed, runs):
    table = read_labeled(data.resolve())
    work = work.resolve()
    train = table.labeled[:cases]
    patients = {case.patient for case in train} - {""}
    validation = [case for case in table.labeled[cases:] if case.patient not in patients][-cases:]
    some = drawn_in(cases, table.labels.values[1:], how, seed)
    for name in runs:
        manifest = work / f"{name}.csv"
        write_manifest(manifest, table, train, validation, some | (name == "all"), name != "as_background")
        flags = {"max_epochs": EPOCHS, "val_interval": EPOCHS, "epoch_length": steps // EPOCHS, "seed": seed}
        command = [sys.executable, "-m", "monai_ext", "train", "segmentation", manifest, work / name]
        subprocess.run([*command, *(f"--{key}={value}" for key, value in flags.items())], check=True)
        scores = json.loads((work / name / "eval" / "metrics.json").read_text())
        by_label = ", ".join(f"{label} {scores[f'dice_{label}']:.4f}" for label in table.labels.names[1:])
        print(f"{name}: Dice {scores['dice']:.4f} on {len(validation)} cases ({by_label})", flush=True)


if __name__ == "__main__":
    kinds = ["all", "partly", "as_background"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--how", choices=("one", "half"), required=True)
    parser.add_argument("--cases", type=int, default=40, help="the first so many train, and as many others validate")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", choices=kinds, default=kinds)
    main(**vars(parser.parse_args()))
