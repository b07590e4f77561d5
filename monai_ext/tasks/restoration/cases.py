"""Clean images, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import logging
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.datasets.cases import Case, Problem, warn_of
from monai_ext.datasets.splits import Grouping
from monai_ext.datasets.volumes.entries import TEST, VALIDATION, Entry, Listing
from monai_ext.datasets.volumes.layouts import patient_of
from monai_ext.datasets.volumes.lists import is_list
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError, SettingError
from monai_ext.io.formats import describe_images, list_images, name_of, read_image
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import own_ending
from monai_ext.tasks.restoration.cache import CachedImage
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold
from monai_ext.workflow.inputs import find_files, first_folder, with_unique_names
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.scans import find_scans
from monai_ext.workflow.selection import (
    announce_split,
    check_problems,
    in_validation_folder,
    namesakes,
    paired_folders,
    pixel_digest,
    split_for,
)

_SCALE_SUFFIX = re.compile(r"[_-]?x\d$")  # DIV2K's 0001x4.png
_KINDS = {2: "2D image", 3: "volume"}

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    """A case: its clean image and, in paired data, the low-quality one."""

    name: str
    clean: CachedImage
    low: CachedImage | None


def single_images(entries: Sequence[Entry]) -> list[Entry]:
    """Each channel file of a case is an image here. They stay together in a split, as a patient's do."""
    return [
        entry._replace(name=name_of(path), images=(path,), patient=patient_of(entry) or entry.name)
        if len(entry.images) > 1
        else entry
        for entry in entries
        for path in entry.images
    ]


def _as_in_format_1(root: Path, without: Sequence[Path | None]) -> list[Path]:
    """What a run that began with a plan of format 1 took: every raster image and NIfTI file."""
    paths = find_files(root, list_images, without)
    return [path for path in paths if is_raster(path) or own_ending(path) == ".nii.gz"]


def _with_partners(cases: list[Case], clean: Path, low: Path) -> list[Case]:
    """Put the file with the same path, or else the only one with the same name, second in `images`."""
    partners: dict[str, list[Path]] = {}
    for path in find_files(low, list_images):
        for name in {casefold(name_of(path)), _SCALE_SUFFIX.sub("", casefold(name_of(path)))}:
            partners.setdefault(name, []).append(path)
    matched = []
    for case in cases:
        path = case.images[0]
        found = partners.get(casefold(name_of(path)), [])
        if len(found) > 1:
            folder = casefold(os.path.relpath(path.parent, clean))
            found = [other for other in found if casefold(os.path.relpath(other.parent, low)) == folder] or found
        matched.append(case._replace(images=(path, *found)))
    return matched


def _ratio(pair: Pair) -> tuple[int, ...]:
    assert pair.low is not None
    return tuple(max(1, a // b) for a, b in zip(pair.clean.facts.shape[1:], pair.low.facts.shape[1:], strict=True))


class CleanImages:
    """Finds, reads and splits a restoration data set, and stops with all its problems at once.

    Args:
        run: the bundle's run.
        dataset_dir: images or volumes in it or its subfolders; of a segmentation data set or a list, its images.
        low_quality_dir: their partners, by name. A `dataset_dir` with folders such as `hr` and `lr` needs none.
        split_file: case names under `train` and `val`.
        fold: which split of several.

    Attributes:
        train: the pairs, in order of name; `validation` likewise.
        scale: per axis, as paired data shows it; else None.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        dataset_dir: PathLike | None,
        low_quality_dir: PathLike | None = None,
        split_file: PathLike | None = None,
        fold: int | str | None = None,
    ) -> None:
        self.run, self.saved_plan = run, run.saved_plan(Plan)
        root, clean, self.low_folder = paired_folders(dataset_dir, low_quality_dir)
        clean = first_folder(clean, ("imagesTr", "images")) or clean
        entries = self._entries(clean, split_file)
        cases = [Case(entry.name, entry.images) for entry in entries]
        if self.low_folder is not None:
            cases = _with_partners(cases, clean, self.low_folder)
        own = [entry.name for entry in entries if entry.side == VALIDATION]
        grouping = Grouping(
            {entry.name: entry.fold for entry in entries if entry.fold is not None},
            {entry.name: patient for entry in entries if (patient := patient_of(entry))},
        )
        split_file = "all" if split_file == "test" else split_file
        files = {case.name: case.images[0] for case in cases}
        new = namesakes(run, self.saved_plan, list(files), lambda name: pixel_digest(read_image(files[name]).values))
        split = split_for(run, root, list(files), split_file, fold, self.saved_plan, own, new, grouping)
        wanted = {*split.train, *split.validation}
        found = map_shared(self._read, [case for case in cases if case.name in wanted], run.world, "Reading")
        pairs = [item for item in found if isinstance(item, Pair)]
        problems = [Problem(None, text) for text in split.problems] + [i for i in found if isinstance(i, Problem)]
        warn_of([Problem(pair.name, note) for pair in pairs for note in pair.clean.facts.notes])
        self.scale: list[int] | None = None
        if pairs:
            self.spatial_dims = statistics.mode(len(pair.clean.facts.spacing) for pair in pairs)
            if self.saved_plan is not None:
                self.spatial_dims = len(self.saved_plan.scale)
            if self.low_folder is not None:
                self.scale = list(statistics.mode(map(_ratio, pairs)))
        problems += [Problem(pair.name, text) for pair in pairs if (text := self._misfit(pair))]
        check_problems(root, problems, run.settings.get("skip_bad_cases"))
        bad = {problem.case for problem in problems}
        by_name = {pair.name: pair for pair in pairs if pair.name not in bad}
        self.train, self.validation = ([by_name[n] for n in side if n in by_name] for side in split[:2])
        announce_split(run, root, len(self.train), len(self.validation), split.source)

    def _as_the_model_knew_them(self, clean: Path, without: Sequence[Path | None]) -> Listing | None:
        """The images of a plan of format 1, which took label maps for images too; None if this is other data."""
        plan = self.saved_plan
        if plan is None or plan.names_by_path or is_list(clean):
            return None
        cases = with_unique_names([Case(name_of(path), (path,)) for path in _as_in_format_1(clean, without)], False)
        if self.run.mode == "train" or {case.name for case in cases} & set(plan.validation_cases):
            return Listing([Entry(case.name, case.images) for case in cases])
        return None

    def _entries(self, clean: Path, split_file: PathLike | None) -> list[Entry]:
        """One for each image, under a name of its own. Those that a list or a table calls test cases are kept apart.

        One whose file is missing stays, so that it moves no split, and is reported if it is used.
        """
        plan, without = self.saved_plan, [*self.run.written_folders(), self.low_folder]
        found = None if split_file in ("all", "test") else self._as_the_model_knew_them(clean, without)
        found = found or find_scans(clean, list_images, without)
        entries = single_images(found.entries + found.incomplete)
        if not entries:
            raise DataError(f"{clean} holds no {describe_images()}. Give the folder of clean images.")
        cases = with_unique_names([Case(e.name, e.images) for e in entries], plan is None or plan.names_by_path)
        entries = [entry._replace(name=case.name) for entry, case in zip(entries, cases, strict=True)]
        if not is_list(clean) and not found.has_test_list:
            sides = [VALIDATION if in_validation_folder(entry.images[0], clean) else "" for entry in entries]
            entries = [entry._replace(side=side) for entry, side in zip(entries, sides, strict=True)]
        tests = [entry for entry in entries if entry.side == TEST]
        others = [entry for entry in entries if entry.side != TEST]
        if split_file == "test":
            if not tests:
                raise SettingError(f"{clean} lists no test cases. To score all its images, use --split_file all.")
            return tests
        if split_file == "all" or not (others or self.run.mode == "train"):
            return entries
        if tests:
            logger.info("%d test image(s) are set aside. To score them, evaluate with --split_file test.", len(tests))
        return others

    def _read(self, case: Case) -> Any:
        if self.low_folder is not None and len(case.images) != 2:
            count = "no file" if len(case.images) == 1 else "several files"
            return Problem(case.name, f"{self.low_folder} has {count} named like {case.images[0]}. Give it just one.")
        try:
            clean, *low = (CachedImage(path, self.run.cache_dir) for path in case.images)
        except DataError as error:
            return Problem(case.name, str(error))
        for other in low:
            kinds = [(len(i.facts.shape), i.facts.shape[0], i.facts.dtype == "uint8") for i in (clean, other)]
            if kinds[0][:2] != kinds[1][:2] or (kinds[0][0] == 3 and kinds[0] != kinds[1]):
                both = " and ".join(f"{i.path} {tuple(i.facts.shape)}, {i.facts.dtype}" for i in (clean, other))
                return Problem(case.name, f"{both} differ in channels or bit depth. Save them alike.")
            highest = max(first + span for first, span, _ in clean.facts.range)
            if "int" in other.facts.dtype and highest > np.iinfo(other.facts.dtype).max:
                text = f"{clean.path} reaches {highest:g}, which the {other.facts.dtype} of {other.path} cannot hold"
                return Problem(case.name, f"{text}. Save both in the same units.")
        return Pair(case.name, clean, low[0] if low else None)

    def _misfit(self, pair: Pair) -> str | None:
        sides = pair.clean.facts.shape[1:]
        if len(sides) != self.spatial_dims:
            ours, theirs = _KINDS[len(sides)], _KINDS[self.spatial_dims]
            return f"{pair.clean.path} is a {ours}, and the model is for {theirs}s. Keep the two kinds apart."
        if pair.low is None or self.scale is None:
            return None
        spare = [
            side - low * factor for side, low, factor in zip(sides, pair.low.facts.shape[1:], self.scale, strict=True)
        ]
        if any(
            not 0 <= rest < (factor if len(sides) == 2 else 1) for rest, factor in zip(spare, self.scale, strict=True)
        ):
            return (
                f"{pair.low.path} is {tuple(pair.low.facts.shape[1:])}, which at the scale {self.scale} does not fit "
                f"{tuple(sides)} in {pair.clean.path}. Resample or crop one of them."
            )
        return None
