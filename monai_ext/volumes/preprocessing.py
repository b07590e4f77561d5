"""Normalizing and resampling one channel of a scan, with as few copies of it as can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from monai_ext.io.geometry import resize, resize_labels

NORMALIZATIONS = ("ct", "volume", "color", "none", "rescale_to_0_1", "rgb_to_0_1")
_LEVELS = 9
_EQUALIZED_SHARE = 0.75
_VALUES_AT_ONCE = 2**20
_NEGLIGIBLE = 1e-12  # a spline's far weights would be subnormal, which an Intel processor is many times slower at


def index_of(box: Iterable[Sequence[int]]) -> tuple[Any, ...]:
    """For an array's last axes, for each of which the `box` has the first index and the end."""
    return (..., *itertools.starmap(slice, box))


def _parts(values: np.ndarray) -> list[np.ndarray]:
    """The values in flat parts that are cheap to copy; views, if the array is contiguous."""
    return np.array_split(values.reshape(-1), 1 + values.size // _VALUES_AT_ONCE)


def equalized_levels(levels: Sequence[float]) -> np.ndarray:
    """The rising `levels`, moved most of the way to even spacing."""
    even = np.linspace(levels[0], levels[-1], len(levels))
    return _EQUALIZED_SHARE * even + (1 - _EQUALIZED_SHARE) * np.array(levels)


def _equalize(values: np.ndarray, levels: Sequence[float]) -> None:
    """In place, move the `levels` to their `equalized_levels`, and all between them along."""
    moved = equalized_levels(levels)
    for part in _parts(values):
        part[:] = np.interp(part, levels, moved)


def with_levels(rule: Mapping[str, Any], foreground: np.ndarray) -> dict[str, Any]:
    """A "ct" rule that also gives more of its range to the values that are common in the `foreground`."""
    values = np.clip(foreground, rule["low"], rule["high"])
    inner = np.quantile(values, np.linspace(0, 1, _LEVELS)[1:-1])
    levels = sorted({rule["low"], *(float(f"{level:.5g}") for level in inner), rule["high"]})
    _equalize(values, levels)
    mean, deviation = (float(f"{figure:.5g}") for figure in (values.mean(), values.std() or rule["std"]))
    return {**rule, "mean": mean, "std": deviation, "levels": levels}


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """NumPy's own deviation would copy a large scan in double precision."""
    mean = float(values.mean(dtype=np.float64))
    squares = sum(float(np.square(part - np.float64(mean)).sum()) for part in _parts(values))
    return mean, (squares / values.size) ** 0.5


def with_shared_figures(channels: Sequence[np.ndarray], rules: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Give the channels of the kind "color" one mean and one deviation, so that their differences stay."""
    colors = [channel for channel, rule in zip(channels, rules, strict=True) if rule["kind"] == "color"]
    mean, deviation = _mean_and_deviation(np.nan_to_num(np.stack(colors))) if colors else (0, 1)
    return [{**rule, "mean": mean, "std": deviation} if rule["kind"] == "color" else rule for rule in rules]


def normalized(channel: np.ndarray, rule: Mapping[str, Any], mask: np.ndarray | None = None) -> np.ndarray:
    """A float32 copy. Voxels that are not finite, which only inference lets through, get the darkest value.

    With a `mask`, the kind "volume" takes its figures from inside that, and sets the outside to 0, unless the rule's
    `is_masked` is false.
    """
    may_be_infinite = channel.dtype.kind == "f"
    kind = rule["kind"]
    channel = channel.astype(np.float32, order="C")
    if may_be_infinite and not (finite := np.isfinite(channel)).all():
        channel[~finite] = channel[finite].min() if finite.any() else 0
    if kind == "none":
        return channel
    mask = mask if kind == "volume" and rule.get("is_masked", True) and mask is not None and mask.any() else None
    if kind == "ct":
        np.clip(channel, rule["low"], rule["high"], out=channel)
        if "levels" in rule:
            _equalize(channel, rule["levels"])
    if kind in ("ct", "color"):
        mean = rule["mean"]
        deviation = rule["std"]
    elif kind == "rescale_to_0_1":
        mean = float(channel.min())
        deviation = float(channel.max()) - mean
    elif kind == "rgb_to_0_1":
        mean = 0
        deviation = 255
    else:
        mean, deviation = _mean_and_deviation(channel if mask is None else channel[mask])
    channel -= np.float32(mean)
    channel /= np.float32(deviation or 1)
    if mask is not None:
        channel *= mask
    return channel


def resampled(channel: np.ndarray, shape: Sequence[int], thick_axis: int) -> torch.Tensor:
    """(1, X, Y, Z), linearly. Along the `thick_axis`, unless that is -1, each slice is the nearest one."""
    within = [
        old if axis == thick_axis else new for axis, (old, new) in enumerate(zip(channel.shape, shape, strict=True))
    ]
    return torch.from_numpy(resize_labels(resize(torch.from_numpy(channel)[None], within).numpy(), shape))


def _spline_matrix(old: int, new: int) -> torch.Tensor:
    """(new, old): the cubic spline through `old` values, at `new` places between the same outer faces."""
    matrix = ndimage.zoom(np.eye(old), (new / old, 1), order=3, mode="nearest", grid_mode=True)
    matrix[np.abs(matrix) < _NEGLIGIBLE] = 0
    return torch.from_numpy(matrix).float()


def resampled_by_splines(channel: np.ndarray, shape: Sequence[int], thick_axis: int) -> torch.Tensor:
    """Like `resampled`, with cubic splines. Values stay in the range of the channel, or of their thick slice."""
    values = torch.from_numpy(np.ascontiguousarray(channel))
    within = [axis for axis in range(3) if axis != thick_axis]
    low = values.amin(within, keepdim=True)
    high = values.amax(within, keepdim=True)
    for axis in sorted(within, key=lambda axis: shape[axis] / channel.shape[axis]):  # shrinking first saves work
        if shape[axis] != channel.shape[axis]:
            values = (values.movedim(axis, -1) @ _spline_matrix(channel.shape[axis], shape[axis]).T).movedim(-1, axis)
    return torch.from_numpy(resize_labels(values.clamp(low, high).contiguous().numpy()[None], shape))
