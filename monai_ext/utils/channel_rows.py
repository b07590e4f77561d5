"""Normalization on a CPU over rows, each of which holds the channels of many voxels.

Torch's kernels take a row as that many channels. So they work on long vectors, and in float32 for bfloat16 too.
"""

from __future__ import annotations

import torch

VOXELS_IN_A_ROW = 32


def tiled(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The `values` by channel, once for each voxel in a row."""
    return values.repeat(rows.shape[1] // len(values))


def moments(rows: torch.Tensor, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance by channel."""
    running_mean, running_variance = torch.zeros(2, rows.shape[1])  # their type is that of the results
    means, variances = torch.batch_norm_update_stats(rows, running_mean, running_variance, 0.0)
    means = means.view(-1, channels)
    return means.mean(0), variances.view(-1, channels).mean(0) + means.var(0, correction=0)


def sums(one: torch.Tensor, other: torch.Tensor, origin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By channel, of `one` and of `one * (other - origin)`, in one pass."""
    ones = origin.new_ones(one.shape[1])
    arguments = ones, None, None, tiled(origin, one), ones, True, 0.0, [False, True, True]
    _, products, plain = torch.ops.aten.native_batch_norm_backward(one, other, *arguments)
    return plain.view(-1, len(origin)).sum(0), products.view(-1, len(origin)).sum(0)


def rescale(
    rows: torch.Tensor, origin: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, out: torch.Tensor
) -> None:
    """Write `(rows - origin) * scale + shift` to `out`, which may be the rows themselves."""
    state = tiled(scale, rows), tiled(shift, rows), tiled(origin, rows), origin.new_ones(rows.shape[1])
    torch.native_batch_norm(rows, *state, False, 0.0, 0.0, out=(out, origin.new_empty(0), origin.new_empty(0)))
