"""Which flips are safe, and which labels change places under one, going by where the labels lie."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monai_ext.cases.scans.statistics import CaseStatistics

MOST_COMPARED_LABELS = 512  # each is compared with each, so with more of them nothing is mirrored
_MOST_CASES = 200
_AGREEMENT = 0.9  # of the cases that have both labels
_SIZE_RATIO = 1.6
_MIDDLE = 0.3, 0.7  # of a scan's sides


def _median(values: np.ndarray) -> np.ndarray:
    """Over the cases, which are axis 1, without the NaNs. `np.nanmedian` would go through the rows one by one."""
    ordered = np.sort(values, axis=1)
    count = (~np.isnan(values)).sum(1, keepdims=True)
    lower = np.take_along_axis(ordered, (count - 1) // 2, axis=1)
    upper = np.take_along_axis(ordered, count // 2, axis=1)
    return (lower + upper)[:, 0] / 2


def _pairs(partners: np.ndarray) -> list[tuple[int, int]]:
    return [(one, other) for one, other in enumerate(partners.tolist()) if one < other]


class Positions:
    """Where the labels lie in some cases, from the boxes around them.

    The middle of the scan counts as one more label, the last, so that a label can keep to one side all by itself.
    """

    def __init__(self, all_stats: Sequence[CaseStatistics], values: Sequence[int]) -> None:
        cases = all_stats[:: len(all_stats) // _MOST_CASES + 1]
        self.values = list(values)
        places = {value: number for number, value in enumerate(values)}
        self._boxes = np.full((len(values) + 1, len(cases), 3, 2), np.nan)
        self._volumes = np.full((len(values), len(cases)), np.nan)
        for case, stats in enumerate(cases):
            self._boxes[-1, case] = np.outer(np.multiply(stats.shape, stats.spacing), _MIDDLE)
            for value, count, box in zip(stats.values, stats.counts, stats.boxes, strict=False):
                if value in places:
                    self._boxes[places[value], case] = np.multiply(box, np.array(stats.spacing)[:, None])
                    self._volumes[places[value], case] = count
        self._centers = self._boxes.mean(-1)
        self._sides = np.diff(self._boxes)[..., 0]

    def order(self, axis: int) -> np.ndarray:
        """(labels, labels): 1 where the first nearly always lies beyond the second, -1 for the reverse, else 0.

        Two labels that no case has together are compared by where they usually lie in their scans.
        """
        centers = self._centers[..., axis]
        sides = self._sides[..., axis]
        order = np.zeros((len(centers), len(centers)), int)
        usual_centers = _median(centers - centers[-1])
        usual_sides = _median(sides)
        for number, (center, side) in enumerate(zip(centers, sides, strict=True)):
            gaps = center - centers
            usual_gaps = usual_centers[number] - usual_centers
            shared = np.isfinite(gaps).sum(1)
            for sign in (1, -1):
                is_always = (sign * gaps > (side + sides) / 8).sum(1) >= _AGREEMENT * shared
                is_usually = sign * usual_gaps > (usual_sides[number] + usual_sides) / 4
                order[number] += sign * np.where(shared, is_always, is_usually)
        return order

    def has_order(self, axis: int) -> bool:
        """Whether some label keeps to one end of an axis. With too many labels to compare, that is assumed."""
        return len(self.values) > MOST_COMPARED_LABELS or bool(self.order(axis).any())

    def _unlikeness(self, one: int, others: np.ndarray) -> np.ndarray:
        """For each of the `others`, below 1 if it has the size and shape of label `one`, and lies level with it."""
        volumes = np.abs(_median(np.log(self._volumes[one] / self._volumes[others])))
        sides = np.abs(_median(np.log(self._sides[one] / self._sides[others])))
        offsets = (self._centers[one] - self._centers[others]) / (self._sides[one] + self._sides[others])
        ratios = np.maximum(volumes, sides.max(1))
        return np.maximum(ratios / np.log(_SIZE_RATIO), 4 * np.abs(_median(offsets[..., 1:])).max(1))

    def _partners(self, order: np.ndarray) -> np.ndarray:
        """For each label the number of its twin on the other side, or its own. The most alike are paired first."""
        count = len(self.values)
        alike = []
        for one in range(count):
            opposed = one + 1 + np.flatnonzero(order[one, one + 1 : count])
            unlikeness = self._unlikeness(one, opposed)
            alike += [(unlikeness[n], one, opposed[n]) for n in np.flatnonzero(unlikeness < 1)]
        partners = np.arange(count + 1)
        for _, one, other in sorted(alike):
            if partners[one] == one and partners[other] == other:
                partners[[one, other]] = other, one
        return partners

    def _is_mirror_of_all(self, one: int, other: int, partners: np.ndarray) -> bool:
        """Whether the other pairs and the single labels lie around the middle of this pair, and not around one end."""
        centers = self._centers[:-1, :, 0]
        offsets = (centers + centers[partners[:-1]] - centers[one] - centers[other]) / (centers[one] - centers[other])
        return bool((np.abs(_median(offsets[np.isfinite(offsets).any(1)])) < 0.5).all())

    def twins(self) -> list[list[int]]:
        """The pairs of values whose labels are alike and lie on opposite sides of the first axis."""
        if len(self.values) > MOST_COMPARED_LABELS:
            return []
        return [[self.values[one], self.values[other]] for one, other in _pairs(self._partners(self.order(0)))]

    def left_and_right(self) -> list[list[int]] | None:
        """The pairs of values that a flip of the first axis exchanges. None if it may put one on a wrong side."""
        if len(self.values) > MOST_COMPARED_LABELS:
            return None
        order = self.order(0)
        partners = self._partners(order)
        pairs = _pairs(partners)
        mirrored = -order[np.ix_(partners, partners)]
        if (mirrored * order < 0).any() or not all(self._is_mirror_of_all(*pair, partners) for pair in pairs):
            return None
        return [[self.values[one], self.values[other]] for one, other in pairs]
