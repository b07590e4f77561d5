"""A pool that mixes the training pairs of many steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from monai_ext import settings
from monai_ext.degradation.ranges import Rng

Item = dict[str, Any]
_LIST = "__list__"


def _form(value: Any) -> Any:
    """What must agree for two items to stand in one batch."""
    if isinstance(value, Mapping):
        return {key: _form(item) for key, item in value.items()}
    return [getattr(value, name, None) for name in ("shape", "dtype", "device")]


def split_items(batch: Mapping[str, Any], count: int) -> tuple[list[Item], Item]:
    """Take a collated batch apart into its items, and the entries that do not have one value per item."""
    items: list[Item] = [{} for _ in range(count)]
    shared = {}
    for key, value in batch.items():
        if isinstance(value, Mapping) and not (inner := split_items(value, count))[1]:
            parts: Any = inner[0]
        elif isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == (count,):
            parts = [part.clone() if isinstance(part, torch.Tensor) else part.copy() for part in value]
        elif isinstance(value, list | tuple) and value and all(_is_column(part, count) for part in value):
            parts = [{_LIST: True, **item} for item in split_items(dict(enumerate(value)), count)[0]]  # type: ignore[arg-type]
        elif isinstance(value, list | tuple) and len(value) == count:
            parts = value
        else:
            shared[key] = value
            continue
        for item, part in zip(items, parts, strict=True):
            item[key] = part
    return items, shared


def _is_column(value: Any, count: int) -> bool:
    """Whether this is one place of a list that collation has transposed."""
    return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)


def join_items(items: list[Any]) -> Any:
    """Undo `split_items`."""
    first = items[0]
    if isinstance(first, Mapping):
        joined = {key: join_items([item[key] for item in items]) for key in first if key != _LIST}
        return list(joined.values()) if _LIST in first else joined
    if isinstance(first, np.ndarray | np.generic):
        return np.stack(items)
    return torch.stack(items) if isinstance(first, torch.Tensor) else items


class PairPool:
    """Holds up to `capacity` items. Until it is full it stores new items and also returns them; then it swaps them.

    An item is exchanged only for one of the same shapes. If there is none, it displaces one of another shape, so the
    pool follows a change of picture size.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = settings.integer("queue_size", capacity, 0)
        self.items: list[Item] = []
        self._forms: list[Any] = []

    def exchange(self, items: list[Item], rng: Rng) -> list[Item]:
        """Put in a batch's items, all of one form, and take out as many."""
        form, taken = _form(items[0]), list(items)
        older = rng.permutation(len(self.items)).tolist()
        slots = sorted(older, key=lambda slot: self._forms[slot] != form)
        for number, item in enumerate(items):
            if len(self.items) < self.capacity:
                self.items.append(item)
                self._forms.append(form)
            elif number < len(slots):
                slot = slots[number]
                if self._forms[slot] == form:
                    taken[number] = self.items[slot]
                self.items[slot], self._forms[slot] = item, form
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"items": list(self.items)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.items = list(state["items"][: self.capacity])
        self._forms = [_form(item) for item in self.items]
