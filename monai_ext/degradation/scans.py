"""Applying drawn parameters to MRI and CT slices or volumes (batch, channels, 2 or 3 spatial axes), float32."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.degradation import kspace
from monai_ext.degradation.batches import per_sample, upload
from monai_ext.degradation.compiled import loops_for
from monai_ext.degradation.fields import Stream, complex_normal_points, stack_fields
from monai_ext.degradation.resampling import FWHM_PER_SIGMA, thick_slice_taps
from monai_ext.degradation.taps import Taps, apply_taps, gaussian_taps

Params = Sequence[Mapping[str, Any]]
Spacings = Sequence[Sequence[float]]
BIAS_DEGREE = 3
_SLAB_VOXELS = 2**16  # a CPU does all voxel-wise steps on this many at a time, while they are in its cache


def _blur(entry: Mapping[str, Any] | None, side: int, spacing: float) -> Taps | None:
    sigma = entry["fwhm_mm"] / FWHM_PER_SIGMA / spacing if entry else 0
    return gaussian_taps(side, sigma, min(int(4 * sigma + 0.5), 4 * side)) if sigma >= 0.125 and side > 1 else None


def _thicken(entry: Mapping[str, Any] | None, side: int, spacing: float) -> Taps | None:
    return thick_slice_taps(side, entry["thickness_mm"] / spacing, entry["profile"]) if entry else None


def _mri_taps(entry: Mapping[str, Any], axis: int, side: int, spacing: float) -> Taps | None:
    slices = entry.get("thick_slices")
    blur = _blur(entry.get("blur"), side, spacing)
    thick = _thicken(slices, side, spacing) if slices and slices["axis"] == axis else None
    return blur.then(thick) if blur and thick else blur or thick


def _mri_factors(entry: Mapping[str, Any], shape: Sequence[int], spacing: Sequence[float]) -> list[np.ndarray]:
    factors = []
    if step := entry.get("gibbs"):
        factors += kspace.truncation(shape, step["keep"])
    if step := entry.get("ghosting"):
        factors += kspace.ghosts(shape, step["axis"], step["count"], step["intensity"])
    if step := entry.get("motion"):
        factors += kspace.movements(shape, step["axis"], step["times"], np.divide(step["shifts_mm"], spacing))
    return factors


def _spike_terms(entry: Mapping[str, Any] | None, shape: Sequence[int], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Plane waves as a product (all but the last axis, 2 count) @ (2 count, last axis), by cos(a + b)'s formula."""
    left = np.zeros((math.prod(shape[:-1]), count), np.complex64)
    right = np.zeros((count, shape[-1]), np.complex64)
    spikes = entry or {"frequencies": (), "phases": ()}
    for number, (frequency, phase) in enumerate(zip(spikes["frequencies"], spikes["phases"], strict=True)):
        *waves, last = (np.exp(2j * np.pi * f * np.arange(side)) for f, side in zip(frequency, shape, strict=True))
        left[:, number] = (waves[0] if len(waves) == 1 else np.outer(*waves)).ravel()
        right[number] = spikes["amplitude"] * np.exp(1j * phase) * last
    return np.concatenate([left.real, -left.imag], axis=1), np.concatenate([right.real, right.imag])


def _bias_terms(entry: Mapping[str, Any] | None, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The gain's binary logarithm, a series of orthonormal Legendre polynomials, as a product like the spikes'."""
    core = np.array(entry["coefficients"]) if entry else np.zeros([BIAS_DEGREE + 1] * len(shape))
    if core.shape != (BIAS_DEGREE + 1,) * len(shape):
        raise ValueError(f"A bias field with coefficients of the shape {core.shape} does not fit {len(shape)} axes.")
    norms = np.sqrt(2 * np.arange(BIAS_DEGREE + 1) + 1)
    centers = [(2 * np.arange(side) + 1) / side - 1 for side in shape]
    *bases, last = (np.polynomial.legendre.legvander(x, BIAS_DEGREE) * norms for x in centers)
    left = np.tensordot(bases[0], core, 1)
    return (left if len(bases) == 1 else bases[1] @ left).reshape(-1, BIAS_DEGREE + 1), last.T / math.log(2)


def _uploaded(terms: Sequence[tuple[np.ndarray, np.ndarray]], device: torch.device) -> list[torch.Tensor]:
    return [upload(side, device)[:, None] for side in zip(*terms, strict=True)]


def _add_rician_noise(slab: torch.Tensor, streams: Sequence[Stream], sigma: torch.Tensor) -> None:
    """In place, on (batch, channels, rows, last axis), with a stream for each sample and a `sigma` for each channel."""
    if len(streams) == 1 and (loops := loops_for(slab)):
        for plane, bits, deviation in zip(slab[0], streams[0].bits(slab.shape[1:]), sigma[0], strict=True):
            loops.rician_noise(plane.view(-1).numpy(), bits.ravel(), complex_normal_points().numpy(), deviation.item())
        return
    drawn = zip(*(stream.complex_normal(slab.shape[1:]) for stream in streams), strict=True)
    real, imaginary_squared = (stack_fields(fields, slab.shape[1:]) for fields in drawn)
    slab.addcmul_(real, sigma).square_().addcmul_(imaginary_squared, sigma.square()).sqrt_()


def _voxelwise(
    images: torch.Tensor, params: Params, low: torch.Tensor, span: torch.Tensor, in_place: bool
) -> torch.Tensor:
    """Spikes, bias field and Rician noise."""
    spikes, bias, noise = ([entry.get(name) for entry in params] for name in ("spikes", "bias_field", "noise"))
    if not any((*spikes, *bias, *noise)):
        return images
    shape = images.shape[2:]
    device = images.device
    rows = (images if in_place else images.clone()).contiguous().view(*images.shape[:2], -1, shape[-1])
    low = low.view(len(rows), -1, 1, 1)
    span = span.view(len(rows), -1, 1, 1).expand(*rows.shape[:2], 1, 1)
    if any(spikes):
        count = max(len(entry["phases"]) for entry in spikes if entry)
        spike_left, spike_right = _uploaded([_spike_terms(entry, shape, count) for entry in spikes], device)
        spike_left = spike_left.expand(*rows.shape[:2], -1, -1).flatten(0, 1)
        spike_right = (spike_right * span).flatten(0, 1)
    if any(bias):
        bias_left, bias_right = _uploaded([_bias_terms(entry, shape) for entry in bias], device)
    streams = [Stream(entry["seed"] if entry else 0, device) for entry in noise] if any(noise) else []
    sigma = per_sample([entry["sigma"] if entry else 0 for entry in noise], rows) * span
    has_offset = not images.is_cpu or bool(low.any())
    step = max(1, _SLAB_VOXELS // shape[-1]) if images.is_cpu else rows.shape[2]
    for number, slab in enumerate(rows.split(step, 2)):
        part = slice(number * step, (number + 1) * step)
        if has_offset:
            slab.sub_(low)
        if any(spikes):
            slab.flatten(0, 1).baddbmm_(spike_left[:, part], spike_right)
        if any(bias):
            slab.mul_((bias_left[:, :, part] @ bias_right).exp2_())
        if streams:
            magnitude = slab if all(noise) else slab.clone()
            _add_rician_noise(magnitude, streams, sigma)
            if not all(noise):
                slab.copy_(torch.where(sigma > 0, magnitude, slab))
        if has_offset:
            slab.add_(low)
    return rows.view(images.shape)


def mri(
    images: torch.Tensor, params: Params, spacings: Spacings, low: torch.Tensor, span: torch.Tensor
) -> torch.Tensor:
    """Apply, in this order: blur, thick slices, Gibbs ringing, ghosting, motion, spikes, bias field, Rician noise.

    The first two are fused into one banded matrix per axis, the next three into one pass through k-space, and the last
    three into one pass over the voxels. Nothing is clipped. If no effect changes anything, `images` itself is returned.

    Args:
        images: magnitudes (batch, channels, 2 or 3 spatial axes), float32, in any units.
        params: for each sample, the names of its effects with what they drew.
        spacings: for each sample, mm per voxel along each axis.
        low: for each sample, or each of its channels, the value that stands for no signal.
        span: likewise, the range of values that noise and spikes are fractions of.
    """
    given = images
    shape = images.shape[2:]
    samples = list(zip(params, spacings, strict=True))
    for axis, side in enumerate(shape):
        images = apply_taps(images, axis + 2, [_mri_taps(entry, axis, side, mm[axis]) for entry, mm in samples])
    images = kspace.filter_spectrum(images, [_mri_factors(entry, shape, mm) for entry, mm in samples])
    return _voxelwise(images, params, low, span, in_place=images is not given)


def _ct_factors(entry: Mapping[str, Any], shape: Sequence[int], mm: Sequence[float], across: int | None) -> list[Any]:
    plane = [axis for axis in range(len(shape)) if axis != across]
    return kspace.ramp_noise(shape, mm, plane, entry["noise"]["grain_mm"]) if entry.get("noise") else []


def ct(
    images: torch.Tensor, params: Params, spacings: Spacings, slice_axes: Sequence[int | None], hu_per_unit: float = 1.0
) -> torch.Tensor:
    """Apply, in this order: in-plane kernel blur, in-plane correlated noise, and thick slices, which average it.

    Args:
        images: (batch, channels, 2 or 3 spatial axes), float32, in Hounsfield units.
        params: for each sample, the names of its effects with what they drew.
        spacings: for each sample, mm per voxel along each axis.
        slice_axes: for each sample the spatial axis from feet to head; None for a single axial slice.
        hu_per_unit: for images that are normalized, the Hounsfield units in one of their units.
    """
    shape = images.shape[2:]
    samples = list(zip(params, spacings, slice_axes, strict=True))
    for axis, side in enumerate(shape):
        maps = [_blur(entry.get("blur") if axis != across else None, side, mm[axis]) for entry, mm, across in samples]
        images = apply_taps(images, axis + 2, maps)
    if any(noise := [entry.get("noise") for entry in params]):
        fields = [Stream(entry["seed"] if entry else 0, images.device).normal(images.shape[1:]) for entry in noise]
        factors = [_ct_factors(entry, shape, mm, across) for entry, mm, across in samples]
        field = kspace.filter_spectrum(stack_fields(fields, images.shape[1:]), factors)
        deviations = [entry["full_dose_hu"] / math.sqrt(entry["dose"]) if entry else 0 for entry in noise]
        images = field.mul_(per_sample(np.divide(deviations, hu_per_unit), images)).add_(images)
    for axis, side in enumerate(shape):
        maps = [_thicken(e.get("thick_slices"), side, mm[axis]) if axis == a else None for e, mm, a in samples]
        images = apply_taps(images, axis + 2, maps)
    return images
