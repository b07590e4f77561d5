"""The items that the detection bundle trains on, scores and marks."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable

from monai_ext.cases.layouts.masked import image_folders
from monai_ext.datasets.parquet.split_files import split_name
from monai_ext.datasets.parquet.tables import ParquetImages
from monai_ext.io.pixels import resized
from monai_ext.io.raster import read_raster
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.rows import split_places, table_settings
from monai_ext.transforms.warps import draw_warp, warped
from monai_ext.utils import settings
from monai_ext.utils.caching import BoundedCache
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.inputs import ImageInputs, image_files
from monai_ext.workflow.run import Run

_ON_THE_MASK = 0.7  # the share of a positive's crops that are placed there
_LIGHT = 0.25  # the largest change of contrast, and of brightness in -1..1


def as_input(plan: Plan, image: torch.Tensor) -> dict[str, Any]:
    """The `image` as the network takes it, and its own `size`."""
    item = {"image": plan.normalize(plan.fit(image)), "size": torch.tensor(image.shape[1:])}
    return item | plan.other_images(lambda other: other.normalize(other.fit(image)))


class _Selection(Sequence[dict[str, Any]]):
    def __init__(self, run: Run, plan: Plan, numbers: list[int]) -> None:
        self.plan = plan
        self.rows = run.cases.rows
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.rows.name(self.numbers[index])}

    def fingerprint(self) -> str:
        listed = [(self.rows.keys[row], int(self.rows.labels[row])) for row in self.numbers]
        return hashlib.sha256(ascii(listed).encode()).hexdigest()[:12]


class TrainingCrops(Randomizable, _Selection):
    """A random crop of each training row at each access. Its `label` is what `DetectionLoss` takes.

    When the stage adapts, no mask or label is read, and all of `label` is unknown.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan, run.cases.train)
        self.flip = run.setting("flip")
        self.jitter = settings.number("jitter", run.setting("jitter"), 0, 3)
        self.adapts = run.cases.stage.adapts
        self.cache = BoundedCache(settings.number("cache_mb", run.setting("cache_mb"), 0))

    def blocks(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self.rows.blocks(self.numbers)

    def _load(self, row: int) -> tuple[tuple[torch.Tensor, torch.Tensor | None], int]:
        if self.adapts or not self.rows.has_mask[row]:
            image = self.plan.fit(self.rows.image(row))
            return (image, None), image.nbytes
        image, mask = self.rows.pair(row)
        image = self.plan.fit(image)
        mask = resized(mask * 255, self.plan.image_size)
        return (image, mask), image.nbytes + mask.nbytes

    def _center(self, mask: torch.Tensor | None) -> np.ndarray:
        sides = np.array(self.plan.image_size)
        half = np.array(self.plan.crop_size) / 2
        center = self.R.uniform(0, sides)  # then clipped, or pixels near the edges would seldom be seen
        if mask is not None and self.R.rand() < _ON_THE_MASK and len(marked := np.flatnonzero(mask.numpy())):
            center = np.array(divmod(self.R.choice(marked), sides[1])) + self.R.uniform(-0.75, 0.75, 2) * half
        return np.clip(center, half, sides - half).round()

    def __getitem__(self, index: Any) -> Any:
        plan = self.plan
        row = self.numbers[index]
        image, mask = self.cache.get(row, lambda: self._load(row))
        center = self._center(mask)
        warp = draw_warp(self.R, self.jitter)
        warp = warp * self.R.choice([-1, 1] if self.flip else [1], 2)
        reach = np.abs(warp) @ plan.crop_size / 2 + 2
        first = np.maximum(0, center - reach).astype(int)
        window = (slice(None), *map(slice, first, (center + reach).astype(int) + 1))
        block = plan.normalize(image[window])
        block = block if mask is None else torch.cat([block, mask[window] / 255])
        crop = warped(block[None], warp[None], (center - first)[None], plan.crop_size, "reflection")[0]
        contrast, brightness = self.R.uniform(-_LIGHT, _LIGHT, 2) * self.jitter
        label = torch.zeros(3, *plan.crop_size)
        if mask is not None:
            label[0] = crop[3]
            shares = F.avg_pool2d(crop[None, 3:], plan.patch_size)
            label[1] = F.interpolate(shares, scale_factor=float(plan.patch_size))[0, 0]
            label[2] = float(crop[3].max() > 0.25 or (plan.crop_size == plan.image_size and self.rows.labels[row] > 0))
        elif self.adapts:
            label[:] = -1
        elif self.rows.labels[row] > 0:
            label[:2] = -1
            label[2] = 1
        return {"image": crop[:3] * float(np.exp(contrast)) + float(brightness), "label": label}


class ValidationImages(_Selection):
    """The validation rows of a `run`, resized by the `plan`, with their masks at the original `size` as `label`."""

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan, run.cases.validation)
        self.stems = ImageInputs.stems([self.rows.name(row) for row in self.numbers])

    def inputs(self) -> dict[str, str]:
        """The rows' names, by the stems of their predictions."""
        return {stem: self.rows.name(row) for stem, row in zip(self.stems, self.numbers, strict=True)}

    def __getitem__(self, index: Any) -> Any:
        row = self.numbers[index]
        image, mask = self.rows.pair(row)
        return {
            **as_input(self.plan, image),
            "label": mask,
            "positive": bool(self.rows.labels[row] > 0),
            "size": torch.tensor(mask.shape[1:]),
            "name": self.rows.name(row),
            "stem": self.stems[index],
        }


class UnlabeledImages(ImageInputs):
    """The images under `dataset_dir`, or those of one `split` of a data set: by default its last.

    They are resized by the `plan`.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.plan = plan
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        places = split_places(root)
        usual = next((name for name in ("test", "validation") if name in places), next(iter(places), "train"))
        split = settings.choice("split", split_name(run.settings["split"] or usual), places or ["train"])
        if places and places[split] is None:
            options: dict[str, Any] = {**table_settings(run), "mask_column": None, "label_column": None}
            table = ParquetImages(root, split, **options)
            super().__init__(
                run, [table.name(i) for i in range(len(table))], functools.partial(table.source, kind="image")
            )
        else:
            folder = places.get(split) or root
            super().__init__(run, *image_files(run, folder, image_folders(folder), split))

    def __getitem__(self, index: Any) -> Any:
        source, names = self.named(index)
        return {**as_input(self.plan, read_raster(source)), **names}
