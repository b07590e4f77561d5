"""Clean images, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.cases.layouts.labeled import patient_of
from monai_ext.cases.layouts.marked import pairing_names
from monai_ext.cases.names import TEST, VALIDATION, Entry, with_unique_names
from monai_ext.cases.problems import Problem, warn_of
from monai_ext.cases.splits import Grouping
from monai_ext.cases.table import Case
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.formats import read_image
from monai_ext.tasks.restoration.cache import CachedImage
from monai_ext.tasks.restoration.finding import Finder, Found
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.utils.settings import literal
from monai_ext.workflow.degrader import MAX_SCALE, check_scale
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import announce_split, check_problems, namesakes, pixel_digest, split_for

_KINDS = {2: "2D image", 3: "volume"}

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    """A case: its clean image and, in paired data, the low-quality one."""

    name: str
    clean: CachedImage
    low: CachedImage | None


def _optional_path(name: str, value: PathLike | None) -> Path | None:
    return None if literal(value) is None else existing_path(name, value)


def _wanted_scale(run: Run, plan: Plan | None) -> int | None:
    scale = literal(run.settings.get("scale")) or (plan.scale if plan else None)
    if scale is None:
        return None
    return max(map(check_scale, scale if isinstance(scale, list | tuple) else [scale]))


def _ratio(pair: Pair) -> tuple[int, ...]:
    assert pair.low is not None
    return tuple(max(1, a // b) for a, b in zip(pair.clean.facts.shape[1:], pair.low.facts.shape[1:], strict=True))


def _reduced_copies(pairs: Sequence[Pair]) -> list[str]:
    """The clean images that have the name of another, and a whole fraction of its sides."""
    by_name = dict[str, dict[tuple[int, ...], Path]]()
    for pair in pairs:
        by_name.setdefault(pairing_names(pair.clean.path)[-1], {})[(*pair.clean.facts.shape[1:],)] = pair.clean.path
    found = []
    for paths in by_name.values():
        largest = max(paths, key=math.prod)
        reduced = {tuple(side // factor for side in largest) for factor in range(2, MAX_SCALE + 1)}
        found += [str(path) for sides, path in paths.items() if sides in reduced]
    return found


class CleanImages:
    """Finds, reads and splits a restoration data set, and stops with all its problems at once.

    Args:
        run: the bundle's run.
        dataset_dir: images or volumes in it or its subfolders; of a segmentation data set or a list, its images.
        low_quality_dir: their partners, by name. A `dataset_dir` with names such as `hr` and `lr` needs none.
        split_file: case names under `train` and `val`.
        fold: which split of several.
        validation_dir: the validation images, laid out as a `dataset_dir` is.
        validation_low_quality_dir: their partners.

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
        validation_dir: PathLike | None = None,
        validation_low_quality_dir: PathLike | None = None,
    ) -> None:
        self.run, self.saved_plan = run, run.saved_plan(Plan)
        root, low = existing_path("dataset_dir", dataset_dir), _optional_path("low_quality_dir", low_quality_dir)
        folder = _optional_path("validation_dir", validation_dir)
        own_low = _optional_path("validation_low_quality_dir", validation_low_quality_dir)
        finder = Finder(run, self.saved_plan, split_file in ("all", "test"), _wanted_scale(run, self.saved_plan))
        self._degrades = any(run.settings.get(name) for name in ("degradation", "noise", "degradation_args"))
        if folder is None and own_low is not None:
            raise SettingError("validation_low_quality_dir needs the clean images too. Give them as validation_dir.")
        if folder is None:
            sources: Sequence[Found] = [finder.find(root, low, self._degrades)]
        elif run.mode == "train" and (literal(split_file) or literal(fold) is not None):
            raise SettingError("validation_dir sets the split. Leave split_file and fold unset.")
        else:
            sources = self._with_validation(finder, root, low, folder, own_low)
        self.low_folder = sources[0].low_folder
        self._low_folders = {entry.images[0]: source.low_folder for source in sources for entry in source.entries}
        entries = self._named(root, [entry for source in sources for entry in source.entries], split_file)
        if folder is not None and run.mode != "train" and not literal(split_file):
            entries, split_file = [entry for entry in entries if entry.side == VALIDATION], "all"
        cases = [Case(entry.name, entry.images) for entry in entries]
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
            if ratios := [_ratio(pair) for pair in pairs if pair.low is not None]:
                self.scale = list(statistics.mode(ratios))
        problems += [Problem(pair.name, text) for pair in pairs if (text := self._misfit(pair))]
        check_problems(root, problems, run.settings.get("skip_bad_cases"))
        bad = {problem.case for problem in problems}
        by_name = {pair.name: pair for pair in pairs if pair.name not in bad}
        self.train, self.validation = ([by_name[n] for n in side if n in by_name] for side in split[:2])
        announce_split(run, root, len(self.train), len(self.validation), str(folder or split.source))
        if reduced := _reduced_copies(self.train + self.validation):
            job_logger.warning(
                "These look like reduced copies of other images, but count as clean: %s. If they are the inputs, give "
                "the clean images' folder as dataset_dir, and theirs as low_quality_dir.",
                abbreviate(reduced, 3),
            )
        trained = {pair.clean.facts.digest for pair in self.train}
        if folder and (copies := [pair.name for pair in self.validation if pair.clean.facts.digest in trained]):
            job_logger.warning(
                "%s are among the training images too, so the scores are optimistic.", abbreviate(copies)
            )

    def _with_validation(
        self, finder: Finder, root: Path, low: Path | None, folder: Path, own_low: Path | None
    ) -> tuple[Found, Found]:
        """The data set without its own validation images, and those of the `folder`, with any pairs that it has."""
        if root.resolve().is_relative_to(folder.resolve()):
            raise SettingError(f"validation_dir {folder} holds the training images too. Give a folder of its own.")
        found = finder.find(root, low, self._degrades, [folder, own_low])
        held_out = Finder(self.run, None, True, finder.scale).find(folder, own_low, degrades=False)
        if self._degrades and held_out.low_folder is not None and self.run.mode != "train":
            job_logger.warning(
                "The pairs in %s are scored as they are. To degrade its clean images, give only their folder.", folder
            )
        if found.low_folder is not None and held_out.low_folder is None:
            raise DataError(
                f"{root} has pairs, and validation_dir {folder} has no low-quality images. Give their folder as "
                "validation_low_quality_dir."
            )
        kept = [entry for entry in found.entries if entry.side != VALIDATION]
        if count := len(found.entries) - len(kept):
            job_logger.warning("With validation_dir, the %d validation image(s) of %s are not used.", count, root)
        entries = [entry._replace(side=VALIDATION, fold=None) for entry in held_out.entries]
        return found._replace(entries=kept), held_out._replace(entries=entries)

    def _named(self, root: Path, entries: list[Entry], split_file: PathLike | None) -> list[Entry]:
        """Each under a name of its own. Those that the data set calls test cases are kept apart."""
        plan = self.saved_plan
        cases = with_unique_names([Case(e.name, e.images) for e in entries], plan is None or plan.names_by_path)
        entries = [entry._replace(name=case.name) for entry, case in zip(entries, cases, strict=True)]
        tests = [entry for entry in entries if entry.side == TEST]
        others = [entry for entry in entries if entry.side != TEST]
        if split_file == "test":
            if not tests:
                raise SettingError(f"{root} lists no test cases. To score all its images, use --split_file all.")
            return tests
        if split_file == "all" or not (others or self.run.mode == "train"):
            return entries
        if tests:
            logger.info("%d test image(s) are set aside. To score them, evaluate with --split_file test.", len(tests))
        return others

    def _read(self, case: Case) -> Any:
        path, *partners = case.images
        if (folder := self._low_folders[path]) is not None and not partners:
            return Problem(case.name, f"{folder} has no file named like {path}. Give it just one.")
        if len(partners) > 1:
            found = f"{folder} has several files named like {path}: {abbreviate(list(map(str, partners)), 3)}"
            return Problem(case.name, f"{found}. Keep one, or give its folder as low_quality_dir.")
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
