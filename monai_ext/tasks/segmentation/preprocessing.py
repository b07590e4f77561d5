"""Where our preprocessing and nnU-Net's differ: the crop, the mask, the thick axis and the interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from monai_ext.cases.scans.extents import content_box, content_mask, nonzero_mask
from monai_ext.io.geometry import ANISOTROPY, resampled_shape
from monai_ext.volumes.preprocessing import resampled, resampled_by_splines

Channels = Sequence[np.ndarray]
AFFINE_NOISE = 3e-7  # relative, in the length of a column that is stored in float32


class OwnArithmetic:
    """Ours, for a segmentation `plan`. Channels and voxel sizes are in the network's order of axes."""

    resample = staticmethod(resampled)

    def __init__(self, plan: Any) -> None:
        self.plan = plan

    def box(self, channels: Channels) -> list[list[int]]:
        """By axis, the first index and the end of the part of a scan that the network sees."""
        if self.plan.crop:
            return content_box(content_mask(channels))
        return [[0, side] for side in channels[0].shape]

    def mask(self, channels: Channels, part: tuple[slice, ...]) -> np.ndarray | None:
        """Within a `part` of the channels, what is not padding, if the normalization may need that."""
        return content_mask(channels)[part] if self.plan.crop else None

    def shape(self, sides: Sequence[int], scan_spacing: Sequence[float]) -> list[int]:
        """Those `sides` after resampling."""
        return resampled_shape(sides, scan_spacing, self.plan.spacing_for(scan_spacing))

    def thick_axis(self, scan_spacing: Sequence[float], is_way_back: bool) -> int:
        """The axis along which slices are not interpolated; -1 if there is none."""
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


class NnunetArithmetic(OwnArithmetic):
    """nnU-Net's, which crops to what is not 0, and interpolates by cubic splines."""

    resample = staticmethod(resampled_by_splines)

    def box(self, channels: Channels) -> list[list[int]]:
        return content_box(nonzero_mask(channels), margin=0)

    def mask(self, channels: Channels, part: tuple[slice, ...]) -> np.ndarray | None:
        if any(rule.get("is_masked") for rule in self.plan.normalization):
            return ndimage.binary_fill_holes(nonzero_mask([channel[part] for channel in channels]))
        return None

    def shape(self, sides: Sequence[int], scan_spacing: Sequence[float]) -> list[int]:
        own = list(map(_as_in_a_header, scan_spacing))
        sizes = zip(sides, own, self.plan.spacing_for(own), strict=True)
        return [max(1, round(old / new * side)) for side, old, new in sizes]

    def thick_axis(self, scan_spacing: Sequence[float], is_way_back: bool) -> int:
        """The one with the largest voxels, in the old spacing if that is uneven, and else in the new one."""
        own = list(map(_as_in_a_header, scan_spacing))
        target = self.plan.spacing_for(own)
        for spacing in np.array([target, own] if is_way_back else [own, target]):
            if spacing.max() / spacing.min() > ANISOTROPY:
                return int(spacing.argmax()) if np.count_nonzero(spacing == spacing.max()) == 1 else -1
        return -1


ARITHMETICS = {"own": OwnArithmetic, "nnunet": NnunetArithmetic}
