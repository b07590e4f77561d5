"""A scan's planes in gray, in a range of values that shows the structure in question."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from PIL import Image

from monai_ext.reports.views import Planes, View

_AIR = -800
_SOFT_TISSUE = (-160, 260)  # in Hounsfield units


def joined(planes: Iterable[np.ndarray]) -> np.ndarray:
    """The values of all planes in one row."""
    return np.concatenate(list(planes), axis=None)


def _gray_range(values: np.ndarray, subject: np.ndarray) -> tuple[float, float]:
    """Nearly all values or, of a CT, those of soft tissue and of the `subject` in question."""
    low, high = np.quantile(values, (0.005, 0.995))
    if low > _AIR or high < _SOFT_TISSUE[0]:
        return low, high
    first, third = np.quantile(subject, (0.25, 0.75)) if len(subject) else (0, 0)
    return min(_SOFT_TISSUE[0], first - 200), max(_SOFT_TISSUE[1], third + 100)


def backdrops(planes: Planes, image: np.ndarray | None, subject: np.ndarray) -> list[Image.Image]:
    """Each view's plane of the image, or black. `subject` says which of their `joined` voxels must show."""
    if image is None:
        return [Image.new("RGB", planes.size)] * len(planes.views)
    cuts = planes.cut(image.reshape(-1, *planes.shape))
    cuts = [np.nan_to_num(cut.astype(np.float32), posinf=0, neginf=0) for cut in cuts]
    low, high = _gray_range(joined(cuts), joined(cut[0] for cut in cuts)[subject])
    return list(map(View.smooth, planes.views, ((cut - low) / (high - low or 1) for cut in cuts)))
