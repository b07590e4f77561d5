"""The scans in a folder or a list, for work that needs no labels."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from monai_ext.cases.folders import find_files
from monai_ext.cases.layouts.tree import discover
from monai_ext.cases.manifests import is_list, read_list, with_channel_files
from monai_ext.cases.names import without_twins
from monai_ext.cases.pairing import Listing
from monai_ext.cases.problems import Problem, warn_of
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError, MissingExtraError, MonaiExtError, abbreviate
from monai_ext.io.dicom.folders import joined
from monai_ext.io.formats import name_of
from monai_ext.io.label_files import named_structures
from monai_ext.io.volumes import is_volume, read_grid, require_library
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import locate

logger = logging.getLogger(__name__)


def _readable(paths: list[Path]) -> list[Path]:
    """Leave out, with a warning, those that need an extra, unless all do."""
    lacking: dict[Path, MissingExtraError] = {}
    for path in paths:
        try:
            require_library(path)
        except MissingExtraError as error:
            lacking[path] = error
    if lacking:
        reason = next(iter(lacking.values()))
        if len(lacking) == len(paths):
            raise reason
        job_logger.warning("These are left out: %s. %s", abbreviate(list(map(str, lacking))), reason)
    return [path for path in paths if path not in lacking]


def _listed(source: Path, only_test: bool) -> Table:
    table = read_list(source)
    cases = [case for case in table.cases if only_test and case.split == TEST] or table.cases
    if not cases:
        raise DataError(f'{source} lists no cases. Give a list with the path "image" for each.')
    if len(cases) < len(table.cases):
        logger.info("%s: taking its %d test case(s).", source, len(cases))
    numbered: dict[Path, dict[str, list[Path]]] = {}
    table.cases = [with_channel_files(case, source, numbered) for case in cases]
    return table


def _test_list(root: Path) -> Table | None:
    """The test cases in a folder's dataset.json, if any of them is there."""
    source = locate(root, "dataset.json")
    try:
        listing = _listed(source, only_test=True) if source.is_file() else None
    except DataError:  # the folder's images are taken, and they need no list
        return None
    return listing if listing and any(entry.split == TEST and not entry.fault for entry in listing.cases) else None


def _is_other_size(entry: Case) -> bool:
    """Whether a file that is named like a label map cannot be this image's, and so is a scan of its own."""
    assert entry.label is not None
    with contextlib.suppress(MonaiExtError):
        if entry.label.is_file() and named_structures(entry.label) is None:
            return sorted(read_grid(entry.label).shape) != sorted(read_grid(entry.images[0]).shape)
    return False


def _in_folder(root: Path, paths: list[Path], without: Sequence[Path], only_test: bool) -> Table:
    """A labeled case is one entry, without its labels. Every other file is an entry of its own.

    A scan in one file has that file's name, whether or not labels lie beside it.
    """
    found = discover(root, without) if root.is_dir() and any(map(is_volume, paths)) else Listing()
    known = set(paths)
    cases = [entry for entry in found.cases if entry.label is not None and known.issuperset(entry.images)]
    cases = [entry for entry in cases if not _is_other_size(entry)]
    cases = [entry if entry.images[1:] else entry._replace(name=name_of(entry.images[0])) for entry in cases]
    labels = {entry.label for entry in cases} | set(found.spare_labels)
    in_cases = {path for entry in cases for path in entry.images}
    sides = {entry.images[0]: entry.split for entry in found.cases}
    listing = Table(root, cases)
    others = [path for path in paths if path not in in_cases and not labels & {path, path.parent}]
    others = without_twins(others, listing.notes)
    if count := len(paths) - len(in_cases) - len(others) - len(listing.notes):
        logger.info("%s: %d file(s) are the labels of other files, and are left out.", root, count)
    listing.notes += found.spare_labels.values()
    listing.cases += [Case(name_of(path), (path,), split=sides.get(path, "")) for path in others]
    if only_test and found.has_test_list:
        listing.cases = [entry for entry in listing.cases if entry.split == TEST] or listing.cases
        logger.info("%s: taking the %d test case(s) of its meta.csv.", root, len(listing.cases))
    return listing


def find_scans(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path | None], only_test: bool = False
) -> Table:
    """The cases of a list, or what `list_folder` finds in a folder and its subfolders.

    Args:
        root: a file, a folder, a datalist or a manifest.
        list_folder: gives the images or volumes in one folder.
        without: folders that hold no inputs.
        only_test: take only the test cases, if the data set lists any.
    """
    if is_list(root):
        return _listed(root, only_test)
    paths = joined(_readable(find_files(root, list_folder, without)))
    return _in_folder(root, paths, list(filter(None, without)), only_test)


def find_inputs(root: Path, folder: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path]) -> Table:
    """For inference: the test cases that `root` lists, or else the scans in `folder`, which is `root` or lies in it.

    Notes are logged, and a case that lacks a file is a problem and has no row.
    """
    table = _test_list(root) if root.is_dir() and folder.name.lower() != "imagests" else None
    table = table or find_scans(folder, list_folder, without, only_test=True)
    table.problems += [Problem(case.name, case.fault) for case in table.cases if case.fault]
    table.cases = [case for case in table.cases if not case.fault]
    warn_of(table.notes)
    return table


def single_images(cases: Sequence[Case]) -> list[Case]:
    """Make each channel file a case of its own, without labels. Those of one scan get one patient."""
    singles = []
    for case in cases:
        if len(case.images) == 1:
            singles.append(case._replace(label=None))
            continue
        shared = case._replace(label=None, patient=case.patient or case.name)
        singles += [shared._replace(name=name_of(path), images=(path,)) for path in case.images]
    return singles
