"""Filters in the frequency domain, held as small factors that broadcast over the spectrum.

A factor is an array with one axis per spatial axis, of length 1 where it does not vary, over NumPy's `fftfreq` order.
All are Hermitian, so that real images stay real.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from monai_ext.degradation.batches import upload
from monai_ext.degradation.fourier import irfft, rfft


def along(values: np.ndarray, axis: int, axes: int) -> np.ndarray:
    """Shape a vector to broadcast along one of the spatial axes."""
    return values.reshape([-1 if other == axis else 1 for other in range(axes)])


def _lines(shape: Sequence[int], axis: int) -> np.ndarray:
    """Each k-space line's distance from the center."""
    numbers = np.arange(shape[axis])
    return along(np.minimum(numbers, shape[axis] - numbers), axis, len(shape))


def truncation(shape: Sequence[int], keep: float) -> list[np.ndarray]:
    """Keep the central fraction `keep` of the lines along each axis."""
    return [_lines(shape, axis) <= keep * side / 2 for axis, side in enumerate(shape)]


def ghosts(shape: Sequence[int], axis: int, count: int, intensity: float) -> list[np.ndarray]:
    """Weaken every `count`-th line but the central one, which repeats the image `count` times along `axis`."""
    lines = _lines(shape, axis)
    return [1 - intensity * ((lines % count == 0) & (lines > 0))]


def movements(shape: Sequence[int], axis: int, times: Sequence[float], shifts: np.ndarray) -> list[np.ndarray]:
    """Lines along `axis` are read from the center outwards; from each of `times` (0 to 1) the object lies shifted.

    `shifts` is (movements, axes), in voxels.
    """
    pose = np.searchsorted(times, _lines(shape, axis) / (shape[axis] / 2), side="left")
    factors = []
    for other, offsets in enumerate(np.concatenate([np.zeros((1, len(shape))), shifts]).T):
        frequencies = along(np.fft.fftfreq(shape[other]), other, len(shape))
        phase = (2 * np.pi * frequencies * offsets[pose]).astype(np.float32)
        factors.append(np.cos(phase) - 1j * np.sin(phase) * (frequencies != -0.5))  # the Nyquist line has no sign
    return factors


def ramp_noise(
    shape: Sequence[int], spacing: Sequence[float], plane: Sequence[int], grain_mm: float
) -> list[np.ndarray]:
    """Give white noise the in-plane power f exp(-(f `grain_mm`)^2 / 2), peaking at 1 / `grain_mm`, and variance 1."""
    radius = np.sqrt(sum(along(np.fft.fftfreq(shape[a], spacing[a]), a, len(shape)) ** 2 for a in plane))
    if not radius.any():
        return []
    exponent = -0.5 * (radius * grain_mm) ** 2
    power = radius * np.exp(np.minimum(exponent - exponent[radius > 0].max(), 0))
    return [np.sqrt(power / power.mean())]


def _merged(factors: Sequence[np.ndarray]) -> dict[tuple[int, ...], np.ndarray]:
    """Multiply factors together where that makes none larger, and key them by shape."""
    merged: dict[tuple[int, ...], np.ndarray] = {}
    for factor in sorted(factors, key=lambda factor: -factor.size):
        home = next((shape for shape in merged if np.broadcast_shapes(shape, factor.shape) == shape), factor.shape)
        merged[home] = merged.get(home, 1) * factor.astype(np.complex64)
    return merged


def filter_spectrum(images: torch.Tensor, factors: Sequence[Sequence[np.ndarray]]) -> torch.Tensor:
    """Multiply the spectrum of each sample of (batch, channels, ...) by its factors, in one transform and back."""
    merged = [_merged(own) for own in factors]
    shapes = dict.fromkeys(shape for own in merged for shape in own)
    dims = sorted({axis + 2 for shape in shapes for axis, side in enumerate(shape) if side > 1})
    if not dims:
        return images
    spectrum = rfft(images, dims)
    for shape in shapes:
        group = [own.get(shape, np.ones(shape)) for own in merged]
        half = np.stack(group)[(slice(None), None, *(slice(side) for side in spectrum.shape[2:]))]
        spectrum.mul_(upload(half, images.device, np.complex64))
    return irfft(spectrum, [images.shape[dim] for dim in dims], dims).contiguous()
