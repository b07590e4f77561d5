"""The scans in a folder or a list, for work that needs no labels."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from monai_ext.cases.folders import find_files
from monai_ext.cases.layouts.labeled import resolved
from monai_ext.cases.layouts.tree import discover
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.names import TEST, Entry, Listing, without_twins
from monai_ext.cases.problems import Problem, warn_of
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


def _listed(source: Path, only_test: bool) -> Listing:
    listing, numbered = read_list(source), dict[Path, dict[str, list[Path]]]()
    entries = [entry for entry in listing.entries if only_test and entry.side == TEST] or listing.entries
    if not entries:
        raise DataError(f'{source} lists no cases. Give a list with the path "image" for each.')
    if len(entries) < len(listing.entries):
        logger.info("%s: taking its %d test case(s).", source, len(entries))
    listing.entries = []
    for entry, faults in (resolved(entry, source, numbered) for entry in entries):
        if not faults:
            listing.entries.append(entry)
        else:
            listing.incomplete.append(entry)
        listing.problems += [Problem(entry.name, text) for text in faults]
    return listing


def _test_list(root: Path) -> Listing | None:
    """The test cases in a folder's dataset.json, if any of them is there."""
    source = locate(root, "dataset.json")
    try:
        listing = _listed(source, only_test=True) if source.is_file() else None
    except DataError:  # the folder's images are taken, and they need no list
        return None
    return listing if listing and any(entry.side == TEST for entry in listing.entries) else None


def _is_other_size(entry: Entry) -> bool:
    """Whether a file that is named like a label map cannot be this image's, and so is a scan of its own."""
    assert entry.label is not None
    with contextlib.suppress(MonaiExtError):
        if entry.label.is_file() and named_structures(entry.label) is None:
            return sorted(read_grid(entry.label).shape) != sorted(read_grid(entry.images[0]).shape)
    return False


def _in_folder(root: Path, paths: list[Path], without: Sequence[Path], only_test: bool) -> Listing:
    """A labeled case is one entry, without its labels. Every other file is an entry of its own.

    A scan in one file has that file's name, whether or not labels lie beside it.
    """
    found = discover(root, without) if root.is_dir() and any(map(is_volume, paths)) else Listing()
    known = set(paths)
    cases = [entry for entry in found.entries if entry.label is not None and known.issuperset(entry.images)]
    cases = [entry for entry in cases if not _is_other_size(entry)]
    cases = [entry if entry.images[1:] else entry._replace(name=name_of(entry.images[0])) for entry in cases]
    labels = {entry.label for entry in cases} | set(found.spare_labels)
    in_cases = {path for entry in cases for path in entry.images}
    sides = {entry.images[0]: entry.side for entry in found.entries}
    listing = Listing(cases, has_test_list=found.has_test_list)
    others = [path for path in paths if path not in in_cases and not labels & {path, path.parent}]
    others = without_twins(others, listing.notes)
    if count := len(paths) - len(in_cases) - len(others) - len(listing.notes):
        logger.info("%s: %d file(s) are the labels of other files, and are left out.", root, count)
    listing.notes += found.spare_labels.values()
    listing.entries += [Entry(name_of(path), (path,), side=sides.get(path, "")) for path in others]
    if only_test and found.has_test_list:
        listing.entries = [entry for entry in listing.entries if entry.side == TEST] or listing.entries
        logger.info("%s: taking the %d test case(s) of its meta.csv.", root, len(listing.entries))
    return listing


def find_scans(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path | None], only_test: bool = False
) -> Listing:
    """The entries of a list, or what `list_folder` finds in a folder and its subfolders. Notes are logged.

    Args:
        root: a file, a folder, a datalist or a manifest.
        list_folder: gives the images or volumes in one folder.
        without: folders that hold no inputs.
        only_test: take only the test cases, if the data set lists any.
    """
    if is_list(root):
        listing = _listed(root, only_test)
    else:
        paths = joined(_readable(find_files(root, list_folder, without)))
        listing = _in_folder(root, paths, list(filter(None, without)), only_test)
    warn_of(listing.notes)
    return listing


def find_inputs(
    root: Path, folder: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path]
) -> Listing:
    """For inference: the test cases that `root` lists, or else the scans in `folder`, which is `root` or lies in it."""
    listed = _test_list(root) if root.is_dir() and folder.name.lower() != "imagests" else None
    if listed is None:
        return find_scans(folder, list_folder, without, only_test=True)
    warn_of(listed.notes)
    return listed
