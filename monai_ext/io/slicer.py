"""3D Slicer's segmentations: NRRD files whose header names each segment, with its layer and its value there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io import itk
from monai_ext.io.geometry import COPY_AGAIN, Grid
from monai_ext.io.structures import Structure, Structures, add_placed, one_line
from monai_ext.labels import color_of


class Segment(NamedTuple):
    name: str
    layer: int
    value: int


def segments(path: Path) -> list[Segment]:
    """Those that a file's header names. Before Slicer 4.11 each had a layer of its own, and no stated value."""
    fields = itk.read_grid(path).header
    numbers = sorted({int(match[1]) for key in fields if (match := re.match(r"Segment(\d+)_", key))})
    try:
        return [
            Segment(
                fields.get(f"Segment{number}_Name", "").strip() or f"segment_{number + 1}",
                int(fields.get(f"Segment{number}_Layer", 0 if f"Segment{number}_LabelValue" in fields else number)),
                int(fields.get(f"Segment{number}_LabelValue", 1)),
            )
            for number in numbers
        ]
    except ValueError as error:
        raise DataError(f"{path} gives a segment a layer or value that is no number. {COPY_AGAIN}") from error


def read_structures(path: Path, grid: Grid) -> Structures:
    """Slicer may have cropped the file to its segments."""
    volume = itk.read_volume(path)
    named = segments(path)
    found = Structures([], [])
    for name, layer, value in named:
        if not 0 <= layer < len(volume.array):
            raise DataError(f"{path} puts {name} in layer {layer}, and has {len(volume.array)} layer(s). {COPY_AGAIN}")
        found.items.append(Structure(name, value))
        add_placed(found.items[-1], volume.array[layer] == value, volume.grid.affine, grid, path)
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
    itk.write_volume(path, label_map, like, None, fields)
