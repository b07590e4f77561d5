"""The cases of a segmentation data set, from a list or from its folders."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.cases.channels import listed_channels
from monai_ext.cases.description import channel_names, parse_labels, parse_regions
from monai_ext.cases.layouts.tree import PAIRED_FOLDERS, discover, paired_folders_in
from monai_ext.cases.manifests import MANIFEST_EXAMPLE, is_list, read_list, row_notes, unread_lists
from monai_ext.cases.names import TEST, VALIDATION, Entry, Listing, channel_files, missing_channel
from monai_ext.cases.names import split_channel as split_channel
from monai_ext.cases.pairing import match_folders, unused_dicom
from monai_ext.cases.problems import Problem, list_problems
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.dicom.folders import first_header
from monai_ext.io.planes import list_scans
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import describe_formats, has_volume_ending, is_volume, stem
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, existing_path, locate, visible


@dataclass
class Layout:
    """What a data set says, before any volume is read. `labels` and `channels` are None if it is silent.

    Attributes:
        root: its folder, or its list.
        validation: the names of the cases that it sets aside for that; `test` likewise.
        folds: by name, the fold in which a case validates.
        patients: by name, something that a patient's cases share. It is never shown.
        notes: things that are odd but allowed.
        has_named_files: the channels are named by their files, so their order is free.
        regions: what is predicted and scored in place of the labels.
        is_listed: the cases come from a list, and were not found in folders.
        description: the name of the JSON file that declares its labels and channels; empty if it has none.
        unlabeled_tests: how many test cases of its list have no label, and so are only for inference.
    """

    root: Path
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    labels: LabelTable | None = None
    ignore_label: int | None = None
    channels: list[str] | None = None
    validation: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    folds: dict[str, int] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)
    has_named_files: bool = False
    regions: Regions | None = None
    is_listed: bool = False
    description: str = ""
    unlabeled_tests: int = 0


def _unknown_format(finding: str) -> DataError:
    return DataError(f"{finding}. Only {describe_formats()} and 2D images can be read: convert the files.")


def _no_layout(root: Path, found: Listing) -> DataError:
    held = abbreviate([entry.name for entry in visible(root)]) or "nothing"
    volumes = [str(entry.images[0].relative_to(root)) for entry in found.entries]
    text = f"{root} is no data set: it holds {held}."
    if volumes:
        text += f" No labels were found for its {len(volumes)} volume(s): {abbreviate(volumes, 3)}."
    if found.problems:
        text += f"\n{list_problems(found.problems[:3])}"
    return DataError(
        f"{text}\nGive the folder that holds imagesTr/ and labelsTr/, images/ and labels/, or a folder for each case. "
        f"Or write a manifest like this one, with paths from its own folder, and give that file:\n{MANIFEST_EXAMPLE}"
    )


def _from_folders(root: Path, without: Collection[Path]) -> Listing:
    if pair := paired_folders_in(root):
        match_folders(*pair, listing := Listing())
        if not listing.entries and not any(is_volume(path) or is_raster(path) for path in visible(pair[0])):
            raise _unknown_format(f"{pair[0]} holds {abbreviate([p.name for p in visible(pair[0])], 3) or 'nothing'}")
        return listing
    listing = discover(root, without)
    if not (labeled := [entry for entry in listing.entries if entry.label is not None]):
        for labels in (labels for images, labels in PAIRED_FOLDERS if locate(root, images).is_dir()):
            raise DataError(
                f"{root / labels} is missing. Training needs a label map there for each image, by its name."
            )
        raise _no_layout(root, listing)
    homes = {path.parent for entry in labeled for path in (*entry.images, entry.label) if path is not None}
    homes = {folder for folder in homes if folder != root}
    for entry in (entry for entry in listing.entries if entry.label is None and entry.side != TEST):
        image = entry.images[0]
        if first_header(image) or homes.intersection(image.parents[1:]):  # other series, or a case's further files
            listing.notes.append(Problem(None, f"{image} has no labels, and is left out."))
        else:
            name = entry.name if image.parent == root or image.parent in homes else image.parent.name
            listing.problems.append(Problem(name, f"{image} has no labels beside it. Add them, or move it away."))
    listing.entries = labeled
    return listing


def resolved(entry: Entry, source: Path, numbered: dict[Path, dict[str, list[Path]]]) -> tuple[Entry, list[str]]:
    """A listed case with its channel files, which nnU-Net v1 lists without their numbers, and its images' faults."""
    if entry.fault:
        return entry, [entry.fault]
    first, folder = entry.images[0], entry.images[0].parent
    if not os.path.exists(first) and os.path.isdir(folder):
        if folder not in numbered:
            numbered[folder] = channel_files(list_scans(folder))
        if files := numbered[folder].get(casefold(stem(first))):
            return entry._replace(images=tuple(files)), list(filter(None, [missing_channel(files)]))
    return entry, [_missing(path, source) for path in entry.images if not os.path.exists(path)]


def _missing(path: Path, source: Path) -> str:
    if os.name != "nt" and (drive := re.search(r"(?:^|/)([A-Za-z]:/.*)", path.as_posix())):
        return f"{drive[1]} is a path on a Windows drive. In {source.name}, give paths from its own folder."
    return f"{path} is missing. Add it, or correct {source.name}, whose paths start at its own folder."


def _place(image: Path, name: str | None = None) -> tuple[str, str]:
    """Its folder and its name, or another `name` there, however a list has spelled them."""
    return os.path.abspath(image.parent), casefold(name or stem(image))


def _drop_repeated_tests(listing: Listing, source: Path) -> None:
    """Lists often repeat their other cases under "test", to get predictions for them. Those are no test cases."""
    others = {_place(entry.images[0]): entry.name for entry in listing.entries if entry.side != TEST}
    kept = []
    for entry in listing.entries:
        if entry.side == TEST and (name := others.get(_place(entry.images[0]))):
            text = f"{source} lists it for training or validation too, so it does not count as a test case."
            listing.notes.append(Problem(name, text))
        else:
            kept.append(entry)
    listing.entries = kept


def _follow_list(listing: Listing, source: Path) -> None:
    """Keep the entries that have a label, and report those that should."""
    numbered, kept = dict[Path, dict[str, list[Path]]](), []
    _drop_repeated_tests(listing, source)
    listing.notes += row_notes([entry for entry in listing.entries if entry.label is not None], source)
    for entry in (entry for entry in listing.entries if entry.label is not None or entry.side != TEST):
        entry, faults = resolved(entry, source, numbered)
        if entry.label is None:
            faults.append(
                f'{source} must give it the paths "image" and "label". Add its label, or list it as a test case.'
            )
        elif not os.path.exists(entry.label):
            faults.append(_missing(entry.label, source))
        listing.problems += [Problem(entry.name, text) for text in faults]
        listing.notes += [note for image in entry.images for note in unused_dicom(image)]
        kept.append(entry._replace(label=None) if faults else entry)
    listing.entries = kept


def _beside_list(root: Path, listed: Listing, source: Path, without: Collection[Path]) -> Listing:
    """The cases in the folders, where dataset.json has none to train on. Its test list still holds."""
    found = _from_folders(root, without)
    found.problems += found.faults_as_problems()
    found.notes = listed.notes + found.notes
    tests = [entry for entry in listed.entries if entry.side == TEST]
    if count := len(listed.entries) - len(tests):
        text = f"{source} lists {count} case(s) without labels. Those entries are not used; the folders decide."
        found.notes.append(Problem(None, text))
    places = {_place(entry.images[0]) for entry in tests}
    in_folders = set()
    for number, entry in enumerate(found.entries):
        image = entry.images[0]
        spellings = {_place(image), _place(image, entry.name), _place(source, entry.name)}
        in_folders |= spellings
        if spellings & places:
            found.entries[number] = entry._replace(side=TEST)
    names = {casefold(entry.name) for entry in found.entries}
    elsewhere = Listing()
    for entry in (entry for entry in tests if _place(entry.images[0]) not in in_folders):
        elsewhere.entries.append(entry._replace(name=f"{entry.name}_test") if casefold(entry.name) in names else entry)
    _follow_list(elsewhere, source)
    found.entries += elsewhere.entries
    found.problems += elsewhere.problems
    return found


def patient_of(entry: Entry) -> str:
    """From the list or else, for DICOM, from the header; empty if it is unknown."""
    header = None if entry.patient else first_header(entry.images[0])
    return entry.patient or (header.patient if header else "")


def _add(layout: Layout, entries: list[Entry], source: Path) -> None:
    names: set[str] = set()
    for entry in sorted(entries, key=lambda entry: casefold(entry.name)):
        if casefold(entry.name) in names:
            layout.problems.append(Problem(None, f"{source} lists the case {entry.name} twice. Remove or rename one."))
            continue
        names.add(casefold(entry.name))
        if entry.label is not None:
            layout.cases.append(Case(entry.name, entry.images, entry.label))
        if entry.side in (VALIDATION, TEST):
            (layout.test if entry.side == TEST else layout.validation).append(entry.name)
        if entry.fold is not None and entry.side != TEST:
            layout.folds[entry.name] = entry.fold
        if patient := patient_of(entry):
            layout.patients[entry.name] = patient


def _declare(layout: Layout, description: dict[str, Any], source: Path, labels: Any) -> None:
    if settings.literal(labels) not in (None, {}):
        layout.labels, layout.ignore_label = parse_labels(labels)
        layout.regions = parse_regions(
            labels, description.get("regions_class_order") if labels == description.get("labels") else None
        )
    elif description.get("labels") not in (None, {}, []):
        try:
            layout.labels, layout.ignore_label = parse_labels(description["labels"])
            layout.regions = parse_regions(description["labels"], description.get("regions_class_order"))
        except SettingError as error:
            raise DataError(f"{source}: {error}") from error
    layout.channels = channel_names(description.get("channel_names", description.get("modality")), source)
    ending = str(description.get("file_ending", ".nii"))
    if not has_volume_ending(name := f"a.{ending.lstrip('.')}") and not is_raster(name):
        raise _unknown_format(f"{source} gives the file_ending {ending}")


def read_layout(folder: PathLike | None, labels: Any = None, without: Collection[Path] = ()) -> Layout:
    """List a data set's labeled cases, in order of name, and note the ones that lack a partner.

    Args:
        folder: the data set: a folder, a datalist or a manifest.
        labels: replaces the `labels` of its dataset.json.
        without: folders in it that hold no cases.

    Raises:
        DataError: when it cannot be understood at all.
    """
    layout = Layout(root := existing_path("dataset_dir", folder))
    if root.is_file() and not is_list(root):
        raise DataError(f"{root} is no data set. Give a folder, a datalist (.json) or a manifest (.csv).")
    source = root if root.is_file() else locate(root, "dataset.json")
    listing = read_list(source) if source.is_file() else Listing()
    _declare(layout, listing.description, source, labels)
    labeled = [entry for entry in listing.entries if entry.label is not None]
    if root.is_file():
        is_listed = any(entry.side != TEST or entry.label for entry in listing.entries)
    else:
        is_listed = any(entry.side != TEST for entry in labeled) or bool(labeled and not paired_folders_in(root))
    layout.is_listed = is_listed
    layout.description = source.name if listing.description else ""
    if is_listed:
        layout.unlabeled_tests = sum(entry.side == TEST and entry.label is None for entry in listing.entries)
        _follow_list(listing, source)
        names = listed_channels(listing, source, layout.channels)
        listing.channels = None if layout.channels else names
    elif root.is_file():
        raise DataError(f'{root} lists no cases with the paths "image" and "label". Give a list that has them.')
    else:
        listing, source = _beside_list(root, listing, source, without), root
    layout.problems, layout.notes = listing.problems, listing.notes
    if root.is_dir():
        layout.notes += unread_lists(root)
    _add(layout, listing.entries, source)
    if listing.channels is not None:
        _take_file_names(layout, listing.channels)
    return layout


def _take_file_names(layout: Layout, names: list[str]) -> None:
    """The channels' names come from the files, unless the data set declares others."""
    declared, layout.channels, layout.has_named_files = layout.channels, names, True
    if declared and not order_channels(layout, declared):
        layout.channels, layout.has_named_files = declared, False
        if len(names) > 1:
            text = f"The files {', '.join(names)} are taken, in that order, as the channels {', '.join(declared)}."
            layout.notes.append(Problem(None, text))


def order_channels(layout: Layout, wanted: list[str]) -> bool:
    """Put the cases' files in the order of the `wanted` channels, if they are named after those."""
    own = [casefold(name) for name in layout.channels or ()]
    if not layout.has_named_files or sorted(own) != sorted(map(casefold, wanted)):
        return False
    order = [own.index(casefold(name)) for name in wanted]
    for number, case in enumerate(layout.cases):
        if len(case.images) == len(order):
            layout.cases[number] = case._replace(images=tuple(case.images[place] for place in order))
    layout.channels = list(wanted)
    return True
