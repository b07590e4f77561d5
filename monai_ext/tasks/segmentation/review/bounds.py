"""From some usual values to the bounds that a further usual one seldom passes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

FEWEST_CASES = 3
_MOST_DEVIATIONS = 5.0  # with very few cases, Student's t would give bounds that nothing passes
_DOUBT_OFFSET = 0.02  # so that scores next to 1 do not get a bound next to 1
_LEAST_DOUBT_FACTOR = 1.3
_VOLUME_FACTOR = 1.4
_CASES_FOR_TWICE_THE_FACTOR = 5


def usual_range(values: Sequence[float] | np.ndarray, rate: float, least_margin: float) -> list[float] | None:
    """A prediction interval of normal `values`, each end of which a further one passes at this `rate`.

    It holds all the values, and reaches at least `least_margin` from their mean. None if too few are finite.
    """
    known = np.sort(np.compress(np.isfinite(values), values))
    if len(known) < FEWEST_CASES:
        return None
    deviations = special.stdtrit(len(known) - 1, 1 - rate) * math.sqrt(1 + 1 / len(known))
    margin = max(least_margin, min(deviations, _MOST_DEVIATIONS) * known.std(ddof=1))
    return [float(min(known[0], known.mean() - margin)), float(max(known[-1], known.mean() + margin))]


def usual_factors(values: Sequence[float] | np.ndarray, rate: float, least_factor: float) -> list[float] | None:
    """`usual_range` of positive values that vary by factors."""
    with np.errstate(divide="ignore"):
        ends = usual_range(np.log(values), rate, math.log(least_factor))
    return None if ends is None else np.exp(ends).tolist()


def least_score(scores: Sequence[float], rate: float, most_factor: float = math.inf) -> float | None:
    """The lower bound of scores that end at 1. Their distance from 1 may grow by the `most_factor` at most."""
    doubts = 1 + _DOUBT_OFFSET - np.array(scores)
    ends = usual_factors(doubts, rate, _LEAST_DOUBT_FACTOR)
    if ends is None:
        return None
    most = min(ends[1] + 1e-9, most_factor * float(np.nanmedian(doubts)))
    return max(0.0, 1 + _DOUBT_OFFSET - most)


def usual_volumes(volumes: Sequence[float], cases: int) -> list[float]:
    """Their range, widened by a factor that falls with the number of `cases`. They are too skewed for an interval."""
    factor = _VOLUME_FACTOR * (1 + _CASES_FOR_TWICE_THE_FACTOR / cases)
    return [min(volumes) / factor, max(volumes) * factor]
