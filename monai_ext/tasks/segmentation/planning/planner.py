"""Planning a run for its data, its device and its time."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.cases.scans.outliers import ranges_of
from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.engines.precision import Precision
from monai_ext.errors import SettingError
from monai_ext.io.geometry import sides_text
from monai_ext.io.planes import is_plane
from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning import sizing
from monai_ext.tasks.segmentation.planning.laterality import MOST_COMPARED_LABELS, Positions
from monai_ext.tasks.segmentation.planning.recipes import (
    DEFAULT_WORK,
    FULL_EPOCH_LENGTH,
    FULL_STEPS,
    Request,
    given_levels,
    sized,
)
from monai_ext.tasks.segmentation.planning.rules import check_parallel, check_patch, choose_normalization, make_plan
from monai_ext.tasks.segmentation.planning.trials import real_step_seconds
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.utils.memory import GB, keep_freed_memory, total_bytes
from monai_ext.volumes.preprocessing import with_levels
from monai_ext.workflow.plan import PLANNED_NETWORK
from monai_ext.workflow.run import Run, from_settings

_CROP_BELOW = 0.75  # the share of the median scan that is not padding
_TRAINING_SHARE = 0.85  # of the time; the rest validates
_VALIDATED_ONCE_SECONDS = 900
_TRIAL_SECONDS = 0.5
_FULL_FROM_STEPS = FULL_STEPS / 10
_GPU_VOXELS_A_SECOND = 1e8  # only where the first trial starts from
_IN_RECIPES = "$bool(@plan.recipe)"
_LOADER_INTENSITIES = [
    {"_disabled_": _IN_RECIPES, "keys": "image", name: 0.1, "prob": 0.5} for name in ("factors", "offsets")
]

logger = logging.getLogger(__name__)


def _fingerprint(all_stats: Sequence[CaseStatistics], values: Sequence[int], crop: bool) -> sizing.Fingerprint:
    lengths: dict[int, list[np.ndarray]] = {value: [] for value in values}
    for stats in all_stats:
        for value, count, runs in zip(stats.values, stats.counts, stats.runs, strict=True):
            lengths.get(value, []).append(count / np.array(runs) * stats.spacing)
    thickness = np.min([np.median(own, axis=0) for own in lengths.values() if own], axis=0)
    shapes = [stats.content if crop else stats.shape for stats in all_stats]
    return sizing.Fingerprint(np.array([stats.spacing for stats in all_stats]), np.array(shapes), thickness)


def _refuse_confused_twins(plan: Plan, positions: Positions) -> None:
    """A flip that does not exchange two twins teaches the network that either lies on either side."""
    names = {value: name for name, value in plan.labels.items()}
    for one, other in positions.twins():
        raise SettingError(
            f"mirror_axes has 0, which would put {names[one]} where {names[other]} lies. With these labels the two "
            "cannot be exchanged in a flip, so the model would confuse them. Leave 0 out of mirror_axes."
        )


def _mirroring(plan: Plan, positions: Positions, given: Any, is_picture: bool, is_new: bool) -> dict[str, Any]:
    """The plan's fields for the axes that are flipped and the labels that then change places, with the reason."""
    pairs = positions.left_and_right()
    if plan.regions and pairs:
        pairs = None
    if given is None or str(given).lower() == "auto":
        axes = []
        if pairs is not None and plan.flat_axis != 0:
            axes.append(0)
        if is_picture and not positions.has_order(1):
            axes.append(1)
        reason = "no label ends on a wrong side"
        if len(positions.values) > MOST_COMPARED_LABELS:
            reason = f"over {MOST_COMPARED_LABELS} labels are not searched for left and right"
        elif pairs is None:
            reason = "labels keep to one side and have no partner there"
    else:
        axes = [settings.choice("mirror_axes", axis, range(3)) for axis in np.ravel(given).tolist()]
        reason = "as set"
        if 0 in axes and pairs is None and plan.flat_axis != 0:
            if is_new:
                _refuse_confused_twins(plan, positions)
            job_logger.warning("mirror_axes has 0, so labels that keep to one side are trained on both.")
    names = {value: name for name, value in plan.labels.items()}
    swapped = [[names[value] for value in pair] for pair in pairs or ()] if 0 in axes and plan.flat_axis != 0 else []
    plain = [axis for axis in axes if axis != plan.flat_axis and not (axis == 0 and swapped)]
    return {"mirror_axes": plain, "swapped_labels": swapped, "reasons": {**plan.reasons, "mirror_axes": reason}}


def _of_data(scans: LabeledScans, all_stats: Sequence[CaseStatistics]) -> dict[str, Any]:
    """The fields that the data set dictates."""
    return {
        "labels": scans.labels.as_dict(),
        "channels": scans.channels,
        "ignore_label": scans.ignore_label,
        "regions": {} if scans.regions is None else scans.regions.members,
        "painted": None if scans.regions is None else scans.regions.painted,
        "train_cases": [case.name for case, _ in scans.train],
        "validation_cases": [case.name for case, _ in scans.validation],
        "training_ranges": ranges_of(all_stats),
    }


def _three(name: str, value: Any, check: Any) -> list[Any] | None:
    """Two numbers are for a 2D image's columns and rows."""
    if value is None:
        return None
    value = [*value, 1] if isinstance(value, list | tuple) and len(value) == 2 else value
    return [check(name, side) for side in settings.per_axis(name, value, 3)]


def outline(scans: LabeledScans, chosen: Mapping[str, Any]) -> tuple[Plan, Request]:
    """All of a plan that depends on neither device nor time, and the user's `chosen` settings as a request."""
    all_stats = [stats for _, stats in scans.train]
    is_picture = is_plane(scans.train[0][0].images[0])
    kept = float(np.median([math.prod(stats.content) / math.prod(stats.shape) for stats in all_stats]))
    crop = kept < _CROP_BELOW and not is_picture and not any(stats.cuts_labels for stats in all_stats)
    values = sorted({value for stats in all_stats for value in stats.values} - {0, scans.ignore_label})
    data = _fingerprint(all_stats, values, crop)
    spacing = _three("spacing", chosen.get("spacing"), settings.positive)
    patch = _three("patch_size", chosen.get("patch_size"), settings.integer)
    flat = sizing.flat_axis(data, spacing or sizing.native_spacing(data))
    if patch is not None and np.ndim(chosen["patch_size"]) and not is_picture:
        flat = patch.index(1) if 1 in patch else None
    reasons = {
        "crop": f"{kept:.0%} of the median scan lies in the box around its contents",
        "spacing": "as set" if spacing else "the median; for few, thick slices, the 10th percentile across them",
        "normalization": "as set"
        if chosen.get("normalization")
        else "by the channel's name, or by air in a CT's units",
    }
    if is_picture and not spacing:
        reasons["spacing"] = "images have no pixel size, so a pixel counts as 1 mm"
    rules = choose_normalization(all_stats, scans.channels, chosen.get("normalization"), scans.has_guessed_channels)
    if is_picture and rules == [{"kind": "volume"}] * 3 and not chosen.get("normalization"):
        rules = [{"kind": "color"} for _ in rules]
        reasons["normalization"] = "each image's own, keeping its colors"
    plan = Plan(
        **_of_data(scans, all_stats),
        spacing=spacing or sizing.native_spacing(data),
        normalization=rules,
        patch_size=[1] * 3,
        network_name="",
        network_args={},
        flat_axis=flat,
        crop=crop,
        takes_pictures=is_picture and len(scans.train[0][0].images) == 1,
        reasons=reasons,
    )
    if patch is not None:
        check_patch(
            [1 if axis == flat else side for axis, side in enumerate(patch)], data.shapes_at(plan.spacing), plan.spacing
        )
    positions = Positions(all_stats, values)
    mirroring = _mirroring(plan, positions, chosen.get("mirror_axes"), is_picture, scans.saved_plan is None)
    plan = dataclasses.replace(plan, **mirroring)
    request = Request(data, None, None, keeps_spacing=spacing is not None, patch_size=patch)
    request.network_name = chosen.get("network_name")
    request.network_args = chosen.get("network_args") or {}
    return plan, request


def _timed(plan: Plan, request: Request, run: Run, seconds: float) -> Plan:
    """The full recipe if the time gives it enough steps, and else the short one for the speed that a trial shows."""

    def step_seconds(candidate: Plan) -> float:
        own = real_step_seconds(candidate, candidate.batch_share, run.device, run.settings.get("amp"), _TRIAL_SECONDS)
        return max(run.world.gather(own))

    if run.device.type == "cuda":
        with contextlib.suppress(SettingError):  # what is set may still fit the short recipe
            full = _tried(plan, dataclasses.replace(request), run)
            if (steps := seconds / step_seconds(full)) >= _FULL_FROM_STEPS:
                epochs = round(steps / FULL_EPOCH_LENGTH)
                reasons = full.reasons | {"steps": "what the time allows"}
                return dataclasses.replace(full, max_epochs=epochs, steps=epochs * FULL_EPOCH_LENGTH, reasons=reasons)
    request.work = DEFAULT_WORK if run.device.type == "cpu" else _GPU_VOXELS_A_SECOND * seconds
    first = _tried(plan, request, run)
    voxels = first.batch_share * request.spread * math.prod(first.patch_size)
    speed = voxels / step_seconds(first) * request.work / request.voxels
    request.work = 2 ** (round(2 * math.log2(speed * seconds)) / 2)  # in steps, so that noise seldom changes the plan
    return _tried(plan, request, run)


def _tried(plan: Plan, request: Request, run: Run) -> Plan:
    """`sized`, and on a GPU made smaller until a real step fits on every rank."""
    while True:
        candidate = sized(plan, request)
        fits = True
        if run.device.type != "cuda" or request.has_own_network:
            return candidate
        try:
            real_step_seconds(candidate, candidate.batch_share, run.device, run.settings.get("amp"), 0)
        except torch.OutOfMemoryError:
            fits = False
        except (RuntimeError, ValueError):  # the network does not take the patch, which its own check will say
            pass
        torch.cuda.empty_cache()
        if all(run.world.gather(fits)):
            return candidate
        request.memory = 0.8 * min(request.memory or math.inf, candidate.memory_gb * GB)
        job_logger.warning("A trial step ran out of memory. Planning for %.3g GB instead.", request.memory / GB)


def _check_depth(plan: Plan, request: Request) -> None:
    """Levels need sides that can be halved, and a patch that was set is not rounded."""
    if request.patch_size is None or plan.network_name != "ResidualUNet" or "strides" in request.network_args:
        return
    patch = plan.network_patch
    spacing = [plan.spacing[axis] for axis in plan.axes]
    possible = sizing.levels_for(
        patch, spacing, given_levels(request.network_args) or request.most_levels(len(patch)), False
    )
    if (possible.total >= 4 * np.prod([[1] * len(patch), *plan.network_args["strides"]], axis=0)).any():
        job_logger.warning(
            "patch_size %s cannot be halved often enough, so the network is shallow and sees little. Try %s.",
            sides_text(patch),
            sides_text(np.rint(patch / possible.total) * possible.total),
        )


def _equalized(plan: Plan, scans: LabeledScans) -> Plan:
    """Beside bone, soft tissues differ by little, and a short run is slow to find that out."""
    rules = [
        with_levels(rule, np.concatenate([stats.foreground[channel] for _, stats in scans.train]))
        if rule["kind"] == "ct"
        else rule
        for channel, rule in enumerate(plan.normalization)
    ]
    if rules == plan.normalization:
        return plan
    reason = f"{plan.reasons['normalization']}; a short run learns faster with the labels' values spread out"
    return dataclasses.replace(plan, normalization=rules, reasons={**plan.reasons, "normalization": reason})


def _new_plan(scans: LabeledScans, chosen: Mapping[str, Any]) -> Plan:
    run = scans.run
    (plan, request) = outline(scans, chosen)
    memory = (
        total_bytes(run.device)
        if chosen["gpu_memory"] is None
        else settings.positive("gpu_memory", chosen["gpu_memory"]) * GB
    )
    request.memory = memory and min(run.world.gather(memory))
    request.is_half = (
        Precision(run.settings.get("amp", "auto"), torch.device("cuda"), None).enabled and memory is not None
    )
    is_planned = run.config.raw("network_def") in (None, PLANNED_NETWORK)
    request.has_own_network = not is_planned and chosen["train_time"] is None  # timing needs the planned one to fit
    if run.given_batch_size:
        request.batch_share = -(-run.given_batch_size // run.device_count)
        request.spread = run.given_batch_size / request.batch_share
    if chosen.get("recipe"):
        request.work = DEFAULT_WORK if chosen["recipe"] == "short" else None
        plan = dataclasses.replace(_tried(plan, request, run), max_epochs=chosen["max_epochs"])
        reason = "that of the first fold, as are the sizes and steps"
    elif chosen["train_time"] is not None:
        if run.settings.get("epoch_length"):
            raise SettingError("train_time chooses the epoch_length. Leave one of them out.")
        seconds = settings.duration("train_time", chosen["train_time"])
        left = max(seconds - max(run.world.gather(run.seconds())), seconds / 10)
        plan = _timed(plan, request, run, _TRAINING_SHARE * left)
        reason = f"for {seconds:,.0f} s on this "
        reason += "CPU; on a GPU, the same time gives another plan" if run.device.type == "cpu" else "GPU"
    else:
        request.work = DEFAULT_WORK if memory is None else None
        plan = _tried(plan, request, run)
        reason = "for a few minutes on a CPU" if memory is None else "for a GPU"
    plan.reasons["recipe"] = reason
    if run.settings.get("epoch_length"):
        plan.steps = run.settings["epoch_length"] * (run.settings.get("max_epochs") or plan.max_epochs)
        plan.reasons["steps"] = "as set"
    _check_depth(plan, request)
    needs_units = run.settings.get("degradation") == "ct"
    return plan if plan.recipe == "full" or chosen["normalization"] or needs_units else _equalized(plan, scans)


def _continued(saved: Plan, scans: LabeledScans, chosen: Mapping[str, Any]) -> Plan:
    """The saved plan, with whatever the settings or the data now say otherwise, so that a resume can refuse that."""
    now, _ = outline(scans, chosen)
    changes = _of_data(scans, [stats for _, stats in scans.train])
    changes |= {name: getattr(now, name) for name in ("spacing", "normalization") if chosen[name] is not None}
    if len(now.channels) != len(saved.channels):
        changes["normalization"] = now.normalization
    if chosen["mirror_axes"] is not None or now.labels != saved.labels:
        changes |= {"mirror_axes": now.mirror_axes, "swapped_labels": now.swapped_labels}
    if patch := _three("patch_size", chosen["patch_size"], settings.integer):
        changes["patch_size"] = [1 if axis == saved.flat_axis else side for axis, side in enumerate(patch)]
    name = chosen["network_name"] or saved.network_name
    arguments = {**(saved.network_args if name == saved.network_name else {}), **(chosen["network_args"] or {})}
    return dataclasses.replace(saved, **changes, network_name=name, network_args=arguments)


def _refuse_idle_parts(run: Run) -> None:
    """Stop if the config sets the batch's share or the loader's augmentation, which a recipe does not use."""
    steps = run.config.raw("train#random_transforms")
    found = ["runtime#share"] if "runtime#share" in run.config else []
    for number, step in enumerate(steps if isinstance(steps, list) else ()):
        own = step if isinstance(step, dict) else {}
        sets_warps = own.keys() & {"max_degrees", "max_zoom"} or not isinstance(own.get("warp_prob", ""), str)
        is_changed = {name: value for name, value in own.items() if name != "_target_"} not in _LOADER_INTENSITIES
        if ("margin" in own and sets_warps) or (own.get("_disabled_") == _IN_RECIPES and is_changed):
            found.append(f"train#random_transforms#{number}")
    if found:
        raise SettingError(
            f"{found[0]} is set, and the planned recipe has no use for it. Set batch_size for the batch and "
            "train#augmentation#probabilities for the augmentation, or add your own to +train#random_transforms."
        )


@from_settings
def configure(
    scans: LabeledScans,
    gpu_memory: float | None = None,
    train_time: float | str | None = None,
    spacing: Any = None,
    normalization: Any = None,
    patch_size: Any = None,
    network_name: str | None = None,
    network_args: Mapping[str, Any] | None = None,
    mirror_axes: Any = None,
    plan_sizes: Mapping[str, Any] | None = None,
) -> Plan:
    """Plan what is not given for the training cases, the device and the time. A resumed run keeps its saved plan.

    Args:
        scans: the checked data set. For evaluation the saved plan is returned as it is.
        gpu_memory: GB to plan for; by default the device's. With it, or on a GPU, the full recipe is the default.
        train_time: seconds or HH:MM:SS that the whole run is to take.
        spacing: mm, one number or three.
        normalization: a `kind` of the plan's, or a dictionary of `low`, `high`, `mean` and `std`; or one per channel.
        patch_size: voxels, one number or three. A side of 1 makes the network 2D.
        network_name: `ResidualUNet`, or a class in `monai.networks.nets`.
        network_args: its arguments, without dimensions and channels. They replace the derived ones.
        mirror_axes: 0, 1 and 2 are the R, A and S axes; by default as `Positions` finds safe.
        plan_sizes: another fold's `recipe`, `spacing`, `patch_size`, `network_name`, `network_args` and `max_epochs`.
            They stand in for what is not given, and nothing is timed.
    """
    run = scans.run
    saved = scans.saved_plan
    if saved is None:
        _refuse_idle_parts(run)
    elif saved.recipe is None or run.mode != "train":
        return make_plan(scans, spacing, normalization, patch_size, network_name, network_args, mirror_axes)
    given = {"gpu_memory": gpu_memory, "train_time": train_time, "spacing": spacing, "patch_size": patch_size}
    given |= {"network_name": network_name, "network_args": network_args, "mirror_axes": mirror_axes}
    chosen = json.loads(json.dumps({name: settings.literal(value) for name, value in given.items()}))
    chosen["normalization"] = None if str(normalization).lower() == "null" else normalization
    if not isinstance(chosen["network_args"] or {}, Mapping):
        raise SettingError(f"network_args must be a dictionary, as in \"{{'name': 1}}\"; got {network_args!r}.")
    if plan_sizes and saved is None:
        chosen |= {name: value for name, value in plan_sizes.items() if chosen.get(name) is None}
        chosen["network_args"] = {**plan_sizes["network_args"], **chosen["network_args"]}
    if run.device.type == "cpu":
        keep_freed_memory()
    plan = _new_plan(scans, chosen) if saved is None else _continued(saved, scans, chosen)
    check_parallel(plan, run)
    run.share_batch(plan.batch_share)
    run.fill_in(max_epochs=plan.max_epochs)
    plan.max_epochs = run.settings.get("max_epochs") or plan.max_epochs if saved is None else saved.max_epochs
    is_brief = train_time is not None and settings.duration("train_time", train_time) < _VALIDATED_ONCE_SECONDS
    run.fill_in(val_interval=50 if plan.recipe == "full" else 20 if is_brief else 10)
    return plan.logged()
