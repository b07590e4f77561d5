"""Linear interpolation that stays lean in deterministic mode."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def interpolate_linear(images: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Resample a batch of 2D or 3D images, as `F.interpolate` does with `align_corners=False`.

    In deterministic mode and off the CPU, that function takes many times the memory in order to have a repeatable
    gradient. The native kernel's result is repeatable too, so it serves whenever no gradient is wanted. A trace of it
    would hold the size as a constant.
    """
    if images.requires_grad or torch.jit.is_tracing():
        return F.interpolate(images, size, mode="bilinear" if len(size) == 2 else "trilinear")
    if len(size) == 2:
        return torch.ops.aten.upsample_bilinear2d(images, size, False)
    return torch.ops.aten.upsample_trilinear3d(images, size, False)
