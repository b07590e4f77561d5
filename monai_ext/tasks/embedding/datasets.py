"""The items that the embedding bundle trains on, scores and embeds."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.datasets.identity.identities import NormalizedImages, to_signed
from monai_ext.datasets.identity.recordio import RecordIOImages, find_recordio
from monai_ext.io.raster import Source
from monai_ext.tasks.embedding.cases import reader_options
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.transforms.warps import draw_warp, warped
from monai_ext.utils import settings
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.inputs import ImageInputs, image_files
from monai_ext.workflow.run import Run

_SHIFT = 0.08  # of a side, at most


class TrainingImages(Sequence[dict[str, Any]]):
    """The training images of a `run`, resized by the `plan` and still uint8, with their class as `label`.

    With the plan's `turned_copies`, each comes in eight orientations, which are classes of their own.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        identities = run.cases
        self.plan = plan
        self.images = identities.images.with_white_level(plan.white_level)
        self.numbers = identities.train
        self.classes = identities.classes

    def __len__(self) -> int:
        return len(self.numbers) * self.plan.orientations

    def record(self, index: int) -> dict[str, Any]:
        return self.images.record(int(self.numbers[index // self.plan.orientations]))

    def fingerprint(self) -> str:
        return self.images.fingerprint() + hashlib.sha256(self.classes.tobytes()).hexdigest()[:12]

    def __getitem__(self, index: Any) -> Any:
        position, orientation = divmod(int(index), self.plan.orientations)
        item = self.images[int(self.numbers[position])]
        is_mirrored, turns = divmod(orientation, 4)
        image = item["image"].flip(2) if is_mirrored else item["image"]
        image = image.rot90(turns, (1, 2)).contiguous() if turns else image
        label = int(self.classes[item["label"]]) * self.plan.orientations + orientation
        return {"image": self.plan.fit(image), "label": label}


class Jitter:
    """The training batch transform: scales uint8 images to -1..1, and moves each a little, on the device.

    Args:
        strength: of turns, zooms, shears and shifts; 0 for none.
        flip: mirror left to right with a chance of one half.
    """

    def __init__(self, strength: float = 1.0, flip: bool = False) -> None:
        self.strength = settings.number("jitter", strength, 0, 3)
        self.flip = settings.flag("flip", flip)

    def batch(self, data: Mapping[str, Any], seeds: Sequence[int]) -> dict[str, Any]:
        images = to_signed(data["image"])
        rng = np.random.RandomState(0)
        warps = []
        centers = []
        for seed in seeds:
            rng.seed(divmod(seed, 2**32))
            warps.append(draw_warp(rng, self.strength) * (1, -1 if self.flip and rng.rand() < 0.5 else 1))
            centers.append((0.5 + rng.uniform(-_SHIFT, _SHIFT, 2) * self.strength) * images.shape[2:])
        return {**data, "image": warped(images, np.array(warps), np.array(centers), list(images.shape[2:]), "border")}


def as_input(plan: Plan, image: torch.Tensor) -> dict[str, Any]:
    """The item whose `image` is resized, and in -1..1."""

    def prepare(own: Plan) -> torch.Tensor:
        return own.fit(image) if image.is_floating_point() else to_signed(own.fit(image))

    return {"image": prepare(plan), **plan.other_images(prepare)}


class PairedImages(Sequence[dict[str, Any]]):
    """Each image of a `run`'s sets of pairs, once, resized by the `plan`."""

    def __init__(self, run: Run, plan: Plan) -> None:
        identities = run.cases
        self.plan = plan
        self.sets = identities.sets
        sources = dict.fromkeys(source for source, _ in identities.scored.images)
        leveled = {source: source.with_white_level(plan.white_level) for source in sources}
        self.scored = [(leveled[source], number) for source, number in identities.scored.images]

    def __len__(self) -> int:
        return len(self.scored)

    def record(self, index: int) -> dict[str, Any]:
        source, number = self.scored[index]
        return source.record(number)

    def fingerprint(self) -> str:
        listed = [(name, items.tolist(), same.tolist()) for name, (items, same) in self.sets.items()]
        return hashlib.sha256(ascii(listed).encode()).hexdigest()[:12]

    def __getitem__(self, index: Any) -> Any:
        source, number = self.scored[index]
        item = source[number]
        return {**as_input(self.plan, item["image"]), "name": item["name"]}


class UnlabeledImages(ImageInputs):
    """The images under `dataset_dir`, or those of a RecordIO file, resized by the `plan`."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.plan = plan
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        reader = NormalizedImages(**reader_options(run.settings))
        self.reader = reader.with_white_level(plan.white_level)
        if (path := find_recordio(root)) is None:
            super().__init__(run, *image_files(run, root))
        else:
            self.records = RecordIOImages(path)
            super().__init__(run, [self.records.name(index) for index in range(len(self.records))], self._recorded)

    def _recorded(self, index: int) -> Source:
        return self.records.image(index)

    def decode(self, source: Source) -> torch.Tensor:
        return self.reader.finish(self.reader.decode(source))

    def __getitem__(self, index: Any) -> Any:
        source, names = self.named(index)
        return {**as_input(self.plan, self.decode(source)), **names}
