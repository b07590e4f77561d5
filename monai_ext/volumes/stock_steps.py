"""Normalizing a scan with MONAI's own intensity transforms, for weights that were trained behind those.

The `steps` of a normalization are components as in a bundle, without `keys`. `RESAMPLING` has its place among them,
since clipping, and a scan's own mean and ends, give other values before it than after it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms

from monai_ext.errors import SettingError
from monai_ext.volumes.preprocessing import normalized

Step = Mapping[str, Any]

RESAMPLING = {"_target_": "Spacingd"}
INTENSITY_TRANSFORMS = (
    "ClipIntensityPercentilesd",
    "NormalizeIntensityd",
    "ScaleIntensityd",
    "ScaleIntensityRanged",
    "ScaleIntensityRangePercentilesd",
    "ShiftIntensityd",
    "ThresholdIntensityd",
)
_EVALUATED = re.compile(r'"[$@%_]')


def built(step: Step) -> Any:
    """The transform of a step, for the key "image". A plan is data, so it can name only `INTENSITY_TRANSFORMS`."""
    arguments = dict(step)
    name = arguments.pop("_target_", None)
    if name not in INTENSITY_TRANSFORMS:
        raise SettingError(f"A normalization's step must be one of {', '.join(INTENSITY_TRANSFORMS)}; got {name!r}.")
    if _EVALUATED.search(json.dumps(arguments)):  # by the config of an export
        raise SettingError(f"The arguments of a normalization's {name} must be plain values; got {arguments}.")
    return getattr(transforms, name)(keys="image", **arguments)


def around_resampling(rules: Sequence[Mapping[str, Any]]) -> tuple[list[Step], list[Step]]:
    """The steps of a plan's normalization before and after the resampling. All channels share them."""
    steps = list(rules[0].get("steps", [RESAMPLING]))
    place = steps.index(RESAMPLING)
    return steps[:place], steps[place + 1 :]


def _applied(steps: Sequence[Step], image: torch.Tensor) -> torch.Tensor:
    for step in steps:
        image = built(step)({"image": image})["image"].as_subclass(torch.Tensor)
    return image


def through_steps(
    channels: Sequence[np.ndarray], rules: Sequence[Mapping[str, Any]], resample: Callable[[np.ndarray], torch.Tensor]
) -> torch.Tensor:
    """(channels, X, Y, Z), float32, after the steps of the `rules`. `resample` gives (1, X, Y, Z) for one channel."""
    before, after = around_resampling(rules)
    image = torch.from_numpy(np.stack([normalized(channel, {"kind": "none"}) for channel in channels]))
    image = _applied(before, image)
    image = torch.cat([resample(channel) for channel in image.numpy()])
    return _applied(after, image)
