"""From the network's scores to a label map on the scan's own grid, and into a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.io.geometry import from_ras, ras_extent, resize
from monai_ext.io.nifti import read_grid, write_volume
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name


class RestoreLabelMapd(Transform):
    """Turn the scores in `pred` into a (1, X, Y, Z) map of label values, on the grid of the file at `path`."""

    def __init__(self, plan: Plan) -> None:
        self.values = np.array(plan.table.values, np.min_scalar_type(-plan.table.values[-1] - 1))
        if plan.table.values[-1] < 256:
            self.values = self.values.astype(np.uint8)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        grid, scores = read_grid(data["path"]), plain_tensor(data["pred"])
        shape = ras_extent(grid)[0]
        best = resize(scores[:1].float(), shape)
        winner = torch.zeros_like(best, dtype=torch.int16)
        for channel in range(1, len(scores)):  # one at a time: all channels of a whole scan might not fit
            candidate = resize(scores[channel : channel + 1].float(), shape)
            winner.masked_fill_(candidate > best, channel)
            best = torch.maximum(best, candidate)
        label_map = from_ras(self.values[winner.cpu().numpy()], grid)
        return {**data, "pred": torch.from_numpy(label_map.copy())}


class SaveLabelMapd(Transform):
    """Write `pred` to `<folder>/<name>.nii.gz`, with the geometry of the file at `path`."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        write_volume(
            self.folder / f"{safe_name(data['name'])}.nii.gz", data["pred"].cpu().numpy(), read_grid(data["path"])
        )
        return dict(data)
