import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.errors import SettingError
from monai_ext.metrics import DetectionScores, Threshold, choose_threshold


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=60), st.floats(0.01, 1))
def test_no_more_negatives_pass_than_the_rate_allows(rows, rate):
    scores, labels = np.array([*rows, (3, False)], float).T
    threshold, negatives = choose_threshold(scores, labels, rate), scores[labels == 0]
    assert (negatives > threshold.value).mean() <= rate and threshold.negatives == len(negatives)
    assert threshold.value not in scores or threshold.value == scores.max()


@pytest.mark.parametrize(("count", "expected"), [(19, 0.05), (39, 0.05), (50, 2 / 51), (9, 0.1)])
def test_the_rate_holds_for_new_negatives(count, expected):
    """Of uniform scores, the share above a threshold is known. A positive just above each holds it in place."""
    rng, labels = np.random.default_rng(0), [0] * count + [1] * count
    draws = [np.concatenate([drawn, np.nextafter(drawn, 2)]) for drawn in rng.random((2000, count))]
    thresholds = [choose_threshold(scores, labels, 0.05) for scores in draws]
    assert np.mean([1 - one.value for one in thresholds]) == pytest.approx(expected, rel=0.06)
    assert ("takes 19 negatives" in thresholds[0].shortfall()) == (count < 19)


def test_what_gives_no_threshold():
    assert choose_threshold([1, 2], [1, 1], 0.1) is choose_threshold([1, math.nan], [0, 1], 0.1) is None
    for rate in (0, 5, "5%", True):
        with pytest.raises(SettingError, match="false-positive rate"):
            choose_threshold([1], [0], rate)


def test_an_image_below_the_threshold_scores_as_its_cleared_mask():
    rng = np.random.default_rng(0)
    marks, truths = (torch.tensor(rng.random((30, 1, 4, 4)) > 0.6).double() for _ in range(2))
    truths[::2], scores = 0, torch.tensor(rng.random((30, 1, 1, 1))).expand(-1, 1, 4, 4)
    deciding, plain = DetectionScores(), DetectionScores()
    deciding.use_threshold(Threshold(0.5))
    deciding.update((torch.cat([marks, scores], 1), truths))
    plain.update((torch.cat([marks * (scores > 0.5), scores], 1), truths))
    found = float((scores[1::2] > 0.5).double().mean())
    assert deciding.compute() == pytest.approx({**plain.compute(), "threshold": 0.5, "true_positive_rate": found})
