"""The scores of one image or volume."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.evaluation.placing import placed
from monai_ext.evaluation.sources import Pair
from monai_ext.io.geometry import Volume
from monai_ext.io.pixels import count_non_finite
from monai_ext.io.planes import read_any
from monai_ext.metrics.fidelity import MAX_PSNR, psnr, ssim


def _read(path: Path) -> Volume:
    volume = read_any(path)
    if bad := count_non_finite(volume.array):
        raise DataError(f"{path} has {bad:,} NaN or infinite values. Replace them, as np.nan_to_num does.")
    return volume


@dataclass
class ImageScorer:
    """PSNR and SSIM as the restoration bundle computes them. `data_range` gives the values that count as 0 and 1."""

    y_channel: bool
    crop_border: int
    data_range: tuple[float, float] | None

    def _range(self, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The low end and the span: 0..255 for an 8-bit image, else the truth's own, stretched to include 0."""
        is_flat = 1 in truth.shape[1:]
        if self.data_range or (is_flat and truth.dtype == np.uint8):
            low, high = np.array(self.data_range or (0, 255), np.float32)
        else:
            axes = None if is_flat else (1, 2, 3)
            low = truth.min(axes, keepdims=True).astype(np.float32).clip(max=0)
            high = truth.max(axes, keepdims=True).astype(np.float32)
        return low, np.where(high > low, high - low, np.float32(1))

    def read(self, pair: Pair) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """The prediction and the truth as (channels, X, Y, Z) in 0..1, and the notes on their files."""
        assert pair.pred is not None
        truth = _read(pair.truth)
        pred = placed(_read(pair.pred), pair.pred, truth.grid, pair.truth)
        if len(pred.array) != len(truth.array):
            counts = f"{pair.pred} has {len(pred.array)} channel(s), and {pair.truth} has {len(truth.array)}"
            raise DataError(f"{counts}. Save both in gray, or both in color.")
        low, span = self._range(truth.array)
        ours, theirs = ((x.array.astype(np.float32) - low) / span for x in (pred, truth))
        notes = [*pred.grid.notes, *truth.grid.notes]
        if pred.array.dtype != truth.array.dtype and not 0.1 < (np.ptp(ours) or 1) / (np.ptp(theirs) or 1) < 10:
            types = f"{pair.pred} holds {pred.array.dtype} and {pair.truth} {truth.array.dtype}"
            raise DataError(f"{types}, and their ranges differ over tenfold. Save both in the truth's units and type.")
        return ours.clip(0, 1), theirs.clip(0, 1), notes

    def __call__(self, pair: Pair) -> tuple[dict[str, float], list[str]]:
        """The scores, and the notes on the files."""
        pred, truth, notes = self.read(pair)
        arguments = torch.from_numpy(pred), torch.from_numpy(truth), self.y_channel, self.crop_border
        return {"psnr": min(psnr(*arguments), MAX_PSNR), "ssim": ssim(*arguments)}, notes
