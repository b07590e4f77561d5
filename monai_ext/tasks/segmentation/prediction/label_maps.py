"""From the network's logits to a label map on the scan's own grid, and into a file."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.errors import SettingError
from monai_ext.io.geometry import ras_extent, resize_labels, to_ras
from monai_ext.io.label_files import label_ending, write_labels
from monai_ext.io.planes import grid_of
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.components import keep_largest
from monai_ext.tasks.segmentation.prediction.decoding import Taps, decode_logits
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import PredictionSaver, placed


class RestoreLabelMapd(Transform):
    """Make `pred` a (1, X, Y, Z) map of the `plan`'s label values, on the grid of its file.

    It takes logits, probabilities, the float channel numbers of a stock argmax, or the integer values that
    `LabelMapInferer` gives. Of the plan's `largest_component` labels, only that is kept, unless `components` is false
    or training is still choosing them. A sample without `label_names` gets the plan's.
    """

    def __init__(self, plan: Plan, components: bool = True) -> None:
        self.plan = plan
        self.components = components

    def _decode(self, pred: torch.Tensor, sides: Sequence[int], thick_axis: int) -> torch.Tensor:
        plan = self.plan
        count = len(self.plan.outputs)
        if len(pred) == count:
            are_probabilities = bool(plan.regions) and pred.min() >= 0 and pred.max() <= 1
            pairs = enumerate(zip(pred.shape[1:], sides, strict=True))
            taps = [Taps.between(old, new, axis == thick_axis) for axis, (old, new) in pairs]
            return decode_logits(pred, plan.decoder(0.5 if are_probabilities else 0), taps)[None]
        pred = pred.cpu()
        if len(pred) == 1 and not plan.regions and torch.isin(pred, torch.arange(count).to(pred)).all():
            return plan.decoder().values[pred.long()]
        raise SettingError(
            f"RestoreLabelMapd takes {count} channels of logits, or one of their numbers, and got {len(pred)} of "
            "something else. Check the transforms before it."
        )

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        grid = data.get("grid") or grid_of(data["path"])
        pred = plain_tensor(data["pred"])
        plan = self.plan
        shape = ras_extent(grid)[0]
        box = np.array(data["box"].tolist() if "box" in data else [[0, side] for side in shape])
        sides = np.diff(box)[:, 0].tolist()
        if pred.is_floating_point():
            pred = self._decode(pred, sides, plan.thick_axis(grid))
        values = resize_labels(pred.cpu().numpy(), sides)
        if self.components and plan.largest_component and not plan.is_choosing_components:
            values = keep_largest(values[0], [plan.labels[name] for name in plan.largest_component])[None]
        label_map = np.zeros((1, *grid.shape), values.dtype)
        to_ras(label_map, grid)[(slice(None), *itertools.starmap(slice, box))] = values
        named: dict[Hashable, Any] = {
            "label_names": plan.labels,
            "are_bits": bool(plan.regions) and plan.painted is None,
        }
        return {**named, **data, "pred": placed(torch.from_numpy(label_map), data["path"], grid.affine)}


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
        stem = self.folder / safe_name(sample["name"])
        ending = label_ending(scan, self.output_format)
        label_map = label_map_of(sample["pred"])
        grid = grid_of(scan)
        labels = sample.get("label_names", {})
        if not sample.get("are_bits"):
            return write_labels(Path(f"{stem}{ending}"), label_map, grid, labels)
        for name, bit in list(labels.items())[1:]:  # structures that overlap get a file each
            write_labels(stem / f"{safe_name(name)}{ending}", (label_map & bit > 0).astype(np.uint8), grid, {name: 1})


class SaveLabelMapd(Transform):
    """Write `pred` to `folder`, on the grid of the scan at `path`, in the `output_format` or that scan's own."""

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        self.folder = Path(folder)
        self.output_format = output_format

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        LabelMapSaver(self.folder, self.output_format).save(data)
        return dict(data)
