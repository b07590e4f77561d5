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
from monai_ext.io.label_files import label_ending, write_labels, write_structures
from monai_ext.io.planes import grid_of
from monai_ext.io.structures import Structure
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.regions import bit_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.components import keep_largest, keep_largest_of_union
from monai_ext.tasks.segmentation.prediction.decoding import Taps, decode_logits
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import placed
from monai_ext.workflow.saving import PredictionSaver

# By the ending of a label map, that of the file which holds overlapping structures in its format.
_LAYERED = {".nrrd": ".seg.nrrd", ".seg.nrrd": ".seg.nrrd", ".seg.dcm": ".seg.dcm", ".rtstruct.dcm": ".rtstruct.dcm"}


class RestoreLabelMapd(Transform):
    """Make `pred` a (1, X, Y, Z) map of the `plan`'s label values, on the grid of its file.

    It takes logits, probabilities, the float channel numbers of a stock argmax, or the integer values that
    `LabelMapInferer` gives. Of the plan's `largest_component` labels, only that is kept, unless `components` is false
    or training is still choosing them. A sample without `label_names` gets the plan's.

    If the plan keeps overlaps, `pred` has a bit for each label in place of its value, 24 to a channel.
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
            return decode_logits(pred, plan.decoder(0.5 if are_probabilities else 0), taps)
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
        shape = ras_extent(plan.oriented(grid))[0]
        box = np.array(data["box"].tolist() if "box" in data else [[0, side] for side in shape])
        sides = np.diff(box)[:, 0].tolist()
        if pred.is_floating_point():
            pred = self._decode(pred, sides, plan.thick_axis(grid))
        values = resize_labels(pred.cpu().numpy(), sides)
        if self.components and plan.largest_component and not plan.is_choosing_components:
            values = keep_largest(values[0], [plan.labels[name] for name in plan.largest_component])[None]
        for union in plan.largest_unions if self.components else ():
            keep_largest_of_union(values[0], union)
        label_map = np.zeros((len(values), *grid.shape), values.dtype)
        to_ras(label_map, plan.oriented(grid))[(slice(None), *itertools.starmap(slice, box))] = values
        named: dict[Hashable, Any] = {"label_names": plan.labels, "are_bits": plan.keeps_overlaps}
        return {**named, **data, "pred": placed(torch.from_numpy(label_map), data["path"], grid.affine)}


def label_map_of(values: torch.Tensor, are_bits: bool = False) -> np.ndarray:
    """(channels, X, Y, Z) in whole numbers, which stock transforms may have turned into floats or one-hot channels."""
    values = plain_tensor(values).cpu()
    if len(values) > 1 and not are_bits:
        values = values.float().argmax(0, keepdim=True)
    elif not values.is_floating_point():
        return values.numpy()
    array = values.numpy()
    return array.astype(np.uint8 if array.max() < 256 else np.int32)


def structures_of(codes: np.ndarray, labels: Mapping[str, int]) -> list[Structure]:
    """The structures of a prediction (channels, X, Y, Z) that has a bit for each of the labels above 0."""
    structures = [Structure(name, value) for name, value in labels.items() if value]
    for number, structure in enumerate(structures):
        structure.add(bit_of(codes, number).astype(bool))
    return structures


class LabelMapSaver(PredictionSaver):
    """Writes `<name>` on the grid of the scan at `path`, in the `output_format` or else in that scan's own.

    Structures that may overlap get a folder of masks, in a format that cannot hold them in one file.
    """

    writes_in_background = True

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        super().__init__(folder)
        self.output_format = output_format

    def save(self, sample: Mapping[Any, Any]) -> None:
        scan = Path(sample["path"])
        stem = self.folder / safe_name(sample["name"])
        ending = label_ending(scan, self.output_format)
        are_bits = bool(sample.get("are_bits"))
        label_map = label_map_of(sample["pred"], are_bits)
        grid = grid_of(scan)
        labels = sample.get("label_names", {})
        if not are_bits:
            write_labels(Path(f"{stem}{ending}"), label_map, grid, labels)
        elif ending in _LAYERED:
            write_structures(Path(f"{stem}{_LAYERED[ending]}"), structures_of(label_map, labels), grid)
        else:
            for item in structures_of(label_map, labels):
                write_labels(stem / f"{safe_name(item.name)}{ending}", item.mask(grid.shape), grid, {item.name: 1})


class SaveLabelMapd(Transform):
    """Write `pred` to `folder`, on the grid of the scan at `path`, in the `output_format` or that scan's own."""

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        self.folder = Path(folder)
        self.output_format = output_format

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        LabelMapSaver(self.folder, self.output_format).save(data)
        return dict(data)
