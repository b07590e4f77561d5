"""Choosing a threshold for a false-positive rate, and the base of the metrics that decide by one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from monai_ext.metrics.base import CaseMetric
from monai_ext.utils import settings


class Threshold(NamedTuple):
    """A score above `value` is a positive.

    Args:
        value: on the scale of the scores.
        rate: the false-positive rate that it was chosen for; None if it was given.
        negatives: how many it was chosen on.
    """

    value: float
    rate: float | None = None
    negatives: int = 0

    def shortfall(self) -> str:
        """What to say if there were too few negatives for the rate; otherwise empty."""
        if self.rate is None or _rank(self.rate, self.negatives):
            return ""
        return (
            f"A false-positive rate of {self.rate:g} takes {math.ceil(1 / self.rate - 1 - 1e-9):,} negatives to choose "
            f"a threshold on, and there were {self.negatives:,}. The threshold passes none of them, but of new ones "
            f"expect up to 1 in {self.negatives + 1:,}."
        )

    def origin(self) -> str:
        """Where it comes from, as part of a sentence."""
        if self.rate is None:
            return "as given"
        return f"chosen on {self.negatives:,} negatives for a false-positive rate of {self.rate:g}"


def _rank(rate: float, negatives: int) -> int:
    """A new negative exceeds the k-th highest of n with a chance of k / (n + 1). This is the largest k that will do."""
    return min(negatives, int(rate * (negatives + 1) + 1e-9))


def choose_threshold(scores: Any, labels: Any, rate: float) -> Threshold | None:
    """A threshold that a new negative, drawn as these were, exceeds with a chance of at most `rate`.

    It lies halfway between the deciding negative and the next higher score, so rounding moves no case across it.
    With fewer than 1 / `rate` - 1 negatives, that is the highest one. Without any, or if a score is NaN, there is none.

    Args:
        scores: (cases,); higher means more likely positive.
        labels: (cases,); above 0 is positive.
        rate: above 0, and at most 1.

    Example:
        >>> choose_threshold([1, 2, 3, 4, 9], [0, 0, 0, 0, 1], 0.4)
        Threshold(value=3.5, rate=0.4, negatives=4)
    """
    rate = settings.number("The false-positive rate", settings.positive("The false-positive rate", rate), 0, 1)
    scores = np.asarray(scores, np.float64)
    negatives = np.sort(scores[np.asarray(labels) <= 0])
    if not len(negatives) or not np.isfinite(scores).all():
        return None
    refused = negatives[-max(1, _rank(rate, len(negatives)))]
    higher = scores[scores > refused]
    return Threshold(float((refused + higher.min()) / 2 if len(higher) else refused), rate, len(negatives))


class ThresholdMetric(CaseMetric):
    """A metric that also scores decisions, once it has a threshold or a rate to choose one for.

    Attributes:
        threshold: the one in force; None if there is none, or it is yet to be chosen.
        rate: if set, each evaluation chooses the threshold on its own cases, for this false-positive rate.
    """

    threshold: Threshold | None = None
    rate: float | None = None

    def use_threshold(self, threshold: Threshold | None) -> None:
        self.threshold = threshold
        self.rate = None

    def reset(self) -> None:
        super().reset()
        if self.rate is not None:
            self.threshold = None

    def _choose(self, scores: np.ndarray, labels: np.ndarray) -> None:
        if self.rate is not None:
            self.threshold = choose_threshold(scores, labels, self.rate)
