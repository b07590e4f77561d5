"""Noise in 2D images."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from monai_ext.degradation.batches import Sizes, extend, for_each, new_empty, per_sample, sizes_of, upload
from monai_ext.degradation.compiled import as_array, loops_for
from monai_ext.degradation.fields import LEVELS, Stream, stack_fields

_SPARE_BITS = 4
_QUANTILES = LEVELS >> _SPARE_BITS
_GRAY = (0.2989, 0.587, 0.114)


def _fields(
    draw: Callable[[Stream, Sequence[int]], torch.Tensor],
    shape: Sequence[int],
    like: torch.Tensor,
    seeds: Sequence[int],
    sizes: Sizes,
) -> torch.Tensor:
    pairs = zip(for_each(seeds, len(like)), sizes_of(like, sizes), strict=True)
    return stack_fields([draw(Stream(seed, like.device), (*shape[:-2], *size)) for seed, size in pairs], shape)


def gaussian_noise(
    images: torch.Tensor, sigma: float | Sequence[float], seeds: Sequence[int], gray: bool = False, sizes: Sizes = None
) -> torch.Tensor:
    """Add Gaussian noise, and clip to 0..1.

    Args:
        images: (batch, ..., channels, rows, columns), float32 in 0..1.
        sigma: the standard deviation in 255ths, for all samples or for each.
        seeds: one for each sample.
        gray: whether the noise is the same in all channels.
        sizes: each sample's own rows and columns, if they differ.
    """
    shape = (*images.shape[1:-3], 1 if gray else images.shape[-3], *images.shape[-2:])
    strength = per_sample(np.divide(for_each(sigma, len(images)), 255), images)
    return torch.addcmul(images, _fields(Stream.normal, shape, images, seeds, sizes), strength).clamp_(0, 1)


@functools.lru_cache(maxsize=4)
def _poisson_table(device: torch.device) -> torch.Tensor:
    """Flat (9 photon scales L, 256 levels v, quantiles): 255 Poisson(v L / 255) - v L, which is whole and small."""
    counts = np.arange(400)
    table = np.zeros((9, 256, _QUANTILES), np.int16)
    log_factorial = np.concatenate([[0], np.log(counts[1:]).cumsum()])
    for power in range(9):
        scaled = np.arange(1, 256)[:, None] * 2**power
        below = np.exp(counts * np.log(scaled / 255) - scaled / 255 - log_factorial).cumsum(axis=1)
        repeats = np.diff(np.rint(below * _QUANTILES).astype(int), prepend=0)
        table[power, 1:] = np.repeat((255 * counts - scaled).ravel(), repeats.ravel()).reshape(255, -1)
    return upload(table.ravel(), device, np.int16)


def count_levels(levels: torch.Tensor) -> torch.Tensor:
    """The number of different values in each row of whole numbers from 0 to 255."""
    if levels.device.type == "cpu":
        return torch.stack([torch.bincount(row.byte()).count_nonzero() for row in levels])
    return levels.new_zeros(len(levels), 256).scatter_(1, levels.long(), 1).sum(1)  # bincount would wait for the host


def to_gray(images: torch.Tensor) -> torch.Tensor:
    """Luma for three channels, and the mean for any other number; the channel axis is kept."""
    if images.shape[-3] != 3:
        return images.mean(-3, keepdim=True)
    red, green, blue = images.split(1, dim=-3)
    return (red * _GRAY[0]).add_(green, alpha=_GRAY[1]).add_(blue, alpha=_GRAY[2])


def poisson_noise(
    images: torch.Tensor, scale: float | Sequence[float], seeds: Sequence[int], gray: bool = False, sizes: Sizes = None
) -> torch.Tensor:
    """Add shot noise of variance `scale`^2 P / L, as Real-ESRGAN defines it, and clip to 0..1.

    P is the pixel (the luma, for `gray` noise) rounded to 8 bits. L is the image's number of different such values,
    rounded up to a power of two, so a flat image gets more noise than a rich one. Counts are drawn from a table of
    4,096 quantiles.

    Args:
        images: (batch, ..., channels, rows, columns), float32 in 0..1.
        scale: the noise is multiplied by this, for all samples or for each.
        seeds: one for each sample.
        gray: whether the noise is the same in all channels.
        sizes: each sample's own rows and columns, if they differ.
    """
    source = extend(to_gray(images) if gray else images, sizes, 0, (images.shape[-2], images.shape[-1]), "replicate")
    scales = per_sample(for_each(scale, len(images)), images)
    if loops := loops_for(images, sizes):
        result = new_empty(images, images.shape)
        table = as_array(_poisson_table(images.device), -1, 256, _QUANTILES)
        frames, counted, out = (as_array(x, -1, x.shape[-3], x.shape[-2:].numel()) for x in (images, source, result))
        bits = Stream(for_each(seeds, 1)[0], images.device).bits(counted.shape)
        loops.poisson_noise(frames, counted, bits, table, scales.item(), out)
        return result
    levels = source.mul(255).round_().int().clamp_(0, 255).contiguous()
    distinct = count_levels(levels.flatten(-3).flatten(0, -2)).view(*levels.shape[:-3], 1, 1, 1)
    powers = (distinct.float() - 0.25).log2_().ceil_().int()  # log2(L), safe from the rounding of log2
    index = _fields(Stream.integers, levels.shape[1:], images, seeds, sizes).bitwise_right_shift_(_SPARE_BITS)
    index.add_(levels.add_(powers, alpha=256), alpha=_QUANTILES)
    noise = _poisson_table(images.device).index_select(0, index.view(-1)).view(index.shape).float()
    return torch.addcmul(images, noise, scales * (255 << powers).float().reciprocal_()).clamp_(0, 1)
