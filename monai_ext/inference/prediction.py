"""What a task adds to `Predictor`. Its module `prediction` holds a subclass named `Prediction`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from monai.data import MetaTensor

from monai_ext.errors import DataError
from monai_ext.inference.models import Model
from monai_ext.inference.sources import Source


class TaskPrediction:
    """From one input to the result of one or more `models`, which must agree in the plan's fields `shared`."""

    shared: ClassVar[tuple[str, ...]] = ()

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self.plan = models, models[0].plan
        for model in models[1:]:
            if differing := [name for name in self.shared if getattr(model.plan, name) != getattr(self.plan, name)]:
                raise DataError(
                    f"{model.weights.parent} differs from {models[0].weights.parent} in its {' and '.join(differing)}. "
                    "Leave one of them out."
                )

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
