"""The arguments that make MONAI's `UNet` and `DynUNet` as deep as a patch allows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_SMALLEST_SIDE = 6  # of the deepest feature map
_FEATURES = (16, 32, 64, 128, 256, 320)


def choose_strides(patch: Sequence[int], spacing: Sequence[float]) -> list[list[int]]:
    """Halve the finest axes, level by level, for as long as two axes are long enough."""
    sides = np.array(patch, float)
    sizes = np.array(spacing, float)
    strides: list[list[int]] = []
    while len(strides) < len(_FEATURES) - 1:
        long_enough = sides >= 2 * (_SMALLEST_SIDE if strides else 1)
        long_enough &= sides % 2 == 0
        if strides and long_enough.sum() < 2:
            break
        stride = 1 + (long_enough & (sizes < 2 * sizes[long_enough].min(initial=math.inf)))
        strides.append(stride.tolist())
        sides = sides / stride
        sizes = sizes * stride
    return strides


def derive_network_args(
    name: str, given: Mapping[str, Any], patch: Sequence[int], spacing: Sequence[float]
) -> dict[str, Any]:
    """The arguments of the network `name` that follow from the patch, and from those that are `given`."""
    strides = choose_strides(patch, spacing)
    if name == "UNet":
        channels = list(_FEATURES[: len(strides) + 1])
        if "channels" in given:
            strides = (strides + [[1] * len(patch)] * len(_FEATURES))[: len(given["channels"]) - 1]
        return {"channels": channels, "strides": strides, "num_res_units": 2, "norm": "batch", "act": "leakyrelu"}
    if name == "DynUNet":
        strides += [[1] * len(patch)] * (2 - len(strides))  # it needs three levels
        return {
            "kernel_size": [3] * (len(strides) + 1),
            "strides": [[1] * len(patch), *strides],
            "upsample_kernel_size": strides,
            "filters": list(_FEATURES[: len(strides) + 1]),
            "norm_name": "batch",
            "deep_supervision": len(strides) > 1,
            "deep_supr_num": min(2, max(1, len(strides) - 1)),
        }
    return {}
