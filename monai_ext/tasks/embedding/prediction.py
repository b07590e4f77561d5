"""`Predictor` for images of identities."""

from __future__ import annotations

from typing import Any

from monai_ext.datasets.identity.identities import NormalizedImages
from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.io.pixels import to_rgb8
from monai_ext.tasks.embedding.cases import reader_options
from monai_ext.tasks.embedding.datasets import as_input


class Prediction(TaskPrediction):
    """Gives an embedding of unit length."""

    def item(self, source: Source) -> dict[str, Any]:
        reader = NormalizedImages(**reader_options(self.settings)).with_white_level(self.plan.white_level)
        image = reader.decode(source.only_path()) if source.paths else to_rgb8(source.image(), self.plan.white_level)
        return as_input(self.plan, reader.finish(image))
