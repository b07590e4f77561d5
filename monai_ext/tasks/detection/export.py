"""The export of a detection model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.errors import ExportError
from monai_ext.inference import Predictor, stock
from monai_ext.inference.layers import check_input, resized_levels
from monai_ext.inference.stock import step
from monai_ext.inference.task_export import TaskExport, entry

_THRESHOLD = 0.5
_HIGHEST_SCORE = 1 - 1e-6  # that float32 tells from 1 with room to spare


class MaskAndScore(nn.Module):
    """From images in 0..1 of any size to two probabilities: each pixel's, and the image's, repeated over its pixels."""

    def __init__(self, network: nn.Module, size: list[int]) -> None:
        super().__init__()
        self.module = network
        self.size = size

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [1, 3], True)
        logits = self.module(resized_levels(255 * image, self.size).expand(-1, 3, -1, -1) / 127.5 - 1)
        mask = F.interpolate(logits[:, :1], image.shape[2:], mode="bilinear")
        return torch.cat([mask, logits[:, 2:, :1, :1].expand_as(mask)], 1).sigmoid()


class Export(TaskExport):
    """The graph resizes, since no stock transform has torch's antialiasing."""

    scores = ("auc", "f1", "iou", "false_positive_rate", "true_positive_rate")

    def graph(self, network: nn.Module) -> nn.Module:
        return MaskAndScore(network, self.plan.image_size)

    def _stated(self) -> dict[str, float]:
        return {} if self.threshold is None else {"decision_threshold": min(self.threshold.value, _HIGHEST_SCORE)}

    def config(self) -> stock.Config:
        row = "x[1, 0, :1]"
        marked = "(x[:1] > @threshold)"
        if self.threshold is not None:
            row = f"torch.cat([{row}, {row} > @decision_threshold])"
            marked = f"{marked} * (x[1:] > @decision_threshold)"
        return super().config() | {
            "threshold": _THRESHOLD,
            **self._stated(),
            "postprocessing": stock.chain(
                *stock.invert(),
                step("CopyItemsd", "pred", names="score"),
                step("Lambdad", "score", func=f"$lambda x: {row}"),
                step("Lambdad", "pred", func=f"$lambda x: {marked} * 255"),
                stock.save(".png", "uint8"),
            ),
            "handlers": [stock.table_saver("scores.csv", "score")],
        }

    def ensemble_config(self, members: Sequence[TaskExport]) -> stock.Config:
        raise ExportError(
            "A detection ensemble is not exported, since no threshold has been chosen for its scores. Export one "
            "fold, train on every case with --fold all, or use Predictor."
        )

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        gives = f"At the input's size: each pixel's probability, marked above {_THRESHOLD}, and the image's, repeated."
        if self.threshold is not None:
            gives += f" Only an image above {self.threshold.value:.6g} is a positive, and keeps its marks."
        return (
            super().formats()[0],
            entry(["mask", "score"], ["*", "*"], [0, 1], threshold=_THRESHOLD, description=gives, **self._stated()),
        )

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        mask, probabilities = predictor(path, probabilities=True)
        score = mask.meta["score"]
        row = results[0]["score"]
        pairs = {
            "probability map": (probabilities, results[0]["raw"][:1].mT),
            "score": (torch.tensor([score]), row[:1]),
        }
        if self.threshold is not None and abs(score - self.threshold.value) > self.tolerance:
            pairs["decision"] = torch.tensor([mask.meta["decision"]]), row[1:]
        return pairs

    def limits(self) -> list[str]:
        if self.threshold is None:
            return [f"The threshold of {_THRESHOLD} is not tuned to any cost of errors."]
        origin = f"The image's threshold was {self.threshold.origin()}, which holds for images like those."
        limits = [f"{origin} {self.threshold.shortfall()}".strip()]
        if self.threshold.value > _HIGHEST_SCORE:
            limits.append(f"It is too near 1 for float32, so the export takes {_HIGHEST_SCORE}, and may pass more.")
        return limits
