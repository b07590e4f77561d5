"""Real-ESRGAN's blur kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special
import torch

KERNEL_FAMILIES = ("gaussian", "generalized", "plateau", "sinc")


def _kernel(
    family: str,
    size: int,
    sigma_x: float = 1.0,
    sigma_y: float = 1.0,
    angle: float = 0.0,
    beta: float = 1.0,
    cutoff: float = math.pi,
) -> np.ndarray:
    if family not in KERNEL_FAMILIES or size % 2 == 0:
        raise ValueError(f"A kernel needs an odd size and a family in {KERNEL_FAMILIES}; got {size} and {family!r}.")
    x = np.arange(size) - size // 2
    y = x[:, None]
    if family == "sinc":
        radius = np.maximum(np.hypot(x, y), 1e-9)  # J1(r) / r has a limit at 0
        values = scipy.special.j1(cutoff * radius) / radius
    else:
        cos = math.cos(angle)
        sin = math.sin(angle)
        distance = (x * (cos / sigma_x) + y * (sin / sigma_x)) ** 2 + (y * (cos / sigma_y) - x * (sin / sigma_y)) ** 2
        shaped = distance if family == "gaussian" else distance**beta
        values = 1 / (1 + shaped) if family == "plateau" else np.exp(-0.5 * shaped)
    return values / values.sum()


def make_kernels(params: Sequence[Mapping[str, Any] | None], size: int | None = None) -> torch.Tensor:
    """Build (kernels, size, size) in float32 on the CPU; each sums to 1 and is padded with zeros.

    With q the squared distance from the center, in units of `sigma_x` and `sigma_y` along axes turned by `angle`,
    "gaussian" is exp(-q / 2), "generalized" exp(-q^`beta` / 2) and "plateau" 1 / (1 + q^`beta`). "sinc" is the circular
    low-pass with a `cutoff` in radians per pixel.

    Args:
        params: for each kernel its `family`, its odd `size` and what that family needs; None gives the identity.
        size: the odd side of the result, in pixels; by default that of the largest kernel.
    """
    kernels = [np.ones((1, 1)) if entry is None else _kernel(**entry) for entry in params]
    size = size or max(map(len, kernels))
    padded = np.zeros((len(kernels), size, size), np.float32)
    for target, kernel in zip(padded, kernels, strict=True):
        margin = (size - len(kernel)) // 2
        target[margin : size - margin, margin : size - margin] = np.where(np.abs(kernel) < 1e-20, 0, kernel)
    return torch.from_numpy(padded)
