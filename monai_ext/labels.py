"""One checked table that ties together a label's name, its value in files and its network channel."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ext.errors import DataError, SettingError

MAX_LABEL_VALUE = 2**24 - 1  # the largest that survives MONAI's float32 label maps


def color_of(number: int) -> tuple[int, int, int]:
    """Hues a golden angle apart, so that neighboring labels differ."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.382 * number - 0.3) % 1, 0.85, 1))
    return red, green, blue


def _as_value(item: Any) -> int | None:
    """Read 3, 3.0, "3", [3] or a tensor of one element as 3."""
    if isinstance(item, str):
        item = item.strip()
        return int(item) if len(item) < 20 and item.removeprefix("-").isdecimal() else None
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return _as_value(item[0]) if item and all(other == item[0] for other in item) else None
    return int(item) if type(item) in (int, float) and item % 1 == 0 else None


def _name_value_pairs(labels: Any) -> list[tuple[Any, Any]]:
    if isinstance(labels, Sequence) and not isinstance(labels, str):
        return [(name, value) for value, name in enumerate(labels)]
    if not isinstance(labels, Mapping):
        raise SettingError(f"Labels must map names to values, as in {{'background': 0, 'liver': 1}}; got {labels!r}.")
    value_first = 2 * sum(
        _as_value(key) is not None and _as_value(item) is None for key, item in labels.items()
    ) >= len(labels)
    return [(item, key) if value_first else (key, item) for key, item in labels.items()]


class LabelTable:
    """Labels in order of value. Value 0 is the background; it is added if it is not named.

    Args:
        labels: name -> value, value -> name, or a list of names for the values 0, 1, 2, ... Names that share a value
            are one label, called by the first.

    Attributes:
        names: the names, by rising value.
        spellings: name -> value, with all the names of each label.
        values: the values; a label's place here is its rank, and its channel in a compact network output.

    Raises:
        SettingError: for an empty or repeated name, and a negative or fractional value.
    """

    def __init__(self, labels: Mapping[Any, Any] | Sequence[str]) -> None:
        by_value: dict[int, str] = {}
        self.spellings: dict[str, int] = {}
        for name, given in _name_value_pairs(labels):
            value = _as_value(given)
            if not isinstance(name, str) or not name.strip():
                raise SettingError(f"The label with value {given!r} needs a name, got {name!r}.")
            if value is None or not 0 <= value <= MAX_LABEL_VALUE:
                raise SettingError(f"Label {name!r} needs one whole value from 0 to {MAX_LABEL_VALUE}, got {given!r}.")
            self._add_spelling(name.strip(), value)
            by_value.setdefault(value, name.strip())
        self._add_spelling(by_value.setdefault(0, "background"), 0)
        self.values = tuple(sorted(by_value))
        self.names = tuple(by_value[value] for value in self.values)
        if len(self.values) < 2:
            raise SettingError("The labels hold nothing but the background. Name at least one label above 0.")
        self._lookups: dict[torch.device, torch.Tensor] = {}

    def _add_spelling(self, name: str, value: int) -> None:
        if self.spellings.setdefault(name, value) != value:
            values = sorted((self.spellings[name], value))
            raise SettingError(f"The name {name!r} stands for the values {values} (0 is the background). Rename one.")

    @classmethod
    def of(cls, labels: Mapping[Any, Any] | Sequence[str] | LabelTable) -> LabelTable:
        """Build a table, unless `labels` is one already."""
        return labels if isinstance(labels, LabelTable) else cls(labels)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"LabelTable({self.as_dict()})"

    def as_dict(self) -> dict[str, int]:
        """Name -> value, background first."""
        return dict(zip(self.names, self.values, strict=True))

    def channels(self, count: int) -> tuple[int, ...]:
        """The channel of each label in a tensor with `count` channels: its value, or else its rank."""
        if count == self.values[-1] + 1:
            return self.values
        if count == len(self):
            return tuple(range(count))
        raise SettingError(
            f"{count} channels do not fit the labels {self.as_dict()}. Use {len(self)} (one per label, background "
            f"included), {self.values[-1] + 1} (largest value + 1), or a label map with one channel."
        )

    def ranks(self, label_map: torch.Tensor) -> torch.Tensor:
        """Replace each value by its rank, as int32. Values that the table lacks become `len(self)`."""
        if label_map.is_floating_point() and label_map.frac().abs_().sum() != 0:
            raise DataError(
                "A label map holds fractional or non-finite values. Resample labels with nearest-neighbor "
                "interpolation, and make predictions discrete or pass all their channels."
            )
        other = self.values[-1] + 1
        index = label_map.to(torch.int32, copy=True)
        if other == len(self) and (label_map.dtype == torch.uint8 or (index.is_cpu and index.min() >= 0)):
            return index.clamp_(max=other)
        if label_map.device not in self._lookups:
            lookup = torch.full((other + 2,), len(self), dtype=torch.int32)
            lookup[torch.tensor(self.values) + 1] = torch.arange(len(self), dtype=torch.int32)
            self._lookups[label_map.device] = lookup.to(label_map.device)
        index.clamp_(-1, other).add_(1)
        return self._lookups[label_map.device].index_select(0, index.reshape(-1)).view(label_map.shape)
