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
from monai_ext.tasks.embedding.plan import Plan


class Prediction(TaskPrediction):
    """Gives an embedding of unit length."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__(models)
        options = {name: models[0].value(name) for name in ("channel_order", "allow_truncated")}
        self._reader = NormalizedImages(normalize=False, **options)

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Models share no axes, so their embeddings are joined. A cosine is then the mean of the models' cosines."""
        return torch.cat(list(outputs)) / len(outputs) ** 0.5

    def _item(self, source: Source, plan: Plan) -> dict[str, torch.Tensor]:
        if source.paths:
            decoded = self._reader.with_white_level(plan.white_level).decode(source.only_path())
        else:
            decoded = to_rgb8(source.image(), plan.white_level)
        return {"image": as_input(plan, self._reader.finish(decoded))}

    def result(self, source: Source) -> MetaTensor:
        return source.result(self.run([self._item(source, model.plan) for model in self.models])["pred"])
