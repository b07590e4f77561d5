"""The labels and channels that a `dataset.json` or a datalist declares."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.utils import settings


def _has_regions(labels: Any) -> bool:
    return isinstance(labels, Mapping) and any(isinstance(v, list | tuple) and len(v) > 1 for v in labels.values())


def _members(labels: Mapping[Any, Any]) -> dict[str, list[int]]:
    members = {}
    for name, given in labels.items():
        listed = given if isinstance(given, list | tuple) else [given]
        numbers = [int(value) if isinstance(value, str) and value.isdecimal() else value for value in listed]
        members[str(name)] = [settings.integer(f"A value of {name!r}", value, 0) for value in numbers or [None]]
    return members


def _values_of(regions: Mapping[Any, Any]) -> dict[str, int]:
    """A name for each value in some regions: that of the region which is that value alone, or `label_<value>`."""
    members = _members(regions)
    names = {value: f"label_{value}" for values in members.values() for value in values if value}
    return {name: value for value, name in (names | {v[0]: n for n, v in members.items() if len(v) == 1}).items()}


def _check_painting(regions: Regions) -> None:
    """A perfect prediction must give a label map that is in the same regions as the true one."""
    true = np.unique(np.concatenate(list(regions.members.values())))
    painted = np.array([0, *(regions.painted or ())])[regions.last_of(true)]
    for value, becomes in zip(true, painted, strict=True):
        if (regions.masks(value) != regions.masks(becomes)).any():
            raise SettingError(
                f'With the "regions_class_order" {regions.painted}, voxels of value {value} would be written as '
                f"{becomes}, which is in other regions. List each region before those that lie inside it, or add one "
                f"for {value}, and give each a value of its own."
            )


def parse_regions(labels: Any, painted: Any) -> Regions | None:
    """nnU-Net's regions, if any label is a list of several values.

    Without its `regions_class_order`, each is `painted` with the one value of it that no later region has.
    """
    if not _has_regions(labels):
        return None
    members = {name: values for name, values in _members(labels).items() if any(values) and name.lower() != "ignore"}
    if painted is None:
        sets = list(map(set, members.values()))
        own = [values.difference(*sets[number + 1 :]) for number, values in enumerate(sets)]
        own = [values or {min(whole)} for values, whole in zip(own, sets, strict=True)]  # later ones paint over all
        if any(len(values) != 1 for values in own):
            raise SettingError(
                'The regions need a "regions_class_order", with the value that each is painted with. Add it, or list '
                "each region before those that lie inside it."
            )
        painted = [values.pop() for values in own]
    regions = Regions(members, _members({"regions_class_order": painted})["regions_class_order"])
    _check_painting(regions)
    return regions


def parse_labels(labels: Any) -> tuple[LabelTable, int | None]:
    """Read a `labels` entry, in either direction, into the table and nnU-Net's ignore value."""
    ignore = None
    if isinstance(labels, Mapping):
        if _has_regions(labels):
            labels = _values_of(labels)
        ignored = {key: item for key, item in labels.items() if "ignore" in (str(key).lower(), str(item).lower())}
        if ignored:
            ignore = LabelTable(ignored).values[-1]
            labels = {key: item for key, item in labels.items() if key not in ignored}
    table = LabelTable(labels)
    if ignore in table.values:
        name = table.names[table.values.index(ignore)]
        raise SettingError(f"Labels {name!r} and 'ignore' share the value {ignore}. Change one.")
    return table, ignore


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
