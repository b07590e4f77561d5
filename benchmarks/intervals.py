"""How often 95% intervals hold the true mean of Dice-like scores: ours beside SciPy's bootstraps and Student's t."""

import warnings

import numpy as np
from scipy import stats

from monai_ext.metrics import summarize_values

TRIALS, SIZES = 2000, (10, 20, 50, 500)
SHAPES = {  # the share of failed cases, and the Beta distribution of the others
    "large organ": (0.0, 40, 3),
    "small organ": (0.0, 6, 2),
    "tumor, 15% missed": (0.15, 6, 2),
    "large organ, 5% failed": (0.05, 40, 3),
}


def draw(rng, shape, size):
    failed, a, b = shape
    return np.where(rng.random(size) < failed, rng.beta(1, 3, size), rng.beta(a, b, size))


def intervals(values, rng):
    percentile = stats.bootstrap([values], np.mean, n_resamples=2000, method="percentile", rng=rng)
    bca = stats.bootstrap([values], np.mean, n_resamples=0, bootstrap_result=percentile, method="BCa")
    return {
        "ours": summarize_values(values)[-2:],
        "percentile": percentile.confidence_interval,
        "BCa": bca.confidence_interval,
        "Student's t": stats.ttest_1samp(values, 0).confidence_interval(),
    }


def main():
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        mean = shape[0] / 4 + (1 - shape[0]) * shape[1] / (shape[1] + shape[2])
        for size in SIZES:
            found = [intervals(draw(rng, shape, size), rng) for _ in range(TRIALS)]
            shares = {kind: np.mean([one[kind][0] <= mean <= one[kind][1] for one in found]) for kind in found[0]}
            print(
                f"{name:<24}{size:>4} cases:", *(f"{kind} {share:.1%} " for kind, share in shares.items()), flush=True
            )
    patients, covered = np.repeat(np.arange(15), 4), []
    for _ in range(TRIALS):
        centers = rng.beta(6, 2, 15)[patients]
        values = rng.beta(200 * centers, 200 * (1 - centers))
        covered.append(
            [s.low <= 0.75 <= s.high for s in (summarize_values(values, patients), summarize_values(values))]
        )
    print("15 patients of 4 cases: by patient {:.1%}, by case {:.1%}".format(*np.mean(covered, axis=0)))


if __name__ == "__main__":
    main()
