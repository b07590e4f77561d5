"""`Predictor` for images that may show something."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from monai.data import MetaTensor

from monai_ext.inference.prediction import TaskPrediction
from monai_ext.inference.sources import Source
from monai_ext.io.raster import read_raster
from monai_ext.tasks.detection.datasets import as_input
from monai_ext.utils.interpolation import interpolate_linear


class Prediction(TaskPrediction):
    """Gives the mask (1, rows, columns) in 0 and 1, with the image's score as `meta["score"]`.

    A model with a threshold adds `meta["decision"]`, and gives an empty mask where that is false.
    """

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The logits of the mean probabilities, at the first model's size."""
        logits = [interpolate_linear(one[None].float(), list(outputs[0].shape[1:]))[0] for one in outputs]
        return super().combine([one.cpu().double().sigmoid() for one in logits]).logit(1e-15)

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor]:
        image = read_raster(source.only_path()) if source.paths else source.image()
        sample = self.run([{**as_input(model.plan, image), "stem": source.name.stem} for model in self.models])
        mask = source.result(sample["pred"].to(torch.uint8))
        mask.meta["score"] = float(sample["score"])
        if "decision" in sample:
            mask.meta["decision"] = sample["decision"]
        return mask, source.result(sample["probability"].float())

    def result(self, source: Source) -> MetaTensor:
        return self.with_probabilities(source)[0]
