"""`Predictor` for scans."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_ext.cases.scans.reading import read_scan
from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.io.geometry import Grid, Volume, to_ras
from monai_ext.io.planes import as_volume, is_plane
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.models.model import Model
from monai_ext.tasks.segmentation.prediction.decoding import interpolated, taps_between
from monai_ext.tasks.segmentation.prediction.inputs import check_channel_order, check_scan
from monai_ext.tasks.segmentation.prediction.label_maps import label_map_of
from monai_ext.tasks.segmentation.review.findings import appearance_of, findings_of
from monai_ext.tasks.segmentation.review.judge import Judge
from monai_ext.tasks.segmentation.review.limits import find_limits
from monai_ext.volumes.preprocessing import index_of


class Prediction(TaskPrediction):
    """Gives label values (1, X, Y, Z) on the scan's own grid; for a 2D image, (1, rows, columns).

    Its `meta` has the verdict: `review`, `reason`, and `structures`, with a dictionary for each label.
    """

    def __init__(self, model: Model, device: torch.device, settings: Mapping[str, Any]) -> None:
        super().__init__(model, device, settings)
        self.judge = Judge(self.plan, find_limits(model, self.inferer.networks))

    def _is_image(self, source: Source) -> bool:
        return is_plane(source.name) if source.paths else self.plan.takes_pictures

    def _read(self, source: Source) -> list[Volume]:
        if source.paths:
            check_channel_order(self.plan, source.paths)
            volumes = read_scan(source.paths)
            self.plan.check_axis_order(source.paths[:1])
        else:
            volumes = [as_volume(source.image().numpy()) if self._is_image(source) else source.volume()]
        check_units = self.settings["check_units"]
        source.warn(check_scan(self.plan, volumes, source.paths or [source.name], self._is_image(source), check_units))
        return volumes

    def item(self, source: Source) -> dict[str, Any]:
        volumes = self._read(source)
        return {**self.plan.prepare(volumes, source.name), "path": str(source.name), "grid": volumes[0].grid}

    def _placed(self, source: Source, values: torch.Tensor, grid: Grid) -> MetaTensor:
        return source.result(values[..., 0].mT) if self._is_image(source) else source.result(values, grid.affine)

    def _labels(self, source: Source, sample: dict[str, Any]) -> MetaTensor:
        appearance = appearance_of(sample["image"])
        sample = self.postprocess(sample)
        label_map = label_map_of(sample["pred"], self.plan.keeps_overlaps)
        result = self._placed(source, torch.from_numpy(label_map), sample["grid"])
        verdict = self.judge(findings_of(self.plan, sample, appearance), source.notes)
        result.meta.update(verdict.cells(), structures=verdict.structure_rows())
        return result

    def result(self, source: Source) -> MetaTensor:
        return self._labels(source, self.infer(self.item(source)))

    def _probabilities(self, logits: torch.Tensor, grid: Grid, box: np.ndarray) -> torch.Tensor:
        """On the scan's grid. One model's logits are interpolated, and several models' mean probabilities."""
        sides = np.diff(box)[:, 0].tolist()
        taps = taps_between(logits.shape[1:], sides, self.plan.preprocessing.thick_axis(grid))

        def activated(values: torch.Tensor) -> torch.Tensor:
            return values.sigmoid() if self.plan.regions else values.softmax(-1)

        values = plain_tensor(logits).cpu().movedim(0, -1)
        if self.plan.averages_logits:
            inside = activated(interpolated(values, taps))
        else:
            inside = interpolated(activated(values), taps)
        whole = np.zeros((len(logits), *grid.shape), np.float32)
        whole[0] = not self.plan.regions  # what is cropped away is background
        to_ras(whole, self.plan.preprocessing.oriented(grid))[index_of(box)] = inside.movedim(-1, 0).numpy()
        return torch.from_numpy(whole)

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor]:
        first, *later = self.inferer.members
        whole = copy.copy(first.inferer)
        whole.gives_logits = True
        inferer = copy.copy(self.inferer)
        inferer.members = [first._replace(inferer=whole), *later]
        sample = self.infer(self.item(source), inferer)
        logits = sample["pred"]
        probabilities = self._probabilities(logits, sample["grid"], sample["box"].numpy())
        # An ensemble's labels come from interpolated probabilities.
        if not self.plan.averages_logits and not first.inferer.gives_logits:
            sample["pred"] = logits.sigmoid() if self.plan.regions else logits.softmax(0)
        return self._labels(source, sample), self._placed(source, probabilities, sample["grid"])
