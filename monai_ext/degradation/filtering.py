"""Filtering images. Borders are mirrored without repeating the edge pixel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len

from monai_ext.degradation.batches import Sizes, extend, for_each, new_empty, per_sample, upload
from monai_ext.degradation.compiled import as_array, loops_for
from monai_ext.degradation.fourier import irfft, rfft
from monai_ext.degradation.taps import apply_taps, gaussian_taps

_TILE = 512  # rows of a large image that are transformed at a time on a CPU, to stay in its cache
_DIRECT = 128 * 128  # pixels up to which a compiled sum over the taps beats the Fourier transforms


@functools.lru_cache(maxsize=256)
def _waves(length: int, taps: int, frequencies: int, device: torch.device) -> torch.Tensor:
    """(frequencies, taps): turns a short kernel into the spectrum that correlates with it."""
    return upload(np.exp(2j * np.pi / length * np.outer(np.arange(frequencies), np.arange(taps))), device, np.complex64)


def filter2d(images: torch.Tensor, kernels: torch.Tensor, sizes: Sizes = None) -> torch.Tensor:
    """Cross-correlate each sample with its own kernel, keeping the size.

    Args:
        images: (batch, ..., rows, columns), float32, of any size.
        kernels: (batch or 1, k, k), k odd.
        sizes: each sample's own rows and columns, if they differ.
    """
    taps = kernels.shape[-1]
    (rows, columns) = images.shape[-2:]
    device = images.device
    if kernels.ndim != 3 or taps % 2 == 0 or kernels.shape[1] != taps or len(kernels) not in (1, len(images)):
        raise ValueError(f"kernels must be ({len(images)} or 1, k, k) with k odd, got {tuple(kernels.shape)}.")
    if kernels.device != device:
        kernels = upload(kernels.numpy(), device) if kernels.device.type == "cpu" else kernels.to(device)
    if rows * columns <= _DIRECT and not kernels.requires_grad and (loops := loops_for(images, sizes)):
        total = (rows + taps - 1, columns + taps - 1)
        result = new_empty(images, images.shape)
        planes = as_array(extend(images, sizes, taps // 2, total, "reflect"), -1, *total)
        loops.correlate(planes, as_array(kernels.float(), taps, taps), as_array(result, -1, rows, columns))
        return result
    strips = -(-rows // _TILE) if device.type == "cpu" else 1
    step = -(-rows // strips)
    height, width = (next_fast_len(side + taps - 1, real=True) for side in (step, columns))
    padded = extend(images, sizes, taps // 2, ((strips - 1) * step + height, width), "reflect")
    response = _waves(height, taps, height, device) @ kernels.to(torch.complex64)
    response = response @ _waves(width, taps, width // 2 + 1, device).T
    response = response.view(len(kernels), *[1] * (images.ndim - 3), height, -1)
    parts = []
    for top in range(0, rows, step):
        spectrum = rfft(padded[..., top : top + height, :], (-2, -1)).mul_(response)
        parts.append(irfft(spectrum, (height, width), (-2, -1))[..., : min(step, rows - top), :columns])
    return parts[0] if strips == 1 else torch.cat(parts, dim=-2)


def _smooth(images: torch.Tensor, sigma: float, radius: int) -> torch.Tensor:
    for axis in (-2, -1):
        images = apply_taps(images, axis, [gaussian_taps(images.shape[axis], sigma, radius, "reflect")])
    return images


def unsharp_mask(
    images: torch.Tensor,
    weight: float | Sequence[float] = 0.5,
    threshold: float = 10 / 255,
    sigma: float = 8.0,
    radius: int = 25,
) -> torch.Tensor:
    """Sharpen 2D images by adding their difference from a Gaussian blur. The defaults are Real-ESRGAN's.

    Args:
        images: (batch, ..., rows, columns), float32 in 0..1.
        weight: how many times the difference is added, for all samples or for each.
        threshold: only where the difference exceeds this, in 0..1, is an image sharpened.
        sigma: the blur's standard deviation, in pixels.
        radius: where the blur's kernel is cut off, in pixels.
    """
    detail = _smooth(images, sigma, radius)
    torch.sub(images, detail, out=detail)
    mask = _smooth(torch.abs(detail, out=new_empty(detail, detail.shape)).gt_(threshold), sigma, radius)
    sharp = detail.mul_(per_sample(for_each(weight, len(images)), images)).add_(images).clamp_(0, 1)
    return torch.lerp(images, sharp, mask, out=sharp).clamp_(0, 1)
