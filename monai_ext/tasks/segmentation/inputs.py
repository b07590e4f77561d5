"""Scans to be segmented."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from monai_ext.aliases import released_names
from monai_ext.datasets.cases import Case
from monai_ext.datasets.volumes.layouts import missing_channel, split_channel
from monai_ext.errors import DataError
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.volumes import list_volumes, read_grid, read_volume, stem
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, existing_path, locate
from monai_ext.workflow.inputs import CheckedInputs, find_files
from monai_ext.workflow.run import Run

logger = logging.getLogger(__name__)


def _image_folder(root: Path) -> Path:
    """Of a whole data set, only the images are meant: the test images if it has any."""
    folders = [locate(root, name) for name in ("imagesTs", "images", "imagesTr")] if root.is_dir() else []
    return next((folder for folder in folders if folder.is_dir() and list_volumes(folder)), root)


class UnlabeledScans(CheckedInputs):
    """The NIfTI files under `dataset_dir`, preprocessed by the `plan`; items have `image`, `name` and `path`.

    For a model with several channels a scan is one 4D file, or the files `<case>_0000`, `<case>_0001`, ...
    """

    def __init__(self, run: Run, plan: Plan, dataset_dir: PathLike | None) -> None:
        self.plan = plan
        root = _image_folder(existing_path("dataset_dir", dataset_dir))
        paths = find_files(root, list_volumes, run.written_folders())
        if not paths:
            raise DataError(f"{root} holds no NIfTI files (.nii, .nii.gz, .hdr/.img). Give the folder with the scans.")
        logger.info("%s: %d file(s).", root, len(paths))
        groups: dict[object, Case] = {}
        for path in paths:
            parts = split_channel(stem(path)) if len(plan.channels) > 1 and self._is_one_channel(path) else None
            key, name = ((path.parent, casefold(parts[0])), parts[0]) if parts else (path, stem(path))
            groups[key] = Case(name, (*groups[key].images, path) if key in groups else (path,))
        super().__init__(run, list(groups.values()))

    def _is_one_channel(self, path: Path) -> bool:
        try:
            return read_grid(path).channels < len(self.plan.channels)
        except DataError:  # reported with its case
            return True

    def check(self, case: Case) -> None:
        if len(case.images) > 1 and (text := missing_channel(case.images)):
            raise DataError(text)
        volumes = [read_volume(path) for path in case.images]
        channels = sum(volume.grid.channels for volume in volumes)
        if channels != len(self.plan.channels):
            raise DataError(
                f"{case.images[0]} gives {channels} channel(s) or time points, but the model takes "
                f"{len(self.plan.channels)} ({', '.join(self.plan.channels)}). Give it exactly those volumes."
            )
        self.plan.shape_for(volumes[0].grid, case.images[0])
        for path, volume in zip(case.images, volumes, strict=True):
            if how := volumes[0].grid.mismatch(volume.grid):
                raise DataError(f"{path} is not on the grid of {case.images[0]}: {how}. Resample it onto that grid.")
            if bad := count_non_finite(volume.array):
                logger.warning("%s has %d NaN or infinite voxels; they count as its darkest value.", path, bad)

    def __getitem__(self, index: Any) -> Any:
        case = self.cases[index]
        image = self.plan.preprocess([read_volume(path) for path in case.images], case.images[0])
        return {"image": image, "name": case.name, "path": str(case.images[0])}


__getattr__ = released_names(__name__)
