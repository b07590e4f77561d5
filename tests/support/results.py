"""Calling `monai-ext` in process, and reading what it writes."""

import csv
import json

import numpy as np

from monai_ext.cli import main
from monai_ext.utils.files import write_csv


def command(*words):
    return main(list(map(str, words)))


def record(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(path.read_text(), parse_constant=refuse)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_label_scores(folder, labels, shift=0.0, cases=12):
    """A `cases.csv` with each label's Dice and volumes. The `shift` is added to every Dice."""
    rng = np.random.default_rng(0)
    dice = rng.beta(20, 6, (cases, len(labels))) + shift * rng.uniform(0.5, 1.5, (cases, len(labels)))
    true = rng.uniform(10, 20, dice.shape) * 10.0 ** (np.arange(len(labels)) % 3)
    scores = {"dice": dice, "volume": true * rng.normal(1.05, 0.05, dice.shape), "true_volume": true}
    rows = [{"case": f"c{case}", "dice": dice[case].mean()} for case in range(cases)]
    for score, values in scores.items():
        for row, own in zip(rows, values, strict=True):
            row |= {f"{score}_{label}": value for label, value in zip(labels, own, strict=True)}
    write_csv(folder / "cases.csv", rows)
    return folder
