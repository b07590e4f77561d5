"""The scores of one case of labels. Each label is scored within its own box, so labels may overlap and be many."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monai_ext.cases.table import Case
from monai_ext.errors import abbreviate
from monai_ext.evaluation.label_names import FOREGROUND, WHITE, LabelNames
from monai_ext.evaluation.placing import Side, read_pair
from monai_ext.evaluation.sources import Pair
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Box, Structure, name_key
from monai_ext.metrics.lesions import lesion_counts
from monai_ext.metrics.surface import around, boundary_scores

THRESHOLD_HINT = "Give --threshold 0 for masks or instance numbers, or --threshold 127 for 8-bit probabilities."


class Record(NamedTuple):
    """What is measured of one label in one case, as `label_records` takes it, and whether the scan has a pixel size.

    The defaults are those of a label that is in neither map. One that is unknown has NaN as its `voxel_ml`.
    """

    common: int = 0
    predicted: int = 0
    true: int = 0
    voxel_ml: float = 0.0
    hd95: float = math.nan
    surface_dice: float = math.nan
    lesion_tp: int = 0
    lesion_fp: int = 0
    lesion_fn: int = 0
    has_pixel_size: bool = False


class LabelCase(NamedTuple):
    """A case's grid, its predicted and true structures by label, those that are not scored, and notes on its files."""

    grid: Grid
    pred: Mapping[str, Sequence[Structure]]
    truth: Mapping[str, Sequence[Structure]]
    ignored: Sequence[Structure]
    notes: list[str]


def _within(box: Box, other: Box) -> Box:
    """The part of an array over the `other` box that lies in `box`."""
    return tuple(slice(max(0, a.start - b.start), max(0, a.stop - b.start)) for a, b in zip(box, other, strict=True))


def _mask_in(box: Box, structures: Sequence[Structure]) -> np.ndarray:
    """The union of some structures within a box, with the axes reversed, as the voxels lie in memory."""
    whole = np.zeros([part.stop - part.start for part in box], bool, order="F")
    for item in structures:
        for own, mask in item.pieces:
            whole[_within(own, box)] |= mask[_within(box, own)]
    return whole.T


@dataclass
class LabelScorer:
    """Scores cases by the `names`, with the surface Dice's `tolerance` in mm and the `lesion_iou` of a match.

    With a `threshold`, the predicted values above it and all true structures make up the one label `FOREGROUND`.
    """

    names: LabelNames
    tolerance: float
    lesion_iou: float
    threshold: float | None = None

    def _assign(self, side: Side, path: object, case: Case, notes: list[str]) -> dict[str, list[Structure]]:
        notes += side.notes
        if self.threshold is not None:
            items = [item for item in side.items if name_key(item.name) != "background"]
            return {FOREGROUND: [item for item in items if not self.names.is_ignored(item, side.is_plain, case)]}
        if side.is_plain and not case.recoding and (label := self.names.label_of_white(side.items)):
            notes.append(f"{path} has only the value {WHITE}, which counts as {label}.")
            return {label: side.items}
        groups, others = self.names.assign(side.items, side.is_plain, case)
        if others:
            text = f"{path} has structures that are not among the labels, and not scored: {abbreviate(others)}."
            notes.append(f"{text} {THRESHOLD_HINT}" if side.is_plain and len(self.names.members) == 1 else text)
        return groups

    def read(self, pair: Pair) -> LabelCase:
        """The case, without the labels that are unknown in it."""
        of_pred = None
        of_truth = None
        if self.threshold is None:
            of_pred = self.names.needed_in(pair.pred, pair.predicted_case)
            of_truth = self.names.needed_in(pair.truth, pair.true_case)
        grid, pred, truth = read_pair(pair, of_pred, of_truth, self.threshold)
        notes: list[str] = []
        ours = self._assign(pred, pair.pred, pair.predicted_case, notes)
        theirs = self._assign(truth, pair.truth, pair.true_case, notes)
        for label in pair.true_case.unknown:
            ours.pop(label, None)
            theirs.pop(label, None)
        ignored = [item for item in truth.items if self.names.is_ignored(item, truth.is_plain, pair.true_case)]
        return LabelCase(grid, ours, theirs, ignored, notes)

    def _record(self, case: LabelCase, label: str) -> Record:
        sides = case.pred.get(label, ()), case.truth.get(label, ())
        if not (box := around(own for side in sides for item in side for own, _ in item.pieces)):
            return Record()
        is_scored = ~_mask_in(box, case.ignored)
        pred, truth = (_mask_in(box, side) & is_scored for side in sides)
        counts = map(np.count_nonzero, (pred & truth, pred, truth))
        grid = case.grid
        surface = boundary_scores(pred, truth, grid.voxel_edges[::-1], self.tolerance, grid.shape[::-1])
        lesions = lesion_counts(pred, truth, self.lesion_iou)
        return Record._make([*counts, grid.voxel_ml, *surface, *lesions, grid.is_placed])

    def __call__(self, pair: Pair) -> tuple[dict[str, Record], list[str]]:
        """The records of the labels that the case has or leaves unknown, and the notes on its files."""
        case = self.read(pair)
        records = {label: self._record(case, label) for label in {**case.truth, **case.pred}}
        unknown = Record(voxel_ml=math.nan, has_pixel_size=case.grid.is_placed)
        return records | dict.fromkeys(pair.true_case.unknown, unknown), case.notes
