"""Applying drawn parameters to 2D images (batch, ..., channels, rows, columns), float32 in 0..1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ext.degradation.batches import Size, on_some, sizes_of
from monai_ext.degradation.compression import jpeg
from monai_ext.degradation.filtering import filter2d, unsharp_mask
from monai_ext.degradation.kernels import make_kernels
from monai_ext.degradation.noise import gaussian_noise, poisson_noise
from monai_ext.degradation.resampling import resize
from monai_ext.degradation.separable import blur_and_resize

Params = Sequence[Mapping[str, Any]]
Entries = Sequence[Any]  # for each sample a step's parameters, or None to leave the step out
_NOISES = {"gaussian": gaussian_noise, "poisson": poisson_noise}


class _Batch:
    """Images whose sizes drift apart as they go through the steps."""

    def __init__(self, images: torch.Tensor) -> None:
        self.images = images
        self.sizes = sizes_of(images, None)

    def _step(self, chosen: Entries, function: Any, columns: Sequence[Entries], **options: Any) -> None:
        """Call `function(images, *columns, sizes=...)` for the chosen samples."""

        def call(images: torch.Tensor, numbers: list[int]) -> torch.Tensor:
            *values, sizes = ([column[number] for number in numbers] for column in (*columns, self.sizes))
            return function(images, *values, sizes=sizes, **options)

        self.images = on_some(self.images, chosen, call)

    def blur(self, entries: Entries, kernels: torch.Tensor | None = None) -> None:
        """`kernels`, one per sample, stand in for the drawn ones."""
        if kernels is None:
            self._step(entries, lambda x, own, sizes: filter2d(x, make_kernels(own), sizes), [entries])
        else:
            self._step(entries, lambda x, own, sizes: filter2d(x, torch.stack(own), sizes), [kernels.unbind()])

    def resize(self, sizes: Sequence[Size], modes: Sequence[str] | str) -> None:
        if len(sizes) > 1 or sizes != self.sizes:
            self.images = resize(self.images, sizes, modes, self.sizes)
            self.sizes = list(sizes)

    def blur_and_resize(
        self, entries: Entries, kernels: torch.Tensor | None, sizes: Sequence[Size], modes: Sequence[str]
    ) -> None:
        if len(entries) == 1 and entries[0] and self.images.is_cpu:
            kernel = (make_kernels(entries) if kernels is None else kernels)[0].numpy()
            self.images = blur_and_resize(self.images, kernel, sizes[0], modes[0])
            self.sizes = list(sizes)
        else:
            self.blur(entries, kernels)
            self.resize(sizes, modes)

    def add_noise(self, entries: Entries) -> None:
        columns = [[entry and entry[key] for entry in entries] for key in ("strength", "seed")]
        for kind, gray in sorted({(entry["kind"], entry["gray"]) for entry in entries if entry}):
            chosen = [entry and (entry["kind"], entry["gray"]) == (kind, gray) for entry in entries]
            self._step(chosen, _NOISES[kind], columns, gray=gray)

    def compress(self, entries: Entries) -> None:
        qualities = [entry and entry["quality"] for entry in entries]
        for mode in sorted({entry["mode"] for entry in entries if entry}):
            self._step([entry and entry["mode"] == mode for entry in entries], jpeg, [qualities], mode=mode)


def _column(params: Params, key: str) -> list[Any]:
    return [entry.get(key) for entry in params]


def scaled(size: Size, factor: float) -> Size:
    """Sides times `factor`, rounded down but at least 1."""
    return max(1, int(size[0] * factor + 1e-9)), max(1, int(size[1] * factor + 1e-9))


def real_esrgan(
    images: torch.Tensor, params: Params, kernels: Sequence[torch.Tensor | None] = (None, None, None)
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply Real-ESRGAN's second-order degradation, and return the degraded images and their targets.

    Args:
        images: (batch, ..., channels, rows, columns), float32 in 0..1. A clip's frames differ only in their noise.
        params: for each sample, from `RealESRGANRecipe.draw`.
        kernels: tensors (batch, k, k) to use in place of the drawn first, second and final kernels.
    """
    first, second, final = ([entry[stage] for entry in params] for stage in ("first", "second", "final"))
    target = on_some(images, _column(params, "sharpen"), lambda chosen, _: unsharp_mask(chosen))
    batch = _Batch(target)
    whole = sizes_of(images, None)
    reduced = [scaled(size, 1 / entry["scale"]) for size, entry in zip(whole, params, strict=True)]
    ends = [whole[0] if entry["resize_back"] else size for size, entry in zip(reduced, params, strict=True)]
    if len(set(ends)) > 1:
        raise ValueError("Samples with different scales make no batch. Use one scale, or resize_back.")
    early = _column(final, "jpeg_first")
    for stage, kernel, bases in ((first, kernels[0], whole), (second, kernels[1], reduced)):
        sizes = [scaled(base, own["factor"]) for base, own in zip(bases, stage, strict=True)]
        batch.blur_and_resize(_column(stage, "blur"), kernel, sizes, _column(stage, "mode"))
        batch.add_noise(_column(stage, "noise"))
        batch.compress([s["jpeg"] if stage is first or now else None for s, now in zip(stage, early, strict=True)])
    batch.resize(reduced, _column(final, "mode"))
    batch.blur(_column(final, "sinc") if kernels[2] is None else final, kernels[2])
    batch.compress([None if done else stage["jpeg"] for stage, done in zip(second, early, strict=True)])
    batch.resize(ends, "bicubic")

    def soften(chosen: torch.Tensor, numbers: list[int]) -> torch.Tensor:
        sizes = [reduced[number] for number in numbers]
        return resize(resize(chosen, sizes, "antialiased"), whole[0], "antialiased", sizes).clamp(0, 1)

    degraded = batch.images.mul(255).round_().clamp_(0, 255).div_(255)
    return degraded, on_some(target, _column(params, "resize_target"), soften)


def image_effects(images: torch.Tensor, params: Params) -> torch.Tensor:
    """Apply a chain of effects to 2D images, in the order of `IMAGE_EFFECTS`. The size and the range are kept.

    Args:
        images: (batch, ..., channels, rows, columns), float32 in 0..1.
        params: for each sample, the names of its effects with what they drew.
    """
    masks = _column(params, "unsharp_mask")
    batch = _Batch(on_some(images, masks, lambda x, numbers: unsharp_mask(x, [masks[n]["weight"] for n in numbers])))
    batch.blur(_column(params, "blur"))
    if any(steps := _column(params, "low_resolution")):
        whole = batch.sizes
        steps = [step or {"factor": 1, "mode": "bilinear"} for step in steps]
        batch.resize([scaled(whole[0], 1 / step["factor"]) for step in steps], _column(steps, "mode"))
        batch.resize(whole, "bicubic")
    batch.blur(_column(params, "ringing"))
    batch.add_noise(_column(params, "gaussian_noise"))
    batch.add_noise(_column(params, "poisson_noise"))
    batch.compress(_column(params, "jpeg"))
    return batch.images.clamp(0, 1)
