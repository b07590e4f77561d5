"""The scores of one case of labels. Each label is scored within its own box, so labels may overlap and be many."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.label_names import FOREGROUND, WHITE, LabelNames
from monai_ext.evaluation.placing import Side, read_pair
from monai_ext.evaluation.sources import Pair
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Box, Structure, name_key
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.lesions import lesion_counts
from monai_ext.metrics.overlap import MISS_COUNTS, misses_from_totals, scores_from_totals
from monai_ext.metrics.surface import around, boundary_scores, long_axes

LESION_COUNTS = ("lesion_tp", "lesion_fp", "lesion_fn")
COUNTS = (*LESION_COUNTS, *MISS_COUNTS)  # which are summed, where scores are averaged
THRESHOLD_HINT = "Give --threshold 0 for masks or instance numbers, or --threshold 127 for 8-bit probabilities."


class Record(NamedTuple):
    """What is measured of one label in one case. The defaults are those of a label that is in neither map."""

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


def mask_in(box: Box, structures: Sequence[Structure]) -> np.ndarray:
    """The union of some structures, within a box."""
    whole = np.zeros([part.stop - part.start for part in box], bool, order="F")
    for own, mask in (piece for item in structures for piece in item.pieces):
        shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(own, box, strict=True)]
        if all(start < stop for start, stop in shared):
            there, here = (
                tuple(
                    slice(start - part.start, stop - part.start) for (start, stop), part in zip(shared, x, strict=True)
                )
                for x in (box, own)
            )
            whole[there] |= mask[here]
    return whole


@dataclass
class LabelScorer:
    """Scores cases by the `names`, with the surface Dice's `tolerance` in mm and the `lesion_iou` of a match.

    With a `threshold`, the predicted values above it and all true structures make up the one label `FOREGROUND`.
    """

    names: LabelNames
    tolerance: float
    lesion_iou: float
    threshold: float | None = None

    def _assign(self, side: Side, path: object, notes: list[str]) -> dict[str, list[Structure]]:
        notes += side.notes
        if self.threshold is not None:
            items = [item for item in side.items if name_key(item.name) != "background"]
            return {FOREGROUND: [item for item in items if not self.names.is_ignored(item, side.is_plain)]}
        if side.is_plain and (label := self.names.label_of_white(side.items)):
            notes.append(f"{path} has only the value {WHITE}, which counts as {label}.")
            return {label: side.items}
        groups, unknown = self.names.assign(side.items, side.is_plain)
        if unknown and not groups and not side.is_plain:
            raise DataError(
                f"{path} has {abbreviate(unknown)}, and none of the labels {abbreviate(list(self.names.members))}. "
                "Rename its structures, or list them in --labels."
            )
        if unknown:
            text = f"{path} has structures that are not among the labels, and not scored: {abbreviate(unknown)}."
            notes.append(f"{text} {THRESHOLD_HINT}" if side.is_plain and len(self.names.members) == 1 else text)
        return groups

    def read(self, pair: Pair) -> LabelCase:
        grid, pred, truth = read_pair(pair, self.threshold)
        notes: list[str] = []
        ours = self._assign(pred, pair.pred, notes)
        theirs = self._assign(truth, pair.truth, notes)
        if not truth.is_plain and (absent := [label for label in ours if label not in theirs]):
            notes.append(f"{pair.truth} lacks {abbreviate(absent)}, which is taken as absent from the scan.")
        ignored = [item for item in truth.items if self.names.is_ignored(item, truth.is_plain)]
        return LabelCase(grid, ours, theirs, ignored, notes)

    def _record(self, case: LabelCase, label: str) -> Record:
        sides = case.pred.get(label, ()), case.truth.get(label, ())
        if not (box := around(own for side in sides for item in side for own, _ in item.pieces)):
            return Record()
        masks = [mask_in(box, side) for side in sides]
        if case.ignored:
            is_scored = ~mask_in(box, case.ignored)
            masks = [mask & is_scored for mask in masks]
        axes = long_axes(case.grid.shape)[::-1]  # reversed, as the voxels lie in memory
        spacing = case.grid.spacing
        pred, truth = (mask.T.reshape([mask.shape[axis] for axis in axes]) for mask in masks)
        common, predicted, true = (int(np.count_nonzero(mask)) for mask in (pred & truth, pred, truth))
        scan_shape = [case.grid.shape[axis] for axis in axes]
        surface = boundary_scores(pred, truth, [spacing[axis] for axis in axes], self.tolerance, scan_shape)
        lesions = lesion_counts(pred, truth, self.lesion_iou)
        return Record(common, predicted, true, math.prod(spacing) / 1000, *surface, *lesions, case.grid.is_placed)

    def __call__(self, pair: Pair) -> tuple[dict[str, Record], list[str]]:
        """The records of the labels that the case has, and the notes on its files."""
        case = self.read(pair)
        return {label: self._record(case, label) for label in {**case.truth, **case.pred}}, case.notes


def scores_by_label(cases: Sequence[Mapping[str, Record]], labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Each kind of score as (cases, labels)."""
    records = np.array([[case.get(label, Record()) for label in labels] for case in cases], np.float64)
    records = records.reshape(len(cases), len(labels), len(Record._fields)).transpose(0, 2, 1)
    scores = scores_from_totals(records[:, :3], records[:, 3])
    scores |= {"hd95": records[:, 4], "surface_dice": records[:, 5]}
    found, invented, missed = records[:, 6:9].transpose(1, 0, 2)
    with np.errstate(invalid="ignore"):
        scores["lesion_f1"] = 2 * found / (2 * found + invented + missed)
    scores |= dict(zip(LESION_COUNTS, (x.astype(int) for x in (found, invented, missed)), strict=True))
    return scores | misses_from_totals(records[:, :3])


def flattened(scores: Mapping[str, np.ndarray], labels: Sequence[str]) -> dict[str, float]:
    """Turn each (labels,) into one entry per label, after its mean over the labels or, for counts, its sum."""
    flat = {}
    for kind, values in scores.items():
        if not kind.endswith("volume"):
            flat[kind] = (values.sum() if kind in COUNTS else mean_of_known(values)).item()
        flat |= {sys.intern(f"{kind}_{label}"): value for label, value in zip(labels, values.tolist(), strict=True)}
    return flat
