"""Filtering images. Borders are mirrored without repeating the edge pixel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len

from monai_ext.degradation.batches import Sizes, extend, for_each, new_empty, per_sample, upload
from monai_ext.degradation.fourier import irfft, rfft
from monai_ext.degradation.taps import apply_taps, gaussian_taps

_TILE = 512  # rows of a large image that are transformed at a time on a CPU, to stay in its cache
_SIGMA = 8.0  # of the unsharp mask's blur, in pixels
_RADIUS = 25
_THRESHOLD = 10 / 255  # the least difference from that blur that is sharpened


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
    rows, columns = images.shape[-2:]
    device = images.device
    if kernels.ndim != 3 or taps % 2 == 0 or kernels.shape[1] != taps or len(kernels) not in (1, len(images)):
        raise ValueError(f"kernels must be ({len(images)} or 1, k, k) with k odd, got {tuple(kernels.shape)}.")
    if kernels.device != device:
        kernels = upload(kernels.numpy(), device) if kernels.device.type == "cpu" else kernels.to(device)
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


def _smooth(images: torch.Tensor) -> torch.Tensor:
    for axis in (-2, -1):
        images = apply_taps(images, axis, [gaussian_taps(images.shape[axis], _SIGMA, _RADIUS, "reflect")])
    return images


def unsharp_mask(images: torch.Tensor, weight: float | Sequence[float] = 0.5) -> torch.Tensor:
    """Sharpen 2D images as Real-ESRGAN does, by adding their difference from a Gaussian blur where it is large.

    Args:
        images: (batch, ..., rows, columns), float32 in 0..1.
        weight: how many times the difference is added, for all samples or for each.
    """
    detail = _smooth(images)
    torch.sub(images, detail, out=detail)
    mask = _smooth(torch.abs(detail, out=new_empty(detail, detail.shape)).gt_(_THRESHOLD))
    sharp = detail.mul_(per_sample(for_each(weight, len(images)), images)).add_(images).clamp_(0, 1)
    return torch.lerp(images, sharp, mask, out=sharp).clamp_(0, 1)
