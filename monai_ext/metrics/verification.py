"""The LFW protocol for pairs of embeddings, as InsightFace computes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.metrics.base import mean_of_known, pred_and_label
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.metrics.thresholds import ThresholdMetric
from monai_ext.utils import settings

FOLDS = 10
_THRESHOLDS = np.arange(0, 4, 0.01)


def pair_distances(embeddings: Any) -> np.ndarray:
    """The squared distance, from 0 to 4, between rows 2i and 2i + 1 once they have unit length."""
    rows = np.asarray(plain_tensor(embeddings).cpu().double())
    if rows.ndim != 2 or len(rows) % 2:
        raise DataError(f"embeddings must be (2 x pairs, size), got {rows.shape}.")
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return np.square(rows[::2] - rows[1::2]).sum(axis=1)


def _folds(embeddings: Any, same: Any) -> Iterator[list[np.ndarray]]:
    """For each fold, the sorted distances of same and of different pairs: in the other folds, and in it."""
    distances = pair_distances(embeddings)
    flags = np.asarray(same, bool)
    if flags.shape != distances.shape or len(flags) < FOLDS:
        raise DataError(f"{len(distances)} pairs have {flags.size} flags. Give one each, for at least {FOLDS} pairs.")
    distances = np.where(np.isnan(distances), np.where(flags, np.inf, -np.inf), distances)  # wrong at any threshold
    numbers = np.arange(len(flags))
    for fold in np.array_split(numbers, FOLDS):
        inside = np.isin(numbers, fold)
        yield [np.sort(distances[part & kind]) for part in (~inside, inside) for kind in (flags, ~flags)]


def _accuracies(same: np.ndarray, different: np.ndarray) -> np.ndarray:
    """The share of right decisions at each threshold, from the sorted distances."""
    right = same.searchsorted(_THRESHOLDS) + len(different) - different.searchsorted(_THRESHOLDS)
    return right / (len(same) + len(different))


def verification_accuracy(embeddings: Any, same: Any) -> tuple[float, float]:
    """The mean and standard deviation over ten consecutive folds, each judged by the best threshold of the others.

    Args:
        embeddings: (2P, size), of any length; pair i is the rows 2i and 2i + 1.
        same: P flags.
    """
    scores = [_accuracies(*fold[2:])[_accuracies(*fold[:2]).argmax()] for fold in _folds(embeddings, same)]
    return float(np.mean(scores)), float(np.std(scores))


def tar_at_far(embeddings: Any, same: Any, far: float = 1e-3) -> float:
    """The share of same pairs that are accepted, as a mean over the folds of `verification_accuracy`.

    A fold's threshold is the largest that accepts no more than the share `far` of the other folds' different pairs.
    InsightFace interpolates on a grid instead, which gives nearly the same.

    Args:
        embeddings: (2P, size), of any length; pair i is the rows 2i and 2i + 1.
        same: P flags.
        far: the false accept rate, from 0 to 1.
    """
    far = settings.number("far", far, 0, 1)
    rates = []
    for _, different, accepted, _ in _folds(embeddings, same):
        threshold = np.append(different, np.inf)[int(far * len(different) + 1e-9)]
        rates.append(mean_of_known(accepted < threshold) if len(different) else np.nan)
    return float(mean_of_known(rates))


class PairSet(NamedTuple):
    """Pairs to verify.

    Args:
        items: (P, 2), the places of each pair's images in the evaluator's data.
        same: P flags, true where both show one identity.
    """

    items: np.ndarray
    same: np.ndarray


class VerificationScores(ThresholdMetric):
    """`accuracy`, `accuracy_std` and `tar` of each set of pairs, as `accuracy_<set>` and so on, and their means.

    A rate below one in the number of different pairs cannot be measured, so `far_<set>` states the one that was used.
    `rows` has one row for each pair.

    With a `threshold` on the cosine, `tar_at_threshold` and `far_at_threshold` are the shares of the same and of the
    different pairs that exceed it. It is chosen on the pairs of all sets together.

    Args:
        sets: the pairs, by their set's name.
        far: the false accept rate for `tar`.
        output_transform: picks the embeddings (batch, size), as the first of two things, from the engine's output.
    """

    headline = "accuracy"

    def __init__(
        self, sets: Mapping[str, PairSet], far: float = 1e-3, output_transform: Callable[[Any], Any] = pred_and_label
    ) -> None:
        self.sets = dict(sets)
        self.far = settings.number("far", far, 0, 1)
        super().__init__(output_transform)

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        return torch.stack([plain_tensor(row) for row in pred]).float().cpu()

    def summarize(self, names: list[str], records: np.ndarray) -> dict[str, Any]:
        table = {}
        for name, (items, same) in self.sets.items():
            far = max(self.far, 1 / max(1, int((~same).sum())))
            embeddings = records[items.ravel()]
            table[name] = [*verification_accuracy(embeddings, same), tar_at_far(embeddings, same, far), far]
        kinds = ["accuracy", "accuracy_std", "tar", "far"]
        cosines = {name: 1 - pair_distances(records[items.ravel()]) / 2 for name, (items, _) in self.sets.items()}
        self._choose(np.concatenate([*cosines.values()]), np.concatenate([same for _, same in self.sets.values()]))
        if self.threshold is not None:
            kinds += ["tar_at_threshold", "far_at_threshold"]
            for name, (_, same) in self.sets.items():
                accepted = np.where(np.isnan(cosines[name]), ~same, cosines[name] > self.threshold.value)
                table[name] += [float(mean_of_known(accepted[side])) for side in (same, ~same)]
        means = dict(zip(kinds, mean_of_known(list(table.values())).tolist(), strict=True))
        if self.threshold is not None:
            means["threshold"] = self.threshold.value
        return means | {f"{k}_{name}": v for name, row in table.items() for k, v in zip(kinds, row, strict=True)}

    def rows(self) -> list[dict[str, Any]]:
        names, records = self._pooled
        return [
            {"case": f"{name}/{number}", "first": names[a], "second": names[b], "same": int(flag), "distance": distance}
            for name, (items, same) in self.sets.items()
            for number, ((a, b), flag, distance) in enumerate(
                zip(items, same, pair_distances(records[items.ravel()]).tolist(), strict=True)
            )
        ]
