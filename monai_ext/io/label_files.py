"""Labels in any form behind one set of functions: label maps, Slicer's files, SEG, RTSTRUCT and folders of masks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.io import nifti, slicer
from monai_ext.io.dicom import folders, headers, rtstruct, rtstruct_writing, seg, seg_writing
from monai_ext.io.dicom.acquired import acquired_grid, on_acquired, spread
from monai_ext.io.geometry import Grid
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.planes import is_plane, write_plane
from monai_ext.io.soft_edges import hardened
from monai_ext.io.structures import Structure, Structures, is_wanted, name_key, split_label_map, tell_apart
from monai_ext.io.volumes import list_volumes, own_ending, read_volume, stem, write_volume
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike

VOLUME_FORMATS = {
    "nifti": ".nii.gz",
    "nii.gz": ".nii.gz",
    "nii": ".nii",
    "nrrd": ".nrrd",
    "metaimage": ".mha",
    "mha": ".mha",
    "tiff": ".tif",
    "tif": ".tif",
    "dicom": ".dicom",
}
LABEL_FORMATS = {
    **VOLUME_FORMATS,
    "seg.nrrd": ".seg.nrrd",
    "dicom": ".seg.dcm",
    "seg": ".seg.dcm",
    "rtstruct": ".rtstruct.dcm",
}
_DICOM = {headers.SEG: seg, headers.RTSTRUCT: rtstruct}
_WRITERS = {".rtstruct.dcm": rtstruct_writing, ".dcm": seg_writing, ".nrrd": slicer}


def format_name(name: str, value: object, formats: Mapping[str, str] = LABEL_FORMATS) -> str:
    """Check the setting `output_format`, which may be written as an ending."""
    return settings.choice(name, str(value).lstrip("."), formats)


def label_ending(image: Path, output_format: str | None) -> str:
    """Of the labels for an image: that of the `output_format`, and by default of the image's own."""
    if output_format is None:
        return ".png" if is_plane(image) else own_ending(image).replace(".dicom", ".seg.dcm")
    ending = LABEL_FORMATS[format_name("output_format", output_format)]
    if ending.endswith(".dcm") and own_ending(image) != ".dicom":
        raise DataError(f"{image} is no DICOM series, which output_format {output_format} refers to. Choose another.")
    return ending


def _dicom_labels(path: Path) -> headers.Header | None:
    """The file's header, if it is a SEG or an RTSTRUCT."""
    if not headers.is_dicom(path):
        return None
    header = folders.header_of(path)
    if header.kind == headers.DAMAGED:
        raise DataError(f"{path} {header.reason}")
    return header if header.kind in _DICOM else None


def list_labels(folder: Path) -> list[Path]:
    """A folder's volumes, SEG and RTSTRUCT files."""
    return list_volumes(folder) + [header.path for header in folders.scan(folder).labels]


def _mask_files(path: Path) -> list[Path]:
    """The files in a folder of masks; none if `path` is no such folder."""
    if not path.is_dir():
        return []
    files = list_labels(path)
    if not files and not folders.claims(path):
        raise DataError(f"{path} holds no masks. Put one file for each structure there, named after it.")
    return [] if files == [path] else files


def _mask_name(path: Path) -> str:
    """The file's name, without that of its case in front."""
    prefixes = "|".join(re.escape(folder.name) for folder in path.absolute().parents[:2] if folder.name)
    return re.sub(rf"^({prefixes})[_ -]+(?=.)", "", stem(path)) if prefixes else stem(path)


def _named_in_folder(file: Path) -> list[Structure] | None:
    """The `named_structures` of a file in a folder of masks. A damaged mask is refused only when it is read."""
    try:
        return named_structures(file)
    except DataError:
        if headers.is_dicom(file) or file.name.lower().endswith(".seg.nrrd"):
            raise
        return None


def _folder_names(files: Sequence[Path]) -> dict[Path, list[Structure]]:
    """The structures of each file in a folder of masks. Those of one name are told apart by their files' names."""
    named = {file: _named_in_folder(file) or [Structure(_mask_name(file))] for file in files}
    stems = [_mask_name(file) for file, items in named.items() for _ in items]
    tell_apart(list(itertools.chain(*named.values())), [stems])
    return named


def named_structures(path: Path) -> list[Structure] | None:
    """The names and numbers in a file or folder of labels, without any voxels; None for a plain label map."""
    if files := _mask_files(path):
        return list(itertools.chain(*_folder_names(files).values()))
    if header := _dicom_labels(path):
        return _DICOM[header.kind].names(path)
    if path.suffix.lower() in (".nrrd", ".nhdr"):
        return slicer.names(path)
    return None


def _read_mask(path: Path, grid: Grid, image: object) -> Structures:
    volume = on_grid(read_volume(path), path, grid, image)
    array = as_whole_numbers(replace(volume, array=hardened(volume.array)), path).array[0]
    structure = Structure(_mask_name(path))
    structure.add(array > 0)
    if any(array[box][mask].min() != array[box][mask].max() for box, mask in structure.pieces):
        raise DataError(
            f"{path} has several values above 0, in a folder of masks. Keep one structure in each file there, or give "
            "this file itself as the label."
        )
    return Structures([structure], list(volume.grid.notes))


def _read_in_folder(
    file: Path, structures: Sequence[Structure], grid: Grid, image: object, only: Collection[str] | None
) -> Structures:
    """One file of a folder of masks, whose `structures` have the names that they go by in that folder."""
    wanted = [is_wanted(structure, only) for structure in structures]
    own = _named_in_folder(file) if any(wanted) else []
    if own is None:
        found = _read_mask(file, grid, image)
    elif own:
        names = [structure.name for structure in itertools.compress(own, wanted)]
        found = read_structures(file, grid, image, None if only is None else names)
    else:
        return Structures(list(structures), [])
    for read, structure in zip(found.items, structures, strict=False):  # a SEG may hold more than it lists
        read.name = structure.name
        read.spellings = structure.spellings
        read.shared_names = structure.shared_names
    return found


def _refuse_lookalikes(structures: Sequence[Structure], path: Path) -> None:
    """Names that differ only in a hyphen would be joined, though it may be a minus, as in "PTV-5" beside "PTV 5"."""
    first: dict[str, str] = {}
    for item in structures:
        if item.pieces and ("-" in item.name) != ("-" in first.setdefault(name_key(item.name), item.name)):
            raise DataError(
                f"{path} has both {first[name_key(item.name)]} and {item.name}, which count as one name. Rename one, "
                "or leave that name out of --labels."
            )


def read_structures(
    path: PathLike, grid: Grid, image: object = "the image", only: Collection[str] | None = None
) -> Structures:
    """Read labels in any form, with their names and overlaps.

    Args:
        path: a label map, a `.seg.nrrd`, a DICOM SEG or RTSTRUCT, or a folder with one mask for each structure.
        grid: of the image that they were drawn on.
        image: what messages call that.
        only: the names of the structures that are needed. The others are not read, are empty, and cause no note or
            error. In DICOM they are matched with the names as written, even one that is like the patient's.

    Returns:
        The structures, each with a `name` and a `mask(shape)`, and notes on what is odd about the file.

    Raises:
        DataError: naming the file, when it is damaged or does not lie on the grid.
    """
    found = _read_any_form(Path(path), grid, image, only)
    _refuse_lookalikes(found.items, Path(path))
    return found


def _read_any_form(path: Path, grid: Grid, image: object, only: Collection[str] | None) -> Structures:
    if files := _mask_files(path):
        parts = [_read_in_folder(file, named, grid, image, only) for file, named in _folder_names(files).items()]
        return Structures([item for part in parts for item in part.items], [n for part in parts for n in part.notes])
    if header := _dicom_labels(path):
        found = _DICOM[header.kind].read_structures(path, acquired_grid(grid), only)
        spread(found.items, grid, path)
        return found
    if named_structures(path) is not None:
        return slicer.read_structures(path, grid, only)
    volume = on_grid(read_volume(path), path, grid, image)
    names = nifti.label_names(path) if own_ending(path) == ".nii.gz" else {}
    structures = split_label_map(as_whole_numbers(volume, path).array[0], names)
    items = [item if is_wanted(item, only) else replace(item, pieces=[]) for item in structures]
    return Structures(items, list(volume.grid.notes))


def holds_overlaps(path: PathLike) -> bool:
    """Whether the name has the ending of a format that `write_structures` writes."""
    return str(path).lower().endswith((".dcm", ".seg.nrrd"))


def _with_own_values(structures: Sequence[Structure]) -> list[Structure]:
    """Each with a value above 0 that no other has: its own if possible, and else one beyond the largest."""
    unused = itertools.count(max(0, *(item.value or 0 for item in structures)) + 1)
    found: dict[int, Structure] = {}
    for item in structures:
        value = int(item.value or 0)
        if value <= 0 or value in found:
            value = next(unused)
        found[value] = replace(item, value=value)
    return list(found.values())


def write_structures(path: PathLike, structures: Sequence[Structure], like: Grid) -> None:
    """Write structures that may overlap into one file, atomically, with their names and values.

    Args:
        path: its ending chooses the format: `.rtstruct.dcm`, `.seg.dcm` or `.seg.nrrd`.
        structures: on the grid `like`, as `read_structures` returns them. An empty one is written, and so is absent,
            while one that is not drawn is left out. One with no value, or that of an earlier one, gets a new value.
        like: for DICOM, the grid of the series to refer to.

    Raises:
        SettingError: for another ending, if no structure is drawn, or if one reaches beyond the grid.
    """
    path = Path(path)
    writer = next((module for ending, module in _WRITERS.items() if path.name.lower().endswith(ending)), None)
    if writer is None:
        raise SettingError(
            f"{path} cannot hold structures that overlap. End it in .seg.nrrd, .seg.dcm or .rtstruct.dcm."
        )
    drawn = [item for item in structures if item.is_drawn]
    if not drawn:
        raise SettingError(f"{path} would hold no structure. Give at least one that is drawn, which may be empty.")
    for item in drawn:
        if any(part.stop > side for box, _ in item.pieces for part, side in zip(box, like.shape, strict=True)):
            raise SettingError(f"{path} needs structures within the shape {like.shape}, and {item.name} is not.")
    if writer is not slicer:
        drawn = [on_acquired(item, like) for item in drawn]
        like = acquired_grid(like)
    writer.write_structures(path, _with_own_values(drawn), like)


def write_labels(path: PathLike, label_map: np.ndarray, like: Grid, labels: Mapping[str, int]) -> None:
    """Write a label map atomically, with the names of its labels if the format has room for them.

    Args:
        path: its ending chooses the format: a volume's, `.seg.dcm` or `.rtstruct.dcm`.
        label_map: (X, Y, Z) or (1, X, Y, Z), on the grid `like`.
        like: for DICOM, the grid of the series to refer to.
        labels: name -> value. Other values that occur are called `label_<value>`.
    """
    path = Path(path)
    label_map = label_map.reshape(label_map.shape[-3:])
    name = path.name.lower()
    if name.endswith((".png", ".tif")) and like.shape[2] == 1 and not like.is_placed:
        return write_plane(path, label_map)
    if not name.endswith(tuple(_WRITERS)):
        return write_volume(path, label_map, like)
    if label_map.shape != like.shape:
        raise SettingError(f"{path} needs a label map of the shape {like.shape}, got {label_map.shape}.")
    if label_map.dtype.kind not in "iu":
        label_map = label_map.astype(np.min_scalar_type(int(label_map.max())))
    names = {value: name for name, value in reversed(list(labels.items())) if value}  # the first name of each value
    by_value = {value: Structure(name, value) for value, name in names.items()}
    by_value |= {item.value or 0: item for item in split_label_map(label_map, names)}
    return write_structures(path, [by_value[value] for value in sorted(by_value)] or [Structure("label_1", 1)], like)
