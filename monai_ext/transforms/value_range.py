"""The range of values that a degradation measures itself against."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from monai_ext.degradation.ranges import as_range
from monai_ext.errors import DataError, SettingError

ValueRange = Sequence[float] | str | None
_BY_TYPE = {torch.uint8: (0.0, 255.0), torch.uint16: (0.0, 65535.0)}
_TOLERANCE = 1e-3  # of the range, for rounding in earlier transforms


def check_value_range(value: Any) -> ValueRange:
    """Check the `value_range` argument."""
    if value is None or value == "image":
        return value
    if isinstance(value, str) or (ends := as_range("value_range", value))[0] == ends[1]:
        raise SettingError(f"value_range must be (low, high), 'image' or None; got {value!r}.")
    return ends


def find_range(
    rows: torch.Tensor, dtype: torch.dtype, stated: ValueRange, name: object, with_zero: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest value and the span for each of (rows, values).

    On a CPU, values outside the stated range are an error. An accelerator cannot report them without stalling, so
    there the range grows to hold them. Either way nothing is clipped.

    Args:
        rows: float32.
        dtype: the type that the data came in; it gives the range when none is `stated`.
        stated: the checked `value_range`.
        name: for messages.
        with_zero: stretch an image's own range to 0.
    """
    on_cpu = rows.device.type == "cpu"
    least, most = torch.stack([torch.stack(row.aminmax()) for row in rows]).T if on_cpu else rows.aminmax(dim=1)
    found = (least.min().item(), most.max().item()) if on_cpu else None
    if found and not math.isfinite(sum(found)):
        raise DataError(f"{name} has NaN or infinite values, which degradation would spread. Replace them first.")
    if isinstance(stated, str):
        low = least.clamp(max=0) if with_zero else least
        return low, most - low
    low_end, high_end = stated or _BY_TYPE.get(dtype, (0.0, 1.0))
    slack = _TOLERANCE * (high_end - low_end)
    if found and (found[0] < low_end - slack or found[1] > high_end + slack):
        raise DataError(
            f"{name} has values from {found[0]:g} to {found[1]:g}, outside {low_end:g}..{high_end:g}. Scale it, or "
            "pass value_range=(low, high), or value_range='image' to use each image's own."
        )
    low = least.clamp(max=low_end)
    return low, most.clamp(min=high_end) - low


class UnitScale:
    """Takes each sample of a float32 batch to 0..1, and results back to its units; see `find_range`."""

    def __init__(self, images: torch.Tensor, dtype: torch.dtype, stated: ValueRange, name: object) -> None:
        self.images = images
        self._ends = None
        if images.is_cpu and (stated or _BY_TYPE.get(dtype, (0, 1))) == (0, 1):
            least, most = images.aminmax()
            if least.item() >= 0 and most.item() <= 1:
                return
        low, span = (
            end.view(-1, *[1] * (images.ndim - 1)) for end in find_range(images.flatten(1), dtype, stated, name)
        )
        self.images = (images - low).div_(torch.where(span > 0, span, 1))
        self._ends = (low, span)

    def back(self, images: torch.Tensor) -> torch.Tensor:
        return images if self._ends is None else torch.addcmul(self._ends[0], images, self._ends[1])
