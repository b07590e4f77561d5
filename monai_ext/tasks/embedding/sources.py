"""The items that the embedding bundle trains on, scores and embeds."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext import settings
from monai_ext.data.identities import SignedPictures, to_signed
from monai_ext.data.pictures import Source
from monai_ext.data.recordio import RecordIOImages, find_pack
from monai_ext.files import PathLike
from monai_ext.paths import existing_path
from monai_ext.tasks.embedding.data import Identities
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.inputs import PictureInputs, picture_files
from monai_ext.tasks.run import Run
from monai_ext.tasks.warps import draw_warp, warped

_SHIFT = 0.08  # of a side, at most


class TrainingPictures(Sequence[dict[str, Any]]):
    """The training pictures, resized and still uint8, with the class that the network learns as `label`."""

    def __init__(self, plan: Plan, identities: Identities) -> None:
        self.plan, self.pictures, self.numbers, self.classes = (
            plan,
            identities.pictures,
            identities.train,
            identities.classes,
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def record(self, index: int) -> dict[str, Any]:
        return self.pictures.record(int(self.numbers[index]))

    def fingerprint(self) -> str:
        return self.pictures.fingerprint() + hashlib.sha256(self.classes.tobytes()).hexdigest()[:12]

    def __getitem__(self, index: Any) -> Any:
        item = self.pictures[int(self.numbers[index])]
        return {"image": self.plan.fit(item["image"]), "label": int(self.classes[item["label"]])}


class Jitter:
    """The training batch transform: scales uint8 pictures to -1..1, and moves each a little, on the device.

    Args:
        strength: of turns, zooms, shears and shifts; 0 for none.
        flip: mirror left to right with a chance of one half.
    """

    def __init__(self, strength: float = 1.0, flip: bool = False) -> None:
        self.strength, self.flip = settings.number("jitter", strength, 0, 3), settings.flag("flip", flip)

    def batch(self, data: Mapping[str, Any], seeds: Sequence[int]) -> dict[str, Any]:
        pictures, rng, warps, centres = to_signed(data["image"]), np.random.RandomState(0), [], []
        for seed in seeds:
            rng.seed(divmod(seed, 2**32))
            warps.append(draw_warp(rng, self.strength) * (1, -1 if self.flip and rng.rand() < 0.5 else 1))
            centres.append((0.5 + rng.uniform(-_SHIFT, _SHIFT, 2) * self.strength) * pictures.shape[2:])
        return {
            **data,
            "image": warped(pictures, np.array(warps), np.array(centres), list(pictures.shape[2:]), "border"),
        }


def _as_input(plan: Plan, picture: torch.Tensor) -> torch.Tensor:
    return plan.fit(picture) if picture.is_floating_point() else to_signed(plan.fit(picture))


class PairedPictures(Sequence[dict[str, Any]]):
    """Each picture of the sets of pairs, once."""

    def __init__(self, plan: Plan, identities: Identities) -> None:
        self.plan, self.scored, self.sets = plan, identities.scored.pictures, identities.sets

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
        return {"image": _as_input(self.plan, item["image"]), "name": item["name"]}


class UnlabelledPictures(PictureInputs):
    """The pictures under `dataset_dir`, or those of a pack. `options` are those of `SignedPictures`."""

    def __init__(self, run: Run, plan: Plan, dataset_dir: PathLike | None, **options: Any) -> None:
        self.plan, root = plan, existing_path("dataset_dir", dataset_dir)
        self.reader = SignedPictures(normalize=False, **options)
        if (path := find_pack(root)) is None:
            super().__init__(run, *picture_files(run, root))
        else:
            self.pack = RecordIOImages(path)
            super().__init__(run, [self.pack.name(index) for index in range(len(self.pack))], self._packed)

    def _packed(self, index: int) -> Source:
        return self.pack.picture(index)

    def decode(self, source: Source) -> torch.Tensor:
        return self.reader.finish(self.reader.decode(source))

    def __getitem__(self, index: Any) -> Any:
        source, names = self.named(index)
        return {"image": _as_input(self.plan, self.decode(source)), **names}
