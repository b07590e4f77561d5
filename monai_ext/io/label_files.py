"""Labels in any form behind one set of functions: label maps, Slicer's files, SEG, RTSTRUCT and folders of masks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.io import nifti, slicer
from monai_ext.io.dicom import folders, headers, rtstruct, seg
from monai_ext.io.geometry import Grid
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.planes import is_plane, write_plane
from monai_ext.io.soft_edges import hardened
from monai_ext.io.structures import Structure, Structures, name_key, recognize, split_label_map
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


def named_structures(path: Path) -> list[Structure] | None:
    """The names and numbers in a file or folder of labels, without any voxels; None for a plain label map."""
    if files := _mask_files(path):
        return [item for file in files for item in named_structures(file) or [Structure(_mask_name(file))]]
    if header := _dicom_labels(path):
        return _DICOM[header.kind].names(path)
    if path.suffix.lower() in (".nrrd", ".nhdr"):
        return slicer.names(path) or None
    return None


def _other_space(header: headers.Header, grid: Grid) -> Iterator[str]:
    image = grid.header[0][0].file if isinstance(grid.header, list) else None
    if image and header.series != image.series and header.frame_of_reference != image.frame_of_reference:
        has_references = header.series or header.frame_of_reference
        if has_references and header.patient and image.patient and header.patient != image.patient:
            raise DataError(
                f"{header.path} is of another patient, series and frame of reference than {image.path}. Give the "
                "labels that were drawn on that image."
            )
        yield f"{header.path} refers to another series and frame of reference than its image. It is placed as it is."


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


def _read_in_folder(file: Path, grid: Grid, image: object, only: Collection[str] | None) -> Structures:
    if named_structures(file):
        return read_structures(file, grid, image, only)
    if only is not None and name_key(_mask_name(file)) not in only:
        return Structures([Structure(_mask_name(file))], [])
    return _read_mask(file, grid, image)


def read_structures(
    path: PathLike, grid: Grid, image: object = "the image", only: Collection[str] | None = None
) -> Structures:
    """Read labels in any form, with their names and overlaps.

    Args:
        path: a label map, a `.seg.nrrd`, a DICOM SEG or RTSTRUCT, or a folder with one mask for each structure.
        grid: of the image that they were drawn on.
        image: what messages call that.
        only: the names of the structures that are needed. In a folder of masks the others are not read, and are empty.
            In DICOM they are matched with the names as written, even one that is like the patient's.

    Returns:
        The structures, each with a `name` and a `mask(shape)`, and notes on what is odd about the file.

    Raises:
        DataError: naming the file, when it is damaged or does not lie on the grid.
    """
    path = Path(path)
    if files := _mask_files(path):
        keys = None if only is None else set(map(name_key, only))
        parts = [_read_in_folder(file, grid, image, keys) for file in files]
        return Structures([item for part in parts for item in part.items], [n for part in parts for n in part.notes])
    if header := _dicom_labels(path):
        elsewhere = list(_other_space(header, grid))
        found = _DICOM[header.kind].read_structures(path, grid)
        recognize(found.items, only or ())
        return Structures(found.items, [*found.notes, *elsewhere])
    if named_structures(path):
        return slicer.read_structures(path, grid)
    volume = on_grid(read_volume(path), path, grid, image)
    names = nifti.label_names(path) if own_ending(path) == ".nii.gz" else {}
    return Structures(split_label_map(as_whole_numbers(volume, path).array[0], names), list(volume.grid.notes))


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
    writers = {".rtstruct.dcm": rtstruct, ".dcm": seg, ".nrrd": slicer}
    writer = next((module for ending, module in writers.items() if name.endswith(ending)), None)
    if name.endswith((".png", ".tif")) and like.shape[2] == 1 and not like.is_placed:
        return write_plane(path, label_map)
    if writer is None:
        return write_volume(path, label_map, like)
    if label_map.shape != like.shape:
        raise SettingError(f"{path} needs a label map of the shape {like.shape}, got {label_map.shape}.")
    present = np.unique(np.concatenate([np.unique(plane) for plane in label_map.T])).tolist()
    names = {value: f"label_{value}" for value in present} | {value: name for name, value in labels.items()}
    return writer.write_labels(path, label_map, like, {names[v]: v for v in sorted(names) if v} or {"label_1": 1})
