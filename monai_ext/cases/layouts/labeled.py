"""The cases of a segmentation data set, from a list or from its folders."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_ext.cases.channels import listed_channels
from monai_ext.cases.description import channel_names, parse_labels, parse_regions
from monai_ext.cases.finishing import finish
from monai_ext.cases.layouts.tree import PAIRED_FOLDERS, discover, paired_folders_in
from monai_ext.cases.manifests import (
    MANIFEST_EXAMPLE,
    drop_repeated_tests,
    is_list,
    missing_files,
    place_of,
    read_list,
    with_channel_files,
)
from monai_ext.cases.names import words
from monai_ext.cases.pairing import Listing, match_folders, unused_dicom
from monai_ext.cases.problems import Problem, list_problems
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.dicom.folders import first_header
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import describe_formats, has_volume_ending, is_volume
from monai_ext.labels import LabelTable
from monai_ext.regions import Regions
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, existing_path, locate, visible


@dataclass
class LabeledTable(Table):
    """The table of a segmentation data set. `labels` is None if it does not declare any.

    Attributes:
        regions: what is predicted and scored in place of the labels.
        has_named_files: the channels are named by their files, so their order is free.
    """

    labels: LabelTable | None = None
    ignore_label: int | None = None
    regions: Regions | None = None
    has_named_files: bool = False

    @property
    def labeled(self) -> list[Case]:
        """The cases that have their images and their labels."""
        return [case for case in self.cases if case.label is not None]


def _unknown_format(finding: str) -> DataError:
    return DataError(f"{finding}. Only {describe_formats()} and 2D images can be read: convert the files.")


def _no_layout(root: Path, found: Listing) -> DataError:
    held = abbreviate([entry.name for entry in visible(root)]) or "nothing"
    volumes = [str(entry.images[0].relative_to(root)) for entry in found.cases]
    text = f"{root} is no data set: it holds {held}."
    if volumes:
        text += f" No labels were found for its {len(volumes)} volume(s): {abbreviate(volumes, 3)}."
    if found.problems:
        text += f"\n{list_problems(found.problems[:3])}"
    return DataError(
        f"{text}\nGive the folder that holds imagesTr/ and labelsTr/, images/ and labels/, or a folder for each case. "
        f"Or write a manifest like this one, with paths from its own folder, and give that file:\n{MANIFEST_EXAMPLE}\n"
        "If this is data for another bundle, `monai-ext check` takes its name as --task."
    )


def _from_folders(root: Path, without: Collection[Path]) -> Listing:
    if pair := paired_folders_in(root):
        match_folders(*pair, listing := Listing())
        if not listing.cases and not any(is_volume(path) or is_raster(path) for path in visible(pair[0])):
            raise _unknown_format(f"{pair[0]} holds {abbreviate([p.name for p in visible(pair[0])], 3) or 'nothing'}")
        return listing
    listing = discover(root, without)
    if not (labeled := [entry for entry in listing.cases if entry.label is not None]):
        for labels in (labels for images, labels in PAIRED_FOLDERS if locate(root, images).is_dir()):
            raise DataError(
                f"{root / labels} is missing. Training needs a label map there for each image, by its name."
            )
        raise _no_layout(root, listing)
    homes = {path.parent for entry in labeled for path in (*entry.images, entry.label) if path is not None}
    homes = {folder for folder in homes if folder != root}
    for entry in (entry for entry in listing.cases if entry.label is None and entry.split != TEST):
        image = entry.images[0]
        if first_header(image) or homes.intersection(image.parents[1:]):  # other series, or a case's further files
            listing.notes.append(Problem(None, f"{image} has no labels, and is left out."))
        else:
            name = entry.name if image.parent == root or image.parent in homes else image.parent.name
            listing.problems.append(Problem(name, f"{image} has no labels beside it. Add them, or move it away."))
    listing.cases = labeled
    return listing


def _follow_list(listing: Table, source: Path) -> None:
    """Set the test cases without labels apart, and take the label from each case that lacks a file."""
    drop_repeated_tests(listing, source)
    listing.unlabeled_tests = [case for case in listing.cases if case.label is None and case.split == TEST]
    numbered: dict[Path, dict[str, list[Path]]] = {}
    owners: dict[str, str] = {}
    kept = []
    for case in listing.cases:
        if case.label is None and case.split == TEST:
            continue
        case = with_channel_files(case, source, numbered)
        if case.label is None:
            lack = f'{source} must give it the paths "image" and "label". Add its label, or list it as a test case.'
        else:
            lack = missing_files([case.label], source)
            if (owner := owners.setdefault(os.path.abspath(case.label), case.name)) != case.name:
                listing.notes.append(Problem(case.name, f"{case.label} is also the label of {owner}. Check the list."))
        fault = f"{case.fault} {lack}".strip()
        listing.notes += [note for image in case.images for note in unused_dicom(image)]
        kept.append(case._replace(label=None, fault=fault) if fault else case)
    listing.cases = kept


def _beside_list(root: Path, listed: Table, source: Path, without: Collection[Path]) -> Listing:
    """The cases in the folders, where dataset.json has none to train on. Its test list still holds."""
    found = _from_folders(root, without)
    found.problems += found.faults_as_problems()
    found.notes = listed.notes + found.notes
    tests = [entry for entry in listed.cases if entry.split == TEST]
    if count := len(listed.cases) - len(tests):
        text = f"{source} lists {count} case(s) without labels. Those entries are not used; the folders decide."
        found.notes.append(Problem(None, text))
    places = {place_of(entry.images[0]) for entry in tests}
    in_folders = set()
    for number, entry in enumerate(found.cases):
        image = entry.images[0]
        spellings = {place_of(image), place_of(image, entry.name), place_of(source, entry.name)}
        in_folders |= spellings
        if spellings & places:
            found.cases[number] = entry._replace(split=TEST)
    names = {casefold(entry.name) for entry in found.cases}
    elsewhere = Table()
    for entry in (entry for entry in tests if place_of(entry.images[0]) not in in_folders):
        elsewhere.cases.append(entry._replace(name=f"{entry.name}_test") if casefold(entry.name) in names else entry)
    _follow_list(elsewhere, source)
    found.cases += elsewhere.cases
    return found


def _add(table: LabeledTable, cases: list[Case], source: Path) -> None:
    names: set[str] = set()
    for case in cases:
        if casefold(case.name) in names:
            table.problems.append(Problem(None, f"{source} lists the case {case.name} twice. Remove or rename one."))
        else:
            names.add(casefold(case.name))
            table.cases.append(case)


def _declare(table: LabeledTable, description: dict[str, Any], source: Path, labels: Any) -> None:
    if settings.literal(labels) not in (None, {}):
        table.labels, table.ignore_label = parse_labels(labels)
        table.regions = parse_regions(
            labels, description.get("regions_class_order") if labels == description.get("labels") else None
        )
    elif description.get("labels") not in (None, {}, []):
        try:
            table.labels, table.ignore_label = parse_labels(description["labels"])
            table.regions = parse_regions(description["labels"], description.get("regions_class_order"))
        except SettingError as error:
            raise DataError(f"{source}: {error}") from error
    table.channels = channel_names(description.get("channel_names", description.get("modality")), source)
    ending = str(description.get("file_ending", ".nii"))
    if not has_volume_ending(name := f"a.{ending.lstrip('.')}") and not is_raster(name):
        raise _unknown_format(f"{source} gives the file_ending {ending}")


def read_labeled(folder: PathLike | None, labels: Any = None, without: Collection[Path] = ()) -> LabeledTable:
    """The table of a segmentation data set, in order of name.

    Args:
        folder: the data set: a folder, a datalist or a manifest.
        labels: replaces the `labels` of its dataset.json.
        without: folders in it that hold no cases.

    Raises:
        DataError: when it cannot be understood at all.
    """
    root = existing_path("dataset_dir", folder)
    if root.is_file() and not is_list(root):
        raise DataError(f"{root} is no data set. Give a folder, a datalist (.json) or a manifest (.csv).")
    source = root if root.is_file() else locate(root, "dataset.json")
    listing = read_list(source) if source.is_file() else Table()
    table = LabeledTable(root, description=listing.description, description_file=listing.description_file)
    _declare(table, listing.description, listing.description_file or source, labels)
    labeled = [case for case in listing.cases if case.label is not None]
    if root.is_file():
        table.is_listed = any(case.split != TEST or case.label for case in listing.cases)
    else:
        table.is_listed = any(case.split != TEST for case in labeled) or bool(labeled and not paired_folders_in(root))
    if table.is_listed:
        _follow_list(listing, source)
        names = listed_channels(listing, source, table.channels)
        listing.channels = None if table.channels else names
    elif root.is_file():
        raise DataError(f'{root} lists no cases with the paths "image" and "label". Give a list that has them.')
    else:
        listing = _beside_list(root, listing, source, without)
        source = root
    table.lists_patients = listing.lists_patients
    table.problems = listing.problems
    table.doubts = listing.doubts
    table.notes = listing.notes
    table.unlabeled_tests = listing.unlabeled_tests
    _add(table, listing.cases, source)
    if listing.channels is not None:
        _take_file_names(table, listing.channels)
    finish(table)
    table.cases.sort(key=lambda case: (casefold(case.name), case.name))
    return table


def _take_file_names(table: LabeledTable, names: list[str]) -> None:
    """The channels' names come from the files, unless the data set declares others."""
    declared = table.channels
    table.channels = names
    table.has_named_files = True
    if not declared or order_channels(table, declared):
        return
    table.channels = declared
    table.has_named_files = False
    if len(names) > 1:
        text = (
            f"The files are named {', '.join(names)}, and {table.description_file} declares the channels "
            f"{', '.join(declared)}. Declare them by the files' names, or list each case's files in a manifest."
        )
        table.doubts.append(Problem(None, text))


def order_channels(table: LabeledTable, wanted: list[str]) -> bool:
    """Put the cases' files in the order of the `wanted` channels, if they are named after those."""
    own = [words(name) for name in table.channels or ()]
    if not table.has_named_files or sorted(own) != sorted(map(words, wanted)):
        return False
    order = [own.index(words(name)) for name in wanted]
    for number, case in enumerate(table.cases):
        if len(case.images) == len(order):
            table.cases[number] = case._replace(images=tuple(case.images[place] for place in order))
    table.channels = list(wanted)
    return True
