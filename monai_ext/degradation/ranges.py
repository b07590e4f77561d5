"""Settings that are drawn: a number is fixed, a pair is a range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_ext.errors import SettingError
from monai_ext.utils import settings

Range = tuple[float, float]
Drawn = float | Sequence[float]
Rng = np.random.RandomState


def as_range(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> Range:
    """Check a number or a (low, high) pair against the bounds."""
    low, high = (settings.number(name, end, minimum, maximum) for end in settings.per_axis(name, value, 2))
    if low > high:
        raise SettingError(f"{name} must be (low, high), got {value!r}.")
    return low, high


def as_weights(name: str, value: Any, count: int) -> tuple[float, ...]:
    """Check the relative chances of `count` options."""
    if not isinstance(value, Sequence) or len(value) != count:
        raise SettingError(f"{name} must be a list of {count} weights, got {value!r}.")
    weights = tuple(settings.number(name, weight, 0) for weight in value)
    if not any(weights):
        raise SettingError(f"{name} needs a weight above 0, got {value!r}.")
    return weights


def pick(rng: Rng, weights: Sequence[float]) -> int:
    """Draw the number of an option; ten times faster than `rng.choice`."""
    left = rng.random_sample() * sum(weights)
    for number, weight in enumerate(weights):
        if (left := left - weight) < 0:
            return number
    return max(range(len(weights)), key=weights.__getitem__)


def draw_seed(rng: Rng) -> int:
    """A seed for a noise field, small enough to survive any JSON reader."""
    return int(rng.random_sample() * 2**53)
