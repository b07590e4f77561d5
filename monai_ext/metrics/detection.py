"""Scores for finding something in an image: whether it is there, and where."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_roc_auc

from monai_ext.errors import DataError
from monai_ext.metrics.base import column, mean_of_known
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.metrics.thresholds import ThresholdMetric


def roc_auc(scores: Any, labels: Any) -> float:
    """The chance that a positive scores above a negative, with ties as half; NaN without both kinds, or if a score is.

    Args:
        scores: (cases,), on any scale; higher means more likely positive.
        labels: (cases,); above 0 is positive.
    """
    scores = np.array(scores, np.float64)
    positive = np.asarray(labels) > 0
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return math.nan
    return float(np.asarray(compute_roc_auc(torch.tensor(scores), torch.tensor(positive, dtype=torch.int64))))


def roc_curve(scores: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The false and true positive rates at every threshold."""
    scores = np.asarray(scores)
    positive = np.asarray(labels) > 0
    thresholds = np.append(np.inf, np.unique(scores)[::-1])
    false, true = (
        1 - np.sort(side).searchsorted(thresholds) / max(1, len(side)) for side in (scores[~positive], scores[positive])
    )
    return false, true


def _ratio(numerator: Any, denominator: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.divide(numerator, denominator)


def _overlap(hit: Any, extra: Any, missed: Any, clear: Any) -> dict[str, Any]:
    ious = [_ratio(right, right + extra + missed) for right in (hit, clear)]
    return {"f1": _ratio(2 * hit, 2 * hit + extra + missed), "iou": mean_of_known(ious)}


class DetectionScores(ThresholdMetric):
    """Loupe's scores, and the false alarms that they leave out.

    `auc` is that of the image scores. `f1` and `iou` pool the pixels of all images whose true mask is not empty;
    `iou` is the mean of the background's and the foreground's. `overall` is the mean of those three that exist.
    `missed` counts the images with a true mask and no marked pixel. A score that is NaN counts as a wrong decision,
    and makes `auc` and `overall` NaN.
    Of the negatives, `false_positive_rate` is the share that score above one half, `false_positive_masks` the share
    with any marked pixel, and `false_positive_pixels` the share of their pixels that are marked.

    With a `threshold`, that takes the place of one half, and an image that does not pass it counts as unmarked. The
    result then also has it, and the `true_positive_rate`.

    Args:
        output_transform: picks `pred` and the true masks from the engine's output. A `pred` is (2, rows, columns): the
            chances of each pixel and, at every pixel, of the image. Or it is the mask alone, and the output
            has a `score`. A batch's `positive` may state the true labels.
    """

    headline = "overall"

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        rows = []
        stated = column(batch, "positive")
        scores = column(self._output, "score")
        for number, (ours, theirs) in enumerate(zip(pred, label, strict=True)):
            ours = plain_tensor(ours).cpu()
            truth = plain_tensor(theirs)[0].cpu() > 0
            if ours.shape != (2 if scores is None else 1, *truth.shape):
                raise DataError(
                    f"pred must be (2, ...) of the mask's size {tuple(truth.shape)}, got {tuple(ours.shape)}."
                )
            marked = ours[0] > 0.5
            hit, found, true = (int(x.count_nonzero()) for x in (marked & truth, marked, truth))
            positive = true > 0 if stated is None else bool(stated[number])
            score = float(ours[1].max() if scores is None else scores[number])
            rows.append([positive, score, hit, found - hit, true - hit, truth.numel() - found - true + hit])
        return torch.tensor(rows, dtype=torch.float64)

    def _decided(self, records: np.ndarray) -> np.ndarray:
        """The records as they are once the masks of the images that do not pass are cleared."""
        if self.threshold is None:
            return records
        label, score, hit, extra, missed, clear = records.T
        cleared = np.stack([label, score, 0 * hit, 0 * extra, missed + hit, clear + extra], 1)
        return np.where(score[:, None] > self.threshold.value, records, cleared)

    def case_scores(self, records: np.ndarray) -> dict[str, np.ndarray]:
        label, score, hit, extra, missed, clear = self._decided(records).T
        overlap = {k: np.where(hit + missed > 0, v, np.nan) for k, v in _overlap(hit, extra, missed, clear).items()}
        decision = {} if self.threshold is None else {"decision": score > self.threshold.value}
        pixels = {"true_pixels": hit + missed, "marked_pixels": hit + extra}
        is_missed = (hit + missed > 0) & (hit + extra == 0)
        return {"label": label, "score": score, **decision, **overlap, **pixels, "missed": is_missed}

    def summarize(self, names: list[str], records: np.ndarray) -> dict[str, Any]:
        label, score = records.T[:2]
        self._choose(score, label)
        limit = 0.5 if self.threshold is None else self.threshold.value
        pixels = self._decided(records)[:, 2:]
        hit, extra, missed, _ = pixels.T
        has_mask = hit + missed > 0
        is_negative = label == 0
        scores = {"auc": roc_auc(score, label), **_overlap(*pixels[has_mask].sum(axis=0))}
        scores |= {
            "overall": math.nan if np.isnan(score).any() else mean_of_known(list(scores.values())),
            "false_positive_rate": mean_of_known(~(score[is_negative] <= limit)),
            "false_positive_masks": mean_of_known(extra[is_negative] > 0),
            "false_positive_pixels": _ratio(extra[is_negative].sum(), pixels[is_negative].sum()),
        }
        if self.threshold is not None:
            scores |= {"true_positive_rate": mean_of_known(score[~is_negative] > limit), "threshold": limit}
        return {name: float(value) for name, value in scores.items()} | {
            "missed": int(sum(has_mask & (hit + extra == 0)))
        }
