"""Overlays of the worst and best images, and the ROC curve."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.handlers.examples import ExampleSaver
from monai_ext.io.geometry import resize_labels
from monai_ext.metrics.detection import roc_curve
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.metrics.thresholds import ThresholdMetric
from monai_ext.reports.charts import plot
from monai_ext.reports.colors import ERROR_COLORS, ERRORS, label_color
from monai_ext.reports.figures import fitted
from monai_ext.reports.views import finished, tinted

_SIDE = 384
_UNDECIDED = "Shown before the threshold, which clears the mask of an image whose score is not above it."
_GREEN = label_color(1)  # which stands out on tissue and on metal
_MASK_COLORS = np.array([(0, 0, 0), _GREEN], np.uint8)


class MaskExamples(ExampleSaver):
    """Positives rank by their F1 and their score. A negative shows only if it is a false alarm."""

    def judge(self, scores: dict[str, float]) -> tuple[float, str]:
        score = scores["score"]
        f1 = scores["f1"]
        if not scores["label"]:
            is_alarm = scores.get("decision", score > 0.5)
            return (1 - score if is_alarm else math.nan), f"a negative with the score {score:.3f}"
        return (
            (score, f"score {score:.3f}") if math.isnan(f1) else ((score + f1) / 2, f"score {score:.3f}, F1 {f1:.3f}")
        )

    def draw(self, item: dict[str, Any]) -> dict[str, Any]:
        rows, columns = fitted(item["size"].tolist(), _SIDE)
        levels = np.rint(np.nan_to_num(item["image"].cpu().numpy() / 2 + 0.5).clip(0, 1) * 255).astype(np.uint8)
        image = Image.fromarray(levels.transpose(1, 2, 0) if len(levels) == 3 else levels[0]).convert("RGB")
        image = image.resize((columns, rows), Image.Resampling.BILINEAR)
        masks = (plain_tensor(mask).cpu().numpy() for mask in (item["label"][:1] > 0, item["pred"][:1] > 0.5))
        truth, pred = (resize_labels(mask, (rows, columns))[0] for mask in masks)
        drawn = {
            "truth": tinted(image, 1 * truth, _MASK_COLORS, 0.2),
            "prediction": tinted(image, 1 * pred, _MASK_COLORS, 0.2),
            "errors": tinted(
                image.convert("L").convert("RGB"), (truth & ~pred) + 2 * (pred & ~truth), ERROR_COLORS, 0.8
            ),
        }
        is_choosing = isinstance(self.metric, ThresholdMetric) and self.metric.rate is not None
        legend = {"mask": _GREEN, **{f"error: {kind}": ERRORS[kind] for kind in ("missed", "false")}}
        images = {caption: finished(shown) for caption, shown in drawn.items()}
        return {"images": images, "legend": legend, "remark": _UNDECIDED if is_choosing else ""}

    def plots(self) -> dict[str, str]:
        rows = self.metric.rows()
        curve = roc_curve([row["score"] for row in rows], [row["label"] for row in rows])
        return {"ROC of the image score": plot({"ROC": curve}, "False positive rate", "True positive rate")}
