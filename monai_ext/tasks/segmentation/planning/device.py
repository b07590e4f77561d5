"""Fitting a plan to the device and the time that a run has, by real steps."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any

import torch

from monai_ext.errors import SettingError
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.recipes import DEFAULT_WORK, FULL_EPOCH_LENGTH, FULL_STEPS, Request, sized
from monai_ext.tasks.segmentation.planning.trials import real_step_seconds
from monai_ext.utils.allocation import is_out_of_memory
from monai_ext.utils.logs import job_logger
from monai_ext.utils.memory import GB
from monai_ext.workflow.run import Run

_TRIAL_SECONDS = 0.5
_FULL_FROM_STEPS = FULL_STEPS / 10
_GPU_VOXELS_A_SECOND = 1e8  # only where the first trial starts from


def _tried(plan: Plan, run: Run) -> float | None:
    """The seconds of a step; None if memory runs out, and 0 if the network does not take the patch."""
    try:
        return real_step_seconds(plan, run.device, run.settings.get("amp"), _TRIAL_SECONDS, validates=True)
    except (RuntimeError, ValueError) as error:
        return None if is_out_of_memory(error) else 0  # the network's own check will say what is wrong


def sized_for_device(plan: Plan, request: Request, run: Run) -> Plan:
    """`sized`, and on a GPU made smaller until real steps and a validation fit on every rank."""
    while True:
        candidate = sized(plan, request)
        if run.device.type != "cuda" or request.has_own_network:
            return candidate
        seconds: list[Any] = run.world.gather(_tried(candidate, run))
        torch.cuda.empty_cache()
        if None not in seconds:
            candidate.step_seconds = max(seconds)
            return candidate
        request.memory = 0.8 * min(max(request.memory or math.inf, request.capacity), candidate.memory_gb * GB)
        request.capacity = 0
        job_logger.warning("A trial ran out of memory. Planning for %.3g GB instead.", request.memory / GB)


def sized_for_time(plan: Plan, request: Request, run: Run, seconds: float, recipe: str | None) -> Plan:
    """The plan for these `seconds`, by a timed trial. Without a `recipe`, a GPU takes the full one if it can."""

    def step_seconds(candidate: Plan) -> float:
        if candidate.step_seconds:
            return candidate.step_seconds
        own = real_step_seconds(candidate, run.device, run.settings.get("amp"), _TRIAL_SECONDS)
        return max(run.world.gather(own))

    if recipe == "full" or (recipe is None and run.device.type == "cuda"):
        with contextlib.suppress(SettingError):  # what is set may still fit the short recipe
            full = sized_for_device(plan, dataclasses.replace(request), run)
            if (steps := seconds / step_seconds(full)) >= _FULL_FROM_STEPS or recipe:
                epochs = max(1, round(steps / FULL_EPOCH_LENGTH))
                reasons = full.reasons | {"steps": "what the time allows"}
                return dataclasses.replace(full, max_epochs=epochs, steps=epochs * FULL_EPOCH_LENGTH, reasons=reasons)
    request.work = DEFAULT_WORK if run.device.type == "cpu" else _GPU_VOXELS_A_SECOND * seconds
    first = sized_for_device(plan, request, run)
    voxels = first.batch_share * request.spread * math.prod(first.patch_size)
    speed = voxels / step_seconds(first) * request.work / request.voxels
    request.work = 2 ** (round(2 * math.log2(speed * seconds)) / 2)  # in steps, so that noise seldom changes the plan
    return sized_for_device(plan, request, run)
