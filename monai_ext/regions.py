"""Structures that may overlap, each of which a network predicts with a sigmoid of its own.

A truth is a label map of values. Where labels overlap it shows one, and a table of `covered` voxels has the others:
a row for each, with its label's value and its flat index in the map, in C order.

In training, and in a prediction of overlapping structures, a voxel has a code instead: a bit for each region.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.errors import SettingError

BITS = 24  # in each channel of codes; more would not survive a warp in float32
NOTHING_COVERED = np.empty((0, 2), np.int32)


def drawn_mask(label_map: np.ndarray, covered: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Where any of these values is drawn, in the label map or among its `covered` voxels."""
    mask = label_map == values[0] if len(values) == 1 else np.isin(label_map, values)
    mask.flat[covered[np.isin(covered[:, 0], values), 1]] = True
    return mask


def bit_of(codes: Any, number: int) -> Any:
    """0 or 1 for the region of this number, from an array or a tensor of codes (channels, ...)."""
    return codes[number // BITS] >> number % BITS & 1


class Regions:
    """Named sets of a label map's values.

    Args:
        members: name -> the values that make up the region, in the order of the network's channels.
        painted: nnU-Net's `regions_class_order`: for each region the value that it is painted with, later over
            earlier. Without it a prediction holds codes, so that its structures may overlap.

    Raises:
        SettingError: for a `painted` of another length.
    """

    def __init__(self, members: Mapping[str, Sequence[int]], painted: Sequence[int] | None = None) -> None:
        self.members = {name: list(values) for name, values in members.items()}
        self.names = tuple(members)
        self.painted = None if painted is None else list(painted)
        if painted is not None and len(painted) != len(self):
            raise SettingError(
                f"regions_class_order needs one value for each of the {len(self)} regions, got {painted}."
            )

    def __len__(self) -> int:
        return len(self.names)

    def masks(self, values: np.ndarray) -> np.ndarray:
        """(regions, ...): whether each of some label values is in each region."""
        return np.stack([np.isin(values, members) for members in self.members.values()])

    def last_of(self, values: np.ndarray) -> np.ndarray:
        """For each of some label values, the number from 1 of the last region that holds it, or 0."""
        return (np.moveaxis(self.masks(values), 0, -1) * np.arange(1, len(self) + 1)).max(-1)

    def predicted(self, number: int, pred: np.ndarray) -> np.ndarray:
        """(...): where a prediction (channels, ...) is in the region of this number."""
        if self.painted is None:
            return bit_of(pred if pred.dtype.kind in "iu" else pred.astype(np.int32), number).astype(bool)
        return np.isin(pred[0], self.members[self.names[number]])

    def codes(self, label_map: np.ndarray, covered: np.ndarray, ignore_label: int | None = None) -> np.ndarray:
        """(channels, ...): the codes of a truth (...), in a signed type. They are -1 where it is unannotated."""
        kind = np.min_scalar_type(-(2 ** min(len(self), BITS)))
        codes = np.zeros((-(-len(self) // BITS), *label_map.shape), kind)
        for number, values in enumerate(self.members.values()):
            codes[number // BITS][drawn_mask(label_map, covered, values)] += 2 ** (number % BITS)
        if ignore_label is not None:
            codes[:, label_map == ignore_label] = -1
        return codes
