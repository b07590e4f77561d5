"""Joining cases that have something in common into groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from scipy.cluster.hierarchy import DisjointSet

from monai_ext.utils.paths import casefold

Mark = tuple[str, Hashable]  # a case's name, and something that it may share with others
Item = TypeVar("Item")
Key = TypeVar("Key")


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their keys, in their order. Looking up any other key adds an empty group."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def join(names: Sequence[str], marks: Iterable[Mark]) -> dict[str, str]:
    """For each name, the first name of its group. Cases are in one group if they share a mark, also through others."""
    groups = DisjointSet(names)
    bearers: dict[Hashable, str] = {}
    for name, mark in marks:
        if name in groups:
            groups.merge(name, bearers.setdefault(mark, name))
    firsts: dict[str, str] = {}
    for name in sorted(names, key=casefold):
        firsts.setdefault(groups[name], name)
    return {name: firsts[groups[name]] for name in names}
