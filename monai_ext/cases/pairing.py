"""Pairing images with their labels or inputs: by names in two folders or in one, and by references in DICOM files."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from monai_ext.cases.names import (
    bare_names,
    channel_files,
    missing_channel,
    split_channel,
    without_role,
    without_twins,
    words,
)
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case, Table
from monai_ext.errors import DataError, MissingExtraError, MonaiExtError, abbreviate
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.dicom.headers import OTHER, Header
from monai_ext.io.formats import name_of
from monai_ext.io.geometry import Grid, ras_extent, to_ras
from monai_ext.io.planes import is_plane, list_scans
from monai_ext.io.volumes import is_volume, list_volumes, read_grid, stem
from monai_ext.utils.paths import casefold, visible

Own = TypeVar("Own")
Other = TypeVar("Other")

_SAME_PLACE = 0.1  # of a voxel


@dataclass
class Listing(Table):
    """A table of labeled scans while its folders are searched.

    Attributes:
        faults: of files that may belong to a case whose name is not settled yet.
        has_test_list: the data set names its test cases in a table, and not only by a folder.
        spare_labels: files and folders of labels that belong to no case, each with the reason. They are no scans.
    """

    faults: list[tuple[Path, str]] = field(default_factory=list)
    has_test_list: bool = False
    spare_labels: dict[Path, Problem] = field(default_factory=dict)

    def faults_as_problems(self) -> list[Problem]:
        """Each under the name of the case that has its file, so that leaving that case out gets round it."""
        owners = {path: case.name for case in self.cases for path in (*case.images, case.label)}
        return [Problem(owners.get(path, stem(path)), text) for path, text in self.faults]


def _without_role(path: Path) -> str:
    return without_role(stem(path))


def relative_names(paths: Iterable[Path], folder: Path) -> dict[Path, str]:
    """For `pair_by_name`: the files' paths from a folder, without their endings."""
    return {path: f"{Path(os.path.relpath(path.parent, folder)).as_posix()}/{name_of(path)}" for path in paths}


def _spellings(name: str) -> list[str]:
    """A name as it is, and with ever fewer of the words that only say what the file is."""
    bare = bare_names(name)
    return [casefold(name), bare[0], bare[-1], "_".join(words(without_role(name)))]


def pair_by_name(names: Mapping[Own, str], candidates: Mapping[Other, str]) -> dict[Own, list[Other]]:
    """For each item, the candidates that have its name, apart from words such as `_LR`, `x4` and `_mask`.

    The values are paths with `/`. Their folders count only where a name occurs twice, on either side. A candidate that
    fits one item exactly is not given to another that it fits loosely.
    """
    found: dict[Own, list[Other]] = {item: [] for item in names}
    taken: set[Other] = set()
    own = {item: _spellings(path.rpartition("/")[2]) for item, path in names.items()}
    theirs = {other: _spellings(path.rpartition("/")[2]) for other, path in candidates.items()}
    for own_level, their_level in ((0, 0), (1, 1), (1, 2), (0, 3)):
        offered = defaultdict[str, list[Other]](list)
        placed = defaultdict[tuple[str, str], list[Other]](list)
        for other, spellings in theirs.items():
            if other not in taken:
                offered[spellings[their_level]].append(other)
                placed[casefold(candidates[other].rpartition("/")[0]), spellings[their_level]].append(other)
        counts = Counter(spellings[own_level] for spellings in own.values())
        for item in [item for item in names if not found[item]]:
            name = own[item][own_level] if their_level < 3 else "_".join(words(own[item][0]))
            found[item] = placed[casefold(names[item].rpartition("/")[0]), name]
            if not found[item] and counts[own[item][own_level]] == 1:
                found[item] = offered[name]
            taken.update(found[item])
    return found


def _corners(grid: Grid, reorients: bool) -> np.ndarray:
    """(8, 3): the outer corners of a volume in mm, in the order of its own axes or of R, A and S."""
    indices = np.stack(np.meshgrid(*[(-0.5, side - 0.5) for side in grid.shape], indexing="ij"))
    corners = np.einsum("ij,j...->i...", grid.affine[:3, :3], indices) + grid.affine[:3, 3].reshape(3, 1, 1, 1)
    return (to_ras(corners, grid) if reorients else corners).reshape(3, -1).T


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
    distance = np.linalg.norm(_corners(fine, reorients) - _corners(coarse, reorients), axis=1).max()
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


def unused_dicom(folder: Path) -> list[Problem]:
    """A note on each of a folder's DICOM files that is neither a slice nor labels, such as a localizer or a dose."""
    try:
        found = [header for header, _ in dicom.scan(folder).by_name.values()] if folder.is_dir() else []
    except (MissingExtraError, DataError):  # reported when the folder is read
        return []
    return [Problem(None, f"{h.path} {h.reason}, and is left out.") for h in found if h.kind == OTHER]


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
        nearness = [len(Path(os.path.commonpath([label.path, image])).parts) for image in candidates]
        if candidates and nearness.count(max(nearness)) == 1:
            pairs[label.path] = candidates[nearness.index(max(nearness))]
    return pairs


def _by_name(paths: Sequence[Path], listing: Listing) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in without_twins(paths, listing.notes):
        if (first := found.setdefault(casefold(stem(path)), path)) != path:
            listing.faults.append((first, f"{first} and {path} have the same name. Remove one."))
    return found


def match_folders(image_dir: Path, label_dir: Path, listing: Listing) -> None:
    """Add the cases of two folders whose entries have the same names. An entry may be a folder of DICOM or of masks."""
    files = list_scans(image_dir)
    references = dicom_labels(label_dir)
    series = [entry for entry in visible(image_dir) if entry.is_dir() and dicom.claims(entry)]
    images = _by_name(files + series, listing)
    folders = [entry for entry in visible(label_dir) if entry.is_dir()]
    listed = list_scans(label_dir) if any(map(is_plane, files[:1])) else list_volumes(label_dir)
    own = [path for path in listed if path != label_dir] + [header.path for header in references]
    labels = _by_name(own + folders, listing)
    spare = [path for name, path in images.items() if name not in labels]
    numbered = channel_files(spare)
    referred = by_reference(references, spare)
    by_words = defaultdict[tuple[str, ...], list[Path]](list)
    for path in spare:
        by_words[words(_without_role(path))].append(path)
    matched: list[Case] = []
    used: dict[Path, Path] = {}
    for name, label in labels.items():
        if name not in images and name in numbered:
            matched.append(Case(stem(label), tuple(numbered[name]), label))
            if text := missing_channel(numbered[name]):
                listing.faults.append((label, text))
            continue
        image = images.get(name) or referred.get(label)
        if image is None and (alike := by_words.get(words(_without_role(label)))):
            image = alike[-1]
            if len(alike) > 1:
                listing.faults.append((label, f"{label} fits both {alike[0]} and {image}. Give it the name of one."))
        if image is None and label.is_dir():
            listing.notes.append(Problem(None, f"{label} has no image of the same name, and is left out."))
        elif image is None:
            text = f"{label} has no image of the same name in {image_dir}. Add it, or remove the label map."
            listing.problems.append(Problem(stem(label), text))
        elif (other := used.setdefault(image, label)) != label:
            listing.faults.append((image, f"{other} and {label} are both for {image}. Remove one."))
        else:
            is_loose = label in referred and image.is_file()  # one series of several in a folder has no telling name
            matched.append(Case(stem(label if is_loose else image), (image,), label))
    listing.cases += matched
    listing.notes += [note for folder in series for note in unused_dicom(folder)]
    taken = {path for entry in matched for path in entry.images}
    is_suffixed = any(split_channel(stem(e.images[0])) and stem(e.images[0]) != e.name for e in matched)
    for path in (path for path in images.values() if path not in taken):
        name = parts[0] if is_suffixed and (parts := split_channel(stem(path))) else stem(path)
        if files and path != image_dir and path.is_dir():
            listing.notes.append(Problem(None, f"{path} has no label map of the same name, and is left out."))
        else:
            text = f"{path} has no label map {name} in {label_dir}. Add it, or remove the image."
            listing.problems.append(Problem(name, text))


def match_siblings(folder: Path, images: Sequence[Path], labels: Sequence[Path], is_root: bool) -> Listing:
    """The cases of one folder. An image belongs to the label whose name begins its own, or else to the only one."""
    listing = Listing()
    owners = defaultdict[tuple[str, ...], list[Path]](list)
    for label in labels:
        owners[words(_without_role(label))].append(label)
    claimed = defaultdict[tuple[str, ...], list[Path]](list)
    for image in images:
        own = words(_without_role(image))
        claimed[next((own[:end] for end in range(len(own), 0, -1) if own[:end] in owners), ())].append(image)
    if labels and list(claimed) == [()] and (not is_root or () in owners):
        owners = defaultdict(list, {(): [label for label in labels if label.is_file()] or list(labels)})
        unused = [label for label in labels if label not in owners[()]]
        listing.notes += [Problem(folder.name, f"{path} is left out, for {owners[()][0].name}.") for path in unused]
    for key, (label, *others) in owners.items():
        name = _without_role(label) if key else stem(folder)
        if others:
            listed = abbreviate([path.name for path in (label, *others)])
            text = f"{folder} has several label files: {listed}. Keep one, or put masks in a folder named masks."
            listing.problems.append(Problem(name, text))
        elif key not in claimed:
            listing.problems.append(
                Problem(name, f"{label} has no image of a like name. Add it, or remove the labels.")
            )
        else:
            listing.cases.append(Case(name, tuple(sorted(claimed[key], key=lambda p: words(stem(p)))), label))
    listing.cases += [Case(stem(image), (image,)) for image in claimed.get((), ()) if () not in owners]
    return listing
