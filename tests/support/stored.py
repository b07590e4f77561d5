"""Comparing a run with one that an earlier release stored."""

import csv
import json

import nibabel
import numpy as np
import pytest
from PIL import Image


def losses(output):
    return [float(row["loss"]) for row in csv.DictReader((output / "logs" / "train.csv").open())]


def assert_same_prediction(path, expected):
    if path.suffix == ".csv":
        for ours, theirs in zip(csv.DictReader(path.open()), csv.DictReader(expected.open()), strict=True):
            for column, text in theirs.items():
                assert ours[column] == text or float(ours[column]) == pytest.approx(float(text), abs=2e-3)
    elif path.suffix == ".json":
        assert json.loads(path.read_text()) == json.loads(expected.read_text())
    elif path.suffix == ".npy":
        np.testing.assert_allclose(np.load(path), np.load(expected), atol=1e-4)
    else:
        read = Image.open if path.suffix == ".png" else lambda file: nibabel.load(file).dataobj
        ours, theirs = np.asarray(read(path)), np.asarray(read(expected))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours != theirs).mean() < 0.005  # another processor may round a tie the other way
