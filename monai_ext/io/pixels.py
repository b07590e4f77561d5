"""Pixel values from one type, range or size to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.io.depth import FULL_WHITE, white_of


def to_type(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Convert to `dtype`; for an integer type, round and saturate."""
    if np.dtype(dtype).kind == "f" or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def to_array(values: torch.Tensor, dtype: torch.dtype) -> np.ndarray:
    """`to_type` for a tensor on any device, and a type of torch's."""
    return to_type(values.cpu().numpy(), torch.empty(0, dtype=dtype).numpy().dtype)


def peak_of(dtype: torch.dtype, white: int = FULL_WHITE) -> int:
    """The value that counts as 1 in this type. For uint16 it is `white`."""
    return {torch.uint8: 255, torch.uint16: white}.get(dtype, 1)


def is_scaled(image: torch.Tensor) -> bool:
    """Whether `to_unit` suits it: it has 8 or 16 bits, or is floats in about 0..1."""
    return not image.is_floating_point() or bool(((image > -0.5) & (image < 1.5)).all())


def scaled(image: torch.Tensor) -> torch.Tensor:
    """Take floats and signed numbers in other units to 0..1, by their own range."""
    if is_scaled(image):
        return image
    image = image.nan_to_num(0, 0, 0)
    low = image.min().clamp(max=0)
    return (image - low) / (image.max() - low).clamp(min=1e-30)


def to_unit(images: torch.Tensor, white: int = FULL_WHITE) -> torch.Tensor:
    """A float32 copy in 0..1. That of uint16 is divided by `white`."""
    values = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return values.div_(peak_of(images.dtype, white))


def any_to_unit(image: torch.Tensor, least_white: int) -> torch.Tensor:
    """`to_unit` for an image in any units. In uint16, white is `least_white`, unless the image needs more bits."""
    return to_unit(scaled(image), white_of([image], least_white))


def as_saved(images: torch.Tensor, dtype: str, white: int = FULL_WHITE) -> torch.Tensor:
    """Clip and round values in 0..1 as a file of the named type would. In uint16, 1 is saved as `white`."""
    peak = peak_of(getattr(torch, dtype), white)
    return images if peak == 1 else (images.clamp(0, 1) * peak).round() / peak


def to_rgb8(image: torch.Tensor, least_white: int = FULL_WHITE) -> torch.Tensor:
    """Three channels of uint8. Other types are scaled as by `any_to_unit`, and not clipped."""
    if image.dtype != torch.uint8:
        image = any_to_unit(image, least_white).nan_to_num_().clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    return image if len(image) == 3 else image.repeat(3, 1, 1)


def resized(image: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Resize (channels, rows, columns) of uint8 or floats, bilinearly and with antialiasing."""
    if list(image.shape[1:]) == list(size):
        return image
    return F.interpolate(image[None], list(size), mode="bilinear", antialias=True)[0].contiguous()


def count_non_finite(array: np.ndarray) -> int:
    """Count the voxels that are NaN or infinite, or would be in float32."""
    if array.dtype.kind != "f":
        return 0
    return int(array.size - np.count_nonzero(np.abs(array) <= np.finfo(np.float32).max))


def shows_air(first_percentile: float) -> bool:
    """Whether an image's low end is that of air in Hounsfield units; no other common modality goes there."""
    return -4000 < first_percentile < -800
