"""Whether a scan's intensities are in the units of other scans. A model of CT takes Hounsfield units on trust."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.io.pixels import shows_air

AIR = -1024  # scanners pad with lower values
ADVICE = "Convert it, as by its rescale slope and intercept. If it is right as it is, set --check_units false."
_SHARES = (0.01, *np.arange(1, 20) / 20, 0.999)
_SAMPLED_VOXELS = 200_000
_OTHER_SCALE = 5

Profile = Sequence[float]


def thinned(values: np.ndarray) -> np.ndarray:
    """An even sample, large enough for quantiles."""
    flat = values.ravel(order="K")
    return flat[:: len(flat) // _SAMPLED_VOXELS | 1].astype(np.float64)


def profile_of(channel: np.ndarray) -> list[float]:
    """The 1st, 5th, 10th, ..., 95th and 99.9th percentile of the finite values; empty if there are none."""
    values = thinned(channel)
    values = np.sort(values[np.isfinite(values)])  # quicker than NumPy's own search for so many quantiles
    return np.quantile(values, _SHARES).tolist() if len(values) else []


def describe(profile: Profile) -> str:
    """Its ends, for a message."""
    return f"{profile[0]:.4g} to {profile[-1]:.4g}"


def _count(profile: Profile, low: float, high: float) -> int:
    return sum(low <= value <= high for value in profile)


def has_offset_tissue(profile: Profile) -> bool:
    """Whether much of it lies where soft tissue does if 1,024 is added, and less between there and real soft tissue."""
    return _count(profile, 850, 1250) >= max(2, _count(profile, 200, 850) + 1)


def _has_misplaced_air(profile: Profile) -> bool:
    """Its darkest seventh is even, as air is, but too bright for air."""
    return -800 < profile[0] < -200 and profile[3] - profile[0] < 50


def _is_stretched(profile: Profile) -> bool:
    """Its darkest twentieth is far below air, and is no padding, which would be constant."""
    return profile[0] < profile[1] < -1300


def may_be_hounsfield(profile: Profile) -> bool:
    """Whether it reaches from fat or air up to soft tissue, with any air where air belongs. A part of a scan may."""
    spans_tissue = profile[0] < -20 and profile[-1] > 0 and profile[len(profile) // 2] < 400
    return spans_tissue and not _has_misplaced_air(profile) and not _is_stretched(profile)


def is_other_modality(profile: Profile) -> bool:
    """Whether it is neither in Hounsfield units nor a CT with the usual offset, as an MRI is."""
    return bool(profile) and profile[0] < profile[-1] and not (may_be_hounsfield(profile) or has_offset_tissue(profile))


def _leaves_range(profile: Profile, ranges: Mapping[str, Any], channel: int, margin: float) -> bool:
    """Whether it is shifted by over `margin` against all training cases, or stretched."""
    low = max(profile[0], AIR) if shows_air(profile[0]) else profile[0]
    least_low, most_low = ranges["low"][channel]
    least_high, most_high = ranges["high"][channel]
    least_span, most_span = ranges["span"][channel]
    is_higher = low > most_low + margin or profile[-3] > most_high + margin
    is_lower = low < least_low - margin or (profile[-1] < least_high - margin and profile[2] < least_low - margin)
    return is_higher or is_lower or not least_span / _OTHER_SCALE <= profile[-1] - low <= most_span * _OTHER_SCALE


def has_other_units(profile: Profile, rule: Mapping[str, Any], ranges: Mapping[str, Any], channel: int) -> bool:
    """Whether a model would misread a channel.

    Args:
        profile: of the channel.
        rule: the plan's normalization for it.
        ranges: the plan's `training_ranges`. If it has none, only its rule for CT counts.
        channel: its number.
    """
    low = profile[0]
    high = profile[-1]
    if low == high:  # a blank scan has no units
        return False
    if not ranges:
        if rule["kind"] != "ct":
            return False
        is_offset = low >= 0 and high > -AIR and rule["mean"] < -AIR / 2
        return is_offset or high - low < (rule["high"] - rule["low"]) / (2 * _OTHER_SCALE)
    least_low, most_low = ranges["low"][channel]
    least_span = ranges["span"][channel][0]
    if rule["kind"] in ("volume", "color", "rescale_to_0_1"):  # these take out any scale and offset
        return shows_air(low) and least_low > AIR / 2 and least_span > 0
    if rule["kind"] != "ct":
        return _leaves_range(profile, ranges, channel, least_span / 2)
    if has_offset_tissue(profile) and channel in ranges.get("without_offset_tissue", ()):
        return True
    if may_be_hounsfield(profile) and least_low < -20:
        return False
    is_stretched = shows_air(most_low) and (_is_stretched(profile) or _has_misplaced_air(profile))
    return is_stretched or _leaves_range(profile, ranges, channel, min(least_span, -AIR) / 2)
