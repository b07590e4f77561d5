"""From the network's output back to the input's units and type, and into a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_ext.io.formats import Image, write_image
from monai_ext.io.geometry import from_ras
from monai_ext.io.nifti import is_volume, read_grid
from monai_ext.io.pixels import to_type
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name


class RestoreUnitsd(Transform):
    """Give `pred` the input's units and type, save it in `folder` if there is one, and scale it as `label` is.

    An image becomes `<name>.png`, or `.tif` if it holds floats; a volume `<name>.nii.gz`, over the input's space.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = None if folder is None else Path(folder)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        (low, span), pred = data["window"].cpu(), data["pred"].cpu()
        if data.get("label") is not None:  # a clean image was padded to a multiple of the scale
            pred = pred[tuple(map(slice, data["label"].shape))]
        values = to_type(pred.mul_(span).add_(low).numpy(), data["dtype"])
        if self.folder is not None:
            path = Path(data["path"])
            grid = read_grid(path) if is_volume(path) else None
            saved = torch.from_numpy(values if grid is None else np.ascontiguousarray(from_ras(values, grid)))
            write_image(self.folder / safe_name(data["name"]), saved, Image(path, saved, grid), saved.dtype)
        if "range" not in data:
            return {**data, "pred": torch.from_numpy(values)}
        low, span = data["range"].cpu()
        return {**data, "pred": (torch.from_numpy(values.astype(np.float32)) - low) / span}
