"""Reading the files of a case onto one grid, and its labels into one label map."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.geometry import Grid, Volume
from monai_ext.io.label_files import read_structures
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.planes import read_any, read_label_map
from monai_ext.io.structures import Structure, name_key, paint
from monai_ext.regions import NOTHING_COVERED

STRIPED = (
    "mostly on slices that are no neighbors, so those between would count as background. Interpolate the contours, "
    "give the series that they were drawn on, or name other labels."
)


@dataclass(frozen=True)
class Truth(Volume):
    """A label map, in which the smaller of two overlapping labels shows, with the table of its `covered` voxels."""

    covered: np.ndarray = field(default_factory=NOTHING_COVERED.copy)

    @property
    def covered_digest(self) -> str:
        """Of that table; empty if it is."""
        return hashlib.sha256(self.covered.tobytes()).hexdigest()[:24] if len(self.covered) else ""


def read_scan(paths: Sequence[Path]) -> list[Volume]:
    """The files of a scan, all on the grid of the first."""
    first = read_any(paths[0])
    return [first, *(on_grid(read_any(path), path, first.grid, paths[0]) for path in paths[1:])]


def _covered(structures: Sequence[Structure], values: Mapping[str, int], label_map: np.ndarray) -> np.ndarray:
    """The table of the voxels that the structures have and the label map gives to others. Ignored ones are left out."""
    ignore = values.get("ignore", -1)
    found = defaultdict(list)
    for item in structures:
        value = values.get(name_key(item.name), 0)
        for box, mask in item.pieces if value and value != ignore else ():
            shown = label_map[box]
            inner = np.nonzero(mask & (shown != value) & (shown != ignore))
            if len(inner[0]):
                places = [index + part.start for index, part in zip(inner, box, strict=True)]
                found[value].append(np.ravel_multi_index(places, label_map.shape).astype(np.int32))
    rows = [NOTHING_COVERED]
    for value in sorted(found):
        indices = np.unique(np.concatenate(found[value]))
        rows.append(np.column_stack([np.full_like(indices, value), indices]))
    return np.concatenate(rows)


def _recoded(volume: Volume, case: Case) -> Volume:
    """The label map with the labels' values in place of its own."""
    recoding = dict(case.recoding)
    present = np.unique(volume.array).tolist()
    if extra := [str(value) for value in present if value not in recoding]:
        where = f'under "labels" in {case.description}' if case.description else "in dataset.json or with --labels"
        raise DataError(
            f"{case.label} has label values that are not declared: {abbreviate(extra)}. Name them {where}, or remove "
            "them from the file."
        )
    notes = volume.grid.notes
    if erased := [str(value) for value in present if value and not recoding[value]]:
        notes += (f"{case.label} has values that are not annotated, or not among the labels: {abbreviate(erased)}.",)
    if erased and case.annotated and any(recoding.values()) and not any(recoding[value] for value in present):
        raise DataError(
            f"{case.label} has only the value(s) {abbreviate(erased)}, and its annotated lists others: "
            f"{case.annotated}. Correct that cell or the labels' values. If those are absent, give it an empty map."
        )
    lookup = np.zeros(present[-1] + 1, np.min_scalar_type(max(recoding.values())))
    lookup[present] = [recoding[value] for value in present]
    return Volume.of(lookup[volume.array], replace(volume.grid, notes=notes))


def read_label(case: Case, grid: Grid) -> Truth:
    """A case's labels on its image's `grid`, without those that are unknown. The result's grid has the notes on it."""
    assert case.label is not None
    if not case.structures:
        stored = read_label_map(case.label, case.coding)
        volume = as_whole_numbers(on_grid(stored, case.label, grid, case.images[0]), case.label)
        return Truth(**vars(_recoded(volume, case) if case.recoding else volume))
    values = {name_key(name): value for name, value in case.structures}
    wanted = [name for name, value in values.items() if value]
    structures, notes = read_structures(case.label, grid, case.images[0], only=wanted)
    if striped := [item.name for item in structures if item.is_striped and values.get(name_key(item.name))]:
        notes.append(f"{case.label} has {abbreviate(striped)} {STRIPED}")
    if others := [item.name for item in structures if item.is_drawn and name_key(item.name) not in values]:
        notes.append(f"{case.label} has structures that are not among the labels: {abbreviate(others)}.")
    label_map, overlaps = paint(structures, values, grid.shape)
    volume = Volume.of(label_map[np.newaxis], replace(grid, channels=1, notes=tuple(notes)))
    return Truth(**vars(volume), covered=_covered(structures, values, label_map) if overlaps else NOTHING_COVERED)
