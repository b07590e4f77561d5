"""Pairing images with their labels or inputs: by their names, and by references in DICOM files."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine

from monai_ext.cases.names import own_words, without_quality, without_scale, words
from monai_ext.cases.table import Table
from monai_ext.errors import DataError, MissingExtraError, MonaiExtError
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.dicom.headers import OTHER, Header
from monai_ext.io.formats import name_of
from monai_ext.io.geometry import Grid, ras_extent, to_ras
from monai_ext.io.volumes import is_volume, read_grid
from monai_ext.utils.paths import casefold

Own = TypeVar("Own")
Other = TypeVar("Other")

_SAME_PLACE = 0.1  # of a voxel
# An item's and a candidate's name, each time with fewer of the words that only say what the file is.
_SPELLINGS = (
    (casefold, casefold),
    (without_quality, without_quality),
    (without_quality, without_scale),
    (words, own_words),
)


def relative_names(paths: Iterable[Path], folder: Path) -> dict[Path, str]:
    """For `pair_by_name`: the files' paths from a folder, without their endings."""
    return {path: f"{Path(os.path.relpath(path.parent, folder)).as_posix()}/{name_of(path)}" for path in paths}


def _spelled(paths: Mapping[Own, str], spelling: Callable[[str], Hashable]) -> dict[Own, tuple[str, Hashable]]:
    """For each item, the folder in its path, and the name in this spelling."""
    parts = {item: path.rpartition("/") for item, path in paths.items()}
    return {item: (casefold(folder), spelling(name)) for item, (folder, _, name) in parts.items()}


def pair_by_name(names: Mapping[Own, str], candidates: Mapping[Other, str]) -> dict[Own, list[Other]]:
    """For each item, the candidates that have its name, apart from words such as `_LR`, `x4` and `_mask`.

    The values are paths with `/`. Their folders count only where a name occurs twice, on either side. A candidate that
    fits one item exactly is not given to another that it fits loosely.
    """
    found: dict[Own, list[Other]] = {item: [] for item in names}
    left = dict(candidates)
    for own_spelling, their_spelling in _SPELLINGS:
        own = _spelled(names, own_spelling)
        counts = Counter(name for _, name in own.values())
        offered = defaultdict(list)
        for other, (folder, name) in _spelled(left, their_spelling).items():
            offered[name].append(other)
            offered[folder, name].append(other)
        for item, (folder, name) in own.items():
            found[item] = found[item] or offered[folder, name]
            if not found[item] and counts[name] == 1:
                found[item] = offered[name]
            for other in found[item]:
                left.pop(other, None)
    return found


def _corners(grid: Grid, reorients: bool) -> np.ndarray:
    """(3, 2, 2, 2): the outer corners of a volume in mm, in the order of its own axes or of R, A and S."""
    indices = np.indices((2, 2, 2)).T * grid.shape - 0.5
    corners = apply_affine(grid.affine, indices).T
    return to_ras(corners, grid) if reorients else corners


def misplacement(clean: Path, low: Path, reorients: bool = True) -> str | None:
    """Say so if the headers of a pair of volumes put them in different places.

    Args:
        clean: the target.
        low: the input, which may have larger voxels.
        reorients: both will be turned to R, A, S order, so their files' axis orders may differ.
    """
    if not (is_volume(clean) and is_volume(low)):
        return None
    try:
        fine = read_grid(clean)
        coarse = read_grid(low)
    except MonaiExtError:  # reported when the case is read
        return None
    if not (fine.is_placed and coarse.is_placed) or np.allclose(fine.affine, coarse.affine, atol=1e-4):
        return None
    fine_voxel, coarse_voxel = (np.array(ras_extent(grid)[1]) for grid in (fine, coarse))
    # Taking every n-th voxel keeps the first one's center, and so moves the edges by this much.
    allowed = np.linalg.norm(np.abs(coarse_voxel - fine_voxel) / 2 + _SAME_PLACE * fine_voxel)
    distance = np.linalg.norm(_corners(fine, reorients) - _corners(coarse, reorients), axis=0).max()
    if distance <= allowed:
        return None
    return (
        f"{low} does not cover the same space as {clean}: their corners are up to {distance:.3g} mm apart. Resample it "
        "onto that space or, if only its header is wrong, correct that."
    )


def dicom_labels(folder: Path) -> list[Header]:
    """A folder's SEG and RTSTRUCT files. Without the extra there are none; reading the folder says what it needs."""
    try:
        return dicom.scan(folder).labels
    except MissingExtraError:
        return []


def note_unused_dicom(folders: Iterable[Path], table: Table) -> None:
    """Note the DICOM files in these folders that are neither slices nor labels, such as localizers and doses."""
    for folder in filter(Path.is_dir, folders):
        with contextlib.suppress(MissingExtraError, DataError):  # reported when the folder is read
            for header, _ in dicom.scan(folder).by_name.values():
                if header.kind == OTHER:
                    table.add_note(f"{header.path} {header.reason}, and is left out.")


def series_of(path: Path) -> str:
    """The UID of the DICOM series at `path`; empty for any other image."""
    header = dicom.first_header(path)
    return header.series if header else ""


def by_reference(labels: Sequence[Header], images: Sequence[Path]) -> dict[Path, Path]:
    """For SEG and RTSTRUCT files, the series that they name or else share a frame of reference with.

    Of several, it is the one that lies nearest among the folders.
    """
    known = defaultdict[str, list[Path]](list)
    pairs = {}
    for image in images if labels else ():
        if header := dicom.first_header(image):
            for uid in {header.series, header.frame_of_reference} - {""}:
                known[uid].append(image)
    for label in labels:
        candidates = known.get(label.series) or known.get(label.frame_of_reference, [])
        nearness = [len(os.path.commonpath([label.path, image])) for image in candidates]
        if candidates and nearness.count(max(nearness)) == 1:
            pairs[label.path] = candidates[nearness.index(max(nearness))]
    return pairs
