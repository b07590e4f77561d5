"""PSNR and SSIM, as the super-resolution literature computes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.metrics.base import CaseMetric, column, pred_and_label
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.utils import settings

_LUMA = (65.481, 128.553, 24.966)  # ITU-R BT.601, for 16..235
_WINDOW = 11
_SIGMA = 1.5
_COLUMNS = ("psnr", "ssim", "input_psnr", "input_ssim")
_SLAB_VALUES = 2**21
MAX_PSNR = 100.0


def _slabs(pred: Any, target: Any, y_channel: bool, crop_border: int, overlap: int) -> Iterator[list[torch.Tensor]]:
    """Both images in float64, some rows at a time, since scoring a whole scan would take 80 bytes for each voxel."""
    images = [plain_tensor(x) for x in (pred, target)]
    border = settings.integer("crop_border", crop_border, 0)
    if images[0].ndim == 4 and images[0].shape == images[1].shape and images[0].shape[1:].count(1) == 1:
        images = [x.squeeze((1, 2, 3)) for x in images]  # one slice is a 2D image, with no border across it
    shape = images[0].shape
    if shape != images[1].shape or len(shape) < 2 or min(shape[1:]) <= 2 * border:
        raise DataError(
            f"pred {tuple(shape)} and target {tuple(images[1].shape)} must be (channels, ...) of one shape, "
            f"with sides over twice crop_border ({border})."
        )
    for axis in range(1, len(shape)):
        images = [x.narrow(axis, border, shape[axis] - 2 * border) for x in images]
    step = max(2 * _WINDOW, _SLAB_VALUES * shape[1] // shape.numel())
    for first in range(0, max(1, images[0].shape[1] - overlap), step):
        slabs = [x[:, first : first + step + overlap].cpu().double() for x in images]
        is_luma = y_channel and shape[0] == 3
        yield [(16 + torch.tensordot(x.new_tensor([_LUMA]), x, 1)) / 255 for x in slabs] if is_luma else slabs


def _mean(parts: Iterable[torch.Tensor]) -> float:
    total, count = np.sum([(part.sum().item(), part.numel()) for part in parts], axis=0)
    return float(total / count)


def psnr(pred: Any, target: Any, y_channel: bool = False, crop_border: int = 0) -> float:
    """The peak signal-to-noise ratio in dB, from one mean squared error over all channels; infinite for equal images.

    Args:
        pred: (channels, ...) in 0..1. It is neither clipped nor rounded here.
        target: likewise.
        y_channel: score the luma of RGB images; other channel counts are scored as they are.
        crop_border: pixels to leave out on every side.
    """
    error = _mean((x - y).square() for x, y in _slabs(pred, target, y_channel, crop_border, 0))
    return math.inf if error == 0 else -10 * math.log10(error)


def _local_mean(image: torch.Tensor) -> torch.Tensor:
    for axis, side in enumerate(image.shape):
        taps = min(_WINDOW, side - 1 + side % 2)
        weights = np.exp(-0.5 * ((np.arange(taps) - taps // 2) / _SIGMA) ** 2)
        total = torch.zeros_like(image.narrow(axis, 0, side - taps + 1))
        for offset, weight in enumerate((weights / weights.sum()).tolist()):
            total.add_(image.narrow(axis, offset, side - taps + 1), alpha=weight)
        image = total
    return image


def _similarity(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    mean_x = _local_mean(x)
    mean_y = _local_mean(y)
    product = mean_x * mean_y
    squares = mean_x.square() + mean_y.square()
    structure = (2 * (_local_mean(x * y) - product) + 0.03**2) / (_local_mean(x * x + y * y) - squares + 0.03**2)
    return (2 * product + 0.01**2) / (squares + 0.01**2) * structure


def ssim(pred: Any, target: Any, y_channel: bool = False, crop_border: int = 0) -> float:
    """The structural similarity, from -1 to 1, averaged over channels.

    The window is a Gaussian of 11 pixels and sigma 1.5, at positions wholly inside the image. It is cut to fit an axis
    that is shorter.

    Args:
        pred: (channels, ...) in 0..1. It is neither clipped nor rounded here.
        target: likewise.
        y_channel: score the luma of RGB images; other channel counts are scored as they are.
        crop_border: pixels to leave out on every side.
    """
    slabs = _slabs(pred, target, y_channel, crop_border, _WINDOW - 1)
    return _mean(_similarity(x, y) for slab in slabs for x, y in zip(*slab, strict=True))


def clip_numbers(names: Sequence[str]) -> np.ndarray:
    """The number of each case's clip. Frames are called `<clip>/<frame>`, and any other case is a clip by itself."""
    clips = [name.rpartition("/")[0] or f"/{number}" for number, name in enumerate(names)]
    return np.unique(clips, return_inverse=True)[1]


class FidelityScores(CaseMetric):
    """`psnr` and `ssim` of each case, with the `y_channel` and `crop_border` that they were computed with.

    Predictions are clipped to 0..1. Cases that the batch names `<clip>/<frame>` are averaged over frames, then clips.
    If the batch has a `baseline`, such as the interpolated input, its scores are `input_psnr` and `input_ssim`.
    If it has a `data_range`, each case's images are divided by that first.
    PSNR stops at 100 dB, or one black frame would make the mean infinite.

    Args:
        y_channel: score the luma of RGB images.
        crop_border: pixels to leave out on every side.
        levels: round predictions to this many levels first, as saving them would; published figures use 256.
        output_transform: picks prediction and target, batched or decollated, from the engine's output.
    """

    headline = "psnr"

    def __init__(
        self,
        y_channel: bool = False,
        crop_border: int = 0,
        levels: int | None = None,
        output_transform: Callable[[Any], Any] = pred_and_label,
    ) -> None:
        self.y_channel = settings.flag("y_channel", y_channel)
        self.crop_border = settings.integer("crop_border", crop_border, 0)
        self.steps = None if levels is None else settings.integer("levels", levels, 2) - 1
        super().__init__(output_transform)

    def _scores(self, image: Any, target: Any, data_range: float) -> list[float]:
        if data_range != 1:
            image = image / data_range
            target = target / data_range
        image = plain_tensor(image).clamp(0, 1)
        image = image if self.steps is None else (image * self.steps).round() / self.steps
        arguments = image, target, self.y_channel, self.crop_border
        return [min(psnr(*arguments), MAX_PSNR), ssim(*arguments)]

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        sides = [side for side in (pred, column(batch, "baseline")) if side is not None]
        ranges = column(batch, "data_range")
        if ranges is None:
            ranges = [1.0] * len(label)
        rows = [
            [self._scores(image, target, float(data_range)) for image in images]
            for data_range, target, *images in zip(ranges, label, *sides, strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float64).flatten(1)

    def case_scores(self, records: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(_COLUMNS, records.T, strict=False))

    def summarize(self, names: list[str], records: np.ndarray) -> dict[str, Any]:
        clips = clip_numbers(names)
        means = np.average(records, axis=0, weights=1 / np.bincount(clips)[clips])
        scores = {name: mean.item() for name, mean in self.case_scores(means[None]).items()}
        return {**scores, "y_channel": self.y_channel, "crop_border": self.crop_border}
