"""3D Slicer's segmentations: NRRD files whose header names each segment, with its layer and its value there."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io import itk
from monai_ext.io.damage import COPY_AGAIN, blaming
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import Structure, Structures, add_placed, one_line
from monai_ext.labels import color_of


def _segments(fields: Mapping[str, str], path: Path) -> Iterator[tuple[Structure, int]]:
    """The segments that a header names, with their layers. Before Slicer 4.11 each had a layer, and no stated value."""
    for number in sorted({int(match[1]) for key in fields if (match := re.match(r"Segment(\d+)_", key))}):
        name = fields.get(f"Segment{number}_Name", "").strip() or f"segment_{number + 1}"
        value = fields.get(f"Segment{number}_LabelValue")
        with blaming(path, "gives a segment a layer or value that is no number"):
            layer = int(fields.get(f"Segment{number}_Layer", number if value is None else 0))
            yield Structure(name, 1 if value is None else int(value)), layer


def names(path: Path) -> list[Structure]:
    """The segments, without their voxels. A plain label map has none."""
    return [segment for segment, _ in _segments(itk.read_grid(path).header, path)]


def read_structures(path: Path, grid: Grid) -> Structures:
    """Slicer may have cropped the file to its segments."""
    volume = itk.read_volume(path)
    found = Structures([], [])
    for segment, layer in _segments(volume.grid.header, path):
        if not 0 <= layer < len(volume.array):
            raise DataError(
                f"{path} puts {segment.name} in layer {layer}, and has {len(volume.array)} layer(s). {COPY_AGAIN}"
            )
        add_placed(segment, volume.array[layer] == segment.value, volume.grid.affine, grid, path)
        found.items.append(segment)
    if spare := np.count_nonzero(volume.array) - sum(item.size for item in found.items if item.value):
        found.notes.append(f"{path} has {spare:,} voxels with values of no segment. They count as background.")
    return found


def write_labels(path: Path, label_map: np.ndarray, like: Grid, labels: Mapping[str, int]) -> None:
    """Write (X, Y, Z) as one layer. Any reader of NRRD sees a plain label map."""
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, (name, value) in enumerate(labels.items()):
        segment = {
            "ID": f"Segment_{value}",
            "Name": one_line(name),
            "Color": " ".join(f"{part / 255:.4f}" for part in color_of(number + 1)),
            "Layer": "0",
            "LabelValue": str(value),
            "Extent": " ".join(f"0 {side - 1}" for side in label_map.shape),
        }
        fields |= {f"Segment{number}_{key}": text for key, text in segment.items()}
    itk.write_volume(path, label_map[None], like, np.eye(4), fields)
