"""Matching scans with their labels, in two folders or side by side in one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from monai_ext.cases.folders import subfolders
from monai_ext.cases.groups import group_by
from monai_ext.cases.names import (
    channel_files,
    folded_stem,
    missing_channel,
    own_words,
    split_channel,
    without_role,
    without_twins,
    words,
)
from monai_ext.cases.pairing import by_reference, dicom_labels, note_unused_dicom
from monai_ext.cases.table import Case, Table
from monai_ext.errors import abbreviate
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.planes import is_plane, list_scans
from monai_ext.io.volumes import list_volumes, stem


def _own_words(path: Path) -> tuple[str, ...]:
    return own_words(stem(path))


def _by_name(paths: Sequence[Path], table: Table, faults: dict[Path, str]) -> dict[str, Path]:
    """The first file of each name. It gets an entry in `faults` if another has that name."""
    found: dict[str, Path] = {}
    for path in without_twins(paths, table):
        if (first := found.setdefault(folded_stem(path), path)) != path:
            faults[first] = f"{first} and {path} have the same name. Remove one."
    return found


def match_folders(image_dir: Path, label_dir: Path, table: Table) -> None:
    """Add the cases of two folders whose entries have the same names. An entry may be a folder of DICOM or of masks."""
    faults: dict[Path, str] = {}
    files = list_scans(image_dir)
    series = list(filter(dicom.claims, subfolders(image_dir)))
    images = _by_name(files + series, table, faults)
    references = dicom_labels(label_dir)
    listed = list_scans(label_dir) if any(map(is_plane, files[:1])) else list_volumes(label_dir)
    label_files = [path for path in listed if path != label_dir] + [header.path for header in references]
    labels = _by_name(label_files + subfolders(label_dir), table, faults)
    spare = [path for name, path in images.items() if name not in labels]
    numbered = channel_files(spare)
    referred = by_reference(references, spare)
    by_words = group_by(spare, _own_words)
    owners: dict[Path, Path] = {}
    matched = []
    is_numbered = False
    for name, label in labels.items():
        image = images.get(name) or referred.get(label)
        if name not in images and name in numbered:
            matched.append(Case(stem(label), tuple(numbered[name]), label, fault=missing_channel(numbered[name]) or ""))
            owners |= dict.fromkeys(numbered[name], label)
            is_numbered = True
            continue
        if image is None and (alike := by_words[_own_words(label)]):
            image = alike[-1]
            if len(alike) > 1:
                faults[label] = f"{label} fits both {alike[0]} and {image}. Give it the name of one."
        if image is None and label.is_dir():
            table.add_note(f"{label} has no image of the same name, and is left out.")
        elif image is None:
            text = f"{label} has no image of the same name in {image_dir}. Add it, or remove the label map."
            table.add_problem(text, stem(label))
        elif (other := owners.setdefault(image, label)) != label:
            faults[image] = f"{other} and {label} are both for {image}. Remove one."
        else:
            is_loose = label in referred and image.is_file()  # one series of several in a folder has no telling name
            matched.append(Case(stem(label if is_loose else image), (image,), label))
    for case in matched:
        texts = [faults[path] for path in (*case.images, case.label) if path in faults]
        table.cases.append(case._replace(fault=" ".join(texts) or case.fault))
    note_unused_dicom(series, table)
    for path in spare:
        if path in owners:
            continue
        name = parts[0] if is_numbered and (parts := split_channel(stem(path))) else stem(path)
        if files and path != image_dir and path.is_dir():
            table.add_note(f"{path} has no label map of the same name, and is left out.")
        else:
            table.add_problem(f"{path} has no label map {name} in {label_dir}. Add it, or remove the image.", name)


def match_siblings(folder: Path, images: Sequence[Path], labels: Sequence[Path], table: Table) -> list[Case]:
    """The cases of one folder of the table, which gets the problems.

    An image belongs to the label whose name begins its own, or else to the only one.
    """
    owners = group_by(labels, _own_words)

    def owner_of(image: Path) -> tuple[str, ...]:
        start = _own_words(image)
        while start and start not in owners:
            start = start[:-1]
        return start

    claimed = group_by(images, owner_of)
    if labels and list(claimed) == [()] and (folder != table.root or () in owners):
        owners = {(): [label for label in labels if label.is_file()] or list(labels)}
        for path in labels:
            if path not in owners[()]:
                table.add_note(f"{path} is left out, for {owners[()][0].name}.", folder.name)
    cases = []
    for key, found in owners.items():
        label = found[0]
        name = without_role(stem(label)) if key else stem(folder)
        if len(found) > 1:
            listed = abbreviate([path.name for path in found])
            text = f"{folder} has several label files: {listed}. Keep one, or put masks in a folder named masks."
            table.add_problem(text, name)
        elif key not in claimed and label in (header.path for header in dicom_labels(folder)):
            text = f"{label} refers to no series here, or to several. Keep just its own, or pair them in a manifest."
            table.add_problem(text, name)
        elif key not in claimed:
            table.add_problem(f"{label} has no image of a like name. Add it, or remove the labels.", name)
        else:
            cases.append(Case(name, tuple(sorted(claimed[key], key=lambda path: words(stem(path)))), label))
    return cases + [Case(stem(image), (image,)) for image in claimed[()] if () not in owners]
