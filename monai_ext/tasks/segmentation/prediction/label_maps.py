"""From the network's logits to a label map on the scan's own grid."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.errors import SettingError
from monai_ext.io.geometry import Grid, ras_extent, resize_labels, to_ras
from monai_ext.io.planes import grid_of
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.certainty import certainty_of
from monai_ext.tasks.segmentation.prediction.components import keep_largest, keep_largest_of_union
from monai_ext.tasks.segmentation.prediction.decoding import decode_logits, taps_between
from monai_ext.volumes.preprocessing import index_of
from monai_ext.workflow.outputs import placed


def grid_of_sample(sample: Mapping[Any, Any]) -> Grid:
    return sample.get("grid") or grid_of(sample["path"])


def _are_probabilities(pred: torch.Tensor) -> bool:
    return bool(pred.min() >= 0 and pred.max() <= 1)


class RestoreLabelMapd(Transform):
    """Make `pred` a (1, X, Y, Z) map of the `plan`'s label values, on the grid of its file.

    It takes logits, probabilities, the float channel numbers of a stock argmax, or the integer values that
    `LabelMapInferer` gives. Of the plan's `largest_component` labels, only that is kept, unless `components` is false
    or training is still choosing them. A sample without `label_names` gets the plan's. The sample also gets the
    network's `certainty`, by which its result is judged.

    If the plan keeps overlaps, `pred` has a bit for each label in place of its value, 24 to a channel.
    """

    def __init__(self, plan: Plan, components: bool = True) -> None:
        self.plan = plan
        self.components = components

    def _decode(self, pred: torch.Tensor, sides: Sequence[int], thick_axis: int) -> torch.Tensor:
        plan = self.plan
        count = len(plan.outputs)
        if len(pred) == count:
            are_probabilities = bool(plan.regions) and _are_probabilities(pred)
            taps = taps_between(pred.shape[1:], sides, thick_axis)
            return decode_logits(pred, plan.decoder(0.5 if are_probabilities else 0), taps)
        pred = pred.cpu()
        if len(pred) == 1 and not plan.regions and torch.isin(pred, torch.arange(count).to(pred)).all():
            return plan.decoder().values[pred.long()]
        raise SettingError(
            f"RestoreLabelMapd takes {count} channels of logits, or one of their numbers, and got {len(pred)} of "
            "something else. Check the transforms before it."
        )

    def _certainty(self, pred: torch.Tensor) -> np.ndarray:
        """As `LabelMapInferer` has noted it, or else from another inferer's output. NaN if that is decided already."""
        noted = getattr(pred, "meta", {}).get("certainty")
        if noted is not None:
            return noted.reshape(2, -1).numpy()
        values = plain_tensor(pred)
        if len(values) != len(self.plan.outputs) or not values.is_floating_point() or not values.frac().any():
            return np.full((2, len(self.plan.outputs)), np.nan)
        return certainty_of(values, bool(self.plan.regions), _are_probabilities(values)).numpy()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        grid = grid_of_sample(data)
        pred = plain_tensor(data["pred"])
        plan = self.plan
        shape = ras_extent(plan.preprocessing.oriented(grid))[0]
        box = np.array(data["box"].tolist() if "box" in data else [[0, side] for side in shape])
        sides = np.diff(box)[:, 0].tolist()
        if pred.is_floating_point():
            pred = self._decode(pred, sides, plan.preprocessing.thick_axis(grid))
        values = resize_labels(pred.cpu().numpy(), sides)
        if self.components and plan.largest_component and not plan.is_choosing_components:
            values = keep_largest(values[0], [plan.labels[name] for name in plan.largest_component])[None]
        for union in plan.largest_unions if self.components else ():
            keep_largest_of_union(values[0], union)
        label_map = np.zeros((len(values), *grid.shape), values.dtype)
        to_ras(label_map, plan.preprocessing.oriented(grid))[index_of(box)] = values
        named: dict[Hashable, Any] = {"label_names": plan.labels, "are_bits": plan.keeps_overlaps}
        restored = placed(torch.from_numpy(label_map), data["path"], grid.affine)
        return {**named, **data, "pred": restored, "certainty": self._certainty(data["pred"])}


def label_map_of(values: torch.Tensor, are_bits: bool = False) -> np.ndarray:
    """(channels, X, Y, Z) in whole numbers, which stock transforms may have turned into floats or one-hot channels."""
    values = plain_tensor(values).cpu()
    if len(values) > 1 and not are_bits:
        values = values.float().argmax(0, keepdim=True)
    elif not values.is_floating_point():
        return values.numpy()
    array = values.numpy()
    return array.astype(np.uint8 if array.max() < 256 else np.int32)
