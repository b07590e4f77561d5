"""Overlays of the worst and best cases."""

from __future__ import annotations

from typing import Any

import numpy as np

from monai_ext.handlers.examples import ExampleSaver
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.volumes import read_grid
from monai_ext.reports.figures import color_of, fitted, render
from monai_ext.tasks.segmentation.transforms import label_map_of

_NAMED_COLORS = 12


class LabelExamples(ExampleSaver):
    """The axial slice with the most labeled or wrong voxels, with the patient's right on the left."""

    def draw(self, item: dict[str, Any]) -> dict[str, Any]:
        grid, table = read_grid(item["path"]), self.metric.table
        truth, pred = (to_ras(label_map_of(item[key]), grid)[0] for key in ("label", "pred"))
        level = int((np.count_nonzero(truth, (0, 1)) + 2 * np.count_nonzero(truth != pred, (0, 1))).argmax())
        scan = item["image"][0]
        image = scan[..., int((level + 0.5) * scan.shape[2] / truth.shape[2])].cpu().numpy()[::-1, ::-1].T[None]
        low, high = np.quantile(image, (0.005, 0.995))
        image, size = (image - low) / (high - low or 1), fitted(np.multiply(*ras_extent(grid))[1::-1])
        images, present = {"image": render(image, None, size)}, set[int]()
        for caption, values in (("truth", truth[::-1, ::-1, level].T), ("prediction", pred[::-1, ::-1, level].T)):
            marks = np.where(np.isin(values, table.values), np.searchsorted(table.values, values), 0)
            images[caption], present = render(image, marks, size), present | set(np.unique(marks).tolist())
        named = sorted(present - {0})[:_NAMED_COLORS]
        return {"images": images, "legend": {table.names[rank]: color_of(rank) for rank in named}}
