"""The clean images that a folder or a list holds, each with the files that may be its low-quality partner."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.cases.folders import CLEAN_FOLDERS, LOW_FOLDERS, find_files, first_folder
from monai_ext.cases.layouts.labeled import patient_of
from monai_ext.cases.layouts.marked import Layout, pairing_names
from monai_ext.cases.layouts.scans import find_scans
from monai_ext.cases.manifests import is_list
from monai_ext.cases.names import VALIDATION, Entry, Listing, with_unique_names
from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.formats import describe_images, list_images, name_of
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import own_ending
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold
from monai_ext.workflow.run import Run
from monai_ext.workflow.selection import in_validation_folder, paired_folders

_SCALE_SUFFIX = re.compile(r"[_-]?x\d$")  # DIV2K's 0001x4.png
_IMAGE_FOLDERS = ("imagesTr", "images")


class Found(NamedTuple):
    """In each entry's `images`, any partners follow the clean image. `low_folder` is None for unpaired data."""

    entries: list[Entry]
    low_folder: Path | None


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


def _with_partners(entries: list[Entry], clean: Path, low: Path) -> list[Entry]:
    """Add to `images` the file with the same path, or else those with the same name."""
    partners, unmarked = dict[str, list[Path]](), dict[str, list[Path]]()
    for path in find_files(low, list_images):
        for name in {casefold(name_of(path)), _SCALE_SUFFIX.sub("", casefold(name_of(path)))}:
            partners.setdefault(name, []).append(path)
        for name in pairing_names(path):
            unmarked.setdefault(name, []).append(path)
    matched = []
    for entry in entries:
        path = entry.images[0]
        found = partners.get(casefold(name_of(path))) or unmarked.get(pairing_names(path)[0], [])
        if len(found) > 1:
            folder = casefold(os.path.relpath(path.parent, clean))
            found = [other for other in found if casefold(os.path.relpath(other.parent, low)) == folder] or found
        matched.append(entry._replace(images=(path, *found)))
    return matched


class Finder:
    """Finds the images of a `run` in the standard layouts, or as the model of the `plan` knew them.

    Args:
        run: the bundle's run.
        plan: of the model that is resumed or evaluated.
        takes_all: every image is to be scored, whatever the model knew.
        scale: which to take of several; None for the usual one.
    """

    def __init__(self, run: Run, plan: Plan | None, takes_all: bool, scale: int | None) -> None:
        self.run, self.plan, self.takes_all, self.scale = run, plan, takes_all, scale

    def find(self, root: Path, low: Path | None, degrades: bool, without: Sequence[Path | None] = ()) -> Found:
        """What `root` holds outside `without`. If the run `degrades` its images itself, it needs no partners."""
        skipped = [*self.run.written_folders(), *without]
        if root.is_file() or is_list(root):
            return self._plain(root, low, skipped)
        named = first_folder(root, CLEAN_FOLDERS)
        top = root if named else first_folder(root, _IMAGE_FOLDERS) or root
        layout = Layout(top, find_files(top, list_images, skipped, quiet=True))
        if self.plan and not self.plan.roles_by_path and not self.takes_all and self._is_the_models(layout):
            if layout.has_pairs and not named and low is None:
                job_logger.warning(
                    "%s holds pairs, but this model is of a release that took all its images as clean, and they are "
                    "read so again. To use the pairs, start a new run, or evaluate with --split_file all.",
                    root,
                )
            return self._plain(root, low, skipped)
        if low is not None and not layout.holds_inputs_in(low):
            layout = Layout(top, find_files(top, list_images, [*skipped, low], quiet=True))
        is_plain_pair = named is not None and first_folder(root, LOW_FOLDERS) is not None
        is_2d = all(map(is_raster, layout.paths))
        # Volumes may have label maps beside them, which only the plain search leaves out.
        has_marked_pairs = layout.has_pairs and (is_2d or not is_plain_pair)
        has_marked_images = is_2d and layout.decides and named is None
        if not (has_marked_pairs or has_marked_images):
            left_out = [] if named else layout.input_folders()
            found = self._plain(root, low, [*skipped, *left_out])
            if named or left_out:
                layout.mention_unused(path for entry in found.entries for path in entry.images)
            layout.mention_doubtful(entry.images[0] for entry in found.entries)
            return found
        find_files(top, list_images, skipped)  # which mentions the files of other kinds
        if low is not None and not layout.holds_inputs_in(low):
            return Found(_with_partners(layout.entries(False, self.scale), top, low), low)
        degrades = degrades or bool(self.plan and self.plan.degradation and self._is_the_models(layout))
        if layout.has_pairs and (low is not None or is_plain_pair or not degrades):
            return Found(layout.entries(True, self.scale, low), low or top)
        return Found(layout.entries(False), None)  # whatever the scale, which a new run may not know yet

    def _is_the_models(self, layout: Layout) -> bool:
        """Whether the run is resumed, or evaluated on the data that it was trained on."""
        assert self.plan is not None
        if self.run.mode == "train":
            return True
        names = {name_of(path) for path in layout.paths}  # a repeated name gets `_` and parts of its path added
        return all(
            not names.isdisjoint(itertools.accumulate(case.split("_"), "{}_{}".format))
            for case in self.plan.train_cases or [""]
        )

    def _in_format_1(self, clean: Path, without: Sequence[Path | None]) -> Listing | None:
        """The images of a plan of format 1, which took label maps for images too; None if this is other data."""
        if self.takes_all or self.plan is None or self.plan.names_by_path or is_list(clean):
            return None
        cases = with_unique_names([Case(name_of(path), (path,)) for path in _as_in_format_1(clean, without)], False)
        if self.run.mode == "train" or {case.name for case in cases} & set(self.plan.validation_cases):
            return Listing([Entry(case.name, case.images) for case in cases])
        return None

    def _plain(self, root: Path, low: Path | None, without: Sequence[Path | None]) -> Found:
        """All the images of one folder or list are clean. One whose file is missing stays, and so moves no split."""
        _, clean, low = paired_folders(root, low)
        clean, without = first_folder(clean, _IMAGE_FOLDERS) or clean, [*without, low]
        listing = self._in_format_1(clean, without) or find_scans(clean, list_images, without)
        entries = single_images(listing.entries + listing.incomplete)
        if not entries:
            raise DataError(f"{clean} holds no {describe_images()}. Give the folder of clean images.")
        if not is_list(clean) and not listing.has_test_list:
            sides = [VALIDATION if in_validation_folder(entry.images[0], clean) else "" for entry in entries]
            entries = [entry._replace(side=side) for entry, side in zip(entries, sides, strict=True)]
        return Found(entries if low is None else _with_partners(entries, clean, low), low)
