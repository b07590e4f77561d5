"""What a task adds to `Predictor`. Its module `prediction` holds a subclass named `Prediction`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from monai.data import MetaTensor

from monai_ext.errors import DataError
from monai_ext.inference.models import Model
from monai_ext.inference.sources import Source
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.plan import steps_of
from monai_ext.workflow.thresholds import hand_out


class TaskPrediction:
    """From one input to the result of one or more `models`, which must agree in the plan's fields `shared`."""

    shared: ClassVar[tuple[str, ...]] = ()

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.plan = models[0].plan
        for model in models[1:]:
            if differing := [name for name in self.shared if getattr(model.plan, name) != getattr(self.plan, name)]:
                raise DataError(
                    f"{model.weights.parent} differs from {models[0].weights.parent} in its {' and '.join(differing)}. "
                    "Leave one of them out."
                )
        self.threshold = models[0].threshold()
        if len(models) > 1 and self.threshold is not None and self.threshold.rate is not None:
            self.threshold = None
            job_logger.warning(
                "A threshold holds for one model's scores, so this ensemble has none. Choose one with "
                "monai_ext.metrics.choose_threshold, and give it in the overrides as decision_threshold."
            )
        hand_out(self.threshold, steps_of(models[0].postprocessing))

    def result(self, source: Source) -> MetaTensor:
        raise NotImplementedError

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor] | None:
        """None if the task has none."""
        return None

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of several models."""
        return torch.stack(list(outputs)).mean(0)

    def run(self, items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Infer each model's item, and postprocess what they give together."""
        first, *others = (model.infer(item) for model, item in zip(self.models, items, strict=True))
        if others:
            first["pred"] = self.combine([sample["pred"] for sample in (first, *others)])
        return self.models[0].postprocessing(first)
