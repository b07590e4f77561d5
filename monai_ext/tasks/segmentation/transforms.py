"""From the network's logits to a label map on the scan's own grid, and into a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.io.geometry import from_ras, ras_extent, resize
from monai_ext.io.label_files import label_ending, write_labels
from monai_ext.io.volumes import read_grid
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import PredictionSaver, placed


class RestoreLabelMapd(Transform):
    """Turn the logits in `pred` into a (1, X, Y, Z) map of the `plan`'s label values, on the grid of its file.

    A sample without `label_names` gets the plan's.
    """

    def __init__(self, plan: Plan) -> None:
        self.label_names = plan.table.as_dict()
        self.values = np.array(plan.table.values, np.min_scalar_type(-plan.table.values[-1] - 1))
        if plan.table.values[-1] < 256:
            self.values = self.values.astype(np.uint8)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        grid, logits = read_grid(data["path"]), plain_tensor(data["pred"])
        shape = ras_extent(grid)[0]
        best = resize(logits[:1].float(), shape)
        winner = torch.zeros_like(best, dtype=torch.int16)
        for channel in range(1, len(logits)):  # one at a time: all channels of a whole scan might not fit
            candidate = resize(logits[channel : channel + 1].float(), shape)
            winner.masked_fill_(candidate > best, channel)
            best = torch.maximum(best, candidate)
        label_map = from_ras(self.values[winner.cpu().numpy()], grid)
        pred = placed(torch.from_numpy(label_map.copy()), data["path"], grid.affine)
        return {"label_names": self.label_names, **data, "pred": pred}


def label_map_of(values: torch.Tensor) -> np.ndarray:
    """(1, X, Y, Z) in whole numbers, which stock transforms may have turned into floats or one-hot channels."""
    values = plain_tensor(values).cpu()
    if len(values) == 1 and not values.is_floating_point():
        return values.numpy()
    array = (values if len(values) == 1 else values.float().argmax(0, keepdim=True)).numpy()
    return array.astype(np.uint8 if array.max() < 256 else np.int32)


class LabelMapSaver(PredictionSaver):
    """Writes `<name>` on the grid of the scan at `path`, in the `output_format` or else in that scan's own."""

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        super().__init__(folder)
        self.output_format = output_format

    def save(self, sample: Mapping[Any, Any]) -> None:
        scan = Path(sample["path"])
        path = self.folder / f"{safe_name(sample['name'])}{label_ending(scan, self.output_format)}"
        write_labels(path, label_map_of(sample["pred"]), read_grid(scan), sample.get("label_names", {}))


class SaveLabelMapd(Transform):
    """Write `pred` to `folder`, on the grid of the scan at `path`, in the `output_format` or that scan's own."""

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        self.folder, self.output_format = Path(folder), output_format

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        LabelMapSaver(self.folder, self.output_format).save(data)
        return dict(data)
