"""Optical flow by the Lucas-Kanade method, which needs no training."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from monai_ext.networks.upscaler import local_mean
from monai_ext.utils.interpolation import interpolate_linear


def warp(frames: torch.Tensor, flow: torch.Tensor, mode: str = "bilinear") -> torch.Tensor:
    """Sample frames at each pixel plus its flow. Beyond the border the edge is repeated.

    Args:
        frames: (batch, channels, rows, columns).
        flow: (batch, 2, rows, columns), in pixels: the column's offset, then the row's.
        mode: "bilinear", "bicubic" or "nearest".
    """
    rows = frames.shape[2]
    columns = frames.shape[3]
    x = (2 * (torch.arange(columns, device=flow.device) + flow[:, 0]) + 1) / columns - 1
    y = (2 * (torch.arange(rows, device=flow.device)[:, None] + flow[:, 1]) + 1) / rows - 1
    return F.grid_sample(frames, torch.stack([x, y], -1), mode, "border", align_corners=False)


def _refine(
    target: torch.Tensor, other: torch.Tensor, flow: torch.Tensor, window: int = 11, damping: float = 1e-4
) -> torch.Tensor:
    """One step. A `window` of pixels moves together, unless its squared gradient is below about `damping`."""
    moved = warp(other, flow)
    mean = F.pad((target + moved) / 2, [1, 1, 1, 1], "replicate")
    change = target - moved
    dx = (mean[:, :, 1:-1, 2:] - mean[:, :, 1:-1, :-2]) / 2
    dy = (mean[:, :, 2:, 1:-1] - mean[:, :, :-2, 1:-1]) / 2
    sums = local_mean(torch.cat([dx * dx, dx * dy, dy * dy, dx * change, dy * change], 1), window)
    xx = sums[:, 0] + damping
    xy = sums[:, 1]
    yy = sums[:, 2] + damping
    xt = sums[:, 3]
    yt = sums[:, 4]
    step = torch.stack([yy * xt - xy * yt, xx * yt - xy * xt], 1) / (xx * yy - xy * xy)[:, None]
    return local_mean(flow + step.clamp(-2, 2), 5)


def estimate_flow(target: torch.Tensor, other: torch.Tensor, levels: int = 3) -> torch.Tensor:
    """The flow (batch, 2, rows, columns) with which `warp(other, flow)` resembles `target`. It has no gradient.

    Args:
        target: (batch, channels, rows, columns) in 0..1.
        other: the frames to align with it, of the same shape.
        levels: of the coarse-to-fine pyramid, which follows motion of up to about 2 ** `levels` pixels.
    """
    grays = torch.cat([target.mean(1, keepdim=True), other.mean(1, keepdim=True)], 1)
    pyramid = [local_mean(grays.detach().float(), 3)]
    for _ in range(levels - 1):
        pyramid.append(F.avg_pool2d(pyramid[-1], 2, ceil_mode=True))
    flow = torch.zeros_like(pyramid[-1])
    for level in range(levels - 1, -1, -1):
        pair = pyramid[level]
        if level < levels - 1:
            flow = 2 * interpolate_linear(flow, [2 * flow.shape[2], 2 * flow.shape[3]])
            flow = flow[:, :, : pair.shape[2], : pair.shape[3]]
        for _ in range(2 if level else 1):
            flow = _refine(pair[:, :1], pair[:, 1:], flow)
    return flow
