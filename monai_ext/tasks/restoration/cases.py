"""Clean images, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import contextlib
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.cases.copies import Fingerprint
from monai_ext.cases.finishing import finish
from monai_ext.cases.history import pixel_digest
from monai_ext.cases.layouts.clean import read_clean, read_every_file, read_plain, replace_validation
from monai_ext.cases.names import with_unique_names
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.stated_units import mixed_pairs
from monai_ext.cases.selection import Selection
from monai_ext.cases.splits import holding_out
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError, MonaiExtError, SettingError
from monai_ext.io.formats import read_image
from monai_ext.shared_work import map_shared
from monai_ext.tasks.restoration import doubts
from monai_ext.tasks.restoration.cache import CachedImage
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.degradation_setting import check_scale
from monai_ext.workflow.run import Run

_KINDS = {2: "2D image", 3: "volume"}


class Pair(NamedTuple):
    """A case: its clean image and, in paired data, the low-quality one."""

    name: str
    clean: CachedImage
    low: CachedImage | None


def _optional_path(run: Run, name: str) -> Path | None:
    return None if run.settings[name] is None else existing_path(name, run.settings[name])


def _wanted_scale(run: Run, plan: Plan | None) -> int | None:
    scale = run.settings["scale"] or (plan.scale if plan else None)
    if scale is None:
        return None
    return max(map(check_scale, scale if isinstance(scale, list | tuple) else [scale]))


def _ratio(pair: Pair) -> tuple[int, ...]:
    assert pair.low is not None
    return tuple(max(1, a // b) for a, b in zip(pair.clean.facts.shape[1:], pair.low.facts.shape[1:], strict=True))


def _is_paired(table: Table) -> bool:
    return any(case.low_quality for case in table.cases)


def _named(table: Table, plan: Plan | None) -> Table:
    table.cases = with_unique_names(table.cases, plan is None or plan.layout != "every_file")
    return table


class CleanImages:
    """Finds, reads and splits the data set of a `run`, and stops with all its problems at once.

    Attributes:
        train: the pairs, in order of name; `validation` likewise.
        scale: per axis, as paired data shows it; else None.
        low_folder: where the training pairs' inputs come from; None if there are no pairs.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.saved_plan = run.saved_plan(Plan)
        self._root = existing_path("dataset_dir", run.settings["dataset_dir"])
        self._low = _optional_path(run, "low_quality_dir")
        self._held_out = _optional_path(run, "validation_dir")
        self._held_out_low = _optional_path(run, "validation_low_quality_dir")
        split_file = run.settings["split_file"]
        fold = run.settings["fold"]
        self._check_settings(bool(split_file) or fold is not None)
        table = self._table(takes_all=split_file in ("all", "test"))
        finish(table)

        selection = Selection(run, table, self.saved_plan, self._fingerprint, self._digest)
        given = None
        if self._held_out is not None and not split_file:
            given = holding_out(table.usable, table.validation, str(self._held_out))
        split = selection.split(split_file, fold, given)
        if not table.is_listed:
            table.doubts += selection.relations.poorer_copies()
        pairs = self._read_pairs(table, set(table.names if run.checks_only else split.train + split.validation))
        split = selection.accept(split)
        self.train = [pairs[name] for name in split.train]
        self.validation = [pairs[name] for name in split.validation]

    def _check_settings(self, is_split_given: bool) -> None:
        if self._held_out is None:
            if self._held_out_low is not None:
                raise SettingError(
                    "validation_low_quality_dir needs the clean images too. Give them as validation_dir."
                )
        elif self.run.mode == "train" and is_split_given:
            raise SettingError("validation_dir sets the split. Leave split_file and fold unset.")
        elif self._root.resolve().is_relative_to(self._held_out.resolve()):
            raise SettingError(
                f"validation_dir {self._held_out} holds the training images too. Give a folder of its own."
            )

    def _table(self, takes_all: bool) -> Table:
        """Read the data set as the model did, if that gives the model's cases. Otherwise the settings decide."""
        plan = self.saved_plan
        degrades = any(self.run.settings.get(name) for name in ("degradation", "noise", "degradation_args"))
        if plan is not None and not takes_all:
            with contextlib.suppress(MonaiExtError):
                table = self._read_table(degrades or bool(plan.degradation), plan)
                if set(plan.train_cases) <= set(table.names):
                    return table
        return self._read_table(degrades, None)

    def _read_table(self, degrades: bool, plan: Plan | None) -> Table:
        skipped = [*self.run.written_folders(), self._held_out, self._held_out_low]
        scale = _wanted_scale(self.run, self.saved_plan)
        if plan is not None and plan.layout == "every_file":
            table = read_every_file(self._root, self._low, skipped)
        elif plan is not None and plan.layout == "plain":
            table = read_plain(self._root, self._low, skipped)
        else:
            table = read_clean(self._root, self._low, scale, degrades, skipped)
        self.low_folder = self._low or (self._root if _is_paired(table) else None)
        if self._held_out is not None:
            held_out = read_clean(self._held_out, self._held_out_low, scale, False, self.run.written_folders())
            self._add_validation(table, held_out, degrades)
        return _named(table, self.saved_plan)

    def _add_validation(self, table: Table, held_out: Table, degrades: bool) -> None:
        if self.low_folder is not None and not _is_paired(held_out):
            raise DataError(
                f"{table.root} has pairs, and validation_dir {held_out.root} has no low-quality images. Give their "
                "folder as validation_low_quality_dir."
            )
        if degrades and _is_paired(held_out) and self.run.mode != "train":
            text = f"The pairs in {held_out.root} are scored as they are."
            table.notes.append(Problem(None, f"{text} To degrade its clean images, give only their folder."))
        if count := replace_validation(table, held_out):
            text = f"With validation_dir, the {count} validation image(s) of {table.root} are not used."
            table.notes.append(Problem(None, text))

    def _cached(self, path: Path, is_used: bool = True) -> CachedImage:
        return CachedImage(path, self.run.cache_dir, is_used and not self.run.checks_only)

    def _fingerprint(self, case: Case) -> Fingerprint:
        return Fingerprint(*self._cached(case.images[0], is_used=case.split != TEST).facts.fingerprint)

    def _digest(self, case: Case) -> str:
        return pixel_digest(read_image(case.images[0]).values)

    def _read_pairs(self, table: Table, names: set[str]) -> dict[str, Pair]:
        """Read the named cases, and enter what is wrong with them in the table."""
        cases = [case for case in table.cases if case.name in names and not case.fault]
        found = map_shared(self._read, cases, self.run.world, "Reading")
        pairs = {item.name: item for item in found if isinstance(item, Pair)}
        table.problems += [item for item in found if isinstance(item, Problem)]
        self.scale: list[int] | None = None
        if self.saved_plan is not None:
            self.spatial_dims = len(self.saved_plan.scale)
        elif pairs:
            self.spatial_dims = statistics.mode(len(pair.clean.facts.spacing) for pair in pairs.values())
        if ratios := [_ratio(pair) for pair in pairs.values() if pair.low is not None]:
            self.scale = list(statistics.mode(ratios))
        for name, pair in pairs.items():
            table.notes += [Problem(name, note) for note in pair.clean.facts.notes]
            if text := self._misfit(pair):
                table.problems.append(Problem(name, text))
        self._enter_doubts(table, [case for case in cases if case.name in pairs], pairs)
        return pairs

    def _enter_doubts(self, table: Table, cases: list[Case], pairs: dict[str, Pair]) -> None:
        facts = {name: pair.clean.facts for name, pair in pairs.items()}
        table.doubts += doubts.misplaced_pairs(cases)
        table.doubts += mixed_pairs(cases)
        if lows := {name: pair.low.facts for name, pair in pairs.items() if pair.low}:
            table.doubts += doubts.exchanged_inputs(facts, lows)
        if not table.is_listed:
            table.doubts += doubts.label_maps(cases, facts)
        kind = self.run.settings.get("degradation")
        is_ct = kind == "ct" or (kind in (None, "bicubic") and doubts.are_ct(list(facts.values())))
        if self.saved_plan is not None:
            is_ct = self.saved_plan.hounsfield
        if is_ct and self.run.settings.get("check_units", True):
            for name, clean, low in pairs.values():
                texts = (doubts.not_hounsfield(image.path, image.facts.profile) for image in (clean, low) if image)
                table.doubts += [Problem(name, text) for text in texts if text]

    def _read(self, case: Case) -> Pair | Problem:
        try:
            clean = self._cached(case.images[0])
            low = None if case.low_quality is None else self._cached(case.low_quality)
        except DataError as error:
            return Problem(case.name, str(error))
        if low is not None:
            kinds = [(len(i.facts.shape), i.facts.shape[0], i.facts.dtype == "uint8") for i in (clean, low)]
            if kinds[0][:2] != kinds[1][:2] or (kinds[0][0] == 3 and kinds[0] != kinds[1]):
                both = " and ".join(f"{i.path} {tuple(i.facts.shape)}, {i.facts.dtype}" for i in (clean, low))
                return Problem(case.name, f"{both} differ in channels or bit depth. Save them alike.")
            highest = max(first + span for first, span, _ in clean.facts.range)
            if "int" in low.facts.dtype and highest > np.iinfo(low.facts.dtype).max:
                text = f"{clean.path} reaches {highest:g}, which the {low.facts.dtype} of {low.path} cannot hold"
                return Problem(case.name, f"{text}. Save both in the same units.")
        return Pair(case.name, clean, low)

    def _misfit(self, pair: Pair) -> str | None:
        sides = pair.clean.facts.shape[1:]
        if len(sides) != self.spatial_dims:
            ours = _KINDS[len(sides)]
            theirs = _KINDS[self.spatial_dims]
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
