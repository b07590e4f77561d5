"""Degradation of MRI and CT images (channels, 2 or 3 spatial axes). Sizes are in mm, and nothing is clipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_ext.degradation import CT_EFFECTS, MRI_EFFECTS, ct, mri
from monai_ext.errors import DataError
from monai_ext.transforms.degradation import Source
from monai_ext.transforms.effects import RandEffectsd
from monai_ext.transforms.value_range import ValueRange, check_value_range, find_range
from monai_ext.utils import settings


class _RandScanEffectsd(RandEffectsd):
    spatial_dims = (2, 3)

    def __init__(self, keys: KeysCollection, effect_prob: Any, spacing: Any, options: dict[str, Any]) -> None:
        super().__init__(keys, effect_prob, **options)
        self.spacing = None if spacing is None else np.asarray(spacing).tolist()
        for side in np.ravel(1 if spacing is None else spacing).tolist():
            settings.positive("spacing", side)

    def _spacings(self, source: Source, axes: int) -> list[list[float]]:
        if self.spacing is not None or source.affines[0] is None:
            return [settings.per_axis("spacing", self.spacing or 1.0, axes)] * len(source.affines)
        spacings = np.linalg.norm(np.array(source.affines)[:, :-1, :axes], axis=1)
        if not (spacings > 0).all():
            raise DataError(
                f"The affine of {source.key!r} gives the voxel size {spacings}. Correct it, or pass spacing."
            )
        return spacings.tolist()


class RandMRIDegradationd(_RandScanEffectsd):
    """Blur, thick slices, Gibbs ringing, ghosting, motion, spikes, bias field and Rician noise, in this order.

    The effects are called `blur`, `thick_slices`, `gibbs`, `ghosting`, `motion`, `spikes`, `bias_field` and `noise`;
    the classes below give their settings.

    Args:
        keys: magnitude images.
        effect_prob: the chance of each effect, 0.5 by default; 1 turns on every one.
        value_range: its low end is "no signal", and noise and spikes are shares of its span. "image" takes each
            channel's own, from 0 (or its lowest value, if that is negative) to its highest.
        spacing: mm per voxel, in place of the affine's; a plain tensor has 1 mm.
        options: see `RandEffectsd`.
    """

    table = MRI_EFFECTS

    def __init__(
        self,
        keys: KeysCollection,
        effect_prob: Any = None,
        *,
        value_range: ValueRange = "image",
        spacing: float | Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(keys, effect_prob, spacing, options)
        self.value_range = check_value_range(value_range)

    def degrade(
        self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = images.flatten(2).flatten(0, 1)
        low, span = find_range(rows, source.dtype, self.value_range, repr(source.key), with_zero=True)
        return mri(images, params, self._spacings(source, images.ndim - 2), low, span), images


class RandMRIBlurd(RandMRIDegradationd):
    """A Gaussian point spread. `fwhm_mm`: its full width at half maximum."""

    effect = "blur"


class RandThickSlicesd(RandMRIDegradationd):
    """Slices of `thickness_mm` along `axis`, with a "gaussian" or "box" `profile`, interpolated back onto the grid."""

    effect = "thick_slices"


class RandGibbsRingingd(RandMRIDegradationd):
    """Truncated k-space. `keep`: the share of lines kept along each axis."""

    effect = "gibbs"


class RandGhostingd(RandMRIDegradationd):
    """`count` ghosts along `axis`: every `count`-th k-space line loses the share `intensity`."""

    effect = "ghosting"


class RandMotiond(RandMRIDegradationd):
    """`count` brief shifts of `shift_mm` while k-space lines along `axis` are read; its center is read at rest."""

    effect = "motion"


class RandSpikesd(RandMRIDegradationd):
    """`count` k-space spikes, which are plane waves. `amplitude`: of each, as a share of the value range."""

    effect = "spikes"


class RandMRIBiasFieldd(RandMRIDegradationd):
    """A smooth gain, the exponential of a cubic polynomial. `strength`: the deviation of its logarithm."""

    effect = "bias_field"


class RandMRINoised(RandMRIDegradationd):
    """Rician noise. `sigma`: the deviation of the real and of the imaginary part, as a share of the value range."""

    effect = "noise"


class RandCTDegradationd(_RandScanEffectsd):
    """Reconstruction kernel `blur`, dose-dependent `noise` and `thick_slices`, in this order, in Hounsfield units.

    It works on the reconstructed image, so it has no streaks, beam hardening, scatter or metal artifacts, and its
    noise does not grow with the patient's size. A 2D image is an axial slice, and gets no thick slices.

    Args:
        keys: images in Hounsfield units.
        effect_prob: the chance of each effect, 0.5 by default; 1 turns on every one.
        spacing: mm per voxel, in place of the affine's; a plain tensor has 1 mm.
        slice_axis: the spatial axis across the slices; by default the affine's feet-to-head axis, else the last.
        hu_per_unit: for an image that is already normalized, the Hounsfield units in one of its units.
        options: see `RandEffectsd`.
    """

    table = CT_EFFECTS

    def __init__(
        self,
        keys: KeysCollection,
        effect_prob: Any = None,
        *,
        spacing: float | Sequence[float] | None = None,
        slice_axis: int | None = None,
        hu_per_unit: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(keys, effect_prob, spacing, options)
        self.slice_axis = settings.choice("slice_axis", slice_axis, (None, 0, 1, 2))
        self.hu_per_unit = settings.positive("hu_per_unit", hu_per_unit)

    def _slice_axis(self, affine: np.ndarray | None, axes: int) -> int | None:
        if self.slice_axis is not None or axes == 2:
            return self.slice_axis
        return 2 if affine is None else int(np.argmax(np.abs(affine[2, :3]) / np.linalg.norm(affine[:3, :3], axis=0)))

    def degrade(
        self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source
    ) -> tuple[torch.Tensor, torch.Tensor]:
        axes = images.ndim - 2
        spacings, across = self._spacings(source, axes), [self._slice_axis(affine, axes) for affine in source.affines]
        return ct(images, params, spacings, across, self.hu_per_unit), images


class RandCTBlurd(RandCTDegradationd):
    """A softer reconstruction kernel: an in-plane Gaussian. `fwhm_mm`: its full width at half maximum."""

    effect = "blur"


class RandCTNoised(RandCTDegradationd):
    """Noise of `full_dose_hu` / sqrt(`dose`), with the ramp spectrum of back-projection, peaking at 1 / `grain_mm`."""

    effect = "noise"


class RandCTThickSlicesd(RandCTDegradationd):
    """Axial slices of `thickness_mm`, with a "box" or "gaussian" `profile`, interpolated back onto the grid."""

    effect = "thick_slices"
