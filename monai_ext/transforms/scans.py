"""Degradation of MRI and CT images (channels, 2 or 3 spatial axes). Sizes are in mm, and nothing is clipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.degradation import CT_EFFECTS, MRI_EFFECTS, ct, mri
from monai_ext.degradation.ranges import Drawn
from monai_ext.errors import DataError
from monai_ext.transforms.arguments import effect_transform
from monai_ext.transforms.degradation import Pair, Source
from monai_ext.transforms.effects import RandEffectsd
from monai_ext.transforms.value_range import ValueRange, check_value_range, find_range
from monai_ext.utils import settings


@effect_transform()
class _RandScanEffectsd(RandEffectsd):
    """A chain of effects that are sized in mm.

    Args:
        spacing: mm per voxel, one number or one per axis, in place of the affine's; a plain tensor has 1 mm.
    """

    spatial_dims = (2, 3)
    spacing: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spacing is not None:
            self.spacing = np.asarray(self.spacing).tolist()
            for side in np.ravel(self.spacing).tolist():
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


@effect_transform()
class RandMRIDegradationd(_RandScanEffectsd):
    """A chain of MRI artifacts, which act on the magnitude image of one coil.

    In order: `blur`, `thick_slices`, `gibbs`, `ghosting`, `motion`, `spikes`, `bias_field` and `noise`.

    Args:
        keys: magnitude slices or volumes (channels, 2 or 3 spatial axes), in any units.
        value_range: (low, high), where low is no signal; noise and spikes are fractions of its span. "image" takes
            each channel's own, from 0 (or its lowest value, if that is negative) to its highest.

    Example:
        >>> degrade = RandMRIDegradationd("image", 1, effects=["gibbs"], severity=2)
        >>> degrade.recorded(degrade({"image": torch.rand(1, 16, 16, 8)}))
        {'gibbs': {'keep': 0.6}}
    """

    table = MRI_EFFECTS
    value_range: ValueRange = "image"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.value_range = check_value_range(self.value_range)

    def degrade(self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source) -> Pair:
        rows = images.flatten(2).flatten(0, 1)
        low, span = find_range(rows, source.dtype, self.value_range, repr(source.key), with_zero=True)
        return mri(images, params, self._spacings(source, images.ndim - 2), low, span), images


@effect_transform("blur")
class RandMRIBlurd(RandMRIDegradationd):
    """A Gaussian point spread function.

    Args:
        fwhm_mm: its full width at half maximum, in mm.
    """

    fwhm_mm: Drawn = (1.0, 2.5)


@effect_transform("thick_slices")
class RandThickSlicesd(RandMRIDegradationd):
    """Thick MRI slices, interpolated linearly back onto the grid.

    Args:
        thickness_mm: in mm; slices no thicker than the voxels change nothing.
        axis: the spatial axis across the slices.
        profile: a slice's sensitivity across its thickness.
    """

    thickness_mm: Drawn = (2.0, 5.0)
    axis: int | Sequence[int] = (0, 1, 2)
    profile: str | Sequence[str] = ("gaussian",)


@effect_transform("gibbs")
class RandGibbsRingingd(RandMRIDegradationd):
    """Gibbs ringing, from a truncated k-space.

    Args:
        keep: the fraction of k-space lines that is kept along each axis.
    """

    keep: Drawn = (0.45, 0.9)


@effect_transform("ghosting")
class RandGhostingd(RandMRIDegradationd):
    """Ghosts of the image, from weakening every `count`-th k-space line but the central one.

    Args:
        intensity: the fraction that those lines lose.
        count: the number of ghosts.
        axis: the spatial axis of phase encoding.
    """

    intensity: Drawn = (0.1, 0.5)
    count: int | Sequence[int] = (2, 6)
    axis: int | Sequence[int] = (0, 1, 2)


@effect_transform("motion")
class RandMotiond(RandMRIDegradationd):
    """Brief translations while k-space is read. Its center is read at rest, so labels stay aligned.

    Args:
        shift_mm: the length of each translation, in mm.
        count: the number of translations.
        axis: the spatial axis of phase encoding.
    """

    shift_mm: Drawn = (0.5, 3.0)
    count: int | Sequence[int] = (1, 3)
    axis: int | Sequence[int] = (0, 1, 2)


@effect_transform("spikes")
class RandSpikesd(RandMRIDegradationd):
    """Spikes in k-space, which are plane waves in the image.

    Args:
        amplitude: of each wave, as a fraction of the value range.
        count: the number of spikes.
    """

    amplitude: Drawn = (0.01, 0.05)
    count: int | Sequence[int] = (1, 2)


@effect_transform("bias_field")
class RandMRIBiasFieldd(RandMRIDegradationd):
    """A smooth gain, the exponential of a cubic polynomial.

    Args:
        strength: the standard deviation of the gain's logarithm over the image.
    """

    strength: Drawn = (0.05, 0.2)


@effect_transform("noise")
class RandMRINoised(RandMRIDegradationd):
    """Rician noise: the magnitude after adding Gaussian noise to the real and the imaginary part.

    Args:
        sigma: the standard deviation, as a fraction of the value range.
    """

    sigma: Drawn = (0.01, 0.05)


@effect_transform()
class RandCTDegradationd(_RandScanEffectsd):
    """A chain of CT effects. In order: a reconstruction kernel's `blur`, dose-dependent `noise` and `thick_slices`.

    It works on the reconstructed image, so it has no streaks, beam hardening, scatter or metal artifacts, and its
    noise does not grow with the patient's size. A 2D image is an axial slice, and gets no thick slices.

    Args:
        keys: slices or volumes (channels, 2 or 3 spatial axes), in Hounsfield units.
        slice_axis: the spatial axis across the slices, 0 to 2; by default the affine's feet-to-head one, else the last.
        hu_per_unit: for an image that is already normalized, the Hounsfield units in one of its units; above 0.
    """

    table = CT_EFFECTS
    slice_axis: int | None = None
    hu_per_unit: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slice_axis = settings.choice("slice_axis", self.slice_axis, (None, 0, 1, 2))
        self.hu_per_unit = settings.positive("hu_per_unit", self.hu_per_unit)

    def _slice_axis(self, affine: np.ndarray | None, axes: int) -> int | None:
        if self.slice_axis is not None or axes == 2:
            return self.slice_axis
        return 2 if affine is None else int(np.argmax(np.abs(affine[2, :3]) / np.linalg.norm(affine[:3, :3], axis=0)))

    def degrade(self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source) -> Pair:
        axes = images.ndim - 2
        across = [self._slice_axis(affine, axes) for affine in source.affines]
        return ct(images, params, self._spacings(source, axes), across, self.hu_per_unit), images


@effect_transform("blur")
class RandCTBlurd(RandCTDegradationd):
    """A softer reconstruction kernel: an in-plane Gaussian.

    Args:
        fwhm_mm: its full width at half maximum, in mm.
    """

    fwhm_mm: Drawn = (0.8, 3.0)


@effect_transform("noise")
class RandCTNoised(RandCTDegradationd):
    """Noise of standard deviation `full_dose_hu` / sqrt(`dose`), with the ramp spectrum of back-projection.

    Args:
        dose: as a fraction of the full dose.
        full_dose_hu: the standard deviation at full dose, in Hounsfield units.
        grain_mm: the wavelength at which the noise's power peaks, in mm.
    """

    dose: Drawn = (0.1, 1.0)
    full_dose_hu: Drawn = (12, 12)
    grain_mm: Drawn = (2.0, 5.0)


@effect_transform("thick_slices")
class RandCTThickSlicesd(RandCTDegradationd):
    """Thick axial slices, interpolated linearly back onto the grid.

    Args:
        thickness_mm: in mm; slices no thicker than the voxels change nothing.
        profile: a slice's sensitivity across its thickness.
    """

    thickness_mm: Drawn = (2.5, 7.0)
    profile: str | Sequence[str] = ("box",)
