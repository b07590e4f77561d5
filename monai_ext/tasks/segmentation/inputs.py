"""Scans to be segmented."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.aliases import released_names
from monai_ext.cases.channels import in_other_order
from monai_ext.cases.description import channel_names
from monai_ext.cases.layouts.scans import find_inputs
from monai_ext.cases.manifests import is_list
from monai_ext.cases.names import Entry, missing_channel, split_channel
from monai_ext.cases.pairing import words
from monai_ext.cases.table import Case
from monai_ext.datasets.volumes.outliers import unlike_training
from monai_ext.datasets.volumes.reading import read_scan
from monai_ext.errors import DataError
from monai_ext.io.geometry import Volume
from monai_ext.io.label_files import label_ending
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.planes import grid_of, is_plane, list_scans
from monai_ext.io.volumes import describe_formats, is_volume, list_volumes, stem
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold, existing_path, locate, visible
from monai_ext.workflow.inputs import CheckedInputs
from monai_ext.workflow.run import Run

logger = logging.getLogger(__name__)


def _image_folder(root: Path) -> Path:
    """Of a whole data set, only the images are meant: the test images if it has any."""
    folders = [locate(root, name) for name in ("imagesTs", "images", "imagesTr")] if root.is_dir() else []
    held = ((folder, path) for folder in folders if folder.is_dir() for path in visible(folder))
    return next((folder for folder, path in held if is_volume(path) or is_plane(path)), root)


def check_channel_order(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse files whose names give the model's channels in another order."""
    if in_other_order(paths, plan.channels):
        files = ", ".join(path.name for path in paths)
        raise DataError(f"{files} name the channels {plan.channels} in another order. Put them in the model's order.")


def check_scan(plan: Plan, volumes: list[Volume], paths: Sequence[Path], is_2d: bool) -> list[str]:
    """Raise `DataError` if the model cannot segment the scan in these files. Return what to warn of."""
    first, channels = paths[0], sum(volume.grid.channels for volume in volumes)
    if channels != len(plan.channels) and not (is_2d and (channels, len(plan.channels)) == (1, 3)):
        raise DataError(
            f"{first} gives {channels} channel(s) or time points, but the model takes "
            f"{len(plan.channels)} ({', '.join(plan.channels)}). Give it exactly those volumes."
        )
    if is_2d and plan.flat_axis != 2:
        raise DataError(f"{first} is a 2D image, and the model is for volumes. Use another model.")
    plan.shape_for(volumes[0].grid, first)
    notes = [note for volume in volumes for note in volume.grid.notes]
    for path, volume in zip(paths, volumes, strict=True):
        if bad := count_non_finite(volume.array):
            notes.append(f"{path} has {bad} NaN or infinite voxels; they count as its darkest value.")
    volumes = volumes * (len(plan.channels) // channels)  # a gray image stands for each color
    for how in unlike_training(volumes, plan.spacing, plan.normalization, plan.training_ranges):
        notes.append(f"{first} is unlike the training data, so its labels may be wrong: {how}. Check its units.")
    return notes


class UnlabeledScans(CheckedInputs):
    """The scans under `dataset_dir`, or in that list, preprocessed by the `plan`; items have `image`, `name`, `path`.

    For a model with several channels a scan is one 4D file, the files `<case>_0000`, `<case>_0001`, ..., or files
    whose names end in those of the channels.
    """

    def __init__(self, run: Run, plan: Plan, dataset_dir: PathLike | None) -> None:
        self.plan, self._format = plan, run.settings.get("output_format")
        root = existing_path("dataset_dir", dataset_dir)
        lister, folder = list_volumes if plan.flat_axis is None else list_scans, _image_folder(root)
        found = find_inputs(root, folder, lister, run.written_folders())
        if not found.entries and not found.problems:
            raise DataError(f"{folder} holds no {describe_formats()}. Give the folder with the scans.")
        self._is_listed = is_list(root) or bool(found.description)
        self._check_declared_channels(found.description, root)
        cases = [Case(e.name, e.images) for e in found.entries] if self._is_listed else list(self._cases(found.entries))
        logger.info("%s: %d scan(s).", root if self._is_listed else folder, len(cases))
        super().__init__(run, cases, found.problems)

    def _check_declared_channels(self, description: Mapping[str, Any], source: Path) -> None:
        declared = channel_names(description.get("channel_names", description.get("modality")), source) or []
        theirs, ours = ([casefold(name) for name in names] for names in (declared, self.plan.channels))
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise DataError(
                f"{source} has the channels {declared}, and the model takes {self.plan.channels}. "
                "Put them in the model's order."
            )

    def _seems_reordered(self, case: Case) -> bool:
        """Whether a list gives files that are named after the model's channels in another order."""
        numbers = [channel[1] for channel in map(self._channel_of, case.images) if channel]
        return numbers != sorted(numbers)

    def _channel_of(self, path: Path) -> tuple[str, int] | None:
        """The case and the channel that a file's name gives, for a model with several."""
        if len(self.plan.channels) == 1 or not self._is_one_channel(path):
            return None
        own, channels = words(stem(path)), [words(name) for name in self.plan.channels]
        endings = [channel for channel in channels if own[-len(channel) :] == channel]
        if not endings or len(set(channels)) < len(channels):
            return split_channel(stem(path))
        number = channels.index(max(endings, key=len))
        case = stem(path)[: -len(self.plan.channels[number])].rstrip(" ._-")
        return case or stem(path.parent), number

    def _cases(self, entries: Sequence[Entry]) -> Iterator[Case]:
        """Join the files that are channels of one scan, in the model's order."""
        groups: dict[object, tuple[str, list[tuple[int, Path]]]] = {}
        for name, images, *_ in entries:
            channels = [self._channel_of(path) for path in images]
            is_one_each = len(images) == len(self.plan.channels) > 1 and all(map(self._is_one_channel, images))
            if is_one_each and not any(channels):
                files = ", ".join(path.name for path in images)
                job_logger.warning("%s: %s are taken, in that order, as %s.", name, files, self.plan.channels)
                yield Case(name, images)
                continue
            for path, channel in zip(images, channels, strict=True):
                case, number = channel or (name if len(images) == 1 else stem(path), 0)
                key = (path.parent, casefold(case)) if channel else path
                groups.setdefault(key, (case, []))[1].append((number, path))
        for case, numbered in groups.values():
            yield Case(case, tuple(path for _, path in sorted(numbered)))

    def _is_one_channel(self, path: Path) -> bool:
        if self.plan.takes_pictures and is_plane(path):
            return False
        try:
            return grid_of(path).channels < len(self.plan.channels)
        except DataError:  # reported with its case
            return True

    def check(self, case: Case) -> list[str]:
        if len(case.images) > 1 and not self._is_listed and (text := missing_channel(case.images)):
            raise DataError(text)
        if self._is_listed:
            check_channel_order(self.plan, case.images)
        volumes = read_scan(case.images)
        label_ending(case.images[0], self._format)
        notes = check_scan(self.plan, volumes, case.images, is_plane(case.images[0]))
        if self._is_listed and self._seems_reordered(case):
            files, channels = ", ".join(path.name for path in case.images), self.plan.channels
            notes.append(f"{files} are taken as {channels}, but their names give another order. Check the list.")
        return notes

    def __getitem__(self, index: Any) -> Any:
        case = self.cases[index]
        return {
            **self.plan.prepare(read_scan(case.images), case.images[0]),
            "name": case.name,
            "path": str(case.images[0]),
        }


__getattr__ = released_names(__name__)
