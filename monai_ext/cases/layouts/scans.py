"""The scans in a folder or a list, for work that needs no labels."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from monai_ext.cases.folders import Skipped, find_files
from monai_ext.cases.layouts.tree import Tree
from monai_ext.cases.manifests import is_list, read_list, with_channel_files
from monai_ext.cases.names import without_twins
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
    table.cases = with_channel_files(cases, source)
    return table


def _test_list(root: Path) -> Table | None:
    """The test cases in a folder's dataset.json, if any of them is there."""
    with contextlib.suppress(DataError):  # the folder's images are taken, and they need no list
        table = _listed(locate(root, "dataset.json"), only_test=True)
        if any(case.split == TEST and not case.fault for case in table.cases):
            return table
    return None


def _is_other_size(label: Path, image: Path) -> bool:
    """Whether a file that is named like a label map cannot be this image's, and so is a scan of its own."""
    with contextlib.suppress(MonaiExtError):
        if label.is_file() and named_structures(label) is None:
            return sorted(read_grid(label).shape) != sorted(read_grid(image).shape)
    return False


def _in_folder(root: Path, paths: list[Path], without: Skipped, only_test: bool) -> Table:
    """A labeled case is one entry, without its labels. Every other file is an entry of its own.

    A scan in one file has that file's name, whether or not labels lie beside it.
    """
    found = Tree(root)
    if root.is_dir() and any(map(is_volume, paths)):
        found.search(without)
    table = Table(root)
    known = set(paths)
    labels = set(found.spare_labels)
    in_cases = set[Path]()
    for case in found.cases:
        if case.label and known.issuperset(case.images) and not _is_other_size(case.label, case.images[0]):
            name = case.name if case.images[1:] else name_of(case.images[0])
            table.cases.append(Case(name, case.images, case.label, split=case.split))
            labels.add(case.label)
            in_cases.update(case.images)
    others = [path for path in paths if path not in in_cases and not labels & {path, path.parent}]
    if count := len(paths) - len(in_cases) - len(others):
        logger.info("%s: %d file(s) are the labels of other files, and are left out.", root, count)
    sides = {case.images[0]: case.split for case in found.cases}
    table.cases += [Case(name_of(path), (path,), split=sides.get(path, "")) for path in without_twins(others, table)]
    table.notes += found.spare_labels.values()
    if only_test and found.has_test_list:
        table.cases = [case for case in table.cases if case.split == TEST] or table.cases
        logger.info("%s: taking the %d test case(s) of its meta.csv.", root, len(table.cases))
    return table


def find_scans(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Skipped, only_test: bool = False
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
    return _in_folder(root, paths, without, only_test)


def find_inputs(root: Path, folder: Path, list_folder: Callable[[Path], list[Path]], without: Skipped) -> Table:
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
