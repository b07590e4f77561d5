"""Overlays of the worst and best cases."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.handlers.examples import ExampleSaver, LateDrawing
from monai_ext.io.geometry import Volume, ras_affine, ras_extent, to_ras
from monai_ext.io.planes import grid_of, is_plane, read_any
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.reports.planes import ErrorPlanes
from monai_ext.tasks.segmentation.prediction.label_maps import label_map_of


def backdrop_of(volume: Volume, path: Path | str) -> np.ndarray:
    """A scan's colors, or its first channel. The network's input would not do: it is clipped to the labels' values."""
    channels = to_ras(volume.array, volume.grid)
    return channels if len(channels) == 3 and is_plane(Path(path)) else channels[0]


def _painted(regions: Regions, truth: np.ndarray, codes: np.ndarray, hidden: Collection[str]) -> np.ndarray:
    """A prediction of overlapping structures as a label map. As in the `truth`, smaller ones lie over larger ones."""
    sizes = {name: np.count_nonzero(truth == values[0]) for name, values in regions.members.items()}
    label_map = np.zeros_like(truth)
    for name in sorted(set(sizes) - set(hidden), key=lambda name: (-sizes[name], name)):
        label_map[0][regions.predicted(regions.names.index(name), codes)] = regions.members[name][0]
    return label_map


class LabelExamples(ExampleSaver):
    """Three planes through the worst error, over the scan in its file. The patient's right is on the left.

    Labels that are unknown in a case are not shown.
    """

    def draw(self, item: dict[str, Any]) -> Mapping[str, Any]:
        grid = grid_of(path := Path(item["path"]))
        table = self.metric.table
        regions = getattr(self.metric, "regions", None)
        are_bits = regions is not None and regions.painted is None
        truth = label_map_of(item["label"])
        pred = label_map_of(item["pred"], are_bits)
        flags = item["unknown"][1 - len(table) :] if "unknown" in item else ()
        unknown = list(itertools.compress(table.names[1:], flags))
        if regions is not None and are_bits:
            pred = _painted(regions, truth, pred, unknown)
            table = LabelTable({name: values[0] for name, values in regions.members.items()})
            regions = None
        elif regions is not None:
            known = {name: values for name, values in regions.members.items() if name not in unknown}
            regions = Regions(known)
        elif unknown:
            pred = pred * ~np.isin(pred, [table.as_dict()[name] for name in unknown])
        planes = ErrorPlanes(
            to_ras(truth, grid)[0],
            to_ras(pred, grid)[0],
            ras_extent(grid)[1],
            table,
            ignore_label=getattr(self.metric, "ignore_label", None),
            regions=regions,
            affine=ras_affine(grid),
            is_placed=grid.is_placed,
        )
        return LateDrawing(lambda: planes.draw(backdrop_of(read_any(path), path)))
