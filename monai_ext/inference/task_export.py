"""A task's share of an export: its graph, its stock transforms, and how its results are compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from monai_ext.cases.history import Record
from monai_ext.errors import ExportError
from monai_ext.inference import stock
from monai_ext.inference.layers import MeanOfMembers, check_input, resized_levels
from monai_ext.inference.predictor import Predictor
from monai_ext.io.depth import FULL_WHITE
from monai_ext.io.raster import write_raster
from monai_ext.models.recorded_transforms import own_steps
from monai_ext.models.stored_parts import describe
from monai_ext.workflow.backbones import public_backbone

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


class ResizedInput(nn.Module):
    """Gives a `network` images in 0..1 of any size, resized to its own `size` and with its number of `channels`."""

    def __init__(self, network: nn.Module, channels: int, size: list[int]) -> None:
        super().__init__()
        self.module = network
        self.channels = channels
        self.size = size

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [1, self.channels], True)
        return self.module(resized_levels(255 * image, self.size).expand(-1, self.channels, -1, -1) / 255)


class TaskExport:
    """The task's share of the export of a `predictor`'s model.

    As it stands, it serves a network that turns a resized 2D image in 0..1 into a vector. The export's check tells if
    the task's own preprocessing is another.

    Attributes:
        network: a copy of the trained one, on the CPU.
        suffixes: of the files that the export reads.
        scores: those that the model card shows; by default all.
        window: the shape of the graph's input without the batch, if the config gives it only one.
        tolerance: how far the two sides of `compared` may differ.
        threshold: the model's, if it has one.
    """

    suffixes: Sequence[str] = stock.IMAGE_SUFFIXES
    scores: Sequence[str] = ()
    tolerance = 0.01
    window: list[int] | None = None
    table = "outputs.csv"

    def __init__(self, predictor: Predictor) -> None:
        self.model = predictor.model
        self.plan = predictor.plan
        self.bundle = predictor.bundle
        self.roles = predictor.roles
        self.threshold = predictor.threshold
        self.network = predictor.model.new_network().requires_grad_(False)

    def store_limits(self, folder: Path, networks: Sequence[nn.Module]) -> None:
        """Put into the first member's `folder` whatever the task judges the results of these `networks` by."""

    def graph(self, network: nn.Module) -> nn.Module:
        """The network, as its only child `module`, with the steps that stock transforms cannot express."""
        (channels, size), (_, axes) = self.plan.network_io().values()
        if len(size) != 2 or axes:
            raise ExportError(f"The {self.plan.task} task needs a subclass of TaskExport, as its Task's export.")
        return ResizedInput(network, len(channels), size)

    def config(self) -> stock.Config:
        """The task's own ids."""
        return {
            "peak": stock.image_peak(getattr(self.plan, "white_level", FULL_WHITE)),
            "preprocessing": stock.chain(*stock.load_image(), stock.rows_first(), stock.to_unit()),
            "postprocessing": stock.chain(stock.step("EnsureTyped", "pred", device="cpu")),
            "handlers": [stock.table_saver(self.table, "pred")],
        }

    def ensemble_graph(self, graphs: Sequence[nn.Module]) -> nn.Module:
        """One graph from those of an ensemble's members, which does what the plan's `combine` does."""
        return MeanOfMembers(graphs)

    def ensemble_config(self, members: Sequence[TaskExport]) -> stock.Config:
        """The task's own ids for an ensemble of these `members`."""
        ids = self.config()
        for member in members:
            if differing := [name for name, value in member.config().items() if value != ids.get(name)]:
                raise ExportError(
                    f"The ensemble's members need different {', '.join(differing)} in the exported config, which has "
                    "one for all. Export them one by one, or use Predictor."
                )
        return ids

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `entry` of the graph's input and of its output. Each has a `description`."""
        (channels, size), (outputs, _) = self.plan.network_io().values()
        takes = f"Gray or RGB images in 0..1, rows first, of any size. The graph resizes them to {size}."
        gives = entry(outputs, [], [], type="tuples", description="The network's outputs.")
        return entry(channels, ["*", "*"], [0, 1], description=takes), gives

    def shapes(self) -> list[list[int]]:
        """The shapes of two inputs of the graph, without the batch. The axes on which they differ are free."""
        channels, (rows, columns) = self.plan.network_io()["inputs"]
        return [[len(channels), rows, columns], [len(channels), rows * 3 // 2 + 1, columns * 5 // 4 + 3]]

    def write_example(self, folder: Path) -> Path:
        """An input for the check."""
        return write_blotches(folder / "example", self.shapes()[1])

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """By name, pairs of tensors: the run's for the input at `path`, and the export's.

        Each of the export's `results` has the `raw` prediction as Invertd gives it, and the final `pred`.
        """
        return {"output": (predictor(path), results[0]["pred"])}

    def check_own_transforms(self) -> None:
        """Refuse a model that was validated with transforms of the user's own, which the export would lack."""
        for name in ("preprocessing", "postprocessing"):
            if steps := own_steps(self.plan.overlays.get(name)):
                raise ExportError(
                    f"The model was validated with the {name} {describe(steps)}, which this export cannot repeat. Use "
                    "Predictor, or train without it."
                )

    def usage(self) -> list[str]:
        """Blocks of Markdown that follow the model card's command."""
        return []

    def limits(self) -> list[str]:
        """Sentences for the model card."""
        return []

    def packages(self) -> list[str]:
        """What the config needs beside MONAI, Ignite and Fire."""
        return ["pillow" if ".png" in self.suffixes else "nibabel"]

    def counts(self) -> dict[str, Any]:
        """What the model card says of the data."""
        record = Record.of(self.plan)
        counts = {"Training": len(record.train_cases), "Validation": len(record.validation_cases)}
        if self.plan.other_plans:  # a case that one member was validated on is another's training case
            del counts["Validation"]
        return {f"{side} {self.roles.split_by}": count or "not known" for side, count in counts.items()}

    def scored_labels(self) -> list[str]:
        """Those that have the first of the `scores` for themselves."""
        return []

    def public_plan(self) -> Any:
        """The plan without any name or digest of a case, or a path."""
        names = [field.name for field in dataclasses.fields(self.plan) if field.name.endswith(_PRIVATE)]
        changes = {name: type(getattr(self.plan, name))() for name in names}
        if backbone := public_backbone(self.plan):
            changes["network_args"] = {**self.plan.network_args, "name": backbone}
        return dataclasses.replace(self.plan, **changes)
