"""The items that the restoration bundle trains on, scores and restores."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_ext.cases.folders import LOW_FOLDERS, first_folder
from monai_ext.cases.layouts.marked import MarkedImages
from monai_ext.cases.layouts.scans import find_inputs, single_images
from monai_ext.cases.scans.units import profile_of
from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.appearance import WholeImage, read_whole
from monai_ext.io.formats import Image, describe_images, finite, list_images, read_image, volume_ending
from monai_ext.io.geometry import crop_start
from monai_ext.io.pixels import to_type
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import MAX_VOXELS, is_volume
from monai_ext.tasks.restoration.alpha import spread_colors
from monai_ext.tasks.restoration.cache import oriented, value_range
from monai_ext.tasks.restoration.cases import Pair
from monai_ext.tasks.restoration.doubts import not_hounsfield
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.paths import existing_path, safe_name
from monai_ext.workflow.degradation_setting import interpolated
from monai_ext.workflow.inputs import CheckedInputs
from monai_ext.workflow.run import Run

_EPOCH_PATCHES = {2: 1024, 3: 512}

logger = logging.getLogger(__name__)


def _scaled(values: np.ndarray, window: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32, order="C")).sub_(window[0]).div_(window[1])


def _filled(values: np.ndarray, sides: Any) -> np.ndarray:
    """Mirror the far edges outwards until the image has these sides."""
    return np.pad(values, [(0, 0), *((0, int(n)) for n in np.subtract(sides, values.shape[1:]))], "symmetric")


def read_input(path: Path) -> tuple[Image, WholeImage]:
    """A file to restore, and its values as the network is to see them, with any alpha and what to warn of."""
    if is_volume(path) or path.is_dir():
        image = read_image(path)
        return image, WholeImage(oriented(image))
    whole = read_whole(path)
    return finite(Image(path, torch.from_numpy(whole.colors), None)), whole


def check_image(plan: Plan, image: Image, in_strips: bool = False, check_units: bool = True) -> Sequence[str]:
    """Raise `DataError` if the model cannot restore it, as a whole or `in_strips`. Return what to warn of."""
    path = image.path
    shape = image.values.shape
    scale = plan.scale
    if len(shape) - 1 > len(scale) and is_raster(path):
        raise DataError(f"{path} has {shape[-1]} pages, and the model is for 2D images. Save each page as a file.")
    if len(shape) - 1 != len(scale):
        raise DataError(f"{path} has {len(shape) - 1} axes, and the model is for {len(scale)}. Use another model.")
    if math.prod([*shape, *scale]) > MAX_VOXELS and not in_strips:
        advice = "Cut it into parts"
        if len(scale) == 2:
            advice += ", or use the bundle's own inferer and postprocessing, and no handlers"
        raise DataError(f"{path} would grow past the limit of {MAX_VOXELS:,} values. {advice}.")
    if plan.hounsfield and check_units and (text := not_hounsfield(path, profile_of(image.values.numpy()))):
        raise DataError(text)
    return () if image.grid is None else image.grid.notes


def as_input(plan: Plan, values: np.ndarray, alpha: np.ndarray | None = None) -> dict[str, Any]:
    """The `image` in the network's window, with what `RestoreUnitsd` needs to undo that and to add the `alpha`."""
    window = plan.window(value_range(values), robust=True)
    item = {"window": window, "dtype": values.dtype.name}
    if alpha is None:
        return {"image": _scaled(values, window), **item}
    return {"image": _scaled(spread_colors(values, alpha), window), "alpha": torch.from_numpy(alpha.copy()), **item}


class _Pairs(Sequence[dict[str, Any]]):
    def __init__(self, plan: Plan, pairs: Sequence[Pair]) -> None:
        self.plan = plan
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def fingerprint(self) -> str:
        digests = [image.facts.digest for pair in self.pairs for image in pair[1:] if image is not None]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:12]

    def record(self, index: int) -> dict[str, Any]:
        name, *images = self.pairs[index]
        return {"name": name, "image": [image.path for image in images if image is not None]}


class TrainingPatches(Randomizable, _Pairs):
    """A random, flipped patch of each of a `run`'s training pairs at each access, by the `plan`.

    Of paired data an item has the input as `image` and the target as `label`. Otherwise `image` is clean, with its
    `spacing` and `gain`, for a `Degrader`.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(plan, run.cases.train)

    def patches_per_epoch(self) -> int:
        return max(_EPOCH_PATCHES[len(self.plan.scale)], len(self))

    def __getitem__(self, index: Any) -> Any:
        plan = self.plan
        name, clean, low = self.pairs[index]
        source, ratio = (clean, 1) if low is None else (low, np.array(plan.scale))
        count, *sides = source.facts.shape
        size = np.floor_divide(plan.patch_size, ratio)
        start = crop_start(self.R, sides, size)
        end = np.minimum(start + size, sides)
        channels = [self.R.randint(count)] * plan.channels if count != plan.channels else list(range(count))
        flips = [1 + axis for axis in range(len(sides)) if self.R.rand() < 0.5]
        transpose = len(sides) == 2 and len({*plan.patch_size}) == len({*plan.scale}) == 1 and self.R.rand() < 0.5
        whole, robust = (plan.window(source.facts.range, robust)[:, channels] for robust in (False, True))
        window = whole if low is None else robust
        item = {"name": name, "gain": whole[1] / robust[1]}
        parts = [("image", clean, 1)] if low is None else [("image", low, 1), ("label", clean, ratio)]
        for key, image, factor in parts:
            block = image.values()[(slice(None), *map(slice, start * factor, end * factor))][channels]
            patch = _scaled(_filled(block, size * factor), window).flip(flips)
            item[key] = patch.mT.contiguous() if transpose else patch
        return {**item, "spacing": torch.tensor(source.facts.spacing)}


class ValidationPairs(_Pairs):
    """A `run`'s whole validation pairs, prepared by the `plan` as in inference.

    A clean one is degraded by its name alone.
    `label` and `baseline`, the interpolated input, are in 0..1 of the clean image's `range`.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(plan, run.cases.validation)
        self.degrader = plan.degrader(training=False)

    def inputs(self) -> dict[str, list[Path]]:
        """The files, by the stems of their predictions."""
        return {safe_name(pair.name): [(pair.low or pair.clean).path] for pair in self.pairs}

    def _degraded(self, pair: Pair, clean: np.ndarray) -> np.ndarray:
        """As a file of the same type would hold it."""
        assert self.degrader is not None
        window = self.plan.window(pair.clean.facts.range, robust=False)
        scale = self.plan.scale
        whole = _scaled(_filled(clean, -(np.negative(clean.shape[1:]) // scale) * scale), window)
        degraded = self.degrader.fixed(whole, pair.name, spacing=pair.clean.facts.spacing)
        return to_type((degraded * window[1] + window[0]).numpy(), clean.dtype)

    def __getitem__(self, index: Any) -> Any:
        pair = self.pairs[index]
        scale = self.plan.scale
        clean = pair.clean.values()
        low = self._degraded(pair, clean) if pair.low is None else np.array(pair.low.values())
        shared = (slice(None), *map(slice, np.minimum(clean.shape[1:], np.multiply(low.shape[1:], scale))))
        baseline = to_type(interpolated(torch.from_numpy(low.astype(np.float32)), scale).numpy(), low.dtype)
        own = torch.tensor(pair.clean.facts.range).T[:2].reshape(2, -1, *[1] * len(scale))
        return {
            **as_input(self.plan, low),
            "label": _scaled(clean[shared], own),
            "baseline": _scaled(baseline[shared], own),
            "range": own,
            "name": pair.name,
            "path": str((pair.low or pair.clean).path),
        }


class LowQualityImages(CheckedInputs):
    """The images or volumes that `dataset_dir` holds or lists, scaled by the `plan`; of pairs, the inputs.

    With `in_strips`, which says that the `run` writes large results piece by piece, those may have any size.
    """

    def __init__(self, run: Run, plan: Plan, in_strips: bool = False) -> None:
        self.plan = plan
        self.in_strips = in_strips
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        folder = first_folder(root, (*LOW_FOLDERS, "imagesTs", "images", "imagesTr")) or root
        found = find_inputs(root, folder, list_images, run.written_folders())
        cases = [Case(case.name, (case.low_quality or case.images[0],)) for case in single_images(found.cases)]
        paths = [case.images[0] for case in cases]
        if folder.is_dir() and all(folder in path.parents for path in paths):
            wanted = set(MarkedImages(folder, paths).inputs(max(plan.scale)))
            cases = [case for case in cases if case.images[0] in wanted]
        logger.info("%s: %d file(s).", folder, len(cases))
        if not cases and not found.problems:
            raise DataError(f"{folder} holds no {describe_images()}. Give the folder with the images.")
        super().__init__(run, cases, found.problems)

    def check(self, case: Case) -> Sequence[str]:
        image, whole = read_input(case.images[0])
        check_units = self.run.settings.get("check_units", True)
        notes = [*check_image(self.plan, image, self.in_strips, check_units), *whole.notes]
        if image.grid is not None:
            volume_ending(image.path, self.run.settings.get("output_format"))
        return notes

    def __getitem__(self, index: Any) -> Any:
        case = self.cases[index]
        _, whole = read_input(case.images[0])
        return {**as_input(self.plan, whole.colors, whole.alpha), "name": case.name, "path": str(case.images[0])}
