"""Which flips are safe, and which labels change places under one, going by where the labels lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from monai_ext.datasets.volumes.statistics import CaseStatistics

_MOST_CASES = 200
_AGREEMENT = 0.9  # of the cases that have both labels
_SIZE_RATIO = 1.6
_MIDDLE = 0.3, 0.7  # of a scan's sides


class Positions:
    """Where the labels lie in some cases, from the boxes around them.

    The middle of the scan counts as one more label, the last, so that a label can keep to one side all by itself.
    """

    def __init__(self, all_stats: Sequence[CaseStatistics], values: Sequence[int]) -> None:
        cases = all_stats[:: len(all_stats) // _MOST_CASES + 1]
        self.values, places = list(values), {value: number for number, value in enumerate(values)}
        self._boxes = np.full((len(values) + 1, len(cases), 3, 2), np.nan)
        self._volumes = np.full((len(values), len(cases)), np.nan)
        for case, stats in enumerate(cases):
            self._boxes[-1, case] = np.outer(np.multiply(stats.shape, stats.spacing), _MIDDLE)
            for value, count, box in zip(stats.values, stats.counts, stats.boxes, strict=False):
                if value in places:
                    self._boxes[places[value], case] = np.multiply(box, np.array(stats.spacing)[:, None])
                    self._volumes[places[value], case] = count
        self._centers, self._sides = self._boxes.mean(-1), np.diff(self._boxes)[..., 0]

    def order(self, axis: int) -> np.ndarray:
        """(labels, labels): 1 where the first nearly always lies beyond the second, -1 for the reverse, else 0."""
        centers, sides = self._centers[..., axis], self._sides[..., axis]
        order = np.zeros((len(centers), len(centers)), int)
        for number, (center, side) in enumerate(zip(centers, sides, strict=True)):
            gaps, shared = center - centers, np.maximum(1, np.isfinite(center + centers).sum(1))
            for sign in (1, -1):
                order[number] += sign * ((sign * gaps > (side + sides) / 8).sum(1) >= _AGREEMENT * shared)
        return order

    def _unlikeness(self, one: int, other: int) -> float:
        """Below 1 for two labels of one size and shape that lie level with each other on the two other axes."""
        both = np.isfinite(self._volumes[one] + self._volumes[other])
        sizes = [np.c_[self._volumes[number, both], self._sides[number, both]] for number in (one, other)]
        ratio = np.abs(np.median(np.log(sizes[0] / sizes[1]), 0)).max()
        offsets = (self._centers[one, both] - self._centers[other, both]) / (
            self._sides[one, both] + self._sides[other, both]
        )
        return float(max(ratio / np.log(_SIZE_RATIO), 4 * np.abs(np.median(offsets, 0)[1:]).max()))

    def _is_mirror_of_all(self, one: int, other: int, partners: np.ndarray) -> bool:
        """Whether the other pairs and the single labels lie around the middle of this pair, and not around one end."""
        centers = self._centers[:-1, :, 0]
        offsets = (centers + centers[partners[:-1]] - centers[one] - centers[other]) / (centers[one] - centers[other])
        return all(abs(np.nanmedian(own)) < 0.5 for own in offsets if np.isfinite(own).any())

    def left_and_right(self) -> list[list[int]] | None:
        """The pairs of values that a flip of the first axis exchanges. None if it would put one on a wrong side."""
        order, partners = self.order(0), np.arange(len(self.values) + 1)
        opposed = [(i, j) for i, j in itertools.combinations(range(len(self.values)), 2) if order[i, j]]
        for unlikeness, one, other in sorted((self._unlikeness(*pair), *pair) for pair in opposed):
            if unlikeness < 1 and (partners[one], partners[other]) == (one, other):
                partners[[one, other]] = other, one
        mirrored = -order[np.ix_(partners, partners)]
        pairs = [(one, other) for one, other in enumerate(partners.tolist()) if one < other]
        if (mirrored * order < 0).any() or not all(self._is_mirror_of_all(*pair, partners) for pair in pairs):
            return None
        return [[self.values[one], self.values[other]] for one, other in pairs]
