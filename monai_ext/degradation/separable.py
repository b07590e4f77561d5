"""Blur and resize in one step, for one image on a CPU.

A kernel is a sum of a few outer products: one for most Gaussians, three on average for Real-ESRGAN's. Each factor folds
into the resize's banded matrices, so the blurred image is only ever computed at the pixels that the resize keeps.
The figures for Real-ESRGAN in docs/benchmarks.md rest on this, with numba and without.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.degradation.batches import Size, extend, new_empty
from monai_ext.degradation.compiled import as_array, loops_for
from monai_ext.degradation.resampling import resize_taps
from monai_ext.degradation.taps import Band

TOLERANCE = 0.5 / 255  # the most that the taps which are left out add up to: half of one 8-bit level


def factorize(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays (terms, taps) whose outer products add up to the kernel, without its negligible rim and terms."""
    size = len(kernel)
    total = float(kernel.sum())
    mass = np.abs(kernel)
    lines = mass.sum(0) + mass.sum(1)
    outside = (lines + lines[::-1])[: size // 2].cumsum()
    rim = int(np.count_nonzero(outside <= TOLERANCE / 2))
    kernel = kernel[rim : size - rim, rim : size - rim]
    allowed = TOLERANCE - (outside[rim - 1] if rim else 0)
    down = kernel.sum(1)[None]
    across = kernel.sum(0)[None]
    if abs(total) <= 0.5 or np.abs(down.T * across / total - kernel).sum() > allowed:
        down, strengths, across = np.linalg.svd(kernel)
        down = down.T * strengths[:, None]
        left_out = np.abs((down[:, :, None] * across[:, None]).cumsum(0) - kernel).sum((1, 2))
        terms = min(len(down), 1 + int(np.count_nonzero(left_out > allowed)))
        down = down[:terms]
        across = across[:terms]
    if abs(total) > 0.5:  # so that a flat image keeps its brightness
        down = down * (total / float(down.sum(1) @ across.sum(1)))
    return down, across


def _band(old: int, new: int, mode: str, terms: int) -> Band:
    """Narrow tiles waste less arithmetic, and wide ones need fewer calls."""
    taps = resize_taps(old, new, mode)
    return taps.band if terms <= 2 and old < 2 * new else taps.narrow_band


def _folded(band: Band, factors: np.ndarray) -> torch.Tensor:
    """(outputs, terms, span + taps - 1): the band after each term's correlation, over the padded input."""
    span = band.blocks.shape[-1]
    line = F.pad(torch.from_numpy(factors), (span - 1, span - 1))
    shifted = line.unfold(1, span + factors.shape[1] - 1, 1).flip(1)
    return torch.tensordot(band.blocks[0], shifted, ([1], [1]))


def blur_and_resize(image: torch.Tensor, kernel: np.ndarray, size: Size, mode: str) -> torch.Tensor:
    """`filter2d` and then `resize` for (..., rows, columns), to within `TOLERANCE` for values in 0..1."""
    down, across = (np.ascontiguousarray(factor, np.float32) for factor in factorize(kernel))
    terms, taps = down.shape
    rows, columns = image.shape[-2:]
    result = new_empty(image, (*image.shape[:-2], *size))
    if taps % 2 and (loops := loops_for(image)):
        maps = (*resize_taps(rows, size[0], mode).arrays, *resize_taps(columns, size[1], mode).arrays)
        loops.blur_and_resize(as_array(image, -1, rows, columns), down, across, *maps, as_array(result, -1, *size))
        return result
    padded = extend(image, None, taps // 2, (rows + taps - 1, columns + taps - 1), "reflect").flatten(0, -3)
    planes, _, width = padded.shape

    band = _band(rows, size[0], mode, terms)
    blocks = _folded(band, down).flatten(0, 1).expand(planes, -1, -1)
    middle = new_empty(padded, (planes, size[0] * terms, width))
    tiles = zip(band.starts, blocks.split(band.tile * terms, 1), middle.split(band.tile * terms, 1), strict=True)
    for start, block, target in tiles:
        torch.bmm(block, padded.narrow(1, start, blocks.shape[2]), out=target)

    band = _band(columns, size[1], mode, terms)
    blocks = _folded(band, across).permute(1, 2, 0)
    middle = middle.view(-1, terms, width).transpose(0, 1)
    targets = result.view(-1, size[1]).split(band.tile, 1)
    for start, block, target in zip(band.starts, blocks.split(band.tile, 2), targets, strict=True):
        target.addbmm_(middle.narrow(2, start, blocks.shape[1]), block, beta=0)
    return result
