"""Training patches, cut from volumes that stay on disk."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform
from scipy.spatial.transform import Rotation

from monai_ext.errors import SettingError
from monai_ext.io.geometry import ANISOTROPY
from monai_ext.utils import settings


def cut(array: np.ndarray, start: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    """Read one block of (channels, X, Y, Z); what lies outside is 0."""
    block = np.zeros((len(array), *size), array.dtype)
    source = [slice(None)]
    target = [slice(None)]
    for first, length, side in zip(start, size, array.shape[1:], strict=True):
        low = min(max(first, 0), side)
        high = max(min(first + length, side), 0)
        source.append(slice(low, high))
        target.append(slice(low - first, high - first) if high > low else slice(0, 0))
    block[tuple(target)] = array[tuple(source)]
    return torch.from_numpy(block)


def slice_axis(size: np.ndarray, spacing: np.ndarray) -> int | None:
    """The axis that a warp leaves alone: the one across thick slices, or else across a thin patch of this `size`."""
    if spacing.max() > ANISOTROPY * spacing.min():
        return int(spacing.argmax())
    extent = size * spacing
    return int(extent.argmin()) if extent.max() > ANISOTROPY * extent.min() else None


class RandPatchd(Randomizable, Transform):
    """Cut a random patch, perhaps rotated and zoomed, from `image` and `label`, reading only the block under it.

    Stock crops convert the whole volume to a tensor first, which would read all of a memory map.

    Args:
        patch_size: voxels per axis.
        spacing: mm per axis. Rotation is rigid in mm, and stays within the slices where those are thick.
        foreground_prob: the chance that the patch is placed on a point from the sample's `foreground`
            (labels, points, 3); every label has the same chance, whatever its size.
        warp_prob: the chance of rotation and zoom.
        max_degrees: the largest rotation about each axis.
        max_zoom: the largest change of size, as a share.
        mirror_axes: the patch is flipped along each of these with a chance of one half.
        margin: the patch is cut larger by this share of its size on each side, for a later rotation on the device.
        flat_axis: its side is 1, and it is dropped, so that the patch is 2D.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        spacing: Sequence[float] = (1.0, 1.0, 1.0),
        foreground_prob: float = 0.33,
        warp_prob: float = 0.3,
        max_degrees: float = 15.0,
        max_zoom: float = 0.15,
        mirror_axes: Sequence[int] = (),
        margin: float = 0.0,
        flat_axis: int | None = None,
    ) -> None:
        self.size = np.array(settings.each_axis(settings.integer, "patch_size", patch_size, 3))
        self.spacing = np.array(settings.each_axis(settings.positive, "spacing", spacing, 3))
        self.foreground_prob = settings.number("foreground_prob", foreground_prob, 0, 1)
        self.warp_prob = settings.number("warp_prob", warp_prob, 0, 1)
        self.max_degrees = settings.number("max_degrees", max_degrees, 0, 180)
        self.max_zoom = settings.number("max_zoom", max_zoom, 0, 0.9)
        self.mirror_axes = [settings.choice("mirror_axes", axis, range(3)) for axis in mirror_axes]
        self.margin = (self.size * settings.number("margin", margin, 0, 0.5)).astype(int)
        self.flat_axis = settings.choice("flat_axis", flat_axis, (None, 0, 1, 2))
        if self.warp_prob and self.margin.any():
            raise SettingError("A margin is for warps on the device. Set warp_prob or margin to 0.")

    def _draw_start(self, shape: np.ndarray, foreground: np.ndarray | None) -> np.ndarray:
        slack = self.size // 16  # a little overhang, so that a volume the size of the patch still moves
        low = np.minimum(0, shape - self.size) - slack
        high = np.maximum(0, shape - self.size) + slack
        if foreground is not None and len(foreground) and self.R.rand() < self.foreground_prob:
            point = foreground[self.R.randint(len(foreground)), self.R.randint(foreground.shape[1])]
            start = point - self.size // 2 + self.R.randint(-(self.size // 4), self.size // 4 + 1)
            return np.clip(start, low, high)
        return self.R.randint(low, high + 1)

    def _draw_warp(self) -> np.ndarray | None:
        """From offsets in the patch to offsets in the volume, both in voxels. None for a patch that is only cut."""
        if self.R.rand() >= self.warp_prob:
            return None
        angles = self.R.uniform(-self.max_degrees, self.max_degrees, 3)
        zoom = np.full(3, self.R.uniform(1 - self.max_zoom, 1 + self.max_zoom))
        if (across := slice_axis(self.size, self.spacing)) is not None:
            angles = angles * (np.arange(3) == across)
            zoom[across] = 1
        rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        return rotation * zoom * self.spacing / self.spacing[:, None]

    def _warped(self, sample: Mapping[Hashable, Any], start: np.ndarray, warp: np.ndarray) -> list[torch.Tensor]:
        half = (self.size - 1) / 2
        reach = np.abs(warp) @ half
        first = np.floor(start + half - reach).astype(int)
        block = np.ceil(start + half + reach).astype(int) - first + 1
        # grid_sample wants positions from -1 to 1 over the block, last axis first.
        columns = torch.tensor((2 * warp / block[:, None])[::-1].copy(), dtype=torch.float32).T
        center = torch.tensor(((2 * (start + half - first) + 1) / block - 1)[::-1].copy(), dtype=torch.float32)
        x, y, z = (
            (torch.arange(side) - middle)[:, None] * columns[i]
            for i, (side, middle) in enumerate(zip(self.size, half, strict=True))
        )
        grid = ((x + center)[:, None] + y)[:, :, None] + z
        patches = []
        for key, mode in (("image", "bilinear"), ("label", "nearest")):
            source = cut(sample[key], first.tolist(), block.tolist())
            patches.append(
                F.grid_sample(source[None].float(), grid[None], mode, align_corners=False)[0].to(source.dtype)
            )
        return patches

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = dict(data)
        start = self._draw_start(np.array(sample["image"].shape[1:]), sample.pop("foreground", None))
        if (warp := self._draw_warp()) is not None:
            patches = self._warped(sample, start, warp)
        else:
            first = (start - self.margin).tolist()
            sides = (self.size + 2 * self.margin).tolist()
            patches = [cut(sample[key], first, sides) for key in ("image", "label")]
        if flips := [1 + axis for axis in self.mirror_axes if self.R.rand() < 0.5]:
            patches = [patch.flip(flips) for patch in patches]
        if self.flat_axis is not None:
            patches = [patch.squeeze(1 + self.flat_axis) for patch in patches]
        sample["image"], sample["label"] = patches
        return sample
