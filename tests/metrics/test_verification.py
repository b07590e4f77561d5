import numpy as np
import pytest

from monai_ext.errors import DataError
from monai_ext.metrics import tar_at_far, verification_accuracy
from tests.support.formats import FIXTURES, expected


def test_accuracy_matches_insightface():
    embeddings, same = (np.load(FIXTURES / "reference_numbers" / f"{name}.npy") for name in ("embeddings", "issame"))
    facts = expected("reference_numbers")["verification"]
    lengths = np.arange(1, len(embeddings) + 1)[:, None]
    for rows in (embeddings, embeddings * lengths):
        assert verification_accuracy(rows, same) == pytest.approx((facts["accuracy_mean"], facts["accuracy_std"]))
    with pytest.raises(DataError, match="flags"):
        verification_accuracy(embeddings, same[1:])


def test_tar_in_closed_form():
    """Same pairs lie evenly at angles from 0 to 1, and different ones from 0.5 to 1.5."""
    same = np.arange(20000) % 2 == 0
    angles = np.random.RandomState(0).uniform(size=len(same)) + 0.5 * ~same
    turned = np.stack([np.zeros_like(angles), angles], axis=1).ravel()
    embeddings = np.stack([np.cos(turned), np.sin(turned)], axis=1)
    assert [tar_at_far(embeddings, same, far) for far in (0, 0.2, 1)] == pytest.approx([0.5, 0.7, 1], abs=0.015)
