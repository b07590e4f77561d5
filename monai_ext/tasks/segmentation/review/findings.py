"""What is measured of a prediction and its scan, with no further pass of the network."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_ext.cases.scans.extents import content_box
from monai_ext.cases.scans.parts import Parts, parts_of
from monai_ext.io.geometry import Grid, ras_extent, to_ras
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.regions import Regions, bit_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.label_maps import grid_of_sample, label_map_of
from monai_ext.volumes.preprocessing import index_of

Box = Sequence[Sequence[int]]  # by axis, the first index and the end

_EDGES = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))  # by axis, the low end first
QUANTILES = (0.1, 0.5, 0.9)
_CUT_AREA = 0.1  # of a face of the cube that has a structure's volume; less only touches the edge
_SAMPLED_VOXELS = 50_000
_UNKNOWN = (math.nan, math.nan)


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


def ras_prediction(plan: Plan, sample: Mapping[Any, Any]) -> np.ndarray:
    """(channels, R, A, S)."""
    return to_ras(label_map_of(sample["pred"], plan.keeps_overlaps), grid_of_sample(sample))


def label_values(plan: Plan, sample: Mapping[Any, Any]) -> dict[str, int]:
    """By name, the value that each exclusive label has in a sample's prediction."""
    values = sample.get("label_names", plan.labels)
    return {name: values.get(name, value) for name, value in plan.labels.items() if value}


def _region_boxes(regions: Regions, pred: np.ndarray) -> Iterator[Box]:
    """A box around each region, so that none takes a pass over the whole scan. Painted ones are few, and share one."""
    if regions.painted is not None:
        yield from [content_box(pred[0] != 0, 0)] * len(regions)
        return
    columns = np.bitwise_or.reduce(pred, 3)
    profiles = [np.bitwise_or.reduce(columns, 2), np.bitwise_or.reduce(columns, 1), np.bitwise_or.reduce(pred, (1, 2))]
    for number in range(len(regions)):
        places = [np.flatnonzero(bit_of(profile, number)) for profile in profiles]
        yield [[own[0], own[-1] + 1] if len(own) else [0, 1] for own in places]


def _label_maps(plan: Plan, sample: Mapping[Any, Any]) -> Iterator[tuple[np.ndarray, Box, dict[str, int]]]:
    """Parts of a prediction, each with its place and its names' values. Each region gets its own."""
    pred = ras_prediction(plan, sample)
    regions = plan.region_table
    if regions is None:
        yield pred[0], [[0, side] for side in pred.shape[1:]], label_values(plan, sample)
        return
    for number, box in enumerate(_region_boxes(regions, pred)):
        yield regions.predicted(number, pred[index_of(box)]).view(np.uint8), box, {regions.names[number]: 1}


def reached_edges(box: Box, shape: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """The edges of a scan that a box reaches, each with its name, its axis and its index. A 2D image has four."""
    for axis, ((first, end), side, (low, high)) in enumerate(zip(box, shape, _EDGES, strict=True)):
        if first == 0 and side > 1:
            yield low, axis, 0
        if end == side > 1:
            yield high, axis, -1


def findings_of(plan: Plan, sample: Mapping[Any, Any], appearance: np.ndarray) -> Findings:
    """Of a sample after all postprocessing, whose `pred` is on the grid of its scan.

    A value that the postprocessing has brought in is called `label_<value>`.
    """
    grid = grid_of_sample(sample)
    axes = max(1, sum(side > 1 for side in grid.shape))
    certainty = dict(zip(plan.outputs, np.transpose(sample.get("certainty", [[]])).tolist(), strict=False))
    structures = {}
    for label_map, box, values in _label_maps(plan, sample):
        found = parts_of(label_map)
        values |= {f"label_{value}": value for value in sorted(found.keys() - set(values.values()))}
        areas = {
            edge: np.bincount(np.moveaxis(label_map, axis, 0)[index].ravel(), minlength=max(values.values()) + 1)
            for edge, axis, index in reached_edges(box, ras_extent(grid)[0])
        }
        for name, value in values.items():
            parts = found.get(value, Parts())
            least_area = _CUT_AREA * parts.voxels ** (1 - 1 / axes)
            edges = [edge for edge, area in areas.items() if area[value] > least_area]
            confidence, agreement = certainty.get(name, _UNKNOWN) if parts.voxels else _UNKNOWN
            structures[name] = StructureFindings(parts, parts.voxels * grid.voxel_ml, edges, confidence, agreement)
    return Findings(structures, appearance, grid)
