"""Keeping only the largest connected part of a label, where its truth has one part and validation gains."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ignite.engine import Events
from scipy import ndimage

from monai_ext.cases.table import Case
from monai_ext.handlers.reading import has_new_best
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.shared_work import map_shared
from monai_ext.tasks.segmentation.datasets import PreprocessedCases, truth_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.workflow.run import Run

_LEAST_GAIN = 0.001  # in Dice, on average
_MOST_LOSS = 0.01  # in Dice, in any case
_FEWEST_CASES = 3

logger = logging.getLogger(__name__)


def _strays(label_map: np.ndarray, values: Sequence[int]) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray]]:
    """For each value that occurs: its box, and there the voxels outside its largest part. Corners connect."""
    boxes = ndimage.find_objects(label_map, max(values))
    for value in (value for value in values if boxes[value - 1] is not None):
        parts, _ = ndimage.label(label_map[boxes[value - 1]] == value, np.ones((3,) * label_map.ndim))
        yield value, boxes[value - 1], (parts > 0) & (parts != 1 + np.bincount(parts.ravel())[1:].argmax())


def keep_largest(label_map: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Set all but the largest part of each of these values to 0, in place."""
    for _, box, strays in _strays(label_map, values):
        label_map[box][strays] = 0
    return label_map


def keep_largest_of_union(label_map: np.ndarray, values: Sequence[int]) -> None:
    """Set all but the largest part of these values together to 0, in place. Parts that tie all stay."""
    parts, count = ndimage.label(np.isin(label_map, values), np.ones((3,) * label_map.ndim))
    if count > 1:
        sizes = np.bincount(parts.ravel())
        is_stray = sizes < sizes[1:].max()
        is_stray[0] = False
        label_map[is_stray[parts]] = 0


class ComponentChooser:
    """At each new best validation, notes in the `plan` the labels whose Dice rises if only their largest part is kept.

    A label is chosen if its mean rises, no case falls by over 0.01, and its truth has several parts in none of the
    config's `train#cases` and `validate#cases`. The `run` saves the plan. Training's own scores are without this step.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run = run
        self.plan = plan
        self._gains: list[dict[int, float]] = []
        self._is_one_part: dict[int, bool] = {}

    def attach(self, evaluator: Any) -> None:
        if self.run.mode == "train" and self.plan.chooses_components and not self.plan.regions:
            self.plan.is_choosing_components = True
            evaluator.add_event_handler(Events.STARTED, self._gains.clear)
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._add)
            evaluator.add_event_handler(Events.COMPLETED, self._choose)

    def _add(self, evaluator: Any) -> None:
        if not isinstance(evaluator.state.output, list):
            return
        for case, item in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            pred, truth = (plain_tensor(item[key]).cpu().numpy() for key in ("pred", "label"))
            if len(pred) > 1 or pred.shape != truth.shape:  # a postprocessing of the user's own has made channels
                continue
            gains = {}
            pred = pred[0] if pred.dtype.kind != "f" else pred[0].astype(np.int32)
            truth = truth[0]
            is_unknown = case.get("unknown", np.zeros(len(self.plan.table), bool))
            drawn = [value for rank, value in enumerate(self.plan.table.values) if rank and not is_unknown[rank]]
            for value, box, strays in _strays(pred, drawn) if drawn else ():
                gains[value] = 0.0
                if strays.any():
                    is_known = truth[box] != self.plan.ignore_label
                    is_true = truth[box] == value
                    before = (pred[box] == value) & is_known
                    true = np.count_nonzero(truth == value)
                    old, new = (2 * (m & is_true).sum() / max(1, m.sum() + true) for m in (before, before & ~strays))
                    gains[value] = float(new - old)
            self._gains.append(gains)

    def _count_true_parts(self, values: Sequence[int]) -> None:
        """Note for each of these values whether it has at most one part in every case. All ranks share the work.

        The files are read, since resampling may join parts or lose a small one.
        """
        sides = [self.run.config.value(name) for name in ("train#cases", "validate#cases") if name in self.run.config]
        if len(sides) < 2 or not all(isinstance(side, PreprocessedCases) for side in sides):
            self._is_one_part |= dict.fromkeys(values, False)  # the truth is not known
            return
        settled: set[int] = set()  # by this rank, which need not look for them again

        def split_in(case: Case) -> list[int]:
            if not (undecided := [value for value in values if value not in settled]):
                return []
            truth = truth_of(case, self.plan)["label"][0].numpy()
            found = [value for value, _, strays in _strays(truth, undecided) if strays.any()]
            settled.update(found)
            return found

        cases = [case for side in sides for case in side.cases]
        split = set().union(*map_shared(split_in, cases, self.run.world, "Counting the labels' parts"))
        self._is_one_part |= {value: value not in split for value in values}

    def _choose(self, evaluator: Any) -> None:
        cases = [case for rank in evaluator.world.gather(self._gains) for case in rank]
        if not evaluator.world.gather(has_new_best(evaluator))[0]:
            return
        gaining = {}
        for name, value in self.plan.labels.items():
            gains = [case[value] for case in cases if value in case]
            if len(gains) >= _FEWEST_CASES and np.mean(gains) >= _LEAST_GAIN and min(gains) >= -_MOST_LOSS:
                gaining[name] = value
        if uncounted := [value for value in gaining.values() if value not in self._is_one_part]:
            self._count_true_parts(uncounted)
        chosen = [name for name, value in gaining.items() if self._is_one_part[value]]
        if evaluator.state.rank == 0 and chosen != self.plan.largest_component:
            logger.info("Predictions will keep only the largest part of: %s.", ", ".join(chosen) or "no label")
            self.plan.largest_component = chosen
            self.plan.save(self.run.model_dir)
