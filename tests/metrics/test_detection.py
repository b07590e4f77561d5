import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.metrics import DetectionScores, roc_auc
from monai_ext.metrics.detection import roc_curve


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=30))
def test_auc_matches_its_definition_and_its_curve(rows):
    scores, labels = np.array([*rows, (2, True), (3, False)], float).T
    wins = (1 + np.sign(scores[labels == 1, None] - scores[labels == 0]).mean()) / 2
    assert roc_auc(scores, labels) == pytest.approx(wins) == np.trapezoid(*roc_curve(scores, labels)[::-1])


@pytest.mark.parametrize(("scores", "labels"), [([], []), ([0, 1], [1, 2]), ([0, 1], [0, 0]), ([0, math.nan], [0, 1])])
def test_an_auc_that_is_not_defined_is_nan(scores, labels):
    assert math.isnan(roc_auc(scores, labels))


def case(score, marked, true):
    return torch.tensor([[marked], [[score] * len(marked)]]), torch.tensor([[true]])


def test_pixels_are_pooled_over_images_with_a_mask():
    cases = [
        case(0.9, [1, 1, 0, 0], [1, 0, 1, 0]),
        case(0.4, [1, 1], [1, 1]),
        case(0.6, [1, 0, 0], [0, 0, 0]),
        case(0.1, [0], [0]),
    ]
    metric = DetectionScores()
    metric.update(list(zip(*cases, strict=True)))
    auc, f1, iou = 3 / 4, 6 / 8, (3 / 5 + 1 / 3) / 2
    alarms = {"false_positive_rate": 0.5, "false_positive_masks": 0.5, "false_positive_pixels": 0.25}
    assert metric.compute() == pytest.approx(
        {"auc": auc, "f1": f1, "iou": iou, "overall": (auc + f1 + iou) / 3, **alarms, "missed": 0}
    )
    assert metric.rows()[1]["f1"] == 1 and math.isnan(metric.rows()[2]["f1"])
