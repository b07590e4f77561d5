"""From the files of a scan to a network's input, as a segmentation plan prescribes: in our way, or in nnU-Net's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage

from monai_ext.cases.scans.extents import content_box, content_mask, nonzero_mask
from monai_ext.errors import DataError
from monai_ext.io.geometry import ANISOTROPY, MAX_VOXELS, Grid, Volume, ras_extent, resampled_shape, to_ras
from monai_ext.tasks.segmentation.axis_order import seen_as
from monai_ext.volumes.preprocessing import index_of, normalized, resampled, resampled_by_splines, with_shared_figures
from monai_ext.volumes.stock_steps import through_steps

Channels = Sequence[np.ndarray]
AFFINE_NOISE = 3e-7  # relative, in the length of a column that is stored in float32


class Preprocessing:
    """Ours, for a segmentation `plan`. Sides, boxes and voxel sizes are in the network's order of axes."""

    _resample = staticmethod(resampled)

    def __init__(self, plan: Any) -> None:
        self.plan = plan

    def oriented(self, grid: Grid) -> Grid:
        """The grid with which `to_ras` and `ras_extent` give the network's axes."""
        return seen_as(grid, self.plan.axis_order)

    def shape_for(self, grid: Grid, name: object, sides: Sequence[int] | None = None) -> list[int]:
        """The sides of a scan after resampling, or those of a part of it with these `sides`."""
        whole, spacing = ras_extent(self.oriented(grid))
        shape = self._shape(sides or whole, spacing)
        if math.prod(shape) > MAX_VOXELS:
            raise DataError(
                f"{name} would have the shape {shape} at the plan's spacing of {self.plan.spacing} mm; the limit is "
                f"{MAX_VOXELS:,} voxels. Check the voxel size and units in its header, and the spacing setting."
            )
        return shape

    def thick_axis(self, grid: Grid, is_way_back: bool = True) -> int:
        """The axis along which a scan's slices are not interpolated; -1 if there is none."""
        if not self.plan.keeps_thick_slices:
            return -1
        return self._thick_axis(ras_extent(self.oriented(grid))[1], is_way_back)

    def box_of(self, volumes: Sequence[Volume]) -> list[list[int]]:
        """By axis, the first index and the end of the part of a scan that the network sees."""
        return self._box(self._channels(volumes))

    def image(self, volumes: Sequence[Volume], name: object, box: Any = None) -> torch.Tensor:
        """Reorient, crop, normalize and resample the files of one scan into (channels, R, A, S), float32."""
        channels = self._channels(volumes)
        part = index_of(self._box(channels) if box is None else box)[1:]
        grid = volumes[0].grid
        mask = self._mask(channels, part)
        shape = self.shape_for(grid, name, channels[0][part].shape)
        thick = self.thick_axis(grid, is_way_back=False)
        normalization = self.plan.normalization
        if "steps" in normalization[0]:
            inside = [channel[part] for channel in channels]
            return through_steps(inside, normalization, lambda channel: self._resample(channel, shape, thick))
        rules = zip(channels, with_shared_figures(channels, normalization), strict=True)
        # In an ensemble the box may be another member's, which must not change this one's mean and deviation.
        seen, kept = (part, ...) if self.plan.crop else (..., part)
        parts = [self._resample(normalized(channel[seen], rule, mask)[kept], shape, thick) for channel, rule in rules]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def as_item(self, image: torch.Tensor, grid: Grid, box: Any) -> dict[str, Any]:
        """A preprocessed `image` and its `box`, with what `LabelMapInferer` needs to go back to the scan's grid."""
        note = torch.tensor([*np.diff(box)[:, 0], *image.shape[1:], self.thick_axis(grid)])
        return {"image": MetaTensor(image, meta={"resampled": note}), "box": torch.tensor(np.array(box))}

    def _channels(self, volumes: Sequence[Volume]) -> list[np.ndarray]:
        channels = [channel for volume in volumes for channel in to_ras(volume.array, self.oriented(volume.grid))]
        return channels * len(self.plan.channels) if len(channels) == 1 else channels

    def _new_spacing(self, scan_spacing: Sequence[float]) -> list[float]:
        """A 2D network leaves its slices where they are."""
        plan = self.plan
        return [own if axis == plan.flat_axis else plan.spacing[axis] for axis, own in enumerate(scan_spacing)]

    def _box(self, channels: Channels) -> list[list[int]]:
        if self.plan.crop:
            return content_box(content_mask(channels))
        return [[0, side] for side in channels[0].shape]

    def _mask(self, channels: Channels, part: tuple[slice, ...]) -> np.ndarray | None:
        """Within a `part` of the channels, what is not padding, if the normalization may need that."""
        return content_mask(channels)[part] if self.plan.crop else None

    def _shape(self, sides: Sequence[int], scan_spacing: Sequence[float]) -> list[int]:
        return resampled_shape(sides, scan_spacing, self._new_spacing(scan_spacing))

    def _thick_axis(self, scan_spacing: Sequence[float], is_way_back: bool) -> int:
        for spacing in (self.plan.spacing, scan_spacing):
            if max(spacing) > ANISOTROPY * sorted(spacing)[1]:
                return int(np.argmax(spacing))
        return -1


def _as_in_a_header(size: float) -> float:
    """A voxel's size as nnU-Net gets it from NIfTI: in float32, and without the noise of a turned affine.

    Its last bit decides for ordinary scans, such as those with slices of just three pixels' thickness.
    """
    if float(np.float32(size)) != size and math.isclose(round(size, 5), size, rel_tol=AFFINE_NOISE):
        size = round(size, 5)
    return float(np.float32(size))


class NnunetPreprocessing(Preprocessing):
    """nnU-Net's, which crops to what is not 0, and interpolates by cubic splines."""

    _resample = staticmethod(resampled_by_splines)

    def _box(self, channels: Channels) -> list[list[int]]:
        return content_box(nonzero_mask(channels), margin=0)

    def _mask(self, channels: Channels, part: tuple[slice, ...]) -> np.ndarray | None:
        if any(rule.get("is_masked") for rule in self.plan.normalization):
            return ndimage.binary_fill_holes(nonzero_mask([channel[part] for channel in channels]))
        return None

    def _shape(self, sides: Sequence[int], scan_spacing: Sequence[float]) -> list[int]:
        own = list(map(_as_in_a_header, scan_spacing))
        sizes = zip(sides, own, self._new_spacing(own), strict=True)
        return [max(1, round(old / new * side)) for side, old, new in sizes]

    def _thick_axis(self, scan_spacing: Sequence[float], is_way_back: bool) -> int:
        """The one with the largest voxels, in the old spacing if that is uneven, and else in the new one."""
        own = list(map(_as_in_a_header, scan_spacing))
        target = self._new_spacing(own)
        for spacing in np.array([target, own] if is_way_back else [own, target]):
            if spacing.max() / spacing.min() > ANISOTROPY:
                return int(spacing.argmax()) if np.count_nonzero(spacing == spacing.max()) == 1 else -1
        return -1


ARITHMETICS = {"own": Preprocessing, "nnunet": NnunetPreprocessing}
