"""The worst and best cases before and after restoration."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.handlers.examples import FidelityExamples, LateDrawing
from monai_ext.io.volumes import read_grid
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.reports.views import Planes, finished
from monai_ext.reports.worst_error import densest_voxel

_SAMPLED = 2**18  # voxels, about, for the size of a large error
_LARGE_ERRORS = 0.01  # their share


def _drawing(planes: Planes, rows: Mapping[str, list[np.ndarray]]) -> dict[str, Any]:
    white = float(np.quantile(np.concatenate([plane.ravel() for plane in rows["target"]]), 0.999)) or 1
    images = {}
    notes = planes.annotations()
    for row, own in rows.items():
        for caption, view, plane, note in zip(planes.captions(row), planes.views, own, notes, strict=True):
            levels = np.rint(np.nan_to_num(plane / white).clip(0, 1) * 255).astype(np.uint8)
            images[caption] = finished(Image.fromarray(view.nearest(levels)), note, is_exact=True)
    return {"images": images, "remark": f"The cross marks the worst error{planes.position()}.{planes.cropping()}"}


class RestorationExamples(FidelityExamples):
    """Of a volume, three planes of its first channel, through the densest cluster of its largest errors."""

    def draw(self, item: dict[str, Any]) -> Mapping[str, Any]:
        if item["label"].ndim < 4:
            return super().draw(item)
        keys = {"before": "baseline", "after": "pred", "target": "label"}
        volumes = {row: plain_tensor(item[key])[0].cpu().numpy() for row, key in keys.items()}
        target = volumes["target"]
        after = volumes["after"]
        sample = (slice(None, None, max(1, round((target.size / _SAMPLED) ** (1 / 3)))),) * 3
        limit = np.quantile(np.abs(target[sample] - after[sample]), 1 - _LARGE_ERRORS)
        affine = item["pred"].affine.numpy() if hasattr(item["pred"], "affine") else None
        spacing = np.ones(3) if affine is None else np.linalg.norm(affine[:3, :3], axis=0)
        worst = densest_voxel(lambda true, pred: np.abs(true - pred) >= limit, target, after, spacing)
        is_placed = affine is not None and read_grid(Path(item["path"])).is_placed
        planes = Planes(target.shape, spacing, worst or [side // 2 for side in target.shape], affine, is_placed)
        return LateDrawing(functools.partial(_drawing, planes, {row: planes.cut(x) for row, x in volumes.items()}))
