"""A pool that mixes the training pairs of many steps."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from monai_ext.degradation.ranges import Rng
from monai_ext.errors import DataError
from monai_ext.utils import settings

Item = dict[str, Any]
_LIST = "__list__"


def _form(value: Any) -> Any:
    """What must agree for two items to stand in one batch."""
    if isinstance(value, Mapping):
        return {key: _form(item) for key, item in value.items()}
    return [getattr(value, name, None) for name in ("shape", "dtype", "device")]


def _is_collated(value: Any, count: int) -> bool:
    """Whether `value` is what collation makes of `count` values: it stacks arrays, and transposes containers."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.shape[:1] == (count,)
    if not isinstance(value, Mapping | list | tuple) or not value:
        return False
    inner = list(value.values() if isinstance(value, Mapping) else value)
    is_text = not isinstance(value, Mapping) and len(inner) == count and all(isinstance(text, str) for text in inner)
    return is_text or all(_is_collated(part, count) for part in inner)


def _item_of(value: Any, number: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor)[number].clone()
    if isinstance(value, Mapping):
        return {key: _item_of(part, number) for key, part in value.items()}
    if isinstance(value, np.ndarray) or isinstance(value[0], str):
        return copy.copy(value[number])
    return {_LIST: True, **_item_of(dict(enumerate(value)), number)}


def split_items(batch: Mapping[str, Any], count: int) -> tuple[list[Item], Item]:
    """Take a collated batch apart into its items, as plain tensors, and the entries that belong to all of them."""
    columns = {}
    shared = {}
    for key, value in batch.items():
        if _is_collated(value, count):
            columns[key] = [_item_of(value, number) for number in range(count)]
        elif isinstance(value, list | tuple) and len(value) == count:
            columns[key] = list(value)
        elif isinstance(value, Mapping) and any(_is_collated(part, count) for part in value.values()):
            raise DataError(
                f"Only some entries of {key!r} have one value per image. Give the others keys of their own."
            )
        else:
            shared[key] = value
    return [{key: column[number] for key, column in columns.items()} for number in range(count)], shared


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
    pool follows a change of image size.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = settings.integer("queue_size", capacity, 0)
        self.items: list[Item] = []
        self._forms: list[Any] = []

    def exchange(self, items: list[Item], rng: Rng) -> list[Item]:
        """Put in a batch's items, all of one form, and take out as many."""
        form = _form(items[0])
        taken = list(items)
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
                self.items[slot] = item
                self._forms[slot] = form
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"items": list(self.items)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.items = list(state["items"][: self.capacity])
        self._forms = [_form(item) for item in self.items]
