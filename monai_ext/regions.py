"""Structures that may overlap, each of which a network predicts with a sigmoid of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from monai_ext.errors import SettingError

MAX_REGIONS = 20


class Regions:
    """Named sets of a label map's values. A voxel's code has bit n set if it lies in region n.

    Args:
        members: name -> the values that make up the region, in the order of the network's channels.
        painted: nnU-Net's `regions_class_order`: for each region the value that it is painted with, later over
            earlier. Without it the label maps hold the codes themselves, and the members are the bits.

    Raises:
        SettingError: for too many regions, or a `painted` of another length.
    """

    def __init__(self, members: Mapping[str, Sequence[int]], painted: Sequence[int] | None = None) -> None:
        self.members = {name: list(values) for name, values in members.items()}
        self.names = tuple(members)
        self.painted = None if painted is None else list(painted)
        if len(self) > MAX_REGIONS:
            raise SettingError(
                f"There are {len(self)} regions, and the limit is {MAX_REGIONS}. Pick some with --labels."
            )
        if painted is not None and len(painted) != len(self):
            raise SettingError(
                f"regions_class_order needs one value for each of the {len(self)} regions, got {painted}."
            )

    def __len__(self) -> int:
        return len(self.names)

    def holds(self, number: int, label_map: np.ndarray) -> np.ndarray:
        """Where a label map is in the region of this number."""
        if self.painted is None:
            return (label_map.astype(np.int32, copy=False) >> number & 1).astype(bool)
        return np.isin(label_map, self.members[self.names[number]])

    def codes(self, label_map: np.ndarray, ignore_label: int | None = None) -> np.ndarray:
        """Each voxel's code, in a signed type; -1 where it is unannotated."""
        codes = np.zeros(label_map.shape, np.min_scalar_type(-(2 ** len(self))))
        for number in range(len(self)):
            codes[self.holds(number, label_map)] += 2**number
        if ignore_label is not None:
            codes[label_map == ignore_label] = -1
        return codes

    def values(self) -> np.ndarray:
        """For each code, the value that a label map gets."""
        codes = np.arange(2 ** len(self))
        values = codes if self.painted is None else np.zeros_like(codes)
        for number, value in enumerate(self.painted or ()):
            values[codes >> number & 1 == 1] = value
        return values
