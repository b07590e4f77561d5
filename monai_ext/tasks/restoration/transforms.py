"""From the network's output back to the input's units and type, and into a file."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import Transform
from nibabel.affines import from_matvec

from monai_ext.io.appearance import read_color_space
from monai_ext.io.formats import Image, write_image
from monai_ext.io.geometry import from_ras, ras_affine, ras_extent
from monai_ext.io.pixels import to_type
from monai_ext.io.strips import write_strips
from monai_ext.io.volumes import Grid, is_volume, read_grid
from monai_ext.tasks.restoration.alpha import enlarged_alpha
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import placed
from monai_ext.workflow.saving import PredictionSaver


def _ras_affine(grid: Grid, shape: Sequence[int]) -> np.ndarray:
    """That of a volume in R, A, S order with these sides, which covers the grid's space."""
    ratios = np.divide(ras_extent(grid)[0], shape)
    return ras_affine(grid) @ from_matvec(np.diag(ratios), (ratios - 1) / 2)


def in_own_units(pred: torch.Tensor, item: Mapping[Any, Any]) -> torch.Tensor:
    """The network's output in the units and the type of the `item`'s file. `pred` is overwritten."""
    low, span = item["window"].cpu()
    return torch.from_numpy(to_type(pred.mul_(span).add_(low).numpy(), item["dtype"]))


class Strips(NamedTuple):
    """A finished 2D result that is still to be computed: its `parts` from the top down, and the `rows` of all."""

    parts: Generator[np.ndarray, None, None]
    rows: int


class ImageSaver(PredictionSaver):
    """Writes `pred` in its input's type: as `<name>.png`, `.tif` if it holds floats, or a volume over its space.

    A 2D image keeps its input's color space. A volume is written in the `output_format`, or else in its input's.
    """

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        super().__init__(folder)
        self.output_format = output_format

    def save(self, sample: Mapping[Any, Any]) -> None:
        path = Path(sample["path"])
        target = self.folder / safe_name(sample["name"])
        if isinstance(sample["pred"], Strips):
            with contextlib.closing(sample["pred"].parts) as parts:
                write_strips(target, parts, sample["pred"].rows, read_color_space(path, len(sample["image"])))
            return
        pred = sample["pred"].as_subclass(torch.Tensor).cpu()
        if "range" in sample:
            low, span = sample["range"].cpu()
            pred = pred * span + low
        grid = read_grid(path) if is_volume(path) else None
        values = to_type(pred.numpy(), sample["dtype"])
        if grid is None:
            write_strips(target, [values], values.shape[1], read_color_space(path, len(values)))
        else:
            saved = torch.from_numpy(np.ascontiguousarray(from_ras(values, grid)))
            write_image(target, saved, Image(path, saved, grid), saved.dtype, self.output_format)


class RestoreUnitsd(Transform):
    """Give `pred` the input's units and type, or beside a `label` that one's scale. A volume stays in R, A, S order.

    The input's `alpha`, if it has one, is enlarged bicubically and becomes the last channel.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        pred = data["pred"].cpu()
        path = data["path"]
        if data.get("label") is not None:  # a clean image was padded to a multiple of the scale
            pred = pred[tuple(map(slice, data["label"].shape))]
        pred = in_own_units(pred, data)
        if (alpha := data.get("alpha")) is not None:
            pred = torch.cat([pred, enlarged_alpha(alpha, np.floor_divide(pred.shape[1:], alpha.shape[1:]).tolist())])
        if "range" in data:
            low, span = data["range"].cpu()
            pred = (pred.float() - low) / span
        grid = data.get("grid")
        if "grid" not in data and is_volume(path):
            grid = read_grid(path)
        affine = None if grid is None else _ras_affine(grid, pred.shape[1:])
        return {**data, "pred": placed(pred, path, affine)}
