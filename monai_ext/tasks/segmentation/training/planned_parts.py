"""The patches, augmentation and loss that a plan prescribes for training."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import RandScaleIntensityd, RandShiftIntensityd
from torch import nn

from monai_ext.engines.batches import BatchTransforms
from monai_ext.errors import SettingError, abbreviate
from monai_ext.losses import AllHeadsLoss
from monai_ext.models.network_io import first_output
from monai_ext.regions import bit_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.trials import undisturbed
from monai_ext.volumes.augmentation import RandAugmentd
from monai_ext.volumes.patches import RandPatchd
from monai_ext.workflow.networks import is_stock
from monai_ext.workflow.run import Run

_MARGIN = 0.125  # of a patch on each side, for an augmentation whose warps are not known here


class PlannedPatchd(RandPatchd):
    """Cuts the `plan`'s patches, rotated and zoomed as the `augmentation` draws it. `options` are for `RandPatchd`.

    A warp here reads as much of the scan as it needs. One on the device would leave a patch's corners empty.
    If the plan augments in the loader, it also mirrors the patches, and changes their brightness.
    """

    def __init__(self, plan: Plan, augmentation: Any = None, **options: Any) -> None:
        planned: dict[str, Any] = {"foreground_prob": plan.foreground_prob, "flat_axis": plan.flat_axis}
        self.intensities = []
        if plan.augmentation == "loader":
            planned["mirror_axes"] = plan.mirror_axes
            self.intensities = [
                RandScaleIntensityd("image", 0.1, prob=0.5),
                RandShiftIntensityd("image", 0.1, prob=0.5),
            ]
        elif isinstance(augmentation, RandAugmentd):
            planned |= {"warp_prob": 0, "margin": plan.margin}
        else:
            planned |= {"warp_prob": 0, "margin": _MARGIN if augmentation else 0}
        super().__init__(plan.patch_size, plan.spacing, **planned | options)
        self.axes = plan.axes
        is_warped_later = self.margin.any() or not isinstance(augmentation, RandAugmentd)
        self.augmentation = None if is_warped_later else augmentation

    def _draw_warp(self) -> np.ndarray | None:
        if self.augmentation is None or self.warp_prob:
            return super()._draw_warp()
        drawn = self.augmentation.draw_warp(np.random.default_rng(self.R.randint(2**31)))
        if drawn is None:
            return None
        warp = np.eye(3)
        warp[np.ix_(self.axes, self.axes)] = drawn
        return warp

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = super().__call__(data)
        if self.augmentation is not None:
            sample["is_warped"] = True
        for transform in self.intensities:
            sample = transform(sample)
        return sample


def _has_own_network(plan: Plan) -> bool:
    return plan.is_network_given or "network_def" in plan.overlays


def _gives_probabilities(network: nn.Module, plan: Plan, device: torch.device) -> bool:
    noise = torch.randn(1, len(plan.channels), *plan.network_patch, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), undisturbed(device):
        output = first_output(copy.deepcopy(network).eval()(noise.to(device)))
    return bool(output.min() >= 0 and output.max() <= 1)


def check_activation(run: Run, plan: Plan, network: nn.Module, loss: Any) -> None:
    """MONAI's overlap losses take logits as they come unless they are told otherwise, and then learn little."""
    wanted = "sigmoid" if plan.regions else "softmax"
    for part in loss.modules() if isinstance(loss, nn.Module) and is_stock(loss) else ():
        if not all(hasattr(part, name) for name in ("sigmoid", "softmax", "other_act")) or part.other_act:
            continue
        if part.sigmoid or getattr(part, wanted):
            continue
        if not _has_own_network(plan) or not _gives_probabilities(network, plan, run.device):
            raise SettingError(
                f"The loss {type(loss).__name__} gets logits, which need a {wanted} here. Set its {wanted} to true."
            )


def _check_unknown(plan: Plan, loss: Any) -> None:
    """Any other loss would read a target of -1 as a value to learn."""
    if getattr(getattr(loss, "inner_loss", loss), "takes_unknown", False):
        return
    if plan.partly_drawn or (plan.regions and plan.ignore_label is not None):
        what = (
            f"{abbreviate(plan.partly_drawn)} are unknown in some cases"
            if plan.partly_drawn
            else "regions ignore voxels"
        )
        raise SettingError(
            f"The loss {type(loss).__name__} cannot leave out what is not drawn, and here {what}. Use the planned "
            "loss. If yours takes a target with a channel for each output, where -1 is unknown, give it the attribute "
            "takes_unknown = True."
        )


def over_heads(plan: Plan, loss: Any) -> Any:
    """The `loss`, applied to each head. One of the user's own gets the output of a `plan`'s own network as it is."""
    _check_unknown(plan, loss)
    is_own_pair = not is_stock(loss) and _has_own_network(plan)
    return loss if is_own_pair else AllHeadsLoss(loss)


class TargetChannels:
    """Turns a batch's `label` into a channel for each of the `plan`'s outputs: 1, 0, or -1 where that is not known."""

    def __init__(self, plan: Plan) -> None:
        self.count = len(plan.outputs)
        self.are_regions = bool(plan.regions)
        self.is_partly_drawn = bool(plan.partly_drawn)

    def __call__(self, batch: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        label = batch["label"]
        if self.are_regions:
            channels = torch.stack([bit_of(label.transpose(0, 1), number) for number in range(self.count)], 1).float()
            is_ignored = label[:, :1] < 0
        else:
            channels = torch.cat([label == number for number in range(self.count)], 1).to(torch.int8)
            is_ignored = label == self.count
        channels.masked_fill_(is_ignored, -1)
        if self.is_partly_drawn:
            channels.masked_fill_(batch["unknown"].view(len(label), -1, *[1] * (label.ndim - 2)), -1)
        return {**batch, "label": channels}


def make_augmentation(plan: Plan, probabilities: Mapping[str, float] | None = None) -> RandAugmentd | None:
    """The `plan`'s augmentation, with other `probabilities`; None if it augments in the loader."""
    if plan.augmentation == "loader":
        return None
    flips = [plan.axes.index(axis) for axis in plan.flip_axes]
    return RandAugmentd(plan.network_patch, plan.network_spacing, flips, plan.swapped_ranks, probabilities)


def device_transforms(plan: Plan, augmentation: Any, others: Any) -> list[Any]:
    """The trainer's `batch_transform`: the `augmentation`, the `others`, and channels where the `plan` needs them.

    The `others` get regions as channels, and exclusive labels as a label map.
    """
    parts = [augmentation, others]
    if plan.regions:
        parts.insert(1, TargetChannels(plan))
    elif plan.partly_drawn:
        parts.append(TargetChannels(plan))
    return [step for part in parts for step in BatchTransforms(part).transforms]
