"""Per-label overlap scores, all from one confusion matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.labels import LabelTable

Labels = Mapping[Any, Any] | LabelTable
MISS_COUNTS = ("missed", "invented")
_CHUNK = 2**16  # voxels at a time: the temporaries stay in the CPU's cache, whatever the volume's size


def plain_tensor(array: Any) -> torch.Tensor:
    """View an array or a MetaTensor as a tensor without metadata, of a type that torch can compute with."""
    if isinstance(array, torch.Tensor):
        return array.detach().as_subclass(torch.Tensor)
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def label_totals(
    pred: torch.Tensor, label: torch.Tensor, table: LabelTable, ignore: int | None, ranked: bool = False
) -> torch.Tensor:
    """(cases, 3, labels): the voxels in common, predicted and true, of each label but the background.

    They come from one confusion matrix, since one-hot maps take 285 times as long (docs/benchmarks.md).

    Args:
        pred: (cases, voxels) of label values.
        label: likewise, the true ones.
        table: the labels.
        ignore: voxels with this true value are not counted.
        ranked: `pred` holds the labels' ranks in place of their values.
    """
    cases = len(label)
    side = len(table) + 1
    counts = torch.zeros(cases * side**2, dtype=torch.int64, device=label.device)
    offsets = torch.arange(0, len(counts), side**2, dtype=torch.int32, device=label.device)[:, None]
    step = -(-max(_CHUNK if label.is_cpu else 2**26, 4 * len(counts)) // cases)
    for predicted, true in zip(pred.split(step, dim=1), label.split(step, dim=1), strict=True):
        cells = table.ranks(true)
        torch.add(predicted if ranked else table.ranks(predicted), cells, alpha=side, out=cells)
        if ignore is not None:
            cells.masked_fill_(true.int() == ignore, side**2 - 1)
        counts += torch.bincount(cells.add_(offsets).ravel(), minlength=len(counts))
    counts = counts.view(cases, side, side)
    return torch.stack([counts.diagonal(dim1=1, dim2=2), counts.sum(1), counts.sum(2)], 1)[..., 1:-1].cpu()


def scores_from_totals(counts: np.ndarray, voxel_ml: Any) -> dict[str, np.ndarray]:
    """Scores of shape (..., labels). A missed label has a precision of 0; any other ratio of 0 to 0 is NaN."""
    common, predicted, true = np.moveaxis(counts.astype(np.float64), -2, 0)
    with np.errstate(invalid="ignore"):
        return {
            "dice": 2 * common / (predicted + true),
            "iou": common / (predicted + true - common),
            "precision": np.where((true > 0) & (predicted == 0), 0.0, common / predicted),
            "recall": common / true,
            "volume": predicted * voxel_ml,
            "true_volume": true * voxel_ml,
        }


def label_scores(
    pred: Any, label: Any, label_names: Labels, spacing: Any = None, ignore_label: int | None = None
) -> dict[str, dict[str, float]]:
    """Score two label maps of one case: {score: {name: value}} for every label but the background.

    The scores are `dice`, `iou`, `precision`, `recall`, and `volume` (predicted) and `true_volume` in milliliters.
    A label that is true and not predicted has a precision of 0.

    Args:
        pred: a label map, with or without a channel axis of one.
        label: the true label map.
        label_names: name -> value.
        spacing: mm per voxel along each spatial axis; 1 mm by default.
        ignore_label: voxels with this true value are not counted.
    """
    table = LabelTable.of(label_names)
    pred = plain_tensor(pred)
    label = plain_tensor(label)
    if pred.squeeze().shape != label.squeeze().shape:
        raise DataError(f"pred {tuple(pred.shape)} and label {tuple(label.shape)} must be label maps of one shape.")
    counts = label_totals(pred.to(label.device).reshape(1, -1), label.reshape(1, -1), table, ignore_label)
    scores = scores_from_totals(counts[0].numpy(), math.prod(() if spacing is None else spacing) / 1000)
    return {kind: dict(zip(table.names[1:], values.tolist(), strict=True)) for kind, values in scores.items()}


def label_dice(pred: Any, label: Any, label_names: Labels) -> dict[str, float]:
    """Dice of two label maps of one case, by name, for every label but the background.

    A label that is in neither map gets NaN; one that is in only one of them gets 0.

    Args:
        pred: a label map, with or without a channel axis of one.
        label: the true label map.
        label_names: name -> value.

    Example:
        >>> label_dice([0, 5, 5, 0], [0, 5, 0, 0], {"background": 0, "liver": 5, "rib": 117})
        {'liver': 0.6666666666666666, 'rib': nan}
    """
    return label_scores(pred, label, label_names)["dice"]
