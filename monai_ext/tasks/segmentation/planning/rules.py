"""The fixed rules of plan format 1, which the long preset and configs of that time keep."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.cases.scans.outliers import ranges_of
from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.cases.scans.units import is_other_modality
from monai_ext.errors import SettingError
from monai_ext.io.geometry import ANISOTROPY, resampled_shape
from monai_ext.io.pixels import shows_air
from monai_ext.io.planes import is_plane
from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.laterality import Positions
from monai_ext.utils import settings
from monai_ext.volumes.preprocessing import NORMALIZATIONS
from monai_ext.workflow.run import Run, from_settings

PATCH_VOXELS = 96**3
_SMALLEST_SIDE = 6  # of the deepest feature map
_FEATURES = (16, 32, 64, 128, 256, 320)
_BY_CHANNEL_NAME = {"cta": "ct", "nonorm": "none", **{kind: kind for kind in ("ct", "rescale_to_0_1", "rgb_to_0_1")}}
_SIDE_WORDS = {"left", "right", "l", "r", "lt", "rt", "lv", "rv", "la", "ra"}


def choose_spacing(all_stats: Sequence[CaseStatistics]) -> list[float]:
    """The median; for an axis that is much coarser than the others the 10th percentile, which keeps thin slices."""
    spacings = np.array([stats.spacing for stats in all_stats])
    target = np.median(spacings, axis=0)
    coarse = int(target.argmax())
    if target[coarse] > ANISOTROPY * np.delete(target, coarse).max():
        target[coarse] = max(np.quantile(spacings[:, coarse], 0.1), np.delete(target, coarse).max())
    return [float(f"{side:.5g}") for side in target]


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


def choose_strides(patch: Sequence[int], spacing: Sequence[float], must_divide: bool) -> list[list[int]]:
    """Halve the finest axes, level by level, for as long as two axes are long enough."""
    sides = np.array(patch, float)
    sizes = np.array(spacing, float)
    strides: list[list[int]] = []
    while len(strides) < len(_FEATURES) - 1:
        long_enough = sides >= 2 * (_SMALLEST_SIDE if strides else 1)
        if must_divide:
            long_enough &= sides % 2 == 0
        if strides and long_enough.sum() < 2:
            break
        stride = 1 + (long_enough & (sizes < 2 * sizes[long_enough].min(initial=math.inf)))
        strides.append(stride.tolist())
        sides = sides / stride
        sizes = sizes * stride
    return strides


def choose_patch(shape: Sequence[float], spacing: Sequence[float]) -> list[int]:
    """The median scan, cut along its longest side in mm until it fits `PATCH_VOXELS`, in multiples of the strides."""
    patch = np.ceil(shape)
    while patch.prod() > PATCH_VOXELS:
        patch[(patch * spacing * (patch > 1)).argmax()] -= 1
    total = np.prod(choose_strides(patch.tolist(), spacing, must_divide=False), axis=0)
    return [int(side) for side in np.maximum(1, patch // total) * total]


def choose_mirror_axes(given: Any, labels: Sequence[str]) -> list[Any]:
    """For "auto", left to right, the one axis along which bodies are near symmetric, unless a label names a side."""
    if str(given).lower() != "auto":
        return [] if given is None else np.ravel(given).tolist()
    words = {word.lower() for name in labels for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    unnamed = len(labels) > 2 and all(re.fullmatch(r"label_\d+", name) for name in labels[1:])
    return [] if words & _SIDE_WORDS or unnamed else [0]


def derive_network_args(
    name: str, given: Mapping[str, Any], patch: Sequence[int], spacing: Sequence[float]
) -> dict[str, Any]:
    """Arguments that make the two networks we plan for as deep as the patch allows."""
    strides = choose_strides(patch, spacing, must_divide=True)
    if name == "UNet":
        channels = list(_FEATURES[: len(strides) + 1])
        if "channels" in given:
            strides = (strides + [[1] * len(patch)] * len(_FEATURES))[: len(given["channels"]) - 1]
        return {**Plan.example().network_args, "channels": channels, "strides": strides}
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


def check_patch(patch: Sequence[int], shapes: np.ndarray, spacing: Sequence[float]) -> None:
    """Refuse one that is far larger than any of the scans' `shapes`."""
    if (patch > 2 * (largest := shapes.max(axis=0).astype(int))).any():
        raise SettingError(
            f"patch_size {patch} is over twice the largest scan, {largest.tolist()} voxels at {spacing} mm, so patches "
            "would be mostly padding. Lower it, or leave it unset."
        )


def check_parallel(plan: Plan, run: Run) -> None:
    """DynUNet passes its heads' outputs through one list, which DataParallel's replicas would share."""
    if plan.network_args.get("deep_supervision") and len(run.devices) > 1:
        raise SettingError("Deep supervision does not work with DataParallel. Use torchrun, with one device each.")


@from_settings
def make_plan(
    scans: LabeledScans,
    spacing: Any = None,
    normalization: Any = None,
    patch_size: Any = None,
    network_name: str | None = None,
    network_args: Mapping[str, Any] | None = None,
    mirror_axes: Any = None,
) -> Plan:
    """Derive what is not given from the training cases; a resumed run takes it from its saved plan instead.

    Args:
        scans: the checked data set. For evaluation the saved plan is returned as it is.
        spacing: mm, one number or three.
        normalization: a `kind` of the plan's, or a dictionary of `low`, `high`, `mean` and `std`; or one per channel.
        patch_size: voxels, one number or three.
        network_name: a class in `monai.networks.nets`; by default a residual UNet as deep as the patch allows.
        network_args: its arguments, without dimensions and channels. They replace the derived ones.
        mirror_axes: 0, 1 and 2 are the R, A and S axes; see `choose_mirror_axes` for "auto".
    """
    saved = scans.saved_plan
    all_stats = [stats for _, stats in scans.train]
    scans.run.fill_in(max_epochs=20, val_interval=5)
    if scans.run.mode != "train" and saved is not None:
        return saved.logged()
    if scans.regions is not None or is_plane(scans.train[0][0].images[0]):
        raise SettingError(
            "This config plans for volumes with plain labels. Use train.json from `monai-ext new` alone."
        )
    if unused := [name for name in ("train_time", "gpu_memory") if scans.run.settings.get(name) is not None]:
        raise SettingError(
            f"This run has the fixed plan of the long preset or of an earlier release. Leave out {unused[0]}."
        )
    spacing, patch_size, network_name, network_args, mirror_axes = map(
        settings.literal, (spacing, patch_size, network_name, network_args, mirror_axes)
    )
    normalization = None if str(normalization).lower() == "null" else normalization
    if not isinstance(network_args or {}, Mapping):
        raise SettingError(f"network_args must be a dictionary, as in \"{{'name': 1}}\"; got {network_args!r}.")
    if saved is not None and len(saved.channels) == len(scans.channels):
        spacing = spacing or saved.spacing
        patch_size = patch_size or saved.patch_size
        normalization = normalization or saved.normalization
        if network_name in (None, saved.network_name):
            network_name = saved.network_name
            network_args = {**saved.network_args, **(network_args or {})}

    spacing = settings.per_axis("spacing", choose_spacing(all_stats) if spacing is None else spacing, 3)
    spacing = [settings.positive("spacing", side) for side in spacing]
    shapes = np.array([resampled_shape(stats.shape, stats.spacing, spacing) for stats in all_stats])
    patch = choose_patch(np.median(shapes, axis=0).tolist(), spacing) if patch_size is None else patch_size
    patch = [settings.integer("patch_size", side) for side in settings.per_axis("patch_size", patch, 3)]
    check_patch(patch, shapes, spacing)
    axes = choose_mirror_axes(mirror_axes, scans.labels.names)
    if str(mirror_axes).lower() == "auto" and saved is not None:
        axes = saved.mirror_axes
    elif str(mirror_axes).lower() == "auto" and Positions(all_stats, scans.labels.values[1:]).left_and_right() != []:
        axes = []
    arguments = derive_network_args(network_name or "UNet", network_args or {}, patch, spacing)
    plan = Plan(
        labels=scans.labels.as_dict(),
        channels=scans.channels,
        spacing=spacing,
        normalization=choose_normalization(all_stats, scans.channels, normalization, scans.has_guessed_channels),
        patch_size=patch,
        network_name=network_name or "UNet",
        network_args=json.loads(json.dumps({**arguments, **(network_args or {})})),
        ignore_label=scans.ignore_label,
        train_cases=[case.name for case, _ in scans.train],
        validation_cases=[case.name for case, _ in scans.validation],
        mirror_axes=axes,
        training_ranges=ranges_of(all_stats),
    )
    check_parallel(plan, scans.run)
    return plan.logged()
