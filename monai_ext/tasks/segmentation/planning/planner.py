"""The one way from checked cases to a segmentation plan."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.cases.scans.outliers import ranges_of
from monai_ext.cases.scans.stated_units import training_units
from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.engines.precision import Precision
from monai_ext.errors import SettingError
from monai_ext.io.geometry import sides_text
from monai_ext.io.planes import is_plane
from monai_ext.models.plan import check_dictionary
from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.orientation import is_oriented
from monai_ext.tasks.segmentation.plan import OPTIMIZERS, Plan
from monai_ext.tasks.segmentation.planning import sizing
from monai_ext.tasks.segmentation.planning.device import sized_for_device, sized_for_time
from monai_ext.tasks.segmentation.planning.laterality import Positions
from monai_ext.tasks.segmentation.planning.mirroring import with_mirroring, with_mirroring_of
from monai_ext.tasks.segmentation.planning.normalization import choose_normalization, equalized
from monai_ext.tasks.segmentation.planning.recipes import DEFAULT_WORK, Request, given_levels
from monai_ext.utils import settings
from monai_ext.utils.bfloat16 import has_bfloat16
from monai_ext.utils.logs import job_logger
from monai_ext.utils.memory import GB, keep_freed_memory, total_bytes
from monai_ext.workflow.run import Run

_CROP_BELOW = 0.75  # the share of the median scan that is not padding
_TRAINING_SHARE = 0.85  # of the time; the rest validates
_VALIDATED_ONCE_SECONDS = 900
_FINE_TUNING_RATE = 0.001  # on a few cases, the usual one makes a good model forget
_USUAL_BYTES = 24 * GB  # the steps are fixed, so a plan for more makes a run longer in proportion
_CHOICES = ("recipe", "spacing", "normalization", "patch_size", "network_name", "network_args", "mirror_axes")
_SIZES = ("spacing", "patch_size", "network_name")


def _fingerprint(all_stats: Sequence[CaseStatistics], values: Sequence[int], crop: bool) -> sizing.Fingerprint:
    lengths: dict[int, list[np.ndarray]] = {value: [] for value in values}
    for stats in all_stats:
        for value, count, runs in zip(stats.values, stats.counts, stats.runs, strict=True):
            lengths.get(value, []).append(count / np.array(runs) * stats.spacing)
    thickness = np.min([np.median(own, axis=0) for own in lengths.values() if own], axis=0)
    shapes = [stats.content if crop else stats.shape for stats in all_stats]
    return sizing.Fingerprint(np.array([stats.spacing for stats in all_stats]), np.array(shapes), thickness)


def _of_data(scans: LabeledScans) -> dict[str, Any]:
    """The fields that the data set dictates."""
    labels = scans.labels
    units = training_units([case for case, _ in scans.train])
    return {
        "labels": labels.as_dict(),
        "spellings": {name: value for name, value in labels.spellings.items() if name not in labels.names},
        "partly_drawn": sorted({name for case, _ in scans.train for name in case.unknown}),
        "channels": scans.channels,
        "ignore_label": scans.ignore_label,
        "regions": {} if scans.regions is None else scans.regions.members,
        "painted": None if scans.regions is None else scans.regions.painted,
        "train_cases": [case.name for case, _ in scans.train],
        "validation_cases": [case.name for case, _ in scans.validation],
        "colors": scans.colors,
        "has_orientation": any(is_oriented(case.images[0]) for case, _ in scans.train),
        "training_ranges": ranges_of([stats for _, stats in scans.train]) | units,
    }


def _three(name: str, value: Any, check: Any) -> list[Any] | None:
    """A setting's value for each of three axes. Two numbers are for a 2D image's columns and rows."""
    if value is None:
        return None
    value = [*value, 1] if isinstance(value, list | tuple) and len(value) == 2 else value
    return settings.each_axis(check, name, value, 3)


def _take_sizes(chosen: dict[str, Any], other: Mapping[str, Any]) -> None:
    """Fill in the unset spacing, patch and network from the fields of an `other` plan."""
    for name in _SIZES:
        chosen[name] = chosen[name] or other[name]
    if chosen["network_name"] == other["network_name"]:
        chosen["network_args"] = other["network_args"] | chosen["network_args"]


def _choices(scans: LabeledScans) -> dict[str, Any]:
    """What is not left to the planner: the settings, then the first fold's sizes, then what fine-tuning inherits."""
    run = scans.run
    chosen = json.loads(json.dumps({name: run.settings[name] for name in _CHOICES}))
    chosen["network_args"] = chosen["network_args"] or {}
    check_dictionary("network_args", chosen["network_args"])
    if scans.saved_plan is None and (first_fold := run.settings["plan_sizes"]):
        _take_sizes(chosen, first_fold)
        chosen["recipe"] = first_fold["recipe"]
    if (source := run.source_plan) is not None:
        _take_sizes(chosen, vars(source))
        if len(source.channels) == len(scans.channels):
            chosen["normalization"] = chosen["normalization"] or source.normalization
    return chosen


def _check_patch(patch: Sequence[int], shapes: np.ndarray, spacing: Sequence[float]) -> None:
    """Refuse a patch that is far larger than any of the scans' `shapes`."""
    largest = shapes.max(axis=0).astype(int)
    if (patch > 2 * largest).any():
        raise SettingError(
            f"patch_size {patch} is over twice the largest scan, {largest.tolist()} voxels at {spacing} mm, so patches "
            "would be mostly padding. Lower it, or leave it unset."
        )


def _reason(run: Run, name: str, planned: str) -> str:
    """Why a plan has its value for a setting: the `planned` reason, unless it is given or taken from another plan."""
    if run.settings[name]:
        return "as set"
    if run.settings["plan_sizes"] and name in _SIZES:
        return "that of the first fold"
    return planned if run.source is None else "that of init_weights"


def _outline(scans: LabeledScans, chosen: Mapping[str, Any], augmentation: str) -> tuple[Plan, Request]:
    """All of a plan that depends on neither device nor time, and what is `chosen` of the rest as a request."""
    run = scans.run
    source = run.source_plan
    all_stats = [stats for _, stats in scans.train]
    is_picture = is_plane(scans.train[0][0].images[0])
    kept = float(np.median([math.prod(stats.content) / math.prod(stats.shape) for stats in all_stats]))
    crop = kept < _CROP_BELOW if source is None else source.crop
    crop = crop and not is_picture and not any(stats.cuts_labels for stats in all_stats)
    crop = crop or (source is not None and source.arithmetic == "nnunet")
    values = sorted({value for stats in all_stats for value in stats.values} - {0, scans.ignore_label})
    data = _fingerprint(all_stats, values, crop)
    spacing = _three("spacing", chosen["spacing"], settings.positive) or sizing.native_spacing(data)
    patch = _three("patch_size", chosen["patch_size"], settings.integer)
    flat_axis = sizing.flat_axis(data, spacing)
    if patch is not None and np.ndim(chosen["patch_size"]) and not is_picture:
        flat_axis = patch.index(1) if 1 in patch else None
    if source is not None and not run.settings["network_name"]:
        if is_picture and source.flat_axis is None:
            raise SettingError("init_weights are of a 3D network, and the cases are 2D images. Leave them out.")
        if not (is_picture or np.ndim(run.settings["patch_size"])):
            flat_axis = source.flat_axis
    if augmentation == "loader":
        if is_picture:
            raise SettingError("Augmentation in the loader, as in long.json, is for volumes. Use train.json alone.")
        flat_axis = None
    if run.settings["patch_size"] and patch is not None:
        _check_patch(
            [1 if axis == flat_axis else side for axis, side in enumerate(patch)], data.shapes_at(spacing), spacing
        )
    rules = choose_normalization(all_stats, scans.channels, chosen["normalization"], scans.has_guessed_channels)
    reasons = {
        "spacing": "the median, or a common one next to it; for few, thick slices, the 10th percentile across them",
        "normalization": "by the channel's name, or by air in a CT's units",
    }
    if is_picture:
        reasons["spacing"] = "images have no pixel size, so a pixel counts as 1 mm"
    if is_picture and rules == [{"kind": "volume"}] * 3 and not chosen["normalization"]:
        rules = [{"kind": "color"} for _ in rules]
        reasons["normalization"] = "each image's own, keeping its colors"
    reasons = {name: _reason(run, name, text) for name, text in reasons.items()}
    if scans.regions is not None and scans.regions.painted is None:
        reasons["labels"] = "each has a sigmoid of its own, so that they may overlap"
    plan = Plan(
        **_of_data(scans),
        spacing=spacing,
        normalization=rules,
        patch_size=[1] * 3,
        network_name="",
        network_args={},
        flat_axis=flat_axis,
        crop=crop,
        takes_pictures=is_picture and len(scans.train[0][0].images) == 1,
        augmentation=augmentation,
        axis_order="RAS" if source is None else source.axis_order,
        arithmetic="own" if source is None else source.arithmetic,
        keeps_thick_slices=source is None or source.keeps_thick_slices,
        reasons=reasons | {"crop": f"{kept:.0%} of the median scan lies in the box around its contents"},
    )
    allowed = range(3) if source is None else source.flip_axes
    positions = Positions(all_stats, values)
    plan = with_mirroring(plan, positions, chosen["mirror_axes"], is_picture, None if scans.saved_plan else allowed)
    if plan.arithmetic == "nnunet" and chosen["mirror_axes"] is None:
        plan = with_mirroring_of(source, plan, positions)
    request = Request(
        data,
        None,
        None,
        keeps_spacing=bool(chosen["spacing"]),
        patch_size=patch,
        network_name=chosen["network_name"],
        network_args=chosen["network_args"],
    )
    return plan, request


def _check_depth(plan: Plan, request: Request) -> None:
    """Levels need sides that can be halved, and a patch that was set is not rounded."""
    if request.patch_size is None or plan.network_name != "ResidualUNet" or "strides" in request.network_args:
        return
    patch = plan.network_patch
    possible = sizing.levels_for(
        patch, plan.network_spacing, given_levels(request.network_args) or request.most_levels(len(patch)), False
    )
    if (possible.total >= 4 * np.prod([[1] * len(patch), *plan.network_args["strides"]], axis=0)).any():
        job_logger.warning(
            "patch_size %s cannot be halved often enough, so the network is shallow and sees little. Try %s.",
            sides_text(patch),
            sides_text(np.rint(patch / possible.total) * possible.total),
        )


def _add_resources(request: Request, plan: Plan, run: Run) -> None:
    """Note the memory, the precision and the batch that the run has."""
    given = run.settings["gpu_memory"]
    memory = total_bytes(run.device) if given is None else given * GB
    request.memory = memory and min(run.world.gather(memory))
    if given is None and request.memory is not None and request.memory > _USUAL_BYTES:
        request.capacity = request.memory
        request.memory = _USUAL_BYTES
    precision = Precision(plan.training_amp(run.settings["amp"], run.device), torch.device("cuda"), None)
    request.is_half = memory is not None and all(run.world.gather(precision.enabled))
    # A timing needs the planned network to fit.
    request.has_own_network = run.config.gives_network and run.settings["train_time"] is None
    request.batch_share = run.given_share
    if run.given_batch_size:
        request.batch_share = -(-run.given_batch_size // run.device_count)
        request.spread = run.given_batch_size / request.batch_share


def _allows_bfloat16(run: Run) -> bool:
    return settings.literal(run.settings["amp"]) in ("auto", True) and not run.config.gives_network


def _sized(plan: Plan, request: Request, run: Run, recipe: str | None) -> tuple[Plan, str]:
    """The plan with its recipe and sizes, and what they are for."""
    seconds = run.settings["train_time"]
    first_fold = run.settings["plan_sizes"]
    if seconds is not None and not first_fold:
        if run.settings["epoch_length"]:
            raise SettingError("train_time chooses the epoch_length. Leave one of them out.")
        left = max(seconds - max(run.world.gather(run.seconds())), seconds / 10)
        where = "CPU; on a GPU, the same time gives another plan" if run.device.type == "cpu" else "GPU"
        return sized_for_time(
            plan, request, run, _TRAINING_SHARE * left, recipe
        ), f"for {seconds:,.0f} s on this {where}"
    is_short = request.memory is None if recipe is None else recipe == "short"
    request.work = DEFAULT_WORK if is_short else None
    plan = sized_for_device(plan, request, run)
    if first_fold:
        plan.max_epochs = first_fold["max_epochs"]
        return plan, "that of the first fold, as are the sizes and steps"
    if recipe is not None:
        return plan, "as set"
    return plan, "for a few minutes on a CPU" if is_short else "for a GPU"


def _has_nothing_new(plan: Plan, run: Run) -> bool:
    """Whether the run's source has weights for all of its network, with each input and output."""
    source = run.source_plan
    if run.config.gives_network or (plan.network_name, plan.network_args) != (source.network_name, source.network_args):
        return False
    return len(plan.channels) == len(source.channels) and None not in plan.rows_in(source)


def _set_length(plan: Plan, run: Run) -> None:
    """Give the plan the steps that the settings ask for, and their expected time."""
    epochs = run.settings["max_epochs"]
    epoch_length = run.settings["epoch_length"]
    is_timed = run.settings["train_time"] is not None
    if epoch_length or (epochs and not is_timed):
        epoch_length = epoch_length or max(1, round(plan.steps / plan.max_epochs))
        plan.steps = epoch_length * (epochs or plan.max_epochs)
        plan.reasons["steps"] = "as set"
    plan.max_epochs = epochs or plan.max_epochs
    if not is_timed:
        plan.expected_seconds = plan.step_seconds * plan.steps


def _new_plan(scans: LabeledScans, chosen: Mapping[str, Any], augmentation: str, patch_voxels: float) -> Plan:
    run = scans.run
    plan, request = _outline(scans, chosen, augmentation)
    plan.optimizer_kind = chosen["optimizer_kind"] or plan.optimizer_kind  # which decides the precision
    request.patch_voxels = patch_voxels
    _add_resources(request, plan, run)
    plan.bfloat16 = _allows_bfloat16(run) and all(run.world.gather(run.device.type == "cpu" and has_bfloat16()))
    plan, reason = _sized(plan, request, run, chosen["recipe"])
    plan.bfloat16 &= plan.network_name == "ResidualUNet"
    plan.reasons["recipe"] = reason
    plan.reasons["patch_size"] = _reason(run, "patch_size", plan.reasons["patch_size"])
    plan.reasons["network"] = _reason(run, "network_name", plan.reasons["network"])
    _set_length(plan, run)
    _check_depth(plan, request)
    if run.source_plan is not None and _has_nothing_new(plan, run):
        plan.peak_rate = _FINE_TUNING_RATE
        plan.reasons["peak_rate"] = "a tenth of the usual one, since init_weights give every output already"
    if plan.recipe == "short" and not chosen["normalization"] and run.settings["degradation"] != "ct":
        rules = equalized(plan.normalization, [stats for _, stats in scans.train])
        if rules != plan.normalization:
            plan.normalization = rules
            plan.reasons["normalization"] += "; a short run learns faster with the labels' values spread out"
    return plan


def _continued(saved: Plan, scans: LabeledScans, chosen: Mapping[str, Any]) -> Plan:
    """The saved plan, with whatever the settings or the data now say otherwise, so that a resume can refuse that."""
    now, request = _outline(scans, chosen, saved.augmentation)
    changes = _of_data(scans)
    changes["optimizer_kind"] = chosen["optimizer_kind"] or saved.optimizer_kind
    changes["bfloat16"] = saved.bfloat16 and _allows_bfloat16(scans.run)
    if saved.bfloat16 and not changes["bfloat16"]:
        job_logger.warning("The run was planned in bfloat16. From here on, amp alone decides its precision.")
    changes |= {name: getattr(now, name) for name in ("spacing", "normalization") if chosen[name] is not None}
    if len(now.channels) != len(saved.channels):
        changes["normalization"] = now.normalization
    if chosen["mirror_axes"] not in (None, "auto") or now.labels != saved.labels:
        changes |= {"mirror_axes": now.mirror_axes, "swapped_labels": now.swapped_labels}
    if request.patch_size:
        changes["patch_size"] = [1 if axis == saved.flat_axis else side for axis, side in enumerate(request.patch_size)]
    network = dict(chosen)
    _take_sizes(network, vars(saved))
    return dataclasses.replace(
        saved, **changes, network_name=network["network_name"], network_args=network["network_args"]
    )


def make_plan(
    scans: LabeledScans,
    recipe: str | None = None,
    augmentation: str = "device",
    patch_voxels: float = math.inf,
    optimizer_kind: str | None = None,
) -> Plan:
    """Plan what is not given for the training cases, the device and the time. A stored run keeps its plan.

    Args:
        scans: the checked data set.
        recipe: that of a new run, unless the setting names one.
        augmentation: the plan's field of that name.
        patch_voxels: the most in a planned patch.
        optimizer_kind: in place of the recipe's.
    """
    run = scans.run
    saved = scans.saved_plan
    if saved is not None and run.mode != "train":
        # For MONAI's check of the trainer.
        run.fill_in(max_epochs=saved.max_epochs, val_interval=saved.max_epochs, learning_rate=saved.peak_rate)
        return saved
    if run.device.type == "cpu":
        keep_freed_memory()
    chosen = _choices(scans)
    chosen["recipe"] = chosen["recipe"] or recipe
    chosen["optimizer_kind"] = settings.choice("optimizer_kind", optimizer_kind, (None, *OPTIMIZERS))
    plan = _new_plan(scans, chosen, augmentation, patch_voxels) if saved is None else _continued(saved, scans, chosen)
    # DynUNet passes its heads' outputs through one list, which DataParallel's replicas would share.
    if plan.network_args.get("deep_supervision") and len(run.devices) > 1:
        raise SettingError("Deep supervision does not work with DataParallel. Use torchrun, with one device each.")
    run.share_batch(plan.batch_share)
    interval = 10
    if plan.recipe == "full":
        interval = 50
    elif (run.settings["train_time"] or math.inf) < _VALIDATED_ONCE_SECONDS:
        interval = 20
    run.fill_in(max_epochs=plan.max_epochs, val_interval=interval, learning_rate=plan.peak_rate)
    return plan
