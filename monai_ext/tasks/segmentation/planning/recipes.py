"""The two recipes: how large the network, the patch and the batch are, for a device's memory and a run's work."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monai_ext.errors import SettingError
from monai_ext.io.geometry import sides_text
from monai_ext.networks import ResidualUNet
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.sizing import Fingerprint, Levels, levels_for, patch_for, rounded
from monai_ext.tasks.segmentation.planning.stock_networks import derive_network_args
from monai_ext.tasks.segmentation.planning.trials import step_bytes, with_fitting_patch
from monai_ext.utils.arguments import check_arguments
from monai_ext.utils.memory import GB

FULL_STEPS = 250_000
FULL_EPOCH_LENGTH = 250
DEFAULT_WORK = 5e8  # about five minutes on two cores
_FULL: dict[str, Any] = {"recipe": "full", "foreground_prob": 0.33, "bfloat16": False}
_SHORT: dict[str, Any] = {"recipe": "short", "foreground_prob": 0.66}
_FULL_BLOCKS = (1, 3, 4, 6, 6, 6, 6, 6)
_MOST_FEATURES = {2: 512, 3: 320}
_MOST_VOXELS = {2: 1024**2, 3: 256**3}
_DATA_SHARE_PER_GB = 0.05 / 8  # of the data's voxels, in one batch
_USABLE = 0.96  # a card has a little less than its name says
_WIDTH_EXPONENT = 1.8  # of a step's time, by the width
_WIDER_AT = {16: 4e9, 32: 1e11}
_COVERED_SHARE = 1 / 16  # of the median scan, below which a short run's patch sees too little
_THINNEST_VOXELS = 6


@dataclass
class Request:
    """What a plan is sized for. Whatever is not None was set by the user, and stays.

    Attributes:
        memory: the bytes to plan for; None for main memory, which is not planned for.
        capacity: the device's bytes, if it has more. Sizes that are set may take them.
        work: the voxels that the narrowest network could train on in the time; None for the full recipe.
        batch_share: the patches for each device.
        spread: how many times that the whole batch is, if it was set. A short run is planned for the whole one.
        patch_voxels: the most in a patch that is not set.
        has_own_network: the planned one is not what will run, so its size is no reason to refuse.
    """

    data: Fingerprint
    memory: float | None
    work: float | None
    capacity: float = 0.0
    is_half: bool = True
    keeps_spacing: bool = False
    patch_size: list[int] | None = None
    batch_share: int | None = None
    spread: float = 1.0
    patch_voxels: float = math.inf
    has_own_network: bool = False
    network_name: str | None = None
    network_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The features at full resolution."""
        return max((width for width, work in _WIDER_AT.items() if (self.work or math.inf) >= work), default=8)

    @property
    def voxels(self) -> float:
        """How many the run trains on."""
        return (self.work or math.inf) / (self.width / 8) ** _WIDTH_EXPONENT

    def most_levels(self, axes: int) -> int:
        in_3d = 6 if self.work is None else {8: 4, 16: 5, 32: 6}[self.width]
        return in_3d + 1 if axes == 2 else in_3d


def _own_arguments(request: Request, levels: Levels, axes: int, share: int) -> dict[str, Any]:
    count = len(levels.kernels)
    is_full = request.work is None
    return {
        "features": [min(request.width * 2**level, _MOST_FEATURES[axes]) for level in range(count)],
        "strides": levels.strides,
        "kernels": levels.kernels,
        "blocks": list(_FULL_BLOCKS[:count]) if is_full else [0] + [1] * (count - 1),
        "norm": "instance" if is_full and share < 16 else "batch",
        "add_skips": not is_full,
        "heads": max(1, count - 2) if request.width > 8 else 1,
        "norm_shortcuts": request.width > 8,
    }


def given_levels(arguments: Mapping[str, Any]) -> int:
    """The number of levels that some of `ResidualUNet`'s arguments imply; 0 if they leave it open."""
    for name, more in (("features", 0), ("strides", 1), ("kernels", 0), ("blocks", 0)):
        if arguments.get(name) is None:
            continue
        if not isinstance(arguments[name], list | tuple):
            raise SettingError(f"{name} in network_args must be a list, by level; got {arguments[name]!r}.")
        return len(arguments[name]) + more
    return 0


def _with_network(plan: Plan, request: Request, patch: list[int], share: int) -> Plan:
    """The plan with this patch of the network's axes, or the nearest that the network takes."""
    given = dict(request.network_args)
    name = request.network_name or "ResidualUNet"
    if request.network_name is None:
        advice = "For a network of MONAI's, name it too, as in --network_name UNet."
        check_arguments("network_args", ResidualUNet, given, advice)
    if name == "ResidualUNet":
        count = given_levels(given)
        levels = levels_for(patch, plan.network_spacing, count or request.most_levels(len(patch)))
        spare = range(count - len(levels.kernels))
        levels = Levels(
            levels.strides + [[1] * len(patch) for _ in spare], levels.kernels + [levels.kernels[-1] for _ in spare]
        )
        derived = _own_arguments(request, levels, len(patch), share)
    else:
        derived = derive_network_args(name, given, patch, plan.network_spacing)
    sides = patch if plan.flat_axis is None else [*patch[: plan.flat_axis], 1, *patch[plan.flat_axis :]]
    plan = dataclasses.replace(
        plan, patch_size=sides, network_name=name, network_args=derived | given, batch_share=share
    )
    is_sure = name == "ResidualUNet" and "strides" not in given
    return plan if is_sure or request.patch_size else with_fitting_patch(plan)


def _fewest_patches(request: Request, voxels: float, shape: np.ndarray) -> int:
    """Batch normalization and a pooled Dice need several patches, unless each is nearly a whole volume."""
    if len(shape) == 2:
        return 8
    return 2 if request.work is None or 1.5 * shape.prod() <= voxels else 4


def _within(plan: Plan, request: Request, voxels: float) -> Plan:
    """The largest patch of which enough fit these `voxels`, and as many as do."""
    shapes = request.data.shapes_at(plan.spacing)
    shape = np.median(shapes, axis=0)[plan.axes]
    slices = 1 if plan.flat_axis is None else np.median(shapes[:, plan.flat_axis])
    fewest = request.batch_share or _fewest_patches(request, voxels, shape)
    if request.patch_size is not None:
        patch = [request.patch_size[axis] for axis in plan.axes]
    else:
        each = min(voxels / fewest, _MOST_VOXELS[len(shape)], request.patch_voxels)
        patch = patch_for(
            each, shape, plan.network_spacing, request.most_levels(len(shape)), may_pad=request.work is None
        )
    if request.work is None and request.memory is not None:
        voxels = min(
            voxels,
            len(shapes) * shape.prod() * slices * _DATA_SHARE_PER_GB * request.memory / GB + math.prod(patch) / 2,
        )
    share = request.batch_share or int(np.clip(voxels // math.prod(patch), 2, 64 if request.work is None else 16))
    return _with_network(plan, request, patch, share)


def _coarser(plan: Plan, request: Request, patch_voxels: float) -> Plan:
    """Enlarge the voxels, finest axis first, until a patch sees enough of a scan or a label gets too thin."""
    spacing = np.array(plan.spacing)
    limits = np.broadcast_to(request.data.thickness, 3) / _THINNEST_VOXELS
    while patch_voxels < _COVERED_SHARE * request.data.median_shape(spacing.tolist())[plan.axes].prod():
        finest = [axis for axis in plan.axes if spacing[axis] < 1.05 * spacing[plan.axes].min()]
        if (spacing[finest] * 1.05 > limits[finest]).any():
            break
        spacing[finest] *= 1.05
    if (spacing < 1.2 * np.array(plan.spacing)).all():  # too little to be worth the blur
        return plan
    reason = f"coarser than the scans' {sides_text(plan.spacing)}, so that a short run's patch sees enough of them"
    return dataclasses.replace(plan, spacing=rounded(spacing), reasons={**plan.reasons, "spacing": reason})


def _fitted_to_memory(plan: Plan, request: Request, most: float) -> Plan:
    voxels = min(most, (request.memory or math.inf) / 1000)
    for attempt in range(20):
        sized = _within(plan, request, voxels)
        used = sized.batch_share * math.prod(sized.patch_size)
        fixed, growing = step_bytes(sized, sized.batch_share, request.is_half)
        sized.memory_gb = round((fixed + growing) / GB, 2)
        room = (
            math.inf if request.memory is None or not growing else used * (_USABLE * request.memory - fixed) / growing
        )
        if room >= used and (attempt or room <= voxels or voxels >= most):
            return sized
        if room < used and request.patch_size and sized.batch_share == (request.batch_share or 2):
            break  # nothing is left to shrink
        # A network may round its patch up, so that a little less gives the same plan again.
        if room >= used:
            voxels = min(most, room)
        elif attempt:
            voxels = min(max(room, used / 8), 0.85 * voxels)
        else:
            voxels = min(max(room, used / 8), voxels)
    if request.has_own_network or sized.memory_gb * GB <= _USABLE * request.capacity:
        return sized
    available = max(request.memory or 0, request.capacity)
    raise SettingError(
        f"A step on {sized.batch_share} patches of {sides_text(sized.patch_size)} with {len(plan.outputs)} labels "
        f"needs about {sized.memory_gb:.3g} GB, and there are {available / GB:.3g}. Lower patch_size or "
        "batch_size, choose a smaller network, or correct gpu_memory."
    )


def sized(plan: Plan, request: Request) -> Plan:
    """The `plan` with its patch, batch, network and steps, and the reasons for them."""
    if request.work is None:
        plan = _fitted_to_memory(plan, request, math.inf)
        steps = FULL_STEPS
        epochs = FULL_STEPS // FULL_EPOCH_LENGTH
        limit = f"{(request.memory or 0) / GB:.3g} GB"
        network = "a residual encoder with deep supervision; strides and kernels follow the spacing"
    else:
        # A longer run takes both more steps and larger ones.
        per_step = 8.5 * math.sqrt(request.voxels)
        if not request.keeps_spacing:
            usual = per_step / (4 if plan.flat_axis is None else 8)
            given = request.patch_size and math.prod(request.patch_size[axis] for axis in plan.axes)
            plan = _coarser(plan, request, given or usual)
        plan = _fitted_to_memory(plan, request, per_step / request.spread)
        batch = plan.batch_share * request.spread
        steps = max(1, round(request.voxels / batch / math.prod(plan.patch_size)))
        epochs = 20
        limit = "a step of this run's length"
        network = "narrow and shallow, so that the time gives more steps"
    median = sides_text(request.data.median_shape(plan.spacing))
    reasons = {
        "patch_size": "as set" if request.patch_size else f"the most of the median scan, {median}, that fits {limit}",
        "batch": "as set" if request.batch_share else f"what the patch leaves of {limit}, within a share of the data",
        "network": "as set, with what follows from the patch"
        if request.network_name or request.network_args
        else network,
        "steps": "as many as nnU-Net makes"
        if request.work is None
        else "an estimate; with train_time, timed steps correct it",
        "memory": "counted from a step on the meta device, with weights, optimizer and workspace",
    }
    recipe = _FULL if request.work is None else _SHORT
    return dataclasses.replace(plan, **recipe, steps=steps, max_epochs=epochs, reasons=plan.reasons | reasons)
