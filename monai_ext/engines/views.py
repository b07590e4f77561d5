"""A step's output as one dictionary per sample, without the cost of MONAI's decollation."""

from __future__ import annotations

from collections.abc import ItemsView, KeysView, Mapping, MutableMapping, ValuesView
from typing import Any

import torch

from monai_ext.engines.batches import count_samples


def _per_sample(value: Any, count: int) -> list[Any]:
    if isinstance(value, torch.Tensor) and not value.ndim:
        return [value.item() if value.is_cpu else value.detach()] * count
    if isinstance(value, torch.Tensor) and len(value) == count:
        return list(value.detach().unbind())
    if type(value) in (list, tuple) and value and all(isinstance(item, torch.Tensor) for item in value):
        return [list(items) for items in zip(*(_per_sample(item, count) for item in value), strict=True)]
    if isinstance(value, dict) and value:
        columns = [_per_sample(item, count) for item in value.values()]
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value] * count


class SampleViews(list[dict[str, Any]]):
    """A list of samples, as `from_engine` and MONAI's handlers expect. By a name, it gives the whole batch's entry.

    The samples' tensors are views of the batch's.
    """

    def __init__(self, whole: dict[str, Any]) -> None:
        super().__init__(_per_sample(whole, count_samples(whole)))
        self.whole = whole

    def __getitem__(self, key: Any) -> Any:
        return self.whole[key] if isinstance(key, str) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            return super().__setitem__(key, value)
        self.whole[key] = value
        for sample, part in zip(self, _per_sample(value, len(self)), strict=True):
            sample[key] = part

    def __delitem__(self, key: Any) -> None:
        if not isinstance(key, str):
            return super().__delitem__(key)
        del self.whole[key]
        for sample in self:
            sample.pop(key, None)

    def pop(self, key: Any = -1, *default: Any) -> Any:
        if key not in self.whole:
            return self.whole.pop(key, *default) if isinstance(key, str) else super().pop(key)
        value = self[key]
        del self[key]
        return value

    # These need only indexing, and so go by name.
    get: Any = Mapping.get
    setdefault: Any = MutableMapping.setdefault
    update: Any = MutableMapping.update

    def __contains__(self, key: object) -> bool:
        return key in self.whole if isinstance(key, str) else super().__contains__(key)

    def keys(self) -> KeysView[str]:
        return self.whole.keys()

    def values(self) -> ValuesView[Any]:
        return self.whole.values()

    def items(self) -> ItemsView[str, Any]:
        return self.whole.items()
