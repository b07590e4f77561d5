"""Scans to be segmented."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.channels import in_other_order, numbered_channel_sets
from monai_ext.cases.description import channel_names
from monai_ext.cases.layouts.scans import find_inputs, single_images
from monai_ext.cases.manifests import read_list
from monai_ext.cases.names import missing_channel, split_channel, words
from monai_ext.cases.scans import units
from monai_ext.cases.scans.outliers import misread_units, other_sizes
from monai_ext.cases.scans.reading import read_scan
from monai_ext.cases.scans.stated_units import unknown_unit
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.geometry import Volume, ras_extent
from monai_ext.io.label_files import label_ending
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.planes import grid_of, is_plane, list_scans
from monai_ext.io.volumes import describe_formats, is_volume, list_volumes, stem
from monai_ext.tasks.segmentation.orientation import unknown_sides
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils.paths import casefold, existing_path, locate, visible
from monai_ext.workflow.inputs import CheckedInputs
from monai_ext.workflow.run import Run

logger = logging.getLogger(__name__)


def _image_folder(root: Path) -> Path:
    """Of a whole data set, only the images are meant: the test images if it has any."""
    folders = [locate(root, name) for name in ("imagesTs", "images", "imagesTr")] if root.is_dir() else []
    held = ((folder, path) for folder in folders if folder.is_dir() for path in visible(folder))
    return next((folder for folder, path in held if is_volume(path) or is_plane(path)), root)


def _description_in(root: Path) -> Mapping[str, Any]:
    """What the `dataset.json` of a folder says, if it has one that can be read."""
    with contextlib.suppress(DataError):
        if root.is_dir():
            return read_list(locate(root, "dataset.json")).description
    return {}


def _share_a_grid(paths: Sequence[Path]) -> bool:
    with contextlib.suppress(DataError):  # reported when each is read
        first, *others = map(grid_of, paths)
        return not any(map(first.mismatch, others))
    return False


def _named_channel(plan: Plan, path: Path) -> int | None:
    """The model's channel whose name ends the file's."""
    own = words(stem(path))
    channels = [words(name) for name in plan.channels]
    endings = [channel for channel in channels if own[-len(channel) :] == channel]
    if not endings or len(set(channels)) < len(channels):
        return None
    return channels.index(max(endings, key=len))


def check_channel_order(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse files, given in order, whose names or numbers put any of them at another of the model's channels."""
    places = [_named_channel(plan, path) for path in paths]
    numbers = [parts[1] for path in paths if (parts := split_channel(stem(path)))]
    is_misplaced = len(paths) == len(plan.channels) and any(own not in (None, n) for n, own in enumerate(places))
    if is_misplaced or in_other_order(paths, plan.channels) or (not any(places) and numbers != sorted(numbers)):
        files = ", ".join(path.name for path in paths)
        raise DataError(f"{files} name the channels {plan.channels} in another order. Put them in the model's order.")


def check_scan(
    plan: Plan, volumes: list[Volume], paths: Sequence[Path], is_2d: bool, check_units: bool = True
) -> list[str]:
    """Raise `DataError` if the model cannot segment the scan in these files. Return what to warn of."""
    first = paths[0]
    channels = sum(volume.grid.channels for volume in volumes)
    if channels != len(plan.channels) and not (is_2d and (channels, len(plan.channels)) == (1, 3)):
        raise DataError(
            f"{first} gives {channels} channel(s) or time points, but the model takes "
            f"{len(plan.channels)} ({', '.join(plan.channels)}). Give it exactly those volumes."
        )
    if is_2d and plan.flat_axis != 2:
        raise DataError(f"{first} is a 2D image, and the model is for volumes. Use another model.")
    plan.preprocessing.shape_for(volumes[0].grid, first)
    if text := unknown_sides(plan, first, volumes[0].grid.is_oriented):
        raise DataError(text)
    notes = [note for volume in volumes for note in volume.grid.notes]
    for path, volume in zip(paths, volumes, strict=True):
        if bad := count_non_finite(volume.array):
            notes.append(f"{path} has {bad} NaN or infinite voxels; they count as its darkest value.")
    volumes = volumes * (len(plan.channels) // channels)  # a gray image stands for each color
    shape, spacing = ras_extent(volumes[0].grid)
    profiles = [units.profile_of(channel) for volume in volumes for channel in volume.array]
    if check_units and (
        text := unknown_unit(plan, paths) or misread_units(plan, first, spacing, profiles, is_marked=True)
    ):
        raise DataError(text)
    if how := "; ".join(other_sizes(shape, spacing, plan)):
        notes.append(f"{first} is unlike the training data, so its labels may be wrong: {how}.")
    return notes


class UnlabeledScans(CheckedInputs):
    """The scans under `dataset_dir`, or in that list, preprocessed by the `plan`; items have `image`, `name`, `path`.

    For a model with several channels a scan is one 4D file, the files `<case>_0000`, `<case>_0001`, ..., or files
    whose names end in those of the channels.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.plan = plan
        self._format = run.settings.get("output_format")
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        lister = list_volumes if plan.flat_axis is None else list_scans
        folder = _image_folder(root)
        found = find_inputs(root, folder, lister, run.written_folders())
        if not found.cases and not found.problems:
            raise DataError(f"{folder} holds no {describe_formats()}. Give the folder with the scans.")
        self._is_listed = found.is_listed
        self._check_declared_channels(found.description or _description_in(root), root)
        cases = [Case(case.name, case.images) for case in found.cases]
        if not self._is_listed:
            cases = self._with_channels_joined(cases) if len(plan.channels) > 1 else self._with_channels_refused(cases)
        plan.check_axis_order([case.images[0] for case in cases if case.images])
        logger.info("%s: %d scan(s).", root if self._is_listed else folder, len(cases))
        super().__init__(run, cases, found.problems)

    def _check_declared_channels(self, description: Mapping[str, Any], source: Path) -> None:
        declared = channel_names(description.get("channel_names", description.get("modality")), source) or []
        theirs = [words(name) for name in declared]
        ours = [words(name) for name in self.plan.channels]
        if len(theirs) > 1 and theirs != ours and self.plan.channels[0] != "channel_0":
            raise DataError(
                f"{source} has the channels {declared}, and the model takes {self.plan.channels}. "
                "Put them in the model's order, and give them its names."
            )

    def _with_channels_refused(self, cases: Sequence[Case]) -> list[Case]:
        """For a model with one channel, each file is a scan. But `x_0000` and `x_0001` are one with too many."""
        singles = single_images(cases)
        volumes = [case.images[0] for case in singles if not is_plane(case.images[0])]
        sets = [files for files in numbered_channel_sets(volumes) if _share_a_grid(files)]
        joined = {path for files in sets for path in files}
        advice = "If they are scans of their own, list them in a manifest."
        refused = []
        for files in sets:
            text = f"{abbreviate(list(map(str, files)))} are numbered as channels of one scan, but the model takes 1."
            refused.append(Case(stem(files[0]).rpartition("_")[0], tuple(files), fault=f"{text} {advice}"))
        return [case for case in singles if case.images[0] not in joined] + refused

    def _channel_of(self, path: Path) -> tuple[str, int] | None:
        """The case and the channel that a file's name gives."""
        if not self._is_one_channel(path):
            return None
        number = _named_channel(self.plan, path)
        if number is None:
            return split_channel(stem(path))
        case = stem(path)[: -len(self.plan.channels[number])].rstrip(" ._-")
        return case or stem(path.parent), number

    def _with_channels_joined(self, cases: Sequence[Case]) -> list[Case]:
        """Join the files that are channels of one scan, in the model's order."""
        groups: dict[object, tuple[str, list[tuple[int, Path]]]] = {}
        for name, images, *_ in cases:
            for path in images:
                channel = self._channel_of(path)
                case, number = channel or (name if len(images) == 1 else stem(path), 0)
                key = (path.parent, casefold(case)) if channel else path
                groups.setdefault(key, (case, []))[1].append((number, path))
        joined = []
        for case, numbered in groups.values():
            numbers, paths = zip(*sorted(numbered), strict=True)
            fault = missing_channel(paths) if len(paths) > 1 else None
            is_whole = len(paths) == 1 and not self._is_one_channel(paths[0])
            is_gray = len(paths) == 1 and is_plane(paths[0])
            if not (fault or is_whole or is_gray or numbers == tuple(range(len(self.plan.channels)))):
                fault = (
                    f"{abbreviate(list(map(str, paths)))} gives {len(paths)} channel(s), but the model takes "
                    f"{len(self.plan.channels)} ({', '.join(self.plan.channels)}). End each file's name with its "
                    "channel's, or with _0000, _0001 and so on; or list the files in that order in a manifest."
                )
            joined.append(Case(case, paths, fault=fault or ""))
        return joined

    def _is_one_channel(self, path: Path) -> bool:
        if self.plan.takes_pictures and is_plane(path):
            return False
        try:
            return grid_of(path).channels < len(self.plan.channels)
        except DataError:  # reported with its case
            return True

    def check(self, case: Case) -> list[str]:
        if self._is_listed:
            check_channel_order(self.plan, case.images)
        if case.fault:
            for path in case.images:
                grid_of(path)  # a damaged file is the likelier cause
            raise DataError(case.fault)
        volumes = read_scan(case.images)
        label_ending(case.images[0], self._format)
        check_units = self.run.settings.get("check_units", True)
        return check_scan(self.plan, volumes, case.images, is_plane(case.images[0]), check_units)

    def __getitem__(self, index: Any) -> Any:
        case = self.cases[index]
        return {
            **self.plan.prepare(read_scan(case.images), case.images[0]),
            "name": case.name,
            "path": str(case.images[0]),
        }
