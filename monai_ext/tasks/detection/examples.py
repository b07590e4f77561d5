"""Overlays of the worst and best images, and the ROC curve."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from monai_ext.handlers.examples import ExampleSaver
from monai_ext.metrics.detection import roc_curve
from monai_ext.reports.charts import plot
from monai_ext.reports.figures import fitted, render

_GREEN = 2  # the number of a color that stands out on tissue and on metal


class MaskExamples(ExampleSaver):
    """Positives rank by their F1 and their score. A negative shows only if it is a false alarm."""

    def judge(self, scores: dict[str, float]) -> tuple[float, str]:
        score, f1 = scores["score"], scores["f1"]
        if not scores["label"]:
            return (1 - score if score > 0.5 else math.nan), f"a negative with the score {score:.3f}"
        return (
            (score, f"score {score:.3f}") if math.isnan(f1) else ((score + f1) / 2, f"score {score:.3f}, F1 {f1:.3f}")
        )

    def draw(self, item: dict[str, Any]) -> dict[str, Any]:
        image, size = item["image"].cpu().numpy() / 2 + 0.5, fitted(item["size"].tolist(), 480)
        marks = {"truth": item["label"][0].cpu().numpy(), "prediction": np.asarray(item["pred"][0] > 0.5)}
        return {"images": {caption: render(image, _GREEN * mask, size) for caption, mask in marks.items()}}

    def plots(self) -> dict[str, str]:
        rows = self.metric.rows()
        curve = roc_curve([row["score"] for row in rows], [row["label"] for row in rows])
        return {"ROC of the image score": plot({"ROC": curve}, "False positive rate", "True positive rate")}
