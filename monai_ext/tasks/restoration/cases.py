"""Clean images, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.datasets.cases import Case, Problem
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError
from monai_ext.io.formats import list_images, name_of, read_image
from monai_ext.tasks.restoration.cache import CachedImage
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold
from monai_ext.workflow.inputs import find_files, first_folder, with_unique_names
from monai_ext.workflow.run import Run, from_settings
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


class Pair(NamedTuple):
    """A case: its clean image and, in paired data, the low-quality one."""

    name: str
    clean: CachedImage
    low: CachedImage | None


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
            folder = casefold(str(path.parent.relative_to(clean)))
            found = [other for other in found if casefold(str(other.parent.relative_to(low))) == folder] or found
        matched.append(case._replace(images=(path, *found)))
    return matched


def _ratio(pair: Pair) -> tuple[int, ...]:
    assert pair.low is not None
    return tuple(max(1, a // b) for a, b in zip(pair.clean.facts.shape[1:], pair.low.facts.shape[1:], strict=True))


class CleanImages:
    """Finds, reads and splits a restoration data set, and stops with all its problems at once.

    Args:
        run: the bundle's run.
        dataset_dir: images or volumes in it or its subfolders; of a segmentation data set, its images.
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
        fold: int | None = None,
    ) -> None:
        self.run, self.saved_plan = run, run.saved_plan(Plan)
        root, clean, self.low_folder = paired_folders(dataset_dir, low_quality_dir)
        clean = first_folder(clean, ("imagesTr", "images")) or clean
        paths = find_files(clean, list_images, [*run.written_folders(), self.low_folder])
        if not paths:
            raise DataError(f"{clean} holds no PNG, JPEG, TIFF, BMP or NIfTI files. Give the folder of clean images.")
        by_path = self.saved_plan is None or self.saved_plan.names_by_path
        cases = with_unique_names([Case(name_of(path), (path,)) for path in paths], by_path)
        if self.low_folder is not None:
            cases = _with_partners(cases, clean, self.low_folder)
        own = [case.name for case in cases if in_validation_folder(case.images[0], clean)]
        files = {case.name: case.images[0] for case in cases}
        new = namesakes(run, self.saved_plan, list(files), lambda name: pixel_digest(read_image(files[name]).values))
        split = split_for(run, root, list(files), split_file, fold, self.saved_plan, own, new)
        wanted = {*split.train, *split.validation}
        found = map_shared(self._read, [case for case in cases if case.name in wanted], run.world, "Reading")
        pairs = [item for item in found if isinstance(item, Pair)]
        problems = [Problem(None, text) for text in split.problems] + [i for i in found if isinstance(i, Problem)]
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
