"""The cases of a segmentation data set, from a list or from its folders."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.cases.channels import found_channels, listed_channels
from monai_ext.cases.colors import split_colors
from monai_ext.cases.description import channel_names, parse_labels, parse_regions
from monai_ext.cases.finishing import finish
from monai_ext.cases.folders import Skipped
from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.joined import doubt_unstated_descriptions, follow_inner_lists
from monai_ext.cases.layouts.matching import match_folders
from monai_ext.cases.layouts.tree import PAIRED_FOLDERS, Tree, paired_folders_in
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
from monai_ext.cases.pairing import note_unused_dicom
from monai_ext.cases.problems import list_problems
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.dicom.folders import first_header, why_left_out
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
        own_labels: by a case's `description`, the labels and the ignore value that its files have. They are matched
            to `labels` by name, and any other label is unknown in it.
        drawn_in: by each name in the label files, the cases that have it drawn.
        replaced: the labels of its description, where a setting has given others.
        lacking: by label, the cases that lack it where nothing says what that means.
        colors: by a case's `description`, the label for each color that is named there.
    """

    labels: LabelTable | None = None
    ignore_label: int | None = None
    regions: Regions | None = None
    has_named_files: bool = False
    own_labels: dict[Path | None, tuple[LabelTable, int | None]] = field(default_factory=dict)
    drawn_in: dict[str, list[str]] = field(default_factory=dict)
    replaced: LabelTable | None = None
    lacking: dict[str, list[str]] = field(default_factory=dict)
    colors: dict[Path | None, dict[str, str]] = field(default_factory=dict)

    @property
    def labeled(self) -> list[Case]:
        """The cases that have their images and their labels."""
        return [case for case in self.cases if case.label is not None]


def _unknown_format(finding: str) -> DataError:
    return DataError(f"{finding}. Only {describe_formats()} and 2D images can be read: convert the files.")


def _no_layout(root: Path, found: Table) -> DataError:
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


def _from_folders(root: Path, without: Skipped) -> Table:
    """The labeled cases in a data set's folders, and the `channels` that their files' names give."""
    found = Tree(root)
    if pair := paired_folders_in(root):
        match_folders(*pair, found)
        held = visible(pair[0])
        if not found.cases and not any(is_volume(path) or is_raster(path) for path in held):
            raise _unknown_format(f"{pair[0]} holds {abbreviate([path.name for path in held], 3) or 'nothing'}")
        if not found.cases and not found.problems:
            reasons = [f"{path.name} {why_left_out(path)}".strip() for path in held]
            raise DataError(f"{pair[0]} holds no image that can be used: {abbreviate(reasons, 3)}. Convert the files.")
        return found
    found.search(without)
    follow_inner_lists(found)
    if not (labeled := [case for case in found.cases if case.label]):
        for labels in (labels for images, labels in PAIRED_FOLDERS if locate(root, images).is_dir()):
            raise DataError(
                f"{root / labels} is missing. Training needs a label map there for each image, by its name."
            )
        raise _no_layout(root, found)
    homes = {path.parent for case in labeled for path in (*case.images, case.label) if path} - {root}
    for case in found.cases:
        if case.label or case.split == TEST:
            continue
        image = case.images[0]
        if first_header(image) or homes.intersection(image.parents[1:]):  # other series, or a case's further files
            found.add_note(f"{image} has no labels, and is left out.")
        else:
            name = case.name if image.parent == root or image.parent in homes else image.parent.name
            found.add_problem(f"{image} has no labels beside it. Add them, or move it away.", name)
    found.cases = labeled
    found.channels = found_channels(found)
    return found


def _follow_list(table: Table, source: Path) -> None:
    """Set the test cases without labels apart, and take the label from each case that lacks a file."""
    drop_repeated_tests(table, source)
    table.unlabeled_tests = [case for case in table.cases if not case.label and case.split == TEST]
    table.cases = with_channel_files((case for case in table.cases if case.label or case.split != TEST), source)
    owners: dict[str, str] = {}
    for number, case in enumerate(table.cases):
        if case.label is None:
            lack = f'{source} must give it the paths "image" and "label". Add its label, or list it as a test case.'
        else:
            lack = missing_files([case.label], source)
            if (owner := owners.setdefault(os.path.abspath(case.label), case.name)) != case.name:
                table.add_note(f"{case.label} is also the label of {owner}. Check the list.", case.name)
        note_unused_dicom(case.images, table)
        if fault := f"{case.fault} {lack}".strip():
            table.cases[number] = case._replace(label=None, fault=fault)


def _follow_folders(table: LabeledTable, source: Path, without: Skipped) -> None:
    """Take the cases in the folders, where the dataset.json at `source` has none to train on. Its test list holds."""
    tests = [case for case in table.cases if case.split == TEST]
    if count := len(table.usable):
        table.add_note(f"{source} lists {count} case(s) without labels. Those are not used; the folders decide.")
    found = _from_folders(table.root, without)
    table.problems = found.problems
    table.doubts = found.doubts
    table.notes += found.notes
    table.lists_patients = False
    places = {place_of(case.images[0]) for case in tests}
    in_folders = set()
    table.cases = []
    for case in found.cases:
        image = case.images[0]
        spellings = {place_of(image), place_of(image, case.name), place_of(source, case.name)}
        in_folders |= spellings
        table.cases.append(case._replace(split=TEST) if spellings & places else case)
    names = set(map(casefold, table.names))
    elsewhere = Table()
    for case in tests:
        if place_of(case.images[0]) not in in_folders:
            elsewhere.cases.append(case._replace(name=f"{case.name}_test") if casefold(case.name) in names else case)
    _follow_list(elsewhere, source)
    table.cases += elsewhere.cases
    if found.channels:
        _take_file_names(table, found.channels)


def _declare(table: LabeledTable, given: Any) -> None:
    """Set the labels, which are the `given` ones or else those of the table's description, and the channels."""
    description = table.description
    source = table.description_file or table.root
    declared = description.get("labels")
    is_given = settings.literal(given) not in (None, {})
    if is_given or declared not in (None, {}, []):
        labels = given if is_given else declared
        painted = description.get("regions_class_order") if labels == declared else None
        try:
            labels, table.colors[None] = split_colors(labels)
            table.labels, table.ignore_label = parse_labels(labels)
            table.regions = parse_regions(labels, painted)
        except SettingError as error:
            if is_given:
                raise
            raise DataError(f"{source}: {error}") from error
    if is_given and declared:
        with contextlib.suppress(SettingError):  # the setting may be there to mend them
            table.replaced = parse_labels(declared)[0]
    table.channels = channel_names(description.get("channel_names", description.get("modality")), source)
    ending = str(description.get("file_ending", ".nii"))
    if not has_volume_ending(name := f"a.{ending.lstrip('.')}") and not is_raster(name):
        raise _unknown_format(f"{source} gives the file_ending {ending}")


def _join_channels(table: LabeledTable, parts: list[LabeledTable]) -> None:
    """Take the channels' names if the joined data sets agree on them. A single channel may be of several kinds."""
    named = {tuple(map(words, part.channels)): part for part in parts if part.channels}
    if table.has_named_files or not named:
        return
    one, *others = named.values()
    if not others:
        table.channels = table.channels or one.channels
    elif any(len(names) > 1 for names in named):
        table.add_problem(
            f"{one.description_file} declares the channels {one.channels}, and {others[0].description_file} declares "
            f"{others[0].channels}. Data sets that are joined need the same channels, in the same order."
        )


def _join_descriptions(table: LabeledTable) -> None:
    """Read the labels and channels of each of the data sets that the cases come from."""
    parts = []
    for source in dict.fromkeys(case.description for case in table.cases if case.description):
        parts.append(LabeledTable(description=read_list(source).description, description_file=source))
        _declare(parts[-1], None)
    _join_channels(table, parts)
    has_all = all(case.description for case in table.labeled)
    kinds = {repr(part.description.get("labels")) for part in parts}
    if has_all and len(kinds) == 1 and parts[0].regions is not None and table.labels is None:
        table.labels = parts[0].labels
        table.ignore_label = parts[0].ignore_label
        table.regions = parts[0].regions
        return
    for part in parts:
        if part.regions is not None or table.regions is not None:
            raise DataError(
                f"{part.description_file} is joined with other data sets, which is not done with regions. Give each "
                "value a name of its own."
            )
        if part.labels is not None:
            table.own_labels[part.description_file] = part.labels, part.ignore_label
            table.colors[part.description_file] = part.colors[None]


def read_labeled(folder: PathLike | None, labels: Any = None, without: Skipped = ()) -> LabeledTable:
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
    table = LabeledTable(**vars(read_list(source))) if source.is_file() else LabeledTable()
    table.root = root
    _declare(table, labels)
    if root.is_file():
        table.is_listed = bool(table.usable or table.labeled)
    else:
        has_training = any(case.split != TEST for case in table.labeled)
        table.is_listed = has_training or bool(table.labeled and not paired_folders_in(root))
    if table.is_listed:
        _follow_list(table, source)
        doubt_unstated_descriptions(table)
        if (names := listed_channels(table, source)) and not table.channels:
            _take_file_names(table, names)
    elif root.is_file():
        raise DataError(f'{root} lists no cases with the paths "image" and "label". Give a list that has them.')
    else:
        _follow_folders(table, source, without)
        source = root
    namesakes = group_by(table.cases, lambda case: casefold(case.name)).values()
    table.cases = [cases[0] for cases in namesakes]
    for _, *others in namesakes:
        for case in others:
            table.add_problem(f"{source} lists the case {case.name} twice. Remove or rename one.")
    _join_descriptions(table)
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
        table.add_doubt(text)


def order_channels(table: LabeledTable, wanted: list[str]) -> bool:
    """Put the cases' files in the order of the `wanted` channels, if they are named after those."""
    own = list(map(words, table.channels or ()))
    if not table.has_named_files or sorted(own) != sorted(map(words, wanted)):
        return False
    order = [own.index(words(name)) for name in wanted]
    for number, case in enumerate(table.cases):
        if len(case.images) == len(order):
            table.cases[number] = case._replace(images=tuple(case.images[place] for place in order))
    table.channels = list(wanted)
    return True
