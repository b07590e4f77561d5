"""nnU-Net's augmentation, for a whole batch on the device. All is drawn on the host, so nothing waits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform
from scipy.spatial.transform import Rotation

from monai_ext.degradation.batches import full_precision, per_sample, upload
from monai_ext.degradation.fields import Stream
from monai_ext.errors import SettingError
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.utils import settings
from monai_ext.utils.interpolation import interpolate_linear
from monai_ext.volumes.patches import slice_axis

PROBABILITIES = {
    **{"rotation": 0.2, "zoom": 0.2, "noise": 0.1, "blur": 0.2, "brightness": 0.15, "contrast": 0.15},
    **{"low_resolution": 0.25, "inverted_gamma": 0.1, "gamma": 0.3},
}
_RANGES = {
    **{"noise": (0, 0.1), "blur": (0.5, 1), "brightness": (0.75, 1.25), "contrast": (0.75, 1.25)},
    **{"low_resolution": (0.5, 1), "inverted_gamma": (0.7, 1.5), "gamma": (0.7, 1.5)},
}
_HALF_THE_CHANNELS = ("blur", "low_resolution")
_ZOOM = (0.7, 1.4)
_DEGREES = 30
_BLUR_RADIUS = 3


def _around_one(rng: np.random.Generator, low: float, high: float) -> float:
    """Below 1 as often as above, if the range holds both."""
    if low < 1 < high:
        low, high = (low, 1) if rng.random() < 0.5 else (1, high)
    return float(rng.uniform(low, high))


def _blur(rows: torch.Tensor, sigmas: Sequence[float], axes: Sequence[int]) -> torch.Tensor:
    taps = np.exp(-0.5 * (np.arange(_BLUR_RADIUS + 1)[:, None] / sigmas) ** 2)
    weights = [per_sample(tap, rows) for tap in taps / (2 * taps.sum(0) - taps[0])]
    for axis in (1 + axis for axis in axes):
        side = rows.shape[axis]
        ends = (rows.narrow(axis, 0, 1), rows.narrow(axis, -1, 1))
        padded = torch.cat([*[ends[0]] * _BLUR_RADIUS, rows, *[ends[1]] * _BLUR_RADIUS], axis)
        rows = rows * weights[0]
        for shift, sign in itertools.product(range(1, _BLUR_RADIUS + 1), (-1, 1)):
            rows.addcmul_(padded.narrow(axis, _BLUR_RADIUS + sign * shift, side), weights[shift])
    return rows


def _low_resolution(rows: torch.Tensor, scales: Sequence[float], axes: Sequence[int]) -> torch.Tensor:
    sides = list(rows.shape[1:])
    for row, scale in zip(rows, scales, strict=True):
        small = [max(1, round(side * scale)) if axis in axes else side for axis, side in enumerate(sides)]
        row.copy_(interpolate_linear(F.interpolate(row[None, None], small, mode="nearest-exact"), sides)[0, 0])
    return rows


def _contrast(rows: torch.Tensor, factors: Sequence[float]) -> torch.Tensor:
    flat = rows.flatten(1)
    low = flat.amin(1, keepdim=True)
    high = flat.amax(1, keepdim=True)
    mean = flat.mean(1, keepdim=True)
    return flat.sub_(mean).mul_(per_sample(factors, flat)).add_(mean).clamp_(low, high).view_as(rows)


def _center(flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Take each row's mean off, and return that and its deviation."""
    mean = flat.mean(1, keepdim=True)
    return mean, torch.linalg.vector_norm(flat.sub_(mean), dim=1, keepdim=True) / flat.shape[1] ** 0.5


def _gamma(rows: torch.Tensor, powers: Sequence[float]) -> torch.Tensor:
    """The mean and the deviation stay as they were."""
    flat = rows.flatten(1)
    mean, deviation = _center(flat)
    flat.sub_(flat.amin(1, keepdim=True)).div_(flat.amax(1, keepdim=True).clamp(min=1e-7))
    flat.clamp_(min=1e-12).log_().mul_(per_sample(powers, flat)).exp_()
    return flat.mul_(deviation / _center(flat)[1].clamp(min=1e-7)).add_(mean).view_as(rows)


def _noise(rows: torch.Tensor, draws: Sequence[tuple[float, int]]) -> torch.Tensor:
    deviations, seeds = zip(*draws, strict=True)
    fields = torch.stack([Stream(seed, rows.device).normal(rows.shape[1:]) for seed in seeds])
    return rows.addcmul_(fields, per_sample(deviations, rows))


class RandAugmentd(Randomizable, Transform):
    """nnU-Net's augmentations of `image` and `label`, 2D or 3D, as a trainer's `batch_transform` or on one sample.

    In order: rotation and zoom, the cut to `patch_size` around the middle, mirroring, noise, blur, brightness,
    contrast, low resolution and gamma. Give it patches with a margin, or rotated ones get empty corners. Data with
    the key `is_warped` was rotated and zoomed as it was cut, and is not warped again.

    Args:
        patch_size: of the result.
        spacing: mm per axis. Rotation is rigid in mm. Where slices are thick, nothing mixes them.
        mirror_axes: each is flipped with a chance of one half. Rotation goes up to 30 degrees, and all the way round
            within slices whose two axes are both mirrored.
        swapped: pairs of label values that change places when the first axis is flipped, as left and right do.
            So do their entries in `unknown`, if the data has that flag for each value.
        probabilities: by name, in place of those in `PROBABILITIES`.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        spacing: Sequence[float] | float = 1.0,
        mirror_axes: Sequence[int] = (),
        swapped: Sequence[Sequence[int]] = (),
        probabilities: Mapping[str, float] | None = None,
    ) -> None:
        self.size = np.array([settings.integer("patch_size", side) for side in patch_size])
        axes = range(settings.choice("The length of patch_size", len(self.size), (2, 3)))
        self.spacing = np.array(settings.each_axis(settings.positive, "spacing", spacing, len(axes)))
        self.mirror_axes = [settings.choice("mirror_axes", axis, axes) for axis in mirror_axes]
        self.partners = {one: other for pair in swapped for one, other in (pair, pair[::-1])}
        self.probabilities = PROBABILITIES | {
            settings.choice("probabilities", name, PROBABILITIES): settings.number(name, chance, 0, 1)
            for name, chance in (probabilities or {}).items()
        }
        across = slice_axis(self.size, self.spacing) if len(axes) == 3 else None
        self._axes = [axis for axis in axes if axis != across]  # those that are warped and blurred

    def draw_warp(self, rng: np.random.Generator) -> np.ndarray | None:
        """From offsets in the patch to offsets in the input, both in voxels. None for neither rotation nor zoom."""
        rotates, zooms = (rng.random() < self.probabilities[name] for name in ("rotation", "zoom"))
        if not (rotates or zooms):
            return None
        has_no_upright = len(self._axes) == 2 and set(self._axes) <= set(self.mirror_axes) and not self.partners
        angles = rng.uniform(-1, 1, 3) * (180 if has_no_upright else _DEGREES) * rotates
        turn = Rotation.from_euler("xyz", angles * [*[len(self._axes) == 3] * 2, 1], degrees=True).as_matrix()
        warp = np.eye(len(self.size))
        count = len(self._axes)
        warp[np.ix_(self._axes, self._axes)] = turn[:count, :count] * (rng.uniform(*_ZOOM) if zooms else 1)
        return warp * self.spacing / self.spacing[:, None]

    def draw(self, seed: int, channels: int) -> dict[str, Any]:
        """One sample's parameters: its `warp` and `flips`, and by effect a value for each channel that gets it."""
        rng = np.random.default_rng(seed)
        params: dict[str, Any] = {"warp": self.draw_warp(rng)}
        params["flips"] = [axis for axis in self.mirror_axes if rng.random() < 0.5]
        for name, (low, high) in _RANGES.items():
            offered = range(channels if rng.random() < self.probabilities[name] else 0)
            chosen = [channel for channel in offered if name not in _HALF_THE_CHANNELS or rng.random() < 0.5]
            params[name] = {channel: _around_one(rng, low, high) for channel in chosen}
        params["noise"] = {channel: (value, int(rng.integers(2**31))) for channel, value in params["noise"].items()}
        return params

    def _grid(self, warps: np.ndarray, sides: np.ndarray, device: torch.device) -> torch.Tensor:
        """For `grid_sample`, which wants positions from -1 to 1, last axis first."""
        columns = upload((2 * warps / sides[:, None])[:, ::-1].transpose(0, 2, 1), device)
        grid = upload(((2 * ((sides - self.size) // 2) + self.size) / sides - 1)[::-1], device)
        for axis, side in enumerate(self.size.tolist()):
            offsets = torch.arange(side, device=device) - (side - 1) / 2
            shape = [len(warps), *(side if other == axis else 1 for other in range(len(sides))), len(sides)]
            grid = grid + (offsets[:, None] * columns[:, None, axis]).view(shape)
        return grid

    def _place(self, images: torch.Tensor, labels: torch.Tensor, params: Sequence[Any]) -> list[torch.Tensor]:
        sides = np.array(images.shape[2:])
        if len(sides) != len(self.size) or (sides < self.size).any():
            raise SettingError(f"Patches of {sides.tolist()} cannot be cut to {self.size.tolist()}. Check patch_size.")
        middle = (slice(None), *map(slice, (sides - self.size) // 2, (sides + self.size) // 2))
        warped = [number for number, own in enumerate(params) if own["warp"] is not None]
        grid = self._grid(np.array([params[n]["warp"] for n in warped]), sides, images.device) if warped else None
        placed = []
        for batch, mode in ((images, "bilinear"), (labels, "nearest")):
            samples = [sample[middle] for sample in batch]
            for place, number in enumerate(warped):  # sample by sample, since stacking the margins would cost more
                assert grid is not None
                moved = F.grid_sample(batch[number, None].float(), grid[place, None], mode, align_corners=False)
                samples[number] = moved[0].to(batch.dtype)
            flips = ([1 + axis for axis in own["flips"]] for own in params)
            placed.append(torch.stack([s.flip(axes) if axes else s for s, axes in zip(samples, flips, strict=True)]))
        return placed

    def _swap_sides(self, labels: torch.Tensor, unknown: torch.Tensor | None, params: Sequence[Any]) -> None:
        last = max(self.partners)
        table = upload([self.partners.get(value, value) for value in range(last + 1)], labels.device, np.int32)
        for number in (number for number, own in enumerate(params) if 0 in own["flips"]):
            label = labels[number]
            partner = table[label.int().clamp(0, last)].to(label.dtype)
            label.copy_(torch.where(label <= last, partner, label))
            if unknown is not None:
                unknown[number, : last + 1] = unknown[number].index_select(0, table)

    def _recolor(self, images: torch.Tensor, params: Sequence[Any]) -> None:
        effects: dict[str, Callable[[torch.Tensor, Any], torch.Tensor]] = {
            "noise": _noise,
            "blur": lambda rows, values: _blur(rows, values, self._axes),
            "brightness": lambda rows, values: rows.mul_(per_sample(values, rows)),
            "contrast": _contrast,
            "low_resolution": lambda rows, values: _low_resolution(rows, values, self._axes),
            "inverted_gamma": lambda rows, values: _gamma(rows.neg_(), values).neg_(),
            "gamma": _gamma,
        }
        for name, effect in effects.items():
            chosen = [(images[n, c], value) for n, own in enumerate(params) for c, value in own[name].items()]
            if chosen:
                rows, values = zip(*chosen, strict=True)
                changed = effect(rows[0][None] if len(rows) == 1 else torch.stack(rows), values)
                torch._foreach_copy_(rows, changed.unbind())

    def batch(self, data: Mapping[Hashable, Any], seeds: Sequence[int]) -> dict[Hashable, Any]:
        """Augment a batch. A sample's result depends on its own seed alone."""
        images = plain_tensor(data["image"])
        labels = plain_tensor(data["label"])
        flags: dict[Hashable, torch.Tensor] = {}
        if "unknown" in data:
            flags["unknown"] = plain_tensor(data["unknown"]).clone()
        params = [self.draw(seed, images.shape[1]) for seed in seeds]
        if "is_warped" in data:
            params = [own | {"warp": None} for own in params]
        with full_precision(images.device):
            images, labels = self._place(images.float(), labels, params)
            if self.partners:
                self._swap_sides(labels, flags.get("unknown"), params)
            self._recolor(images, params)
        return {**data, **flags, "image": images, "label": labels}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        keys = [key for key in ("image", "label", "unknown") if key in data]
        tensors: dict[Hashable, Any] = {key: plain_tensor(data[key])[None] for key in keys}
        batch = self.batch({**data, **tensors}, [int(self.R.randint(2**31))])
        return {**data, **{key: batch[key][0] for key in keys}}
