"""The connected parts of all labels of a map, in one pass and in little memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import cc3d
import numpy as np
from scipy import sparse

LARGE_SHARE = 0.1  # of a label's voxels
_SLAB_VOXELS = 2**22


class Parts(NamedTuple):
    """A label's `voxels`, the `count` of its parts, and how many of those are `large`."""

    voxels: int = 0
    count: int = 0  # type: ignore[assignment]
    large: int = 0


def _slabs(label_map: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Each with whether its first plane is the last of the slab before."""
    label_map = label_map.transpose(np.argsort(-np.abs(label_map.strides), kind="stable"))
    step = max(1, _SLAB_VOXELS // math.prod(label_map.shape[1:]))
    for start in range(0, len(label_map), step):
        yield np.ascontiguousarray(label_map[max(0, start - 1) : start + step]), start > 0


def _values_and_sizes(label_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each part. The pieces in one slab are joined to those of the next by the plane that both have."""
    values = []
    sizes = []
    links = [np.empty((2, 0), np.int64)]
    last_plane = np.empty(0, np.int64)
    first_number = 0
    for slab, overlaps in _slabs(label_map):
        numbers, count = cc3d.connected_components(slab, return_N=True)
        is_labeled = slab != 0
        labeled = numbers[is_labeled].astype(np.intp) - 1
        repeated = np.count_nonzero(is_labeled[0]) if overlaps else 0
        own_values = np.zeros(count, slab.dtype)
        own_values[labeled] = slab[is_labeled]
        values.append(own_values)
        sizes.append(np.bincount(labeled[repeated:], minlength=count))
        if overlaps:
            links.append(np.stack([last_plane, first_number + labeled[:repeated]]))
        last_plane = first_number + labeled[len(labeled) - np.count_nonzero(is_labeled[-1]) :]
        first_number += count
    ends = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1], bool), ends), (first_number, first_number))
    count, part_of = sparse.csgraph.connected_components(graph, directed=False)
    part_values = np.zeros(count, label_map.dtype)
    part_values[part_of] = np.concatenate(values)
    return part_values, np.bincount(part_of, np.concatenate(sizes))


def parts_of(label_map: np.ndarray) -> dict[int, Parts]:
    """By each value but 0 that occurs in (X, Y, Z). Voxels that touch at a corner are connected."""
    values, sizes = _values_and_sizes(label_map)
    voxels = np.bincount(values, sizes)
    counts = np.bincount(values)
    large = np.bincount(values, sizes >= LARGE_SHARE * voxels[values])
    occurring = np.flatnonzero(counts).tolist()
    return {value: Parts(int(voxels[value]), int(counts[value]), int(large[value])) for value in occurring}
