"""What is measured of a prediction and its scan, with no further pass of the network."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_ext.cases.scans.parts import Parts, parts_of
from monai_ext.io.geometry import Grid, to_ras
from monai_ext.io.planes import grid_of
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.label_maps import label_map_of

EDGES = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))  # by axis, the low end first
QUANTILES = (0.1, 0.5, 0.9)
_CUT_AREA = 0.1  # of a face of the cube that has a structure's volume; less only touches the edge
_SAMPLED_VOXELS = 50_000


class StructureFindings(NamedTuple):
    """Of one label or region.

    Attributes:
        parts: with its voxels.
        volume: in mL, or in thousands of pixels where the file has no pixel size.
        edges: those of the scan that cut it.
        confidence: see `Certainty`, as for `agreement`. NaN if it is not known.
    """

    parts: Parts
    volume: float
    edges: list[str]
    confidence: float
    agreement: float


class Findings(NamedTuple):
    """The `structures` of a prediction by name, its scan's `appearance_of`, and that scan's `grid`."""

    structures: dict[str, StructureFindings]
    appearance: np.ndarray
    grid: Grid

    def mean(self, measure: str) -> float:
        """The "confidence" or the "agreement" of the whole result, in which all structures that it has count alike."""
        values = [getattr(own, measure) for own in self.structures.values() if own.parts.voxels]
        return float(mean_of_known(values)) if values else math.nan


def _channel_appearance(channel: torch.Tensor) -> list[float]:
    step = max(1, round((channel.numel() / _SAMPLED_VOXELS) ** (1 / channel.ndim)))
    place = [slice(0, side - 1, step) for side in channel.shape]
    values = channel[tuple(place)].cpu().numpy()
    is_content = values != channel.flatten()[0].item()  # and not padding, or the air of a CT
    if not is_content.any():
        return [math.nan] * (len(QUANTILES) + 1)
    steps = []
    for axis in range(channel.ndim):
        neighbors = channel[(*place[:axis], slice(1, None, step), *place[axis + 1 :])].cpu().numpy()
        steps.append(np.abs(neighbors - values)[is_content].mean())
    levels = np.quantile(values[is_content], QUANTILES)
    return [*levels, np.mean(steps) / max(np.ptp(levels), 1e-6)]


def appearance_of(image: torch.Tensor) -> np.ndarray:
    """(channels, 4) of a network's input: three quantiles of its values, and how much neighboring ones differ."""
    return np.array([_channel_appearance(channel.squeeze().float()) for channel in plain_tensor(image)], np.float64)


def structure_values(plan: Plan) -> dict[str, list[int]]:
    """By name, the label values of each structure that the model predicts."""
    return plan.regions or {name: [value] for name, value in plan.labels.items() if value}


def grid_of_sample(sample: Mapping[Any, Any]) -> Grid:
    return sample.get("grid") or grid_of(sample["path"])


def structure_maps(plan: Plan, sample: Mapping[Any, Any]) -> Iterator[tuple[np.ndarray, dict[str, int]]]:
    """A prediction as label maps in R, A, S order, each with its names' values. Each region gets its own."""
    pred = to_ras(label_map_of(sample["pred"], plan.keeps_overlaps), grid_of_sample(sample))
    if plan.region_table is None:
        values = sample.get("label_names", plan.labels)
        yield pred[0], {name: values.get(name, value) for name, value in plan.labels.items() if value}
        return
    for number, name in enumerate(plan.regions):
        yield plan.region_table.predicted(number, pred).view(np.uint8), {name: 1}


def _areas_on_edges(label_map: np.ndarray, largest: int) -> dict[str, np.ndarray]:
    """By the name of an edge, the voxels that each value has on it. A 2D image has four."""
    areas = {}
    for axis, names in enumerate(EDGES):
        for end, name in zip((0, -1), names, strict=True):
            if label_map.shape[axis] > 1:
                areas[name] = np.bincount(np.moveaxis(label_map, axis, 0)[end].ravel(), minlength=largest + 1)
    return areas


def findings_of(plan: Plan, sample: Mapping[Any, Any], appearance: np.ndarray) -> Findings:
    """Of a sample after all postprocessing, whose `pred` is on the grid of its scan."""
    grid = grid_of_sample(sample)
    voxel_volume = abs(np.linalg.det(grid.affine[:3, :3])) / 1000
    axes = max(1, sum(side > 1 for side in grid.shape))
    unknown = np.full((2, len(plan.outputs)), math.nan)
    certainty = dict(zip(plan.outputs, np.asarray(sample.get("certainty", unknown)).T.tolist(), strict=True))
    structures = {}
    for label_map, values in structure_maps(plan, sample):
        found = parts_of(label_map)
        areas = _areas_on_edges(label_map, max(values.values()))
        for name, value in values.items():
            parts = found.get(value, Parts())
            least_area = _CUT_AREA * parts.voxels ** (1 - 1 / axes)
            edges = [edge for edge, area in areas.items() if area[value] > least_area]
            confidence, agreement = certainty[name] if parts.voxels else (math.nan, math.nan)
            structures[name] = StructureFindings(parts, parts.voxels * voxel_volume, edges, confidence, agreement)
    return Findings(structures, appearance, grid)
