"""What a task adds to an export. Its module `exporting` holds a subclass named `Export`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from monai_ext.errors import ExportError
from monai_ext.inference import stock
from monai_ext.inference.predictor import Predictor
from monai_ext.io.raster import write_raster
from monai_ext.metrics.thresholds import Threshold
from monai_ext.workflow.backbones import public_backbone
from monai_ext.workflow.config import describe

_PRIVATE = ("_cases", "_digest", "_digests", "reasons")  # the ends of the names of a plan's fields


def blotches(shape: Sequence[int], seed: int = 0) -> np.ndarray:
    """Smooth noise (channels, ...) in 0..1, for examples that hold nobody's data."""
    values = ndimage.gaussian_filter(np.random.RandomState(seed).rand(*shape), [0, *[1.5] * (len(shape) - 1)])
    return ((values - values.min()) / np.ptp(values)).astype(np.float32)


def write_blotches(stem: Path, shape: Sequence[int], seed: int = 0) -> Path:
    """As an 8-bit PNG."""
    return write_raster(stem, torch.from_numpy(255 * blotches(shape, seed)), torch.uint8)


def entry(names: Sequence[str], shape: Sequence[Any], value_range: Sequence[float], **more: Any) -> dict[str, Any]:
    """An input or output in `network_data_format`, with these channels."""
    return {
        "type": "image",
        "format": "magnitude",
        "modality": "n/a",
        "num_channels": len(names),
        "spatial_shape": list(shape),
        "dtype": "float32",
        "value_range": list(value_range),
        "is_patch_data": False,
        "channel_def": {str(number): name for number, name in enumerate(names)},
        **more,
    }


class TaskExport:
    """The task's share of the export of the model with this `plan`, whose trained network is `network`.

    Attributes:
        suffixes: of the files that the export reads.
        scores: those that the model card shows.
        window: the shape of the graph's input without the batch, if the config gives it only one.
        tolerance: how far the two sides of `compared` may differ.
        threshold: the model's, if it has one.
    """

    suffixes: Sequence[str] = stock.IMAGE_SUFFIXES
    scores: Sequence[str] = ("psnr", "input_psnr", "ssim", "input_ssim")
    tolerance = 0.01
    case_kind = "cases"
    window: list[int] | None = None
    threshold: Threshold | None = None

    def __init__(self, plan: Any, network: nn.Module) -> None:
        self.plan = plan
        self.network = network

    def graph(self, network: nn.Module) -> nn.Module:
        """The network, as its only child `module`, with the steps that stock transforms cannot express."""
        raise NotImplementedError

    def config(self) -> stock.Config:
        """The task's own ids."""
        raise NotImplementedError

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `entry` of the graph's input and of its output. Each has a `description`."""
        raise NotImplementedError

    def shapes(self) -> list[list[int]]:
        """Of two inputs of the graph, without the batch. The axes on which they differ are free."""
        raise NotImplementedError

    def write_example(self, folder: Path) -> Path:
        """An input for the check."""
        return write_blotches(folder / "example", self.shapes()[1])

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """By name, pairs of tensors: the run's for the input at `path`, and the export's.

        Each of the export's `results` has the `raw` prediction as Invertd gives it, and the final `pred`.
        """
        raise NotImplementedError

    def limits(self) -> list[str]:
        """Sentences for the model card."""
        return []

    def packages(self) -> list[str]:
        """What the config needs beside MONAI, Ignite and Fire."""
        return ["pillow" if ".png" in self.suffixes else "nibabel"]

    def counts(self) -> dict[str, Any]:
        """What the model card says of the data."""
        counts = {"Training": len(self.plan.train_cases), "Validation": len(self.plan.validation_cases)}
        return {f"{side} {self.case_kind}": count or "not known" for side, count in counts.items()}

    def scored_labels(self) -> list[str]:
        """Those that have the first of the `scores` for themselves."""
        return []

    def recorded_steps(self) -> list[stock.Config]:
        """The user's own preprocessing, for a task whose config can take it."""
        if recipe := self.plan.overlays.get("preprocessing"):
            raise ExportError(
                f"The model was validated with {describe(recipe)}, which would have to run inside the exported graph. "
                "Use Predictor, or train without it."
            )
        return []

    def public_plan(self) -> Any:
        """The plan without any name or digest of a case, or a path."""
        names = [field.name for field in dataclasses.fields(self.plan) if field.name.endswith(_PRIVATE)]
        changes = {name: type(getattr(self.plan, name))() for name in names}
        if backbone := public_backbone(self.plan):
            changes["network_args"] = {**self.plan.network_args, "name": backbone}
        return dataclasses.replace(self.plan, **changes)
