import math

import numpy as np
import pytest
from scipy import stats

from monai_ext.metrics import holm_adjusted, paired_p_value, summarize_values


def dice_like(rng, size):
    """Skewed, with one case in seven missed. The mean is 9 / 14."""
    return rng.beta(6, 2, size) * (rng.random(size) > 1 / 7)


@pytest.mark.parametrize("size", [30, 700])
def test_the_interval_is_scipys_bootstrap_of_the_t_statistic(size):
    values = dice_like(np.random.default_rng(size), size)
    summary, mean, error = summarize_values([*values, math.nan, None]), values.mean(), stats.sem(values)
    assert summary[:4] == pytest.approx((size, mean, values.std(ddof=1), np.median(values)))

    def studentized(sample, axis):
        return (sample.mean(axis) - mean) / stats.sem(sample, axis)

    low, high = stats.bootstrap([values], studentized, method="percentile", rng=0).confidence_interval
    assert summary[4:] == pytest.approx((mean - high * error, mean - low * error), abs=0.15 * error)
    assert summary[4:] == pytest.approx(summarize_values(values[::-1])[4:])


@pytest.mark.parametrize(("patients", "each"), [(20, 1), (20, 4), (300, 1)])
def test_the_interval_covers_the_true_mean(patients, each):
    rng, names = np.random.default_rng(0), np.repeat(np.arange(patients), each)
    samples = (dice_like(rng, patients)[names] * rng.uniform(0.9, 1.1, len(names)) for _ in range(600))
    covered = [summary.low <= 9 / 14 <= summary.high for summary in (summarize_values(x, names) for x in samples)]
    assert 0.925 < np.mean(covered) < 0.98


@pytest.mark.parametrize("wrong", [1, 2, 3, 8])
def test_a_share_gets_about_its_exact_interval(wrong):
    exact = stats.binomtest(30 - wrong, 30).proportion_ci()
    assert summarize_values(np.arange(30) >= wrong)[4:] == pytest.approx(exact, abs=0.1)


def test_copies_of_a_patient_add_no_certainty():
    values = dice_like(np.random.default_rng(0), 12)
    patients = [f"p{number}" for number in range(12)] * 3
    assert summarize_values(np.tile(values, 3), patients)[4:] == pytest.approx(summarize_values(values)[4:])
    assert summarize_values(values, [""] * 6 + [None] * 6) == summarize_values(values)
    assert paired_p_value(np.tile(values - 0.6, 3), patients) == pytest.approx(stats.wilcoxon(values - 0.6).pvalue)


@pytest.mark.parametrize("size", [2, 7, 9, 14, 60])
def test_p_values_are_scipys_with_ties_and_zeros(size):
    differences = np.random.default_rng(size).integers(-2, 5, size)
    assert paired_p_value(differences) == pytest.approx(stats.wilcoxon(differences).pvalue)


def test_too_few_values_give_no_interval():
    assert summarize_values([math.nan]).count == 0 and math.isnan(summarize_values([0.5]).low)
    assert math.isnan(summarize_values([0.2, 0.4], ["a", "a"]).low)
    assert summarize_values([0.5] * 4)[4:] == (0.5, 0.5) and summarize_values([0, 1])[4:] == (0, 1)
    assert paired_p_value([0, 0]) == 1 and math.isnan(paired_p_value([math.nan]))


def test_holm_rejects_what_the_step_down_procedure_rejects():
    p_values = np.random.default_rng(0).random(9) ** 4
    adjusted = holm_adjusted([*p_values, math.nan])
    for level in (0.001, 0.01, 0.05, 0.3):
        passes = np.sort(p_values) <= level / np.arange(9, 0, -1)
        assert set(p_values[adjusted[:9] <= level]) == set(np.sort(p_values)[: passes.cumprod().sum()])
    assert math.isnan(adjusted[9])


def test_equal_differences_of_rounded_scores_are_ties():
    a, b = np.random.default_rng(0).integers(80, 90, (2, 25))
    differences = b / 100 - a / 100
    assert paired_p_value(differences) == stats.wilcoxon(b - a).pvalue != stats.wilcoxon(differences).pvalue
