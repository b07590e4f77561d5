"""The work behind `monai-ext convert` for volumes and labels."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.geometry import Grid, sides_text
from monai_ext.io.label_files import holds_overlaps, named_structures, read_structures, write_labels, write_structures
from monai_ext.io.structures import Structure, by_name_key, name_key, numbered, paint
from monai_ext.io.volumes import has_volume_ending, is_volume, list_volumes, read_grid, read_volume, write_volume
from monai_ext.utils.files import atomic_folder
from monai_ext.utils.paths import casefold, safe_name

_MAX_NAME = 100


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)


def _refuse_existing(target: Path) -> None:
    if target.exists():
        raise SettingError(f"{target} exists. Remove it, or choose another name.")


def _convert_image(source: Path, target: Path) -> str:
    """Write a volume in the format of the target's ending, with its values and geometry as they are."""
    _refuse_existing(target)
    volume = read_volume(source)
    grid = volume.grid
    _print_notes(grid.notes)
    if target.suffix.lower() in (".tif", ".tiff") and grid.is_placed:
        _print_notes([f"{target} keeps the voxel size, but not the origin and the directions."])
    write_volume(target, volume.array, grid)
    sizes = f"{sides_text(grid.shape)} voxels of {sides_text(grid.spacing)} mm"
    return f"Wrote {target}: {sizes}, {grid.channels} channel(s), {volume.array.dtype}."


def _reference_grid(source: Path, reference: Path | None) -> Grid:
    if reference is not None:
        return read_grid(reference)
    if named_structures(source) is None:
        raise SettingError(
            "For an image, give a file's name such as OUT.nii.gz as the target. For a label map, add --reference IMAGE."
        )
    if source.is_dir() or source.suffix.lower() not in (".nrrd", ".nhdr"):
        raise SettingError(f"{source} holds labels. Add --reference with the image that they were drawn on.")
    return read_grid(source)


def _write_one_file(target: Path, structures: Sequence[Structure], grid: Grid) -> str:
    """Write all structures into one file, which keeps their overlaps if its format can."""
    _refuse_existing(target)
    labels = numbered([structures])
    values = by_name_key(labels)
    if holds_overlaps(target) and labels:
        valued = [replace(item, value=values[key]) for item in structures if (key := name_key(item.name)) in values]
        write_structures(target, sorted(valued, key=lambda item: item.value or 0), grid)
    else:
        label_map, overlaps = paint(structures, values, grid.shape)
        if overlaps:
            _print_notes([f"Where structures overlap, the smaller one is kept: {overlaps}. A .seg.nrrd keeps both."])
        write_labels(target, label_map, grid, labels)
    return "\n".join([f"Wrote {target}:", *(f"  {value}: {name}" for name, value in labels.items())])


def _convert_labels(source: Path, target: Path, reference: Path | None) -> str:
    """Write one mask for each structure into a folder or, if `target` is a file's name, one file with all of them."""
    grid = _reference_grid(source, reference)
    structures, notes = read_structures(source, grid, reference or source)
    _print_notes(dict.fromkeys([*grid.notes, *notes]))
    if undrawn := [item.name for item in structures if not item.is_drawn]:
        if len(undrawn) == len(structures):
            raise DataError(f"{source} lists {abbreviate(undrawn)} with no contour. Give a file with drawn structures.")
        _print_notes([f"{source} lists {abbreviate(undrawn)} with no contour. What is not drawn is left out."])
    structures = [item for item in structures if item.is_drawn]
    if has_volume_ending(target):
        return _write_one_file(target, structures, grid)
    lines = [f"Wrote {len(structures)} mask(s) to {target}:"]
    taken: set[str] = set()
    with atomic_folder(target) as folder:
        for structure in structures:
            first = safe_name(structure.name)[:_MAX_NAME]
            names = [first, *(f"{first}_{number}" for number in range(2, len(structures) + 2))]
            name = next(name for name in names if casefold(name) not in taken)
            taken.add(casefold(name))
            write_volume(folder / f"{name}.nii.gz", structure.mask(grid.shape), grid)
            lines.append(f"  {name}.nii.gz: {structure.size:,} voxels")
    return "\n".join(lines)


def convert_volume(source: Path, target: Path, reference: Path | None) -> str | None:
    """Convert an image or labels, and say what was written. None if `source` is neither."""
    if reference is None and has_volume_ending(target):
        if is_volume(source) if source.is_dir() else named_structures(source) is None:
            return _convert_image(source, target)
    elif reference is None and not (list_volumes(source) if source.is_dir() else is_volume(source)):
        return None
    return _convert_labels(source, target, reference)
