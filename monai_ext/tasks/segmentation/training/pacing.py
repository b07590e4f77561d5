"""The length of an epoch: as planned, or as real steps show to fill the time."""

from __future__ import annotations

import copy
import itertools
import logging
import math
import time
from typing import Any

import torch
from monai.data import list_data_collate
from torch import nn

from monai_ext.data import KeyedLoader
from monai_ext.engines.batches import BatchTransforms
from monai_ext.engines.parallel import place, to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.errors import SettingError
from monai_ext.models.network_io import keep_first_output
from monai_ext.seeding import derive_seed
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.trials import seconds_per_call, undisturbed
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd
from monai_ext.tasks.segmentation.training.planned_parts import check_activation, over_heads
from monai_ext.utils.logs import job_logger
from monai_ext.utils.memory import GB, host_bytes
from monai_ext.workflow.run import Run

_TRIAL_SHARE = 0.02  # of the time
_LONGEST_TRIAL = 30.0  # in seconds
_OVERHEAD = 1.02  # handlers, the average of the weights, and checkpoints
_SECONDS_TO_REPORT = 1.5

logger = logging.getLogger(__name__)


def _step_seconds(
    run: Run, plan: Plan, network: nn.Module, loss: Any, loader: Any, transform: Any, trial: float
) -> float:
    """Of real steps on real batches, with a copy of the network."""
    network = place(copy.deepcopy(network), run.device, plan.channels_last)
    precision = Precision(plan.training_amp(run.settings["amp"], run.device), run.device, None)
    loss = over_heads(plan, copy.deepcopy(loss))
    loss = loss.to(run.device) if isinstance(loss, nn.Module) else loss
    optimizer = plan.make_optimizer(network.parameters(), 1e-4)
    transforms = BatchTransforms(transform)
    is_keyed = isinstance(loader, KeyedLoader)
    loading = []
    batches = loader.batches_from(0) if is_keyed else itertools.chain.from_iterable(itertools.repeat(loader))

    def step(number: int) -> None:
        start = time.monotonic()
        batch = next(batches)
        loading.append(time.monotonic() - start)
        batch = transforms(batch, [derive_seed(number, n) for n in range(len(batch["image"]))], run.device, False)
        image, label = (batch[key].to(run.device) for key in ("image", "label"))
        share = -(-len(image) // len(run.devices))  # DataParallel's devices work side by side
        image = to_channels_last(image[:share]) if plan.channels_last else image[:share]
        label = label[:share]
        optimizer.zero_grad()
        with precision.autocast():
            value = loss(network(image), label).mean()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    whole = seconds_per_call(step, run.device, trial)
    load = sum(loading[1:]) / len(loading[1:])
    workers = run.settings["num_workers"]
    if workers and is_keyed and run.device.type != "cpu":
        return max(whole - load, load / workers)
    return whole


def _validation_seconds(
    run: Run, plan: Plan, network: nn.Module, cases: PreprocessedCases, inferer: Any, trial: float
) -> float:
    """Of this rank's share of the cases, going by the time that some take for their size."""
    network = place(copy.deepcopy(network), run.device, plan.channels_last).eval()
    keep_first_output(network)
    start = time.monotonic()
    voxels = 0
    for number in sorted(
        range(len(cases)), key=lambda number: abs(cases.sizes[number] - sum(cases.sizes) / len(cases))
    ):
        case = cases[number]
        image = list_data_collate([case["image"]]).to(run.device)
        with torch.no_grad(), Precision(run.settings["amp"], run.device, None).autocast():
            pred = inferer(image, network)
        RestoreLabelMapd(plan)({**case, "pred": pred[0]})
        voxels += cases.sizes[number]
        if time.monotonic() - start > trial:
            break
    return (time.monotonic() - start) * sum(cases.sizes) / voxels / min(run.world.size, len(cases))


def _check_host_memory(run: Run, plan: Plan) -> None:
    """The system would end such a run without a word."""
    total = host_bytes() if run.device.type == "cpu" and not plan.is_network_given else None
    if total is not None and plan.memory_gb * GB > total:
        raise SettingError(
            f"A step needs about {plan.memory_gb:.3g} GB, and this machine has {total / GB:.3g} and no GPU in use. "
            "Lower patch_size, batch_size or gpu_memory, or choose a smaller network."
        )


def fit_epoch_length(
    run: Run,
    plan: Plan,
    network: nn.Module,
    loss: Any,
    loader: Any,
    batch_transform: Any,
    validation: PreprocessedCases,
    inferer: Any,
) -> int:
    """The steps in an epoch: as set; as the resumed run has them; as fill `train_time`; or as the plan has them.

    Args:
        run: the bundle's run.
        plan: its plan, which gets the result as its `steps`.
        network: is copied for the timing trial, as `loss` is.
        loader: of the training cases.
        batch_transform: the trainer's.
        validation: the validation cases, whose time with the `inferer` is set aside.
    """
    given = run.settings.get("epoch_length")
    epochs = run.settings.get("max_epochs") or plan.max_epochs
    if run.mode != "train":
        return 1
    if not run.resumed:
        check_activation(run, plan, network, loss)
    _check_host_memory(run, plan)
    seconds = None if run.resumed or given else run.settings.get("train_time")
    steps = max(1, round(plan.steps / plan.max_epochs))
    if seconds is not None:
        trial = min(_TRIAL_SHARE * seconds, _LONGEST_TRIAL)
        with undisturbed(run.device):
            validating = _validation_seconds(run, plan, network, validation, inferer, trial / 4) + _SECONDS_TO_REPORT
            step = _OVERHEAD * _step_seconds(run, plan, network, loss, loader, batch_transform, trial)
        step, validating, spent = map(max, zip(*run.world.gather((step, validating, run.seconds())), strict=True))
        aside = spent + validating * math.ceil(epochs / run.settings["val_interval"])
        steps = max(1, round((seconds - aside) / step / epochs))
        logger.info("A step takes %.3g s, and a validation %.3g s.", step, validating)
        logger.info("If the machine's load changes, so does the run's time. For a hard stop, set time_limit.")
        if (needed := aside + steps * epochs * step) > 1.1 * seconds:
            job_logger.warning(
                "The run will take about %.0f s. Raise train_time or val_interval, or lower max_epochs.", needed
            )
    steps = run.epoch_length(steps * (run.given_batch_size or plan.batch_share))
    plan.steps = steps * epochs
    logger.info("The run has %s steps.", f"{plan.steps:,}")
    return steps
