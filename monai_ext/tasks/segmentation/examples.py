"""Overlays of the worst and best cases."""

from __future__ import annotations

from typing import Any

import numpy as np

from monai_ext.handlers.examples import ExampleSaver
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.planes import grid_of
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.reports.figures import color_of, fitted, render
from monai_ext.tasks.segmentation.transforms import label_map_of

_NAMED_COLORS = 12


class LabelExamples(ExampleSaver):
    """The axial slice with the most labeled or wrong voxels, with the patient's right on the left."""

    def draw(self, item: dict[str, Any]) -> dict[str, Any]:
        grid, table = grid_of(item["path"]), self.metric.table
        truth, pred = (to_ras(label_map_of(item[key]), grid)[0] for key in ("label", "pred"))
        level = int((np.count_nonzero(truth, (0, 1)) + 2 * np.count_nonzero(truth != pred, (0, 1))).argmax())
        scan, box = (
            plain_tensor(item["image"])[0],
            item["box"].tolist() if "box" in item else [[0, n] for n in truth.shape],
        )
        place = int(np.clip((level - box[2][0] + 0.5) * scan.shape[2] / (box[2][1] - box[2][0]), 0, scan.shape[2] - 1))
        image = scan[..., place].cpu().numpy()[::-1, ::-1].T[None]
        seen = (slice(*box[0]), slice(*box[1]))
        truth, pred = truth[seen], pred[seen]
        if (regions := getattr(self.metric, "regions", None)) is not None:
            numbers = np.arange(1, len(regions) + 1).reshape(-1, 1, 1, 1)
            shown = (
                np.stack([regions.holds(n, x[..., level, None]) for n in range(len(regions))]) for x in (truth, pred)
            )
            (truth, pred), level = ((masks * numbers).max(0) for masks in shown), 0
        low, high = np.quantile(image, (0.005, 0.995))
        image, size = (image - low) / (high - low or 1), fitted(np.multiply(truth.shape, ras_extent(grid)[1])[1::-1])
        images, present = {"image": render(image, None, size)}, set[int]()
        for caption, values in (("truth", truth[::-1, ::-1, level].T), ("prediction", pred[::-1, ::-1, level].T)):
            marks = np.where(np.isin(values, table.values), np.searchsorted(table.values, values), 0)
            images[caption], present = render(image, marks, size), present | set(np.unique(marks).tolist())
        named = sorted(present - {0})[:_NAMED_COLORS]
        return {"images": images, "legend": {table.names[rank]: color_of(rank) for rank in named}}
