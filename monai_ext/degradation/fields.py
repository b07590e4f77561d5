"""Random fields, each from a seed of its own. No global generator is read or advanced."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.degradation.batches import new_empty

LEVELS = 2**16


@functools.cache
def normal_quantiles() -> torch.Tensor:
    quantiles = torch.special.ndtri((torch.arange(LEVELS, dtype=torch.float64, device="cpu") + 0.5) / LEVELS)
    return (quantiles / quantiles.square().mean().sqrt()).float()


@functools.cache
def complex_normal_points() -> torch.Tensor:
    """Equally likely points of a complex normal, on a Fibonacci spiral, two numbers to an int32.

    Read as float32 an entry is the real part; its low half is the imaginary part's square as bfloat16.
    """
    number = np.arange(LEVELS) + 0.5
    points = np.sqrt(-2 * np.log(number / LEVELS)) * np.exp(1j * np.pi * (3 - math.sqrt(5)) * number)
    real, square = (part.astype(np.float32).view(np.int32).astype(np.int64) for part in (points.real, points.imag**2))
    low = (square + 0x8000) >> 16
    return torch.from_numpy((((real - low + 0x8000) & ~0xFFFF) | low).astype(np.int32))


class _RawSeed(np.random.bit_generator.ISeedSequence):
    """Hands SFC64 the seed as it is, for its own warm-up to mix. NumPy's hashing costs as much as a small field."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return np.full(n_words, self.seed, dtype)


class Stream:
    """Random numbers from one seed. They are the same on any CPU, but differ between kinds of device.

    On a CPU a normal value is one of 65,536 equally likely quantiles, which reach 4.3 deviations: looking those up is
    three times faster than torch's sampler, and noise is the largest cost of several chains.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        raw: Any = _RawSeed(seed)
        self._bits = np.random.SFC64(raw) if device.type == "cpu" else None
        self._generator = None if device.type in ("cpu", "meta") else torch.Generator(device).manual_seed(seed)

    def bits(self, shape: Sequence[int]) -> np.ndarray:
        """A CPU's `integers`, as uint16."""
        assert self._bits is not None
        count = math.prod(shape)
        return self._bits.random_raw(-(-count // 4)).view("<u2")[:count].reshape(shape)

    def integers(self, shape: Sequence[int]) -> torch.Tensor:
        """Uniform from 0 to 65,535, as int32."""
        if self._bits is None:
            return torch.randint(LEVELS, tuple(shape), generator=self._generator, device=self.device, dtype=torch.int32)
        return torch.from_numpy(self.bits(shape).astype(np.int32))

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        """Mean 0 and deviation 1, as float32."""
        if self._bits is None:
            return torch.randn(tuple(shape), generator=self._generator, device=self.device, dtype=torch.float32)
        table = normal_quantiles()
        count = math.prod(shape)
        return torch.index_select(table, 0, self.integers([count]), out=new_empty(table, [count])).view(*shape)

    def complex_normal(self, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The real part and the squared imaginary part, each part with deviation 1. On a CPU it is one look-up."""
        if self._bits is None:
            return self.normal(shape), self.normal(shape).square_()
        packed = complex_normal_points().index_select(0, self.integers([math.prod(shape)])).view(*shape)
        return packed.view(torch.float32), (packed << 16).view(torch.float32)


def stack_fields(fields: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    """Stack one field per sample; those with fewer rows or columns than `shape` are padded with zeros."""
    if len(fields) == 1 and tuple(fields[0].shape) == tuple(shape):
        return fields[0][None]
    stacked = fields[0].new_zeros((len(fields), *shape))
    for target, field in zip(stacked, fields, strict=True):
        target[..., : field.shape[-2], : field.shape[-1]] = field
    return stacked
