"""Pixel values from one type, range or size to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F


def to_type(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Convert to `dtype`; for an integer type, round and saturate."""
    if np.dtype(dtype).kind == "f" or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def peak_of(dtype: torch.dtype) -> int:
    """The value of white."""
    return {torch.uint8: 255, torch.uint16: 65535}.get(dtype, 1)


def is_scaled(picture: torch.Tensor) -> bool:
    """Whether `to_unit` suits it: it has 8 or 16 bits, or is floats in about 0..1."""
    return not picture.is_floating_point() or bool(((picture > -0.5) & (picture < 1.5)).all())


def scaled(picture: torch.Tensor) -> torch.Tensor:
    """Take floats and signed numbers in other units to 0..1, by their own range."""
    if is_scaled(picture):
        return picture
    picture = picture.nan_to_num(0, 0, 0)
    low = picture.min().clamp(max=0)
    return (picture - low) / (picture.max() - low).clamp(min=1e-30)


def to_unit(pictures: torch.Tensor) -> torch.Tensor:
    """A float32 copy in 0..1."""
    return pictures.to(torch.float32, memory_format=torch.contiguous_format, copy=True).div_(peak_of(pictures.dtype))


def as_saved(pictures: torch.Tensor, dtype: str) -> torch.Tensor:
    """Clip and round values in 0..1 as a file of the named type would."""
    peak = peak_of(getattr(torch, dtype))
    return pictures if peak == 1 else (pictures.clamp(0, 1) * peak).round() / peak


def to_rgb8(picture: torch.Tensor) -> torch.Tensor:
    """Three channels of uint8. 16 bits are scaled, not clipped."""
    if picture.dtype != torch.uint8:
        picture = to_unit(scaled(picture)).nan_to_num_().clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    return picture if len(picture) == 3 else picture.repeat(3, 1, 1)


def resized(picture: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Resize (channels, rows, columns) of uint8 or floats, bilinearly and with antialiasing."""
    if list(picture.shape[1:]) == list(size):
        return picture
    return F.interpolate(picture[None], list(size), mode="bilinear", antialias=True)[0].contiguous()
