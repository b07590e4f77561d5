"""Intervals and tests for per-case scores, in which the cases of one patient count as one observation.

SciPy has no studentized bootstrap, and its other intervals cover less than they say (docs/benchmarks.md).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from monai_ext.errors import SettingError

RESAMPLES = 5000
_MOST_GROUPS = 200
_HUGE = 1e100  # stands for infinity where opposite signs must cancel
# A resample whose values are all alike, as happens with counts, has an infinite t. This multiple of Student's t is
# Chebyshev's bound for many cases.
_WIDEST = 2.28
_MOST_ENUMERATED = 13  # up to here SciPy tries all signs too, but takes most of a second if there are ties


class Summary(NamedTuple):
    """The `count`, `mean`, `std` (over n - 1) and `median` of some values; `low` to `high` is the mean's interval."""

    count: int  # type: ignore[assignment]
    mean: float
    std: float
    median: float
    low: float
    high: float


def count_patients(patients: Sequence[str]) -> int | None:
    """How many patients some cases have, where "" is one of its own; None if no patient is known."""
    return len(set(patients) - {""}) + patients.count("") if any(patients) else None


def _known(values: Any, patients: Sequence[Any] | None) -> tuple[np.ndarray, np.ndarray]:
    """The values but NaN, and for each the number of its patient. A case without a patient is one of its own."""
    values = np.asarray(values, np.float64).ravel()
    is_known = ~np.isnan(values)
    if patients is None:
        return values[is_known], np.arange(is_known.sum())
    if len(patients) != len(values):
        raise SettingError(f"patients needs one entry for each of the {len(values)} values, got {len(patients)}.")
    numbers: dict[Any, int] = {}
    keys = ((at,) if patients[at] in (None, "") else patients[at] for at in np.flatnonzero(is_known).tolist())
    return values[is_known], np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


@functools.lru_cache(maxsize=8)
def _draws(size: int, seed: int) -> np.ndarray:
    """(size, RESAMPLES): how often each resample holds each member."""
    picks = np.random.default_rng(seed).integers(size, size=(RESAMPLES, size))
    cells = picks * RESAMPLES + np.arange(RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=picks.size).reshape(size, RESAMPLES).astype(np.float64)


def _resampled_t(residuals: np.ndarray, sizes: np.ndarray, seed: int) -> np.ndarray:
    """The t statistic of each resample of patients, given the sum of each one's centered values and their number."""
    order = np.lexsort((sizes, residuals))  # so that the order of the cases does not matter
    residuals = residuals[order]
    sizes = sizes[order]
    if len(sizes) > _MOST_GROUPS:  # random groups of them have the same t distribution, at a fixed cost
        groups = np.random.default_rng(seed).permutation(len(sizes)) % _MOST_GROUPS
        residuals = np.bincount(groups, residuals)
        sizes = np.bincount(groups, sizes)
    terms = np.stack([residuals, sizes, residuals**2, residuals * sizes, sizes**2])
    total, cases, squares, products, size_squares = terms @ _draws(len(sizes), seed)
    shift = total / cases
    spread = squares - 2 * shift * products + shift**2 * size_squares
    return total / np.sqrt(np.maximum(spread, 1e-24 * terms[2].sum()))


def _interval(values: np.ndarray, patients: np.ndarray, seed: int) -> tuple[float, float]:
    mean = float(values.mean())
    sizes = np.bincount(patients).astype(np.float64)
    if len(sizes) < 2 or not math.isfinite(mean):
        return math.nan, math.nan
    residuals = np.bincount(patients, values - mean)
    if not (error := math.sqrt((residuals**2).sum()) / len(values)):
        return mean, mean
    limit = _WIDEST * special.stdtrit(len(sizes) - 1, 0.975)
    ends = mean - error * np.quantile(_resampled_t(residuals, sizes, seed), [0.975, 0.025]).clip(-limit, limit)
    low, high = ends.clip(values.min(), values.max()).tolist()
    return low, high


def summarize_values(values: Any, patients: Sequence[Any] | None = None, seed: int = 0) -> Summary:
    """The mean of per-case scores, with their spread and a studentized bootstrap 95% interval.

    The interval stays within the values' range, and is NaN for fewer than two patients.

    Args:
        values: one for each case. NaN and None are left out. An infinite one makes the mean infinite, with no interval.
        patients: one for each case. A patient's cases are resampled together; None or "" is a patient of its own.
        seed: of the resampling.
    """
    known, numbers = _known(values, patients)
    if not len(known):
        return Summary(0, *[math.nan] * 5)
    with np.errstate(invalid="ignore"):  # of infinite values
        std = float(known.std(ddof=1)) if len(known) > 1 else math.nan
        return Summary(len(known), float(known.mean()), std, float(np.median(known)), *_interval(known, numbers, seed))


def paired_p_value(differences: Any, patients: Sequence[Any] | None = None) -> float:
    """The two-sided p-value of Wilcoxon's signed-rank test, on each patient's mean difference; NaN without any.

    Args:
        differences: one for each case, between two methods' scores. NaN and None are left out, and infinities
            rank highest.
        patients: as for `summarize_values`.
    """
    known, numbers = _known(differences, patients)
    if not len(known):
        return math.nan
    means = np.bincount(numbers, known.clip(-_HUGE, _HUGE)) / np.bincount(numbers)
    means = np.array([round(mean, 10) for mean in means.tolist()])  # so that 0.9 - 0.8 ties with 0.8 - 0.7
    if len(means) > _MOST_ENUMERATED:
        return float(stats.wilcoxon(means).pvalue) if means.any() else 1.0
    ranks = stats.rankdata(np.abs(means[means != 0])) * np.sign(means[means != 0])
    signs = 1 - 2 * (np.arange(2 ** len(ranks))[:, None] >> np.arange(len(ranks)) & 1)
    return float(np.mean(np.abs(signs @ ranks) >= abs(ranks.sum())))


def holm_adjusted(p_values: Any) -> np.ndarray:
    """Holm's correction, after which the chance of any false finding among all tests is at most the chosen level.

    Args:
        p_values: of one family of tests. NaN stands for a test that was not made.

    Example:
        >>> holm_adjusted([0.01, 0.04, 0.03]).tolist()
        [0.03, 0.06, 0.06]
    """
    adjusted = np.array(p_values, np.float64)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
