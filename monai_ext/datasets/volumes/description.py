"""The labels and channels that a `dataset.json` or a datalist declares."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.labels import LabelTable


def parse_labels(labels: Any) -> tuple[LabelTable, int | None]:
    """Read a `labels` entry, in either direction, into the table and nnU-Net's ignore value."""
    ignore = None
    if isinstance(labels, Mapping):
        if regions := [str(name) for name, value in labels.items() if isinstance(value, list) and len(value) > 1]:
            raise SettingError(
                f"{abbreviate(regions)}: nnU-Net regions (labels made of several values) are not supported. "
                "Give each value a name of its own, in dataset.json or with --labels."
            )
        ignored = {key: item for key, item in labels.items() if "ignore" in (str(key).lower(), str(item).lower())}
        if ignored:
            LabelTable(labels)  # the ignore value must not be a label's
            ignore = LabelTable(ignored).values[-1]
            labels = {key: item for key, item in labels.items() if key not in ignored}
    return LabelTable(labels), ignore


def channel_names(entry: Any, source: Path) -> list[str] | None:
    """From a name, a list, or a dictionary by number or to number. Other dictionaries are taken in their own order."""
    if not entry:
        return None
    if isinstance(entry, str | list):
        return [entry] if isinstance(entry, str) else [str(name) for name in entry]
    if not isinstance(entry, Mapping):
        raise DataError(f'{source}: channels must map numbers to names, as in {{"0": "CT"}}; got {entry!r}.')
    if all(key.strip().isdecimal() for key in entry):
        return [str(entry[key]) for key in sorted(entry, key=int)]
    if all(str(number).strip().isdecimal() for number in entry.values()):
        return sorted(entry, key=lambda name: int(entry[name]))
    return [str(name) for name in entry.values()]
