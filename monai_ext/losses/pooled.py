"""Dice plus cross-entropy for small, absent and overlapping structures."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.losses.marginal import merge_unknown

_CLASSES_AT_ONCE = 8


class _SumByClass(torch.autograd.Function):
    """The sum of the `values` of each of `count` classes. Entries of the class `count` are left out."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, classes: torch.Tensor, count: int) -> torch.Tensor:
        ctx.save_for_backward(classes)
        if values.is_cpu:
            return (
                values.new_zeros(count + 1, dtype=torch.float64).scatter_add_(0, classes, values.double())[:-1].float()
            )
        # On a GPU, scatter_add is either not repeatable or goes through each class's entries one by one.
        groups = torch.arange(count, device=values.device).split(_CLASSES_AT_ONCE)
        return torch.cat([torch.where(classes == group[:, None], values, 0).sum(1) for group in groups])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return F.pad(gradient, (0, 1))[ctx.saved_tensors[0]], None, None


def _sum_where(annotated: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """By class, of the `values` (batch, classes, voxels) of the `annotated` voxels."""
    if values.is_cpu and annotated.all():
        return values.sum((0, 2))
    return (values * annotated[:, None]).sum((0, 2))  # as a matrix product, this took 40% of a GPU's step


def _dice_loss(common: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """The mean over the structures that are there. For an absent one, Dice has no gradient to give."""
    is_present = true > 0
    misses = 1 - 2 * common / (predicted + true).clamp(min=1)
    return (misses * is_present).sum() / is_present.sum().clamp(min=1)


class PooledDiceCELoss(nn.Module):
    """Cross-entropy, plus a Dice loss that is pooled over the batch and averaged over the labels that occur in it.

    A patch that grazes a small structure then counts for as little as it holds of it. The batch is this process's.

    Args:
        sigmoid: the logits are those of regions that may overlap, and the target has a channel of 0 and 1 for each;
            negative values are unannotated. Otherwise the target holds class indices, which are never made one-hot,
            and any other value is unannotated. Or it has a channel for each class, where -1 marks a label that is not
            drawn: the loss is then marginal, and takes that label and the background as one class.

    Example:
        >>> PooledDiceCELoss()(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]]))  # ln 2 + 1/2
        tensor(1.1931)
    """

    takes_unknown = True

    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__()
        self.sigmoid = sigmoid

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The loss of logits (batch, channels, ...) against a target (batch, 1 or channels, ...)."""
        logits = logits.as_subclass(torch.Tensor)
        target = target.as_subclass(torch.Tensor)  # not MetaTensors
        if logits.requires_grad and logits.is_cpu and not logits.is_contiguous():
            # A gradient in another layout than the network's makes the CPU's last layers several times slower.
            strides = logits.stride()
            logits.register_hook(lambda grad: grad.new_empty_strided(grad.shape, strides).copy_(grad))
        logits = logits.contiguous().flatten(2)
        target = target.flatten(2)
        if self.sigmoid:
            return self._of_regions(logits.float(), target)
        logits, classes = merge_unknown(logits, target)
        return self._of_classes(logits, classes[:, 0].long())

    @staticmethod
    def _of_classes(logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        count = logits.shape[1]
        annotated = (classes >= 0) & (classes < count)
        classes = classes.masked_fill(~annotated, count)
        log_p = logits.log_softmax(1, dtype=torch.float32)
        errors = F.nll_loss(log_p, classes, ignore_index=count, reduction="none").flatten()
        common: Any = _SumByClass.apply(torch.exp(-errors), classes.flatten(), count)
        true: Any = _SumByClass.apply(torch.ones_like(errors), classes.flatten(), count)
        predicted = _sum_where(annotated, log_p.exp())
        return errors.sum() / true.sum().clamp(min=1) + _dice_loss(common[1:], predicted[1:], true[1:])

    @staticmethod
    def _of_regions(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        annotated = (target >= 0).float()
        truth = target.clamp(min=0).float()
        errors = F.binary_cross_entropy_with_logits(logits, truth, annotated, reduction="sum")
        p = logits.sigmoid() * annotated
        dice = _dice_loss((p * truth).sum((0, 2)), p.sum((0, 2)), truth.sum((0, 2)))
        return errors / annotated.sum().clamp(min=1) + dice
