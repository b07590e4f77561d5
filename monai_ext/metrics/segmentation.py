"""The Ignite metric over the per-label scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.labels import LabelTable
from monai_ext.metrics.base import CaseMetric, column, pred_and_label
from monai_ext.metrics.label_records import case_columns, overall_scores
from monai_ext.metrics.overlap import Labels, label_totals, plain_tensor
from monai_ext.metrics.surface import surface_table
from monai_ext.regions import NOTHING_COVERED, Regions, drawn_mask
from monai_ext.utils import settings

_FEW_CHANNELS = 8


def _strongest_channel(logits: torch.Tensor) -> torch.Tensor:
    """`argmax(1)`. On a CPU, torch's would double the scores' time in a training step (docs/benchmarks.md)."""
    if logits.shape[1] > _FEW_CHANNELS or logits.device.type != "cpu":
        return logits.max(1).indices.int()
    best, *others = logits.contiguous().unbind(1)
    index = torch.gt(others[0], best, out=torch.empty_like(best))  # comparisons are vectorized only into floats
    for number in range(1, len(others)):
        best = torch.maximum(best, others[number - 1])
        torch.maximum(index, torch.gt(others[number], best, out=torch.empty_like(best)).mul_(number + 1), out=index)
    return index.int()


def _column(batch: Any, key: str) -> Any:
    """A batch's value under `key` for each case; none if it has no such entry."""
    values = column(batch, key)
    return () if values is None else values


def _voxel_edges(label: Any, batch: Any, cases: int, axes: int) -> torch.Tensor:
    """(cases, axes, coordinates): the step in mm from one voxel to the next."""
    edges = torch.eye(axes)
    if (stated := column(batch, "voxel_edges")) is not None:
        edges = torch.stack([torch.as_tensor(case) for case in stated])
    elif (stated := column(batch, "spacing")) is not None:
        edges = torch.stack([torch.as_tensor(case) for case in stated]).reshape(cases, axes).diag_embed()
    elif hasattr(label, "affine"):
        edges = label.affine[..., :-1, :axes].mT
    return edges.cpu().double().expand(cases, axes, -1)


class LabelScores(CaseMetric):
    """Per-label Dice, IoU, precision, recall and volume, and optionally HD95 and surface Dice, keyed by name.

    `dice_<label>` is the mean over the cases that have the label in truth or prediction, `dice` the mean of those over
    the labels, and so on for the others. The background is not scored. `missed_<label>` counts the cases that have
    the label only in the truth, `invented_<label>` those that have it only in the prediction, and `missed` and
    `invented` are their sums. Such a case enters each mean with the worst value, which for HD95 is its diagonal.

    Predictions and truths are (batch, channels, ...) or lists of (channels, ...). One channel is a label map; of
    several, the largest counts, so logits need no postprocessing and the engine no `decollate`. Voxel sizes come from
    the batch's `spacing`, else from a MetaTensor, else they are 1 mm. For a sheared grid, the batch may state
    `voxel_edges` instead, as `affine[:3, :3].T`.

    A label is not scored in a case whose `unknown` in the batch, a flag for each label or region, is set for it. A
    case's `covered` has the true voxels that other labels hide, each as a row of its value and its flat index.

    Args:
        label_names: name -> value.
        ignore_label: voxels with this true value are not scored.
        surface_tolerance: in mm; if given, `hd95` and `surface_dice` are computed too.
        output_transform: picks prediction and truth from the engine's output.
        regions: if given, these are scored in place of the labels, from the true label map and a discrete prediction.
    """

    headline = "dice"

    def __init__(
        self,
        label_names: Labels,
        ignore_label: int | None = None,
        surface_tolerance: float | None = None,
        output_transform: Callable[[Any], Any] = pred_and_label,
        regions: Regions | None = None,
    ) -> None:
        self.table = LabelTable.of(label_names)
        self.ignore_label = ignore_label
        self.regions = regions
        if regions is not None:
            self.table = LabelTable(["background", *regions.names])
            self._binary = LabelScores({"inside": 1}, 2, surface_tolerance)
        tolerance = settings.literal(surface_tolerance)
        self.surface_tolerance = None if tolerance is None else settings.number("surface_tolerance", tolerance, 0)
        super().__init__(output_transform)

    def _values(self, data: torch.Tensor) -> torch.Tensor:
        """(cases, channels, ...) to (cases, ...) label values."""
        if data.shape[1] == 1:
            return data[:, 0]
        channels = self.table.channels(data.shape[1])
        strongest = _strongest_channel(data)
        if channels == self.table.values:
            return strongest
        return torch.tensor(self.table.values, dtype=torch.int32, device=data.device)[strongest]

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        if isinstance(pred, list | tuple):  # the cases may differ in size
            cases = batch if isinstance(batch, list) and len(batch) == len(pred) else [None] * len(pred)
            parts = zip(pred, label, cases, strict=True)
            return torch.cat([self._measure(p, t, [case], single=True) for p, t, case in parts])
        return self._measure(pred, label, batch, single=False)

    def _measure(self, pred: Any, label: Any, batch: Any, single: bool) -> torch.Tensor:
        maps = [plain_tensor(x)[None] if single else plain_tensor(x) for x in (pred, label)]
        if maps[0].shape[2:] != maps[1].shape[2:] or len(maps[0]) != len(maps[1]):
            raise DataError(f"pred {tuple(pred.shape)} and label {tuple(label.shape)} may differ only in channels.")
        covered = [plain_tensor(rows).cpu().numpy() for rows in _column(batch, "covered")]
        covered = covered or [NOTHING_COVERED] * len(maps[1])
        edges = _voxel_edges(label, batch, len(maps[1]), maps[1].ndim - 2)
        if self.regions is not None:
            records = self._measure_regions(self.regions, maps[0].cpu().numpy(), maps[1].cpu().numpy(), covered, edges)
        else:
            records = self._measure_labels(maps[0], maps[1], covered, edges)
        for record, flags in zip(records, _column(batch, "unknown"), strict=False):
            is_unknown = plain_tensor(flags).cpu()[1 - len(self.table) :]
            record[:3, is_unknown] = 0
            record[3:, is_unknown] = torch.nan
        return records

    def _measure_labels(
        self, pred: torch.Tensor, label: torch.Tensor, covered: list[np.ndarray], edges: torch.Tensor
    ) -> torch.Tensor:
        if label.shape[1] > 1 and (label == 1).sum(1, dtype=torch.int16).max() > 1:
            raise DataError(
                "The truth has voxels that are set in several channels, and LabelScores would count only one of them. "
                "For overlapping channels, use MONAI's MeanDice, or give a label map and regions."
            )
        true = self._values(label.to(pred.device))
        has_covered = any(map(len, covered))
        # In this case a channel is a rank, and the values are not needed.
        ranked = pred.shape[1] == len(self.table) and self.surface_tolerance is None and not has_covered
        predicted = _strongest_channel(pred) if ranked else self._values(pred)
        counts = label_totals(predicted.flatten(1), true.flatten(1), self.table, self.ignore_label, ranked).double()
        for number, rows in enumerate(covered if has_covered else ()):
            values, indices = torch.from_numpy(rows).T
            there = predicted[number].flatten().cpu()[indices]
            counts[number, ::2] += label_totals(there[None], values[None], self.table, None)[0, ::2]
        heights = torch.linalg.qr(edges.mT).R.diagonal(dim1=1, dim2=2).abs()  # below the spacing on a sheared grid
        voxel_ml = heights.prod(1) / 1000
        record = [counts, voxel_ml.view(-1, 1, 1).expand_as(counts[:, :1])]
        if self.surface_tolerance is not None:
            surfaces = [
                surface_table(ours, theirs, self.table, own, self.surface_tolerance, self.ignore_label, rows)
                for ours, theirs, own, rows in zip(predicted, true, edges.numpy(), covered, strict=True)
            ]
            record.append(torch.tensor(np.array(surfaces)))
        return torch.cat(record, dim=1)

    def _measure_regions(
        self, regions: Regions, pred: np.ndarray, label: np.ndarray, covered: list[np.ndarray], edges: torch.Tensor
    ) -> torch.Tensor:
        records = []
        nothing = [NOTHING_COVERED] * len(label)
        is_ignored = label == (-1 if self.ignore_label is None else self.ignore_label)
        for number, values in enumerate(regions.members.values()):
            ours = regions.predicted(number, pred.swapaxes(0, 1))[:, None]
            theirs = np.stack([drawn_mask(own, rows, values) for own, rows in zip(label, covered, strict=True)])
            theirs = theirs.astype(np.uint8)
            theirs[is_ignored] = 2
            mask = plain_tensor(ours.view(np.uint8))
            records.append(self._binary._measure_labels(mask, plain_tensor(theirs), nothing, edges))
        return torch.cat(records, dim=2)

    def case_scores(self, records: np.ndarray) -> dict[str, np.ndarray]:
        return case_columns(records, self.table.names[1:])

    def summarize(self, names: list[str], records: np.ndarray) -> dict[str, Any]:
        return overall_scores(records, self.table.names[1:])
