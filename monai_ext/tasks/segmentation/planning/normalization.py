"""Choosing how each channel is normalized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.cases.scans.units import is_other_modality
from monai_ext.errors import SettingError
from monai_ext.io.pixels import shows_air
from monai_ext.utils import settings
from monai_ext.volumes.preprocessing import NORMALIZATIONS, with_levels

_BY_CHANNEL_NAME = {"cta": "ct", "nonorm": "none", **{kind: kind for kind in ("ct", "rescale_to_0_1", "rgb_to_0_1")}}


def choose_normalization(
    all_stats: Sequence[CaseStatistics], names: Sequence[str], given: Any, are_guessed: bool = False
) -> list[dict[str, Any]]:
    """A channel is CT if it is named so or, having no name or a guessed one, if all its scans seem to be CT."""
    rules = []
    for channel, (name, kind) in enumerate(
        zip(names, settings.per_axis("normalization", given, len(names)), strict=True)
    ):
        if isinstance(kind, Mapping):
            rules.append({"kind": "ct", **kind})
            continue
        if kind is None:
            is_unnamed = are_guessed or name == f"channel_{channel}"
            has_air = is_unnamed and shows_air(float(np.median([s.low[channel] for s in all_stats])))
            is_mixed = any(is_other_modality(own) for s in all_stats for own in s.profiles[channel : channel + 1])
            kind = "ct" if has_air and not is_mixed else _BY_CHANNEL_NAME.get(name.strip().lower(), "volume")
        rule: dict[str, Any] = {"kind": settings.choice("normalization", kind, NORMALIZATIONS)}
        if rule["kind"] == "rgb_to_0_1" and any(s.low[channel] < 0 or s.high[channel] > 255 for s in all_stats):
            raise SettingError("The normalization rgb_to_0_1 is for values from 0 to 255. Use rescale_to_0_1.")
        if rule["kind"] == "ct":
            values = np.concatenate([stats.foreground[channel] for stats in all_stats])
            low, high = np.quantile(values, (0.005, 0.995))
            if low == high:  # clipping to one value would erase the image
                low = low - 100
                high = high + 100
            numbers = {"low": low, "high": high, "mean": values.mean(), "std": values.std() or 100}
            rule |= {key: float(f"{value:.5g}") for key, value in numbers.items()}
        rules.append(rule)
    return rules


def equalized(rules: Sequence[dict[str, Any]], all_stats: Sequence[CaseStatistics]) -> list[dict[str, Any]]:
    """The rules with CT's histograms equalized. Beside bone, soft tissues differ by too little for a short run."""
    changed = list(rules)
    for channel, rule in enumerate(rules):
        if rule["kind"] == "ct":
            changed[channel] = with_levels(rule, np.concatenate([stats.foreground[channel] for stats in all_stats]))
    return changed
