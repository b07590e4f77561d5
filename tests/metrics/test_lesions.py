import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from monai_ext.metrics import lesion_counts

MASKS = arrays(bool, (3, 7, 8), elements=st.booleans(), fill=st.just(False))


@pytest.mark.parametrize(
    ("pred", "truth", "counts"),
    [
        ("#####", "##.##", (1, 0, 1)),
        ("##.##", "#####", (1, 1, 0)),
        ("#...........", "############", (0, 1, 1)),
        ("....#", "#....", (0, 1, 1)),
        (".....", ".....", (0, 0, 0)),
        ("..######.#", "###.######", (2, 0, 0)),  # taking the best overlap first would find one
    ],
)
def test_lesions_are_matched_one_to_one(pred, truth, counts):
    assert lesion_counts(*([sign == "#" for sign in text] for text in (pred, truth))) == counts


@given(MASKS, MASKS, st.sampled_from([0.01, 0.1, 0.5]))
def test_counts_equal_an_assignment_over_all_pairs(pred, truth, least):
    (ours, found), (theirs, true) = (ndimage.label(x, np.ones((3, 3, 3))) for x in (pred | truth[:, ::-1], truth))
    fits = np.zeros((found, true))
    for a, b in np.ndindex(found, true):
        fits[a, b] = ((ours == a + 1) & (theirs == b + 1)).sum() / ((ours == a + 1) | (theirs == b + 1)).sum() >= least
    matched = fits[linear_sum_assignment(fits, maximize=True)].sum()
    assert lesion_counts(ours > 0, truth, least) == (matched, found - matched, true - matched)
