"""The parts of training that follow from a plan: loss, optimizer, augmentation, and the length of an epoch."""

from __future__ import annotations

import copy
import itertools
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from monai.data import list_data_collate
from torch import nn

from monai_ext.data import KeyedLoader
from monai_ext.engines.batches import BatchTransforms
from monai_ext.engines.parallel import place, to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.errors import SettingError
from monai_ext.losses import AllHeadsLoss, PartialDiceCELoss, PooledDiceCELoss
from monai_ext.optimizers import ConvMuon
from monai_ext.seeding import derive_seed
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.recipes import FULL_EPOCH_LENGTH
from monai_ext.tasks.segmentation.planning.trials import seconds_per_call, undisturbed
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd
from monai_ext.utils.logs import job_logger
from monai_ext.utils.memory import GB, host_bytes
from monai_ext.volumes.augmentation import RandAugmentd
from monai_ext.workflow.networks import first_output, is_stock
from monai_ext.workflow.parts import began_with, check_planned
from monai_ext.workflow.plan import PLANNED_NETWORK
from monai_ext.workflow.run import Run

_TRIAL_SHARE = 0.02  # of the time
_LONGEST_TRIAL = 30.0  # in seconds
_OVERHEAD = 1.02  # handlers, the average of the weights, and checkpoints
_SECONDS_TO_REPORT = 1.5
_OPTIMIZERS: dict[str | None, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
    "full": (torch.optim.SGD, {"momentum": 0.99, "nesterov": True, "weight_decay": 3e-5}),
    "short": (ConvMuon, {}),
    None: (torch.optim.AdamW, {"weight_decay": 0.05, "fused": True}),
}

logger = logging.getLogger(__name__)


def loss_of(plan: Plan) -> Callable[..., nn.Module]:
    """The `plan`'s, as a `_target_`: `PooledDiceCELoss`, or for format 1 `PartialDiceCELoss`.

    A resumed run keeps the one that it began with.
    """

    def make(**options: Any) -> nn.Module:
        if plan.recipe is None or began_with("loss", PartialDiceCELoss):
            check_planned("loss", PartialDiceCELoss, options, "monai_ext.losses.PooledDiceCELoss")
            return PartialDiceCELoss(**options)
        check_planned("loss", PooledDiceCELoss, options, "monai_ext.losses.PartialDiceCELoss")
        return PooledDiceCELoss(**{"sigmoid": bool(plan.regions), **options})

    return make


def optimizer_of(plan: Plan) -> Callable[..., torch.optim.Optimizer]:
    """The `plan`'s, as a `_target_`: nnU-Net's SGD in the full recipe, `ConvMuon` in the short one, and else AdamW.

    Arguments change that optimizer, or are refused. A resumed run that began with AdamW keeps it.
    """

    def make(params: Iterable[torch.Tensor], lr: float, **options: Any) -> torch.optim.Optimizer:
        kind, usual = _OPTIMIZERS[None if began_with("optimizer", torch.optim.AdamW) else plan.recipe]
        if kind is ConvMuon:  # these two only choose among torch's kernels, and a resume may change them
            options = {name: value for name, value in options.items() if name not in ("fused", "foreach")}
        other = "torch.optim.SGD" if kind is torch.optim.AdamW else "torch.optim.AdamW"
        check_planned("optimizer", kind, options, other)
        return kind(params, **{"lr": lr, **usual, **options})

    return make


def _gives_probabilities(network: nn.Module, plan: Plan, device: torch.device) -> bool:
    noise = torch.randn(1, len(plan.channels), *plan.network_patch, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), undisturbed(device):
        output = first_output(copy.deepcopy(network).eval()(noise.to(device)))
    return bool(output.min() >= 0 and output.max() <= 1)


def _check_activation(run: Run, plan: Plan, network: nn.Module, loss: Any) -> None:
    """MONAI's overlap losses take logits as they come unless they are told otherwise, and then learn little."""
    wanted = "sigmoid" if plan.regions else "softmax"
    for part in loss.modules() if isinstance(loss, nn.Module) and is_stock(loss) else ():
        if not all(hasattr(part, name) for name in ("sigmoid", "softmax", "other_act")) or part.other_act:
            continue
        if part.sigmoid or getattr(part, wanted):
            continue
        is_planned = run.config.raw("network_def") == PLANNED_NETWORK
        if is_planned or not _gives_probabilities(network, plan, run.device):
            raise SettingError(
                f"The loss {type(loss).__name__} gets logits, which need a {wanted} here. Set its {wanted} to true."
            )


def over_heads(run: Run, loss: Any) -> Any:
    """The `loss`, applied to each head. One of the user's own gets the output of the `run`'s own network as it is."""
    is_own_pair = not is_stock(loss) and run.config.raw("network_def") != PLANNED_NETWORK
    return loss if is_own_pair else AllHeadsLoss(loss)


class RegionChannels:
    """Turns a batch's `label` from codes into a channel for each of `count` regions: 0, 1, or -1 if unannotated."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __call__(self, batch: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        codes = batch["label"]
        channels = torch.cat([codes >> number & 1 for number in range(self.count)], 1)
        return {**batch, "label": channels.float().masked_fill_(codes < 0, -1)}


def make_augmentation(plan: Plan, probabilities: Mapping[str, float] | None = None) -> RandAugmentd | None:
    """The `plan`'s, with other `probabilities`; none for one of format 1, which augments in the loader."""
    if plan.recipe is None:
        return None
    spacing = [plan.spacing[axis] for axis in plan.axes]
    flips = [plan.axes.index(axis) for axis in plan.flip_axes]
    return RandAugmentd(plan.network_patch, spacing, flips, plan.swapped_ranks, probabilities)


def device_transforms(plan: Plan, augmentation: Any, others: Any) -> list[Any]:
    """The trainer's `batch_transform`: the `augmentation`, the `plan`'s regions as channels, and then the `others`."""
    regions = RegionChannels(len(plan.regions)) if plan.regions else None
    return [step for part in (augmentation, regions, others) for step in BatchTransforms(part).transforms]


def _step_seconds(
    run: Run, plan: Plan, network: nn.Module, loss: Any, loader: Any, transform: Any, trial: float
) -> float:
    """Of real steps on real batches, with a copy of the network."""
    network = place(copy.deepcopy(network), run.device, plan.channels_last)
    precision = Precision(run.settings["amp"], run.device, None)
    loss = over_heads(run, copy.deepcopy(loss))
    loss = loss.to(run.device) if isinstance(loss, nn.Module) else loss
    optimizer = optimizer_of(plan)(network.parameters(), 1e-4)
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
    workers = run.settings["num_workers"] * (is_keyed and run.device.type != "cpu")
    return max(whole - load, load / workers) if workers else whole


def _validation_seconds(
    run: Run, plan: Plan, network: nn.Module, cases: PreprocessedCases, inferer: Any, trial: float
) -> float:
    """Of this rank's share of the cases, going by the time that some take for their size."""
    network = place(copy.deepcopy(network), run.device, plan.channels_last).eval()
    start = time.monotonic()
    voxels = 0
    for number in sorted(
        range(len(cases)), key=lambda number: abs(cases.sizes[number] - sum(cases.sizes) / len(cases))
    ):
        case = cases[number]
        image = list_data_collate([case["image"]]).to(run.device)
        with torch.no_grad(), Precision(run.settings["amp"], run.device, None).autocast():
            pred = inferer(image, lambda windows: first_output(network(windows)))
        RestoreLabelMapd(plan)({**case, "pred": pred[0]})
        voxels += cases.sizes[number]
        if time.monotonic() - start > trial:
            break
    return (time.monotonic() - start) * sum(cases.sizes) / voxels / min(run.world.size, len(cases))


def _check_host_memory(run: Run, plan: Plan) -> None:
    """The system would end such a run without a word."""
    is_planned = run.config.raw("network_def") == PLANNED_NETWORK
    total = host_bytes() if run.device.type == "cpu" and is_planned else None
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
    cases: PreprocessedCases,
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
        cases: the training cases.
        loader: theirs.
        batch_transform: the trainer's.
        validation: the validation cases, whose time with the `inferer` is set aside.
    """
    given = run.settings.get("epoch_length")
    epochs = run.settings.get("max_epochs") or plan.max_epochs
    if run.mode == "train" and not run.resumed:
        _check_activation(run, plan, network, loss)
    if run.mode != "train" or plan.recipe is None:
        return run.epoch_length(cases.patches_per_epoch())
    _check_host_memory(run, plan)
    seconds = None if run.resumed or given else run.settings.get("train_time")
    steps = FULL_EPOCH_LENGTH if plan.recipe == "full" else max(1, round(plan.steps / 20))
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
