"""The export of a restoration model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_ext.inference import Predictor, stock
from monai_ext.inference.layers import check_input, cropped, is_whole, padded
from monai_ext.inference.stock import step
from monai_ext.inference.task_export import TaskExport, blotches, entry
from monai_ext.inferers.tiled import multiple_of
from monai_ext.io.geometry import Grid
from monai_ext.io.raster import read_raster
from monai_ext.io.volumes import write_volume
from monai_ext.models.plan import channel_names
from monai_ext.tasks.restoration.cache import SAMPLED_VALUES
from monai_ext.tasks.restoration.plan import Plan


class InOwnUnits(nn.Module):
    """Restores images in any units: it takes them into `Plan.window` for the network, and back."""

    def __init__(self, network: nn.Module, plan: Plan, multiple: int) -> None:
        super().__init__()
        self.module = network
        self.channels = plan.channels
        self.scale = plan.scale
        self.multiple = multiple
        self.is_fixed = plan.hounsfield
        self.fixed = plan.window([[0, 1, 1]], robust=True).flatten().tolist()
        self.sampled = SAMPLED_VALUES
        self.is_basicsr = plan.input_range == "whole"

    def _own_range(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The low end and the robust span of `value_range`, for each row."""
        count = values.shape[1]
        low = values.amin(1, keepdim=True).clamp(max=0.0)
        index = torch.arange(2 * self.sampled, device=values.device) * (count // (2 * self.sampled) * 2 + 1)
        sample = (values.index_select(1, index.clamp(max=count - 1)) - low) * (index < count)
        total = sample.sum(1, keepdim=True)
        level = torch.where(
            total > 0, (sample * sample).sum(1, keepdim=True) / total, values.amax(1, keepdim=True) - low
        )
        return low, torch.where(level > 0, 2 * level, torch.ones_like(level))

    def _whole_range(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The window of BasicSR's networks, for each row."""
        low = values.amin(1, keepdim=True)
        low = low.masked_fill(low > -0.5, 0.0)
        bits = ((values.amax(1, keepdim=True) - low).clamp(min=1.0) + 0.5).log2().ceil()
        return low, torch.pow(2.0, bits) - 1

    def _window(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_fixed:
            return image.new_full([1], self.fixed[0]), image.new_full([1], self.fixed[1])
        if image.dim() == 5:
            low, span = self._own_range(image.flatten(2).flatten(0, 1))
            return low.view(-1, image.shape[1], 1, 1, 1), span.view(-1, image.shape[1], 1, 1, 1)
        low, span = self._whole_range(image.flatten(1)) if self.is_basicsr else self._own_range(image.flatten(1))
        return low.view(-1, 1, 1, 1), span.view(-1, 1, 1, 1).masked_fill(is_whole(image), 255.0)

    def _restored(self, image: torch.Tensor) -> torch.Tensor:
        """As `AnyChannelsInferer` has it."""
        if image.shape[1] == self.channels:
            return self.module(image)
        parts = [self.module(torch.cat([one] * self.channels, 1)).mean(1, keepdim=True) for one in image.split(1, 1)]
        return torch.cat(parts, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [image.shape[1]], False)
        low, span = self._window(image)
        return cropped(self._restored(padded((image - low) / span, self.multiple)), image, self.scale) * span + low


class Export(TaskExport):
    """The graph takes and gives the file's own units, in one pass over the whole image."""

    plan: Plan
    scores = ("psnr", "input_psnr", "ssim", "input_ssim")

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self.is_2d = len(self.plan.scale) == 2
        self.suffixes = stock.IMAGE_SUFFIXES if self.is_2d else stock.VOLUME_SUFFIXES

    def graph(self, network: nn.Module) -> nn.Module:
        return InOwnUnits(network, self.plan, multiple_of(self.network))

    def config(self) -> stock.Config:
        if self.is_2d:
            return {
                "output_ext": ".png",
                "peak": stock.PEAK,
                "preprocessing": stock.chain(*stock.load_image(), stock.rows_first()),
                "postprocessing": stock.chain(
                    *stock.invert(), step("Lambdad", "pred", func=stock.AS_STORED), stock.save("@output_ext")
                ),
            }
        return {
            "voxel_map": "$lambda x: monai.transforms.utils.scale_affine(x.meta['spatial_shape'], x.shape[1:])",
            "affine": "$lambda x: torch.as_tensor(np.matmul(np.asarray(x.meta['original_affine']), @voxel_map(x)))",
            "preprocessing": stock.chain(*stock.load_volume()),
            "postprocessing": stock.chain(
                *stock.invert(),
                step(
                    "Lambdad", "pred", func="$lambda x: monai.data.MetaTensor(x, meta={**x.meta, 'affine': @affine(x)})"
                ),
                stock.save(".nii.gz", "float32"),
            ),
        }

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        plan = self.plan
        names = channel_names(plan.channels)
        free = ["*"] * len(plan.scale)
        if plan.hounsfield:
            takes = "Hounsfield units"
        elif self.is_2d:
            takes = (
                "The file's own values. Whole numbers in 0..255 count as 8 bits; others are scaled by their own range"
            )
        else:
            takes = "The file's own values, which the graph scales by their own range"
        takes += ". Rows first, of any size." if self.is_2d else ". The axes are R, A, S, of any size."
        ends = [0, 255] if self.is_2d and not plan.hounsfield else []
        gives = f"Enlarged by {plan.scale}, in the input's units, neither rounded nor clipped."
        return entry(names, free, ends, description=takes), entry(
            names, free, ends, scale=plan.scale, description=gives
        )

    def shapes(self) -> list[list[int]]:
        sides = self.plan.network_io()["inputs"][1]
        return [
            [self.plan.channels, *sides],
            [self.plan.channels, *(side + 35 + 2 * axis for axis, side in enumerate(sides))],
        ]

    def write_example(self, folder: Path) -> Path:
        if self.is_2d:
            return super().write_example(folder)
        values = 2000 * blotches(self.shapes()[0]) - 1000
        path = folder / "example.nii"
        write_volume(path, values, Grid(values.shape[1:], len(values), np.diag([-1.0, 2, -3, 1])[[1, 0, 2, 3]]))
        return path

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        ours = predictor(read_raster(path) if self.is_2d else path)  # without alpha
        theirs = results[0]["pred"]
        values = ours.as_tensor().float(), (theirs.mT if self.is_2d else theirs).as_tensor().float()
        span = max(float(values[0].max() - values[0].min()), 1e-30 if ours.is_floating_point() else 255)
        return {
            "image": [side / span for side in values],
            **({} if self.is_2d else {"affine": (ours.affine, theirs.affine)}),
        }

    def limits(self) -> list[str]:
        return [
            "A restored image can show detail that was never there, and lack detail that was.",
            "The export runs the whole image at once, without tiles, so its memory grows with the image.",
            "It drops alpha and color profiles. For a TIFF of floats, add --output_ext .tif."
            if self.is_2d
            else "Results are NIfTI files of floats.",
        ]
