"""Reading the files of a case onto one grid, and its labels into one label map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.cases.table import Case
from monai_ext.errors import abbreviate
from monai_ext.io.geometry import Grid, Volume
from monai_ext.io.label_files import read_structures
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.planes import read_any, read_label_map
from monai_ext.io.structures import Structure, name_key, paint, paint_bits

STRIPED = (
    "on no two neighboring slices, so those between would count as background. Interpolate the contours, give the "
    "series that they were drawn on, or name other labels."
)


def read_scan(paths: Sequence[Path]) -> list[Volume]:
    """The files of a scan, all on the grid of the first."""
    first = read_any(paths[0])
    return [first, *(on_grid(read_any(path), path, first.grid, paths[0]) for path in paths[1:])]


def _covered(structures: Sequence[Structure], values: Mapping[str, int], label_map: np.ndarray) -> str:
    """The structures that have voxels, but none in the label map."""
    names = []
    for item in structures:
        value = values.get(name_key(item.name))
        if value and item.pieces and not any((label_map[box][mask] == value).any() for box, mask in item.pieces):
            names.append(item.name)
    return abbreviate(names)


def read_label(case: Case, grid: Grid) -> Volume:
    """A case's label map, in whole numbers, on its image's `grid`. The result's own grid has the notes on it."""
    assert case.label is not None
    if not case.structures:
        stored = read_label_map(case.label, case.coding)
        return as_whole_numbers(on_grid(stored, case.label, grid, case.images[0]), case.label)
    values = {name_key(name): value for name, value in case.structures}
    structures, notes = read_structures(case.label, grid, case.images[0], only=values)
    if striped := [item.name for item in structures if item.is_striped and values.get(name_key(item.name))]:
        notes.append(f"{case.label} has {abbreviate(striped)} {STRIPED}")
    names = [structure.name for structure in structures]
    unknown = [name for name in names if name_key(name) not in values]
    if unknown:
        notes.append(f"{case.label} has structures that are not among the labels: {abbreviate(unknown)}.")
    present = {values.get(name_key(name)) for name in names}
    if absent := list({value: name for name, value in case.structures if value and value not in present}.values()):
        notes.append(f"{case.label} lacks {abbreviate(absent)}, which is taken as absent from the scan.")
    label_map, overlaps = (paint_bits if case.keeps_overlaps else paint)(structures, values, grid.shape)
    if overlaps:
        notes.append(f"{case.label} has structures that overlap, where the smaller one is kept: {overlaps}.")
    if overlaps and (covered := _covered(structures, values, label_map)):
        notes.append(f"{case.label} has structures that others cover wholly, so it keeps no voxel of {covered}.")
    return Volume.of(label_map[np.newaxis], replace(grid, channels=1, notes=tuple(notes)))
