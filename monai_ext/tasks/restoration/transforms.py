"""From the network's output back to the input's units and type, and into a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from nibabel import orientations
from nibabel.affines import from_matvec

from monai_ext.io.formats import Image, write_image
from monai_ext.io.geometry import from_ras, ras_extent
from monai_ext.io.pixels import to_type
from monai_ext.io.volumes import Grid, is_volume, read_grid
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import PredictionSaver, placed


def _ras_affine(grid: Grid, shape: Sequence[int]) -> np.ndarray:
    """That of a volume in R, A, S order with these sides, which covers the grid's space."""
    ratios = np.divide(ras_extent(grid)[0], shape)
    to_file = orientations.inv_ornt_aff(orientations.io_orientation(grid.affine), grid.shape)
    return grid.affine @ to_file @ from_matvec(np.diag(ratios), (ratios - 1) / 2)


class ImageSaver(PredictionSaver):
    """Writes `pred` in its input's type: as `<name>.png`, `.tif` if it holds floats, or a volume over its space.

    A volume is written in the `output_format`, or else in its input's.
    """

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        super().__init__(folder)
        self.output_format = output_format

    def save(self, sample: Mapping[Any, Any]) -> None:
        path, pred = Path(sample["path"]), sample["pred"].as_subclass(torch.Tensor).cpu()
        if "range" in sample:
            low, span = sample["range"].cpu()
            pred = pred * span + low
        grid, values = read_grid(path) if is_volume(path) else None, to_type(pred.numpy(), sample["dtype"])
        saved = torch.from_numpy(np.ascontiguousarray(values if grid is None else from_ras(values, grid)))
        target = self.folder / safe_name(sample["name"])
        write_image(target, saved, Image(path, saved, grid), saved.dtype, self.output_format)


class RestoreUnitsd(Transform):
    """Give `pred` the input's units and type, or beside a `label` that one's scale. A volume stays in R, A, S order.

    Args:
        folder: if given, it is also saved there.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = None if folder is None else Path(folder)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        (low, span), pred, path = data["window"].cpu(), data["pred"].cpu(), data["path"]
        if data.get("label") is not None:  # a clean image was padded to a multiple of the scale
            pred = pred[tuple(map(slice, data["label"].shape))]
        pred = torch.from_numpy(to_type(pred.mul_(span).add_(low).numpy(), data["dtype"]))
        if self.folder is not None:
            ImageSaver(self.folder).save({"pred": pred, **{key: data[key] for key in ("path", "name", "dtype")}})
        if "range" in data:
            low, span = data["range"].cpu()
            pred = (pred.float() - low) / span
        grid = data["grid"] if "grid" in data else read_grid(path) if is_volume(path) else None
        affine = None if grid is None else _ras_affine(grid, pred.shape[1:])
        return {**data, "pred": placed(pred, path, affine)}
