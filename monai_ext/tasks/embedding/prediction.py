"""`Predictor` for images of identities."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from monai.data import MetaTensor

from monai_ext.datasets.identity.identities import NormalizedImages
from monai_ext.inference.models import Model
from monai_ext.inference.prediction import TaskPrediction
from monai_ext.inference.sources import Source
from monai_ext.io.pixels import to_rgb8
from monai_ext.tasks.embedding.datasets import as_input


class Prediction(TaskPrediction):
    """Gives an embedding of unit length."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__(models)
        options = {name: models[0].value(name) for name in ("channel_order", "allow_truncated")}
        self._reader = NormalizedImages(normalize=False, **options)

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Models share no axes, so their embeddings are joined. A cosine is then the mean of the models' cosines."""
        return torch.cat(list(outputs)) / len(outputs) ** 0.5

    def result(self, source: Source) -> MetaTensor:
        decoded = self._reader.decode(source.only_path()) if source.paths else to_rgb8(source.image())
        image = self._reader.finish(decoded)
        return source.result(self.run([{"image": as_input(model.plan, image)} for model in self.models])["pred"])
