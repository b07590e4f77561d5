"""`Predictor` for images that may show something."""

from __future__ import annotations

import torch
from monai.data import MetaTensor

from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.io.raster import read_raster
from monai_ext.tasks.detection.datasets import as_input


class Prediction(TaskPrediction):
    """Gives the mask (1, rows, columns) in 0 and 1, with the image's score as `meta["score"]`.

    A model with a threshold adds `meta["decision"]`, and gives an empty mask where that is false.
    """

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor]:
        image = read_raster(source.only_path()) if source.paths else source.image()
        sample = self.postprocess(self.infer({**as_input(self.plan, image), "stem": source.name.stem}))
        mask = source.result(sample["pred"].to(torch.uint8))
        mask.meta["score"] = float(sample["score"])
        if "decision" in sample:
            mask.meta["decision"] = sample["decision"]
        return mask, source.result(sample["probability"].float())

    def result(self, source: Source) -> MetaTensor:
        return self.with_probabilities(source)[0]
