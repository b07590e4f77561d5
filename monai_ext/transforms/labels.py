"""Transforms that carry names along with a sample, and split it by them."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import ImageMetaKey, convert_to_dst_type, convert_to_tensor

from monai_ext.errors import DataError, SettingError
from monai_ext.labels import LabelTable


class AddLabelNamesd(MapTransform):
    """Write `label_names`, a dictionary from name to value, into the sample.

    Args:
        keys: the entries that the names describe. If all are missing and that is allowed, nothing is written.
        label_names: name -> value or value -> name, checked here and written in order of value, with the background.
            None keeps the sample's own `label_names`, or writes an empty dictionary.
        allow_missing_keys: do not raise for a missing key.
    """

    def __init__(
        self, keys: KeysCollection, label_names: Mapping[Any, Any] | None = None, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.label_names = LabelTable.of(label_names).as_dict() if label_names else {}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = dict(data)
        if list(self.key_iterator(sample)):
            sample["label_names"] = dict(self.label_names or sample.get("label_names", {}))
        return sample


class CopyFilenamesd(MapTransform):
    """Write `filename`, the base name of the first key's file, before or after that is loaded.

    Args:
        keys: the first one that the sample has is used. Of a list of files, the first counts.
        allow_missing_keys: do not raise for a missing key.
    """

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)  # without this, the signature is that of MapTransform.__new__

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in list(self.key_iterator(sample))[:1]:
            source = sample[key]
            if hasattr(source, "shape"):
                meta = {**sample.get(f"{key}_meta_dict", {}), **getattr(source, "meta", {})}
                source = meta.get(ImageMetaKey.FILENAME_OR_OBJ)
            if isinstance(source, list | tuple) and source:
                source = source[0]
            if not isinstance(source, str | os.PathLike):
                raise DataError(f"{key!r} is no path and carries no file name. Put CopyFilenamesd before the loading.")
            sample["filename"] = re.split(r"[\\/]", os.fspath(source).rstrip("\\/"))[-1]
        return sample


def _parts(key: Hashable, whole: Any, table: LabelTable) -> list[Any]:
    """One for each label but the background."""
    if len(whole) == 1 and not convert_to_tensor(whole).float().frac().any():
        return [convert_to_dst_type(whole == value, whole)[0] for value in table.values[1:]]
    if len(whole) == len(table) - 1:
        return [whole[channel : channel + 1] for channel in range(len(whole))]
    if len(whole) == 1:
        raise DataError(
            f"{key!r} has one channel with fractional or non-finite values, and there are {len(table) - 1} labels. "
            "Give a label map, resampled by nearest neighbor, or a channel for each label."
        )
    return [whole[channel : channel + 1] for channel in table.channels(len(whole))[1:]]


class SplitPredsLabeld(MapTransform):
    """Write `pred_<name>` and `label_<name>`, each (1, ...), for every label but the background.

    Each key is split into `<key>_<name>`. Where the keys leave out `label` and the sample has it, that is split too,
    so `keys="pred"` gives both. With (largest value + 1) channels a label's channel is its value; with one channel per
    label, background included, it is the value's rank, and likewise without a channel for the background. One channel
    of whole numbers is a label map, and gives masks of 0 and 1. With fractions it is the only label's own channel.

    Args:
        keys: channel-first entries of one sample.
        allow_missing_keys: do not raise for a missing key.
        label_names: name -> value; by default the sample's, as `AddLabelNamesd` writes them.

    Raises:
        SettingError: for any other number of channels, or when there are no label names.
        DataError: for one channel with fractions, and several labels.

    Example:
        >>> split = SplitPredsLabeld("pred", label_names={"liver": 5})
        >>> split({"pred": torch.tensor([[0, 5, 5]])})["pred_liver"]
        tensor([[0, 1, 1]])
    """

    def __init__(
        self, keys: KeysCollection, allow_missing_keys: bool = False, *, label_names: Mapping[Any, Any] | None = None
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.table = None if label_names is None else LabelTable.of(label_names)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = dict(data)
        keys = list(self.key_iterator(sample))
        if not keys:
            return sample
        if self.table is None and not sample.get("label_names"):
            raise SettingError("SplitPredsLabeld needs label names. Put AddLabelNamesd before it, or pass label_names.")
        table = self.table or LabelTable.of(sample["label_names"])
        if "names" in table.names:
            raise SettingError("A label called 'names' would overwrite `label_names`. Rename it.")
        if "label" not in keys and sample.get("label") is not None:
            keys.append("label")
        for key in keys:
            parts = _parts(key, sample[key], table)
            sample.update((f"{key}_{name}", part) for name, part in zip(table.names[1:], parts, strict=True))
        return sample
