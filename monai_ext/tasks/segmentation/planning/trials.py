"""Trying a plan out: which patches its network takes, the memory of a step on `meta`, and real steps."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

from monai_ext.engines.parallel import place, to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.errors import MissingExtraError, SettingError
from monai_ext.losses import AllHeadsLoss, PooledDiceCELoss
from monai_ext.losses.heads import heads_of
from monai_ext.models.network_io import keep_first_output
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.inferer import LabelMapInferer
from monai_ext.utils.memory import GB, PeakBytes

_MULTIPLES = (2, 4, 8, 16, 32, 64)
_BYTES_PER_WEIGHT = 22  # itself, its gradient, its average and two moments in float32, and a copy in 16 bits
_WORKSPACE = 1.12  # for cuDNN, and for what the allocator cannot reuse
_CONTEXT_BYTES = 0.5 * GB
_WINDOWS = 4  # in a batch of the bundle's validation


def undisturbed(device: torch.device) -> AbstractContextManager[Any]:
    """Leave the global generators as they are, so that a run does not depend on the trials before it."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _made_up_batch(plan: Plan, count: int, device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor]:
    image = torch.randn(count, len(plan.channels), *plan.network_patch, device=device)
    channels = len(plan.outputs) if plan.regions or plan.partly_drawn else 1
    return image, torch.ones(count, channels, *plan.network_patch, dtype=torch.int8, device=device)


def _loss(plan: Plan) -> AllHeadsLoss:
    return AllHeadsLoss(PooledDiceCELoss(sigmoid=bool(plan.regions)))


def on_meta(plan: Plan) -> nn.Module:
    """Ours is built there, which saves drawing its weights. A stock network may read values while it is built."""
    with undisturbed(torch.device("cpu")), torch.device("meta" if plan.network_name == "ResidualUNet" else "cpu"):
        return plan.planned_network().to("meta")


def takes_patch(plan: Plan) -> bool:
    """Whether the plan's network, in training, gives logits of its patch's size for a batch of one."""
    try:
        logits = heads_of(on_meta(plan)(_made_up_batch(plan, 1, "meta")[0]), 2 + len(plan.axes))[0]
    except ImportError as error:
        raise MissingExtraError(
            f"{plan.network_name} needs a package: {str(error).splitlines()[0]} Install it with pip."
        ) from error
    except (RuntimeError, ValueError, AssertionError, SettingError):
        return False
    return list(logits.shape[2:]) == plan.network_patch


def with_fitting_patch(plan: Plan) -> Plan:
    """The plan with the nearest patch that its network takes; as it is if there is none, or `meta` cannot tell."""
    sides = np.array(plan.patch_size)
    tried = []
    is_seen = np.isin(range(3), plan.axes)
    for least in (1, 2):
        for multiple in (1, *_MULTIPLES):
            patch = np.where(is_seen, np.maximum(least, np.rint(sides / multiple)) * multiple, 1).astype(int).tolist()
            if patch not in tried and takes_patch(candidate := dataclasses.replace(plan, patch_size=patch)):
                return candidate
            tried.append(patch)
    return plan


def step_bytes(plan: Plan, count: int, is_half: bool) -> tuple[float, float]:
    """The device memory of a training step on `count` patches: what is fixed, and what grows with the voxels."""
    network = on_meta(plan)
    image, target = _made_up_batch(plan, count, "meta")
    weights = sum(parameter.numel() for parameter in network.parameters())
    if is_half:  # autocast has no effect on meta
        network = network.half()
        image = image.half()
    for parameter in network.parameters():
        parameter.grad = torch.empty_like(parameter)
    try:
        with PeakBytes() as counter:
            _loss(plan)(network(image), target).backward()
    except (RuntimeError, ValueError, AssertionError):  # the network cannot run on meta, and a real step will tell
        counter.peak = 0
    batches = 3 * (4 * image.numel() + target.numel())  # as loaded, as augmented, and on the way
    context = _CONTEXT_BYTES if is_half else 0
    return _BYTES_PER_WEIGHT * weights + context, _WORKSPACE * counter.peak + batches


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(call: Callable[[int], Any], device: torch.device, seconds: float) -> float:
    """The mean over at least one call, after one that warms up. Each gets its number."""
    call(0)
    wait_for(device)
    start = time.monotonic()
    count = 0
    while not count or time.monotonic() - start < seconds:
        call(count := count + 1)
        wait_for(device)
    return (time.monotonic() - start) / count


def _validate(plan: Plan, network: nn.Module, device: torch.device) -> None:
    """Predict a made-up scan that has a whole batch of windows."""
    sides = list(plan.patch_size)
    sides[plan.axes[0]] = math.ceil(sides[plan.axes[0]] * (_WINDOWS + 1) / 2)
    inferer = LabelMapInferer(plan, SlidingWindowInferer(plan.patch_size, _WINDOWS, 0.5, "gaussian"))
    keep_first_output(network.eval())
    inferer(torch.randn(1, len(plan.channels), *sides, device=device), network)


def real_step_seconds(plan: Plan, device: torch.device, amp: Any, seconds: float, validates: bool = False) -> float:
    """Run the planned network on a device's share of made-up patches. If they do not fit, that error is raised.

    If it `validates`, a prediction follows, beside the gradients and the optimizer's state as in a run.
    """
    with undisturbed(device):
        network = place(plan.planned_network(), device, plan.channels_last)
        image, target = _made_up_batch(plan, plan.batch_share, device)
        precision = Precision(plan.training_amp(amp, device), device, None)
        image = to_channels_last(image) if plan.channels_last else image
        optimizer = plan.make_optimizer(network.parameters(), 0.0)
        averaged = copy.deepcopy(network)

        def step(_: int) -> None:
            optimizer.zero_grad()
            with precision.autocast():
                loss = _loss(plan)(network(image), target)
            loss.backward()
            optimizer.step()

        result = seconds_per_call(step, device, seconds)
        if validates:
            with precision.autocast():
                _validate(plan, averaged, device)
    return result
