"""The table of a restoration data set: clean images or volumes, each perhaps with a low-quality partner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_ext.cases.folders import (
    CLEAN_FOLDERS,
    LOW_FOLDERS,
    Skipped,
    find_files,
    first_folder,
    paired_folders,
    side_of_path,
)
from monai_ext.cases.layouts.marked import MarkedImages
from monai_ext.cases.layouts.scans import find_scans, single_images
from monai_ext.cases.manifests import is_list, missing_files
from monai_ext.cases.pairing import pair_by_name, relative_names
from monai_ext.cases.table import TEST, VALIDATION, Case, Table
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.formats import describe_images, list_images, name_of
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import own_ending

IMAGE_FOLDERS = ("imagesTr", "images")


def _paired(case: Case, partners: Mapping[Path, Sequence[Path]], folder: Path) -> Case:
    """The case with its one partner in the `folder`, or with a fault."""
    clean = case.images[0]
    found = partners[clean]
    if len(found) == 1:
        return case._replace(low_quality=found[0])
    if found:
        text = f"{folder} has several files named like {clean}: {abbreviate(list(map(str, found)), 3)}."
        return case._replace(fault=f"{text} Keep one, or give its folder as low_quality_dir.")
    return case._replace(fault=f"{folder} has no file named like {clean} to be its low-quality input. Add one.")


def _with_partners(cases: list[Case], home: Path, low: Path | None) -> list[Case]:
    """The cases that lie under `home`, each with the file of its name under `low` if that is given."""
    if low is None:
        return cases
    own = relative_names((case.images[0] for case in cases), home)
    partners = pair_by_name(own, relative_names(find_files(low, list_images), low))
    return [_paired(case, partners, low) for case in cases]


def read_plain(root: Path, low: Path | None, without: Skipped) -> Table:
    """All the images of one folder or list are clean, apart from label maps and a folder such as `lr` beside `hr`."""
    clean, low = paired_folders(root, low)
    clean = first_folder(clean, IMAGE_FOLDERS) or clean
    table = find_scans(clean, list_images, [*without, low])
    table.root = root
    table.cases = single_images(table.cases)
    if not table.cases:
        raise DataError(f"{clean} holds no {describe_images()}. Give the folder of clean images.")
    is_paired = any(case.low_quality for case in table.cases)
    for number, case in enumerate(table.cases):
        if not is_list(clean) and not case.split:
            case = case._replace(split=side_of_path(case.images[0].relative_to(clean).parts[:-1]))
        if is_paired and case.low_quality is None:
            case = case._replace(fault=f"{clean} has no path under low_quality for it. Add one.")
        table.cases[number] = case._replace(fault=case.fault or missing_files([case.low_quality], clean))
    table.cases = _with_partners(table.cases, clean, low)
    return table


def read_every_file(root: Path, low: Path | None, without: Skipped) -> Table:
    """Every raster image and NIfTI file is a clean case, label maps included."""
    clean, low = paired_folders(root, low)
    clean = first_folder(clean, IMAGE_FOLDERS) or clean
    paths = find_files(clean, list_images, [*without, low])
    cases = [Case(name_of(path), (path,)) for path in paths if is_raster(path) or own_ending(path) == ".nii.gz"]
    return Table(root, _with_partners(cases, clean, low))


def _marked_cases(marked: MarkedImages, low: Path | None, scale: int | None, is_paired: bool) -> list[Case]:
    is_elsewhere = low is not None and not marked.holds_inputs_in(low)
    partners = marked.pairs(scale, low) if is_paired and not is_elsewhere else {}
    sides = marked.sides()
    cases = [Case(name_of(path), (path,), split=sides[path]) for path in partners or marked.clean_images()]
    if partners:
        cases = [_paired(case, partners, low or marked.root) for case in cases]
    marked.announce(cases)
    return _with_partners(cases, marked.root, low) if is_elsewhere else cases


def read_clean(root: Path, low: Path | None, scale: int | None, degrades: bool, without: Skipped) -> Table:
    """The rows of a restoration data set, under names that may still repeat.

    Args:
        root: a folder, a list or one image.
        low: the folder of the partners, if the user gives it.
        scale: which pairs to take, of several scales; None for the usual one.
        degrades: the run makes its own inputs, and so needs no partners.
        without: folders that hold no cases.
    """
    if root.is_file():
        return read_plain(root, low, without)
    named = first_folder(root, CLEAN_FOLDERS)
    top = root if named else first_folder(root, IMAGE_FOLDERS) or root
    marked = MarkedImages(top, find_files(top, list_images, without, quiet=True))
    if low is not None and not marked.holds_inputs_in(low):
        marked = MarkedImages(top, find_files(top, list_images, [*without, low], quiet=True))
    is_plain_pair = named is not None and first_folder(root, LOW_FOLDERS) is not None
    is_2d = all(map(is_raster, marked.paths))
    # Volumes may have label maps beside them, which only the plain search leaves out.
    has_marked_pairs = marked.has_pairs and (is_2d or not is_plain_pair)
    is_marked = has_marked_pairs or (is_2d and marked.decides and named is None)
    left_out = () if named else marked.input_folders()
    if is_marked:
        find_files(top, list_images, without)  # which mentions the files of other kinds
        table = Table(root, _marked_cases(marked, low, scale, low is not None or is_plain_pair or not degrades))
    else:
        table = read_plain(root, low, [*without, *left_out])
    if is_marked or named or left_out:
        table.notes += marked.unused(path for case in table.cases for path in (*case.images, case.low_quality))
    table.notes += marked.named_like_inputs(case.images[0] for case in table.cases)
    return table


def replace_validation(table: Table, held_out: Table) -> int:
    """Make the cases of `held_out` the table's only validation cases, and return how many of its own that drops."""
    kept = [case for case in table.cases if case.split != VALIDATION]
    dropped = len(table.cases) - len(kept)
    has_others = any(case.split != TEST for case in held_out.cases)
    for case in held_out.cases:
        side = TEST if case.split == TEST and has_others else VALIDATION
        kept.append(case._replace(split=side, fold=None))
    table.cases = kept
    table.notes += held_out.notes
    return dropped
