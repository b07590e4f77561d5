"""The names that share a label: other names for one structure, or its parts, of which a case may lack some."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from monai_ext.cases.groups import group_by
from monai_ext.cases.scans.spellings import likely_spellings
from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.label_files import read_structures
from monai_ext.io.planes import grid_of
from monai_ext.io.structures import Structure, name_key, paint

_READ_CASES = 3
_COVERED_SHARE = 0.75  # two drawings of one organ share more, and one lung is less of both


def _read(case: Case, names: Collection[str]) -> tuple[list[Structure], Sequence[int]]:
    """Its structures of these names, and its shape."""
    try:
        grid = grid_of(case.images[0])
        return read_structures(str(case.label), grid, only=names).items, grid.shape
    except DataError:  # reported when the case is read
        return [], (1, 1, 1)


def _cover_all(names: Collection[str], structures: Sequence[Structure], shape: Sequence[int]) -> bool:
    """Whether the structures of these names cover most of each other one."""
    covered, _ = paint(structures, dict.fromkeys(map(name_key, names), 1), shape)
    for item in structures:
        inside = sum(np.count_nonzero(covered[box][mask]) for box, mask in item.pieces)
        if inside < _COVERED_SHARE * item.size:
            return False
    return bool(structures)


def _lacking_parts(drawn_in: Mapping[str, Collection[str]], cases: Mapping[str, Case]) -> list[str]:
    """For the names of one label, each with the cases that have it drawn: those of which another has more."""
    spelled = {name: group[0] for group in likely_spellings(dict.fromkeys(drawn_in, ())) for name in group}
    parts = defaultdict(set)
    for name, own_cases in drawn_in.items():
        for case in own_cases:
            parts[case].add(spelled.get(name, name))
    kinds = group_by(parts, lambda case: frozenset(parts[case]))
    lacking = set()
    for fuller, own_cases in kinds.items():
        for case in own_cases[:_READ_CASES]:
            doubtful = [drawn for drawn in kinds if drawn < fuller and drawn not in lacking]
            if not doubtful:
                break
            structures, shape = _read(cases[case], list(drawn_in))
            for drawn in doubtful:
                if not _cover_all([name for name in drawn_in if spelled.get(name, name) in drawn], structures, shape):
                    lacking.add(drawn)
    return [case for drawn in lacking for case in kinds[drawn]]


def incomplete_labels(
    drawn_in: Mapping[str, Collection[str]], names: Mapping[str, str], cases: Collection[Case]
) -> dict[str, set[str]]:
    """By case, the labels of which it has some names drawn, where another case has those and further voxels.

    Args:
        drawn_in: by name, the cases that have it drawn.
        names: the label for each `name_key`.
        cases: those that have several names of a label may be read.
    """
    incomplete = defaultdict(set)
    by_name = {case.name: case for case in cases}
    for label, own in group_by(drawn_in, lambda name: names.get(name_key(name))).items():
        if label is not None and len(own) > 1:
            for case in _lacking_parts({name: drawn_in[name] for name in own}, by_name):
                incomplete[case].add(label)
    return incomplete
