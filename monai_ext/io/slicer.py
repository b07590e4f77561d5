"""3D Slicer's segmentations: NRRD files whose header names each segment, with its layer and its value there."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io import itk
from monai_ext.io.damage import COPY_AGAIN, blaming
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Structure, Structures, add_placed, is_wanted, one_line, tell_apart
from monai_ext.labels import color_of


def _listed(fields: Mapping[str, str], path: Path) -> Iterator[tuple[Structure, int]]:
    """The segments that a header names, with their layers. Before Slicer 4.11 each had a layer, and no stated value."""
    for number in sorted({int(match[1]) for key in fields if (match := re.match(r"Segment(\d+)_", key))}):
        name = fields.get(f"Segment{number}_Name", "").strip() or f"segment_{number + 1}"
        value = fields.get(f"Segment{number}_LabelValue")
        with blaming(path, "gives a segment a layer or value that is no number"):
            layer = int(fields.get(f"Segment{number}_Layer", number if value is None else 0))
            yield Structure(name, 1 if value is None else int(value)), layer


def _segments(fields: Mapping[str, str], path: Path) -> list[tuple[Structure, int]]:
    segments = list(_listed(fields, path))
    tell_apart([segment for segment, _ in segments])
    return segments


def names(path: Path) -> list[Structure] | None:
    """The segments, without their voxels; None for a plain label map. With no segment, Slicer saves a single voxel."""
    grid = itk.read_grid(path)
    segments = [segment for segment, _ in _segments(grid.header, path)]
    is_empty = bool(grid.header) and grid.shape == (1, 1, 1)
    return segments if segments or is_empty else None


def read_structures(path: Path, grid: Grid, only: Collection[str] | None) -> Structures:
    """Slicer may have cropped the file to its segments. Those that are not among `only` stay empty."""
    segments = _segments(itk.read_grid(path).header, path)
    found = Structures([segment for segment, _ in segments], [])
    wanted = [(segment, layer) for segment, layer in segments if is_wanted(segment, only)]
    if only is not None and not wanted:
        return found
    volume = itk.read_volume(path)
    for segment, layer in wanted:
        if not 0 <= layer < len(volume.array):
            raise DataError(
                f"{path} puts {segment.name} in layer {layer}, and has {len(volume.array)} layer(s). {COPY_AGAIN}"
            )
        add_placed(segment, volume.array[layer] == segment.value, volume.grid.affine, grid, path)
    spare = 0
    for number, array in enumerate(volume.array):
        values = [0, *(segment.value for segment, layer in segments if layer == number)]
        spare += sum(np.count_nonzero(np.isin(plane, values, invert=True)) for plane in array.T)
    if spare:
        found.notes.append(f"{path} has {spare:,} voxels with values of no segment. They count as background.")
    return found


def _free_layer(structure: Structure, layers: Sequence[np.ndarray]) -> int:
    """The index of the first layer that has none of the structure's voxels; one past the last if all have some."""
    for number, layer in enumerate(layers):
        if not any(layer[box][mask != 0].any() for box, mask in structure.pieces):
            return number
    return len(layers)


def write_structures(path: Path, structures: Sequence[Structure], like: Grid) -> None:
    """Structures that do not overlap share a layer. If there is only one, any reader of NRRD sees a plain label map."""
    kind = np.min_scalar_type(max(structure.value or 0 for structure in structures))
    layers: list[np.ndarray] = []
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, structure in enumerate(structures):
        layer = _free_layer(structure, layers)
        if layer == len(layers):
            layers.append(np.zeros(like.shape, kind, order="F"))
        for box, mask in structure.pieces:
            layers[layer][box][mask != 0] = structure.value
        segment = {
            "ID": f"Segment_{structure.value}",
            "Name": one_line(structure.name),
            "Color": " ".join(f"{part / 255:.4f}" for part in color_of(number + 1)),
            "Layer": str(layer),
            "LabelValue": str(structure.value),
            "Extent": " ".join(f"0 {side - 1}" for side in like.shape),
        }
        fields |= {f"Segment{number}_{key}": text for key, text in segment.items()}
    itk.write_volume(path, np.stack([array.T for array in layers], -1).T, like, np.eye(4), fields)
