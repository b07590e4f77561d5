"""How sure a network is of each label, and how far an ensemble's members agree, added up slab by slab."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from monai_ext.tasks.segmentation.prediction.decoding import largest_channel

_FAINT = 0.01  # a label with a lower probability is not counted, so that the size of the background does not matter
_FAINT_LOGIT = math.log(_FAINT / (1 - _FAINT))
_CACHED_VALUES = 2**20
_SLAB_VALUES = 2**24


class Certainty:
    """For each of a network's `outputs`, its confidence and its members' agreement.

    The confidence is the overlap of a label's probabilities with the voxels that get the label: twice their sum there,
    over their whole sum plus the number of those voxels. In each voxel the two likeliest labels share the probability,
    so that no softmax over all labels is needed. An ensemble's sums run over all its members.

    The agreement is the Dice of the members' labels, pooled over all pairs of members.
    """

    def __init__(self, outputs: int, are_regions: bool) -> None:
        self.are_regions = are_regions
        self._inside = np.zeros(outputs)
        self._outside = np.zeros(outputs)
        self._voxels = np.zeros(outputs)
        self._agreeing = np.zeros(outputs)
        self._members = 1

    def _by_output(self, channels: torch.Tensor, weights: torch.Tensor | None = None) -> np.ndarray:
        """Summed on the host, since a GPU's sums by index are not repeatable."""
        summed = None if weights is None else weights.cpu().numpy()
        return np.bincount(channels.cpu().numpy(), summed, len(self._voxels))

    def _add_labels(self, rows: torch.Tensor) -> torch.Tensor:
        is_near = rows[:, 1:].amax(1) - rows[:, 0] > _FAINT_LOGIT
        near = is_near.nonzero()[:, 0]
        logits = rows.index_select(0, near)
        first = largest_channel(logits)[:, None]
        lead = logits.gather(1, first)
        second = largest_channel(logits.scatter_(1, first, -math.inf))[:, None]
        share = (lead - logits.gather(1, second)).sigmoid()[:, 0]
        self._voxels += self._by_output(first[:, 0])
        self._inside += self._by_output(first[:, 0], share)
        self._outside += self._by_output(second[:, 0], (1 - share) * (1 - share > _FAINT))
        return torch.zeros_like(is_near, dtype=torch.int16).masked_scatter_(is_near, first.short())

    def _add_regions(self, rows: torch.Tensor) -> torch.Tensor:
        logits = rows[rows.amax(1) > _FAINT_LOGIT]
        shares = logits.sigmoid() * (logits > _FAINT_LOGIT)
        is_inside = logits > 0
        self._voxels += is_inside.sum(0).cpu().numpy()
        self._inside += (shares * is_inside).sum(0).cpu().numpy()
        self._outside += (shares * ~is_inside).sum(0).cpu().numpy()
        return rows > 0

    def add(self, logits: torch.Tensor) -> torch.Tensor:
        """Count one member's logits (..., outputs), and return its labels for `compare`."""
        rows = logits.detach().float().flatten(0, -2)
        step = max(1, _CACHED_VALUES // rows.shape[1]) if rows.is_cpu else len(rows)
        add_rows = self._add_regions if self.are_regions else self._add_labels
        return torch.cat([add_rows(chunk) for chunk in rows.split(step)])

    def add_probabilities(self, probabilities: torch.Tensor) -> torch.Tensor:
        return self.add(probabilities.logit(1e-7) if self.are_regions else probabilities.clamp(min=1e-30).log_())

    def compare(self, labels: Sequence[torch.Tensor]) -> None:
        """Count where the members agree, from what `add` gave for the same voxels."""
        self._members = len(labels)
        for one, other in itertools.combinations(labels, 2):
            if self.are_regions:
                self._agreeing += (one & other).sum(0).cpu().numpy()
            else:
                self._agreeing += self._by_output(one[(one == other) & (one > 0)])

    def result(self) -> torch.Tensor:
        """(2, outputs): the confidence and the agreement. NaN is for a label that no member gives, or one member."""
        voxels = np.where(self._voxels > 0, self._voxels, math.nan)
        confidence = 2 * self._inside / (self._inside + self._outside + voxels)
        agreement = 2 * self._agreeing / (voxels * (self._members - 1 or math.nan))
        return torch.tensor(np.stack([confidence, agreement]))


def certainty_of(values: torch.Tensor, are_regions: bool, are_probabilities: bool = False) -> torch.Tensor:
    """The `Certainty.result` of one model's whole output (outputs, X, Y, Z)."""
    certainty = Certainty(len(values), are_regions)
    count = certainty.add_probabilities if are_probabilities else certainty.add
    for slab in values.movedim(0, -1).split(max(1, _SLAB_VALUES // values[:, 0].numel())):
        count(slab)
    return certainty.result()
