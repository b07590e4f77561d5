"""Overlays of the worst and best cases."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nibabel import orientations

from monai_ext.handlers.examples import ExampleSaver
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.planes import grid_of, is_plane
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.reports.planes import error_planes
from monai_ext.tasks.segmentation.transforms import label_map_of


class LabelExamples(ExampleSaver):
    """Three planes through the worst error, over the scan as the network sees it."""

    def draw(self, item: dict[str, Any]) -> dict[str, Any]:
        grid, scan = grid_of(item["path"]), plain_tensor(item["image"])
        truth, pred = (to_ras(label_map_of(item[key]), grid)[0] for key in ("label", "pred"))
        is_color = len(scan) == 3 and is_plane(Path(item["path"]))
        return error_planes(
            (scan if is_color else scan[0]).cpu().float().numpy(),
            truth,
            pred,
            ras_extent(grid)[1],
            self.metric.table,
            ignore_label=getattr(self.metric, "ignore_label", None),
            regions=getattr(self.metric, "regions", None),
            box=item["box"].tolist() if "box" in item else None,
            affine=grid.affine @ orientations.inv_ornt_aff(orientations.io_orientation(grid.affine), grid.shape),
            is_placed=grid.is_placed,
        )
