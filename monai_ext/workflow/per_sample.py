"""Stock transforms behind a batch transform."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from monai_ext.seeding import Reseeder, preserved_globals, seed_globals


class PerSample:
    """A batch transform that gives each sample's `image` and `label` to a dictionary transform, with keyed draws.

    Args:
        transform: sees the network's input and its target, on the device.
        has_frames: the input is (frames, channels, rows, columns). The transform sees all frames' channels as one axis.
    """

    def __init__(self, transform: Callable[[Any], Any], has_frames: bool = False) -> None:
        self.transform = transform
        self.has_frames = has_frames
        self._reseed = Reseeder(transform)

    def batch(self, data: Mapping[str, Any], seeds: Sequence[int]) -> Mapping[str, Any]:
        if not getattr(self.transform, "transforms", True):
            return data
        images = data["image"].flatten(1, 2) if self.has_frames else data["image"]
        samples = []
        with preserved_globals():
            for image, label, seed in zip(images, data["label"], seeds, strict=True):
                seed_globals(seed)
                self._reseed(seed)
                result = self.transform({"image": image, "label": label})
                samples += result if isinstance(result, list) else [result]
        images, labels = (
            torch.stack([s[key].as_subclass(torch.Tensor) for s in samples]) for key in ("image", "label")
        )
        images = images.unflatten(1, (data["image"].shape[1], -1)) if self.has_frames else images
        return {**data, "image": images, "label": labels}
