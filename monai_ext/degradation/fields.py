"""Random fields, each from a seed of its own. No global generator is read or advanced."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

LEVELS = 2**16


@functools.cache
def _normal_quantiles() -> torch.Tensor:
    quantiles = torch.special.ndtri((torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS)
    return (quantiles / quantiles.square().mean().sqrt()).float()


class Stream:
    """Random numbers from one seed. They are the same on any CPU, but differ between kinds of device.

    On a CPU a normal value is one of 65,536 equally likely quantiles, which reach 4.3 deviations: looking those up is
    three times faster than torch's sampler, and noise is the largest cost of several chains.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self._bits = np.random.SFC64(seed) if device.type == "cpu" else None
        self._generator = None if device.type in ("cpu", "meta") else torch.Generator(device).manual_seed(seed)

    def integers(self, shape: Sequence[int]) -> torch.Tensor:
        """Uniform from 0 to 65,535, as int32."""
        if self._bits is None:
            return torch.randint(LEVELS, tuple(shape), generator=self._generator, device=self.device, dtype=torch.int32)
        count = math.prod(shape)
        return torch.from_numpy(self._bits.random_raw(-(-count // 4)).view("<u2")[:count].astype(np.int32)).view(*shape)

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        """Mean 0 and deviation 1, as float32."""
        if self._bits is None:
            return torch.randn(tuple(shape), generator=self._generator, device=self.device, dtype=torch.float32)
        return _normal_quantiles().index_select(0, self.integers([math.prod(shape)])).view(*shape)


def stack_fields(fields: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    """Stack one field per sample; those with fewer rows or columns than `shape` are padded with zeros."""
    if len(fields) == 1 and tuple(fields[0].shape) == tuple(shape):
        return fields[0][None]
    stacked = fields[0].new_zeros((len(fields), *shape))
    for target, field in zip(stacked, fields, strict=True):
        target[..., : field.shape[-2], : field.shape[-1]] = field
    return stacked
