"""nnU-Net's augmentation, for a whole batch on the device. All is drawn on the host, so nothing waits."""

from __future__ import annotations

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
from monai_ext.io.geometry import ANISOTROPY
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.utils import settings
from monai_ext.utils.interpolation import interpolate_linear

PROBABILITIES = {
    "rotation": 0.2,
    "zoom": 0.2,
    "noise": 0.1,
    "blur": 0.2,
    "brightness": 0.15,
    "contrast": 0.15,
    "low_resolution": 0.25,
    "inverted_gamma": 0.1,
    "gamma": 0.3,
}
_RANGES = {
    "noise": (0, 0.1),
    "blur": (0.5, 1),
    "brightness": (0.75, 1.25),
    "contrast": (0.75, 1.25),
    "low_resolution": (0.5, 1),
    "inverted_gamma": (0.7, 1.5),
    "gamma": (0.7, 1.5),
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
    taps = np.exp(-0.5 * (np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1)[:, None] / sigmas) ** 2)
    weights = [per_sample(tap, rows) for tap in taps / taps.sum(0)]
    for axis in (1 + axis for axis in axes):
        ends = (rows.narrow(axis, 0, 1), rows.narrow(axis, -1, 1))
        padded = torch.cat([*[ends[0]] * _BLUR_RADIUS, rows, *[ends[1]] * _BLUR_RADIUS], axis)
        rows.zero_()
        for shift, weight in enumerate(weights):
            rows.addcmul_(padded.narrow(axis, shift, rows.shape[axis]), weight)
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
    contrast, low resolution and gamma. Give it patches with a margin, or rotated ones get empty corners.

    Args:
        patch_size: of the result.
        spacing: mm per axis. Rotation is rigid in mm. Where slices are thick, nothing mixes them.
        mirror_axes: each is flipped with a chance of one half. Rotation goes up to 30 degrees, and all the way round
            within slices whose two axes are both mirrored.
        swapped: pairs of label values that change places when the first axis is flipped, as left and right do.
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
        self.spacing = np.array(
            [settings.positive("spacing", v) for v in settings.per_axis("spacing", spacing, len(axes))]
        )
        self.mirror_axes = [settings.choice("mirror_axes", axis, axes) for axis in mirror_axes]
        self.partners = {one: other for pair in swapped for one, other in (pair, pair[::-1])}
        self.probabilities = PROBABILITIES | {
            settings.choice("probabilities", name, PROBABILITIES): settings.number(name, chance, 0, 1)
            for name, chance in (probabilities or {}).items()
        }
        extent = self.size * self.spacing
        self._axes = list(axes)  # those that are warped and blurred
        if len(axes) == 3 and self.spacing.max() > ANISOTROPY * self.spacing.min():
            self._axes.remove(int(self.spacing.argmax()))
        elif len(axes) == 3 and extent.max() > ANISOTROPY * extent.min():
            self._axes.remove(int(extent.argmin()))

    def _draw_warp(self, rng: np.random.Generator) -> np.ndarray | None:
        """From offsets in the patch to offsets in the input, both in voxels."""
        rotates, zooms = (rng.random() < self.probabilities[name] for name in ("rotation", "zoom"))
        if not (rotates or zooms):
            return None
        has_no_upright = len(self._axes) == 2 and set(self._axes) <= set(self.mirror_axes) and not self.partners
        count = len(self._axes)
        angles = rng.uniform(-1, 1, 3) * (180 if has_no_upright else _DEGREES)
        if not rotates:
            angles[:] = 0
        elif count == 2:
            angles[:2] = 0
        turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        warp = np.eye(len(self.size))
        warp[np.ix_(self._axes, self._axes)] = turn[:count, :count] * (rng.uniform(*_ZOOM) if zooms else 1)
        return warp * self.spacing / self.spacing[:, None]

    def draw(self, seed: int, channels: int) -> dict[str, Any]:
        """One sample's parameters: its `warp` and `flips`, and by effect a value for each channel that gets it."""
        rng = np.random.default_rng(seed)
        params: dict[str, Any] = {"warp": self._draw_warp(rng)}
        params["flips"] = [axis for axis in self.mirror_axes if rng.random() < 0.5]
        for name, (low, high) in _RANGES.items():
            offered = range(channels if rng.random() < self.probabilities[name] else 0)
            chosen = [channel for channel in offered if name not in _HALF_THE_CHANNELS or rng.random() < 0.5]
            params[name] = {channel: _around_one(rng, low, high) for channel in chosen}
        params["noise"] = {channel: (value, int(rng.integers(2**31))) for channel, value in params["noise"].items()}
        return params

    def _grid(self, warp: np.ndarray, sides: np.ndarray, device: torch.device) -> torch.Tensor:
        """For `grid_sample`: positions from -1 to 1, last axis first. `affine_grid` would slow a batch by a sixth."""
        columns = upload((2 * warp / sides[:, None])[::-1].T, device)
        grid = upload(((2 * ((sides - self.size) // 2) + self.size) / sides - 1)[::-1], device)[None]
        for column, side in zip(columns, self.size.tolist(), strict=True):
            offsets = torch.arange(side, device=device) - (side - 1) / 2
            grid = grid[..., None, :] + offsets[:, None] * column
        return grid

    def _place(self, image: torch.Tensor, label: torch.Tensor, params: Mapping[str, Any]) -> list[torch.Tensor]:
        """One sample's image and label, warped, cut to the patch and mirrored."""
        sides = np.array(image.shape[1:])
        if params["warp"] is None:
            middle = (slice(None), *map(slice, (sides - self.size) // 2, (sides + self.size) // 2))
            image = image[middle]
            label = label[middle]
        else:
            grid = self._grid(params["warp"], sides, image.device)
            image = F.grid_sample(image[None], grid, "bilinear", align_corners=False)[0]
            label = F.grid_sample(label[None].float(), grid, "nearest", align_corners=False)[0].to(label.dtype)
        if self.partners and 0 in params["flips"]:
            label = self._swap_sides(label)
        flips = [1 + axis for axis in params["flips"]]
        return [image.flip(flips), label.flip(flips)] if flips else [image, label]

    def _swap_sides(self, label: torch.Tensor) -> torch.Tensor:
        last = max(self.partners)
        table = upload([self.partners.get(value, value) for value in range(last + 1)], label.device, np.int32)
        return torch.where(label <= last, table[label.int().clamp(0, last)].to(label.dtype), label)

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
        sides = list(images.shape[2:])
        if len(sides) != len(self.size) or (sides < self.size).any():
            raise SettingError(f"Patches of {sides} cannot be cut to {self.size.tolist()}. Check patch_size.")
        params = [self.draw(seed, images.shape[1]) for seed in seeds]
        with full_precision(images.device):
            placed = [self._place(*sample) for sample in zip(images.float(), labels, params, strict=True)]
            images, labels = map(torch.stack, zip(*placed, strict=True))
            self._recolor(images, params)
        return {**data, "image": images, "label": labels}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        pair: dict[Hashable, Any] = {key: plain_tensor(data[key])[None] for key in ("image", "label")}
        return {**data, **{key: value[0] for key, value in self.batch(pair, [int(self.R.randint(2**31))]).items()}}
