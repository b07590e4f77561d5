"""Joining cases that have something in common into groups."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from monai_ext.utils.paths import casefold

Mark = tuple[str, Hashable]  # a case's name, and something that it may share with others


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
