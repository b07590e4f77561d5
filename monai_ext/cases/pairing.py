"""Pairing images with labels: by their names in two folders or in one, and by the references in DICOM files."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_ext.cases.names import Entry, Listing, channel_files, missing_channel, split_channel, without_twins
from monai_ext.cases.problems import Problem
from monai_ext.errors import DataError, MissingExtraError, abbreviate
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.dicom.headers import OTHER, Header
from monai_ext.io.planes import is_plane, list_scans
from monai_ext.io.volumes import list_volumes, stem
from monai_ext.utils.paths import casefold, visible

_LABEL_WORDS = r"seg|segs|segm|segmentations?|labels?|labelmap|masks?|gt|truth|annotations?|structures|rtstruct"
_IMAGE_WORDS = r"img|image|imaging|vol|volume|scan"
_ROLE = re.compile(rf"(?<![^\W_])({_LABEL_WORDS}|{_IMAGE_WORDS})(?![^\W\d_])[\s._-]*", re.IGNORECASE)
_LABEL = re.compile(rf"(?<![^\W_])({_LABEL_WORDS})(?![^\W\d_])", re.IGNORECASE)


def words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s._-]+", casefold(name)))


def is_label_name(path: Path) -> bool:
    """Whether a word of the name says so, as in `a_seg.nii.gz`, `a.seg.nrrd` or `segmentations`."""
    return bool(_LABEL.search(path.name))


def _without_role(path: Path) -> str:
    return _ROLE.sub("", stem(path)).strip(" ._-")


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
    known, pairs = defaultdict[str, list[Path]](list), {}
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
    files, references = list_scans(image_dir), dicom_labels(label_dir)
    series = [entry for entry in visible(image_dir) if entry.is_dir() and dicom.claims(entry)]
    images = _by_name(files + series, listing)
    folders = [entry for entry in visible(label_dir) if entry.is_dir()]
    listed = list_scans(label_dir) if any(map(is_plane, files[:1])) else list_volumes(label_dir)
    own = [path for path in listed if path != label_dir] + [header.path for header in references]
    labels = _by_name(own + folders, listing)
    spare = [path for name, path in images.items() if name not in labels]
    numbered, referred = channel_files(spare), by_reference(references, spare)
    by_words = defaultdict[tuple[str, ...], list[Path]](list)
    for path in spare:
        by_words[words(_without_role(path))].append(path)
    matched, used = list[Entry](), dict[Path, Path]()
    for name, label in labels.items():
        if name not in images and name in numbered:
            matched.append(Entry(stem(label), tuple(numbered[name]), label))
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
            matched.append(Entry(stem(label if is_loose else image), (image,), label))
    listing.entries += matched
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
    listing, owners = Listing(), defaultdict[tuple[str, ...], list[Path]](list)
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
            listing.entries.append(Entry(name, tuple(sorted(claimed[key], key=lambda p: words(stem(p)))), label))
    listing.entries += [Entry(stem(image), (image,)) for image in claimed.get((), ()) if () not in owners]
    return listing


def modalities(images: Sequence[Path]) -> tuple[str, ...]:
    """What tells a case's files apart: `t1` and `t2` of `a_t1.nii.gz` and `a_t2.nii.gz`."""
    names = [words(stem(path)) for path in images]
    if len(names) == 1:
        return ("",)
    last = max(0, min(map(len, names)) - 1)
    shared = next((place for place in range(last) if len({name[place] for name in names}) > 1), last)
    return tuple("_".join(name[shared:]) for name in names)
