"""`Predictor` for scans."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_ext.cases.scans.reading import read_scan
from monai_ext.errors import SettingError
from monai_ext.inference.models import Model
from monai_ext.inference.prediction import TaskPrediction
from monai_ext.inference.sources import Source
from monai_ext.io.geometry import Grid, Volume, to_ras
from monai_ext.io.planes import as_volume, is_plane
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.prediction.decoding import Taps, interpolated
from monai_ext.tasks.segmentation.prediction.ensemble import SHARED, MeanOfModels
from monai_ext.tasks.segmentation.prediction.inferer import LabelMapInferer
from monai_ext.tasks.segmentation.prediction.inputs import check_channel_order, check_scan
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger


class Prediction(TaskPrediction):
    """Gives label values (1, X, Y, Z) on the scan's own grid; for a 2D image, (1, rows, columns)."""

    shared = SHARED

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__(models)
        if models[1:] and any(name.startswith("inferer") for name in models[0].overrides):
            raise SettingError("An ensemble has an inferer of its own. Override its windows instead.")
        self._for_logits = copy.copy(models[0].inferer)
        if isinstance(self._for_logits, LabelMapInferer):
            self._for_logits.gives_logits = True
        windows = [model.value("windows") for model in models]
        self._mean = MeanOfModels([model.plan for model in models], [model.network for model in models], windows)
        self._mean.expect_postprocessing(models[0].postprocessing)

    def _is_image(self, source: Source) -> bool:
        return is_plane(source.name) if source.paths else self.plan.takes_pictures

    def _read(self, source: Source) -> list[Volume]:
        if source.paths:
            check_channel_order(self.plan, source.paths)
            volumes = read_scan(source.paths)
        else:
            volumes = [as_volume(source.image().numpy()) if self._is_image(source) else source.volume()]
        check_units = settings.literal(self.models[0].value("check_units")) is not False
        for note in check_scan(self.plan, volumes, source.paths or [source.name], self._is_image(source), check_units):
            job_logger.warning("%s", note)
        return volumes

    def _items(self, source: Source) -> list[dict[str, Any]]:
        volumes = self._read(source)
        item = {**self.plan.prepare(volumes, source.name), "path": str(source.name), "grid": volumes[0].grid}
        images = (model.plan.preprocess(volumes, source.name, item["box"].tolist()) for model in self.models[1:])
        return [item, *({**item, "image": image} for image in images)]

    def _together(self, items: Sequence[dict[str, Any]], forward: Any) -> dict[str, Any]:
        items = [model.preprocessing(item) for model, item in zip(self.models, items, strict=True)]
        with self.models[0].precision.autocast():
            pred = forward(*(model.batch_of(item) for model, item in zip(self.models, items, strict=True)))
        return {**items[0], "pred": pred[0]}

    def _placed(self, source: Source, values: torch.Tensor, grid: Grid) -> MetaTensor:
        return source.result(values[..., 0].mT) if self._is_image(source) else source.result(values, grid.affine)

    def result(self, source: Source) -> MetaTensor:
        items = self._items(source)
        sample = self._together(items, self._mean) if self.models[1:] else self.models[0].infer(items[0])
        return self._placed(source, self.models[0].postprocessing(sample)["pred"], sample["grid"])

    def _probabilities(self, logits: torch.Tensor, grid: Grid, box: np.ndarray) -> torch.Tensor:
        """On the scan's grid. One model's logits are interpolated, and several models' mean probabilities."""
        sides = np.diff(box)[:, 0].tolist()
        thick = self.plan.thick_axis(grid)
        taps = [Taps.between(logits.shape[1 + axis], sides[axis], axis == thick) for axis in range(3)]

        def activated(values: torch.Tensor) -> torch.Tensor:
            return values.sigmoid() if self.plan.regions else values.softmax(-1)

        values = plain_tensor(logits).cpu().movedim(0, -1)
        inside = interpolated(activated(values), taps) if self.models[1:] else activated(interpolated(values, taps))
        whole = np.zeros((len(logits), *grid.shape), np.float32)
        whole[0] = not self.plan.regions  # what is cropped away is background
        to_ras(whole, grid)[(slice(None), *map(slice, *box.T))] = inside.movedim(-1, 0).numpy()
        return torch.from_numpy(whole)

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor]:
        items = self._items(source)
        first = self.models[0]
        sample = (
            self._together(items, self._mean.logits) if self.models[1:] else first.infer(items[0], self._for_logits)
        )
        grid = sample["grid"]
        logits = sample["pred"]
        probabilities = self._probabilities(logits, grid, sample["box"].numpy())
        if self.models[1:] and not self._mean.gives_logits:
            sample["pred"] = logits.sigmoid() if self.plan.regions else logits.softmax(0)
        labels = self.models[0].postprocessing(sample)["pred"]
        return self._placed(source, labels, grid), self._placed(source, probabilities, grid)
