"""Overlays of the worst and best cases."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations

from monai_ext.handlers.examples import ExampleSaver, LateDrawing
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.planes import grid_of, is_plane, read_any
from monai_ext.reports.planes import ErrorPlanes
from monai_ext.tasks.segmentation.prediction.label_maps import label_map_of


def _scan(path: Path) -> np.ndarray:
    """Its colors, or its first channel. The network's input would not do: it is clipped to the labels' values."""
    volume = read_any(path)
    channels = to_ras(volume.array, volume.grid)
    return channels if len(channels) == 3 and is_plane(path) else channels[0]


class LabelExamples(ExampleSaver):
    """Three planes through the worst error, over the scan in its file. The patient's right is on the left."""

    def draw(self, item: dict[str, Any]) -> Mapping[str, Any]:
        grid = grid_of(path := Path(item["path"]))
        truth, pred = (to_ras(label_map_of(item[key]), grid)[0] for key in ("label", "pred"))
        planes = ErrorPlanes(
            truth,
            pred,
            ras_extent(grid)[1],
            self.metric.table,
            ignore_label=getattr(self.metric, "ignore_label", None),
            regions=getattr(self.metric, "regions", None),
            affine=grid.affine @ orientations.inv_ornt_aff(orientations.io_orientation(grid.affine), grid.shape),
            is_placed=grid.is_placed,
        )
        return LateDrawing(lambda: planes.draw(_scan(path)))
