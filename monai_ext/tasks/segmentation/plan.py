"""The segmentation plan, and the preprocessing that it prescribes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from monai_ext.errors import DataError
from monai_ext.io.geometry import ras_extent, resampled_shape, resize, to_ras
from monai_ext.io.volumes import MAX_VOXELS, Grid, Volume
from monai_ext.labels import LabelTable
from monai_ext.utils import settings
from monai_ext.workflow.networks import build_network
from monai_ext.workflow.plan import StoredPlan

NORMALIZATIONS = ("ct", "volume", "none", "rescale_to_0_1", "rgb_to_0_1")


def _normalize(channel: np.ndarray, rule: dict[str, Any]) -> np.ndarray:
    """Return a float32 copy. Voxels that are not finite, which only inference lets through, get the darkest value."""
    channel = channel.astype(np.float32, order="C")
    if not (finite := np.isfinite(channel)).all():
        channel[~finite] = channel[finite].min() if finite.any() else 0
    if rule["kind"] == "none":
        return channel
    if rule["kind"] == "ct":
        np.clip(channel, rule["low"], rule["high"], out=channel)
        mean, deviation = rule["mean"], rule["std"]
    elif rule["kind"] == "rescale_to_0_1":
        mean, deviation = float(channel.min()), float(channel.max()) - float(channel.min())
    elif rule["kind"] == "rgb_to_0_1":
        mean, deviation = 0, 255
    else:
        mean, deviation = float(channel.mean(dtype=np.float64)), float(channel.std(dtype=np.float64))
    channel -= np.float32(mean)
    channel /= np.float32(deviation or 1)
    return channel


@dataclass
class Plan(StoredPlan):
    """How scans are prepared and which network reads them. Lengths and sides are in R, A, S order.

    Attributes:
        labels: name -> value; the network has one output channel per label, by rising value.
        channels: the names of the input channels.
        spacing: in mm; every scan is resampled to it.
        normalization: per channel, a `kind`. "ct" clips to `low` and `high` and then uses a fixed `mean` and `std`;
            "volume" uses each volume's own mean and deviation, and "rescale_to_0_1" its own ends; "rgb_to_0_1"
            divides by 255.
        patch_size: in voxels at `spacing`.
        network_name: a class in `monai.networks.nets`, built with `network_args`.
        ignore_label: the value of unannotated voxels.
        train_cases: the names of the cases that were trained on; `validation_cases` likewise.
        mirror_axes: training flips patches along these, and inference averages over the flips.
        training_ranges: of the training cases' sizes and intensities, for warnings at inference.
    """

    task: ClassVar[str] = "segmentation"
    network_advice: ClassVar[str] = (
        "Make each side of patch_size a multiple of its total stride, and check its channels."
    )

    labels: dict[str, int]
    channels: list[str]
    spacing: list[float]
    normalization: list[dict[str, Any]]
    patch_size: list[int]
    network_name: str
    network_args: dict[str, Any]
    ignore_label: int | None = None
    train_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)
    mirror_axes: list[int] = field(default_factory=list)
    training_ranges: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.table = LabelTable(self.labels)
        self.labels = self.table.as_dict()
        self.spacing = [settings.positive("spacing", v) for v in settings.per_axis("spacing", self.spacing, 3)]
        self.patch_size = [
            settings.integer("patch_size", v) for v in settings.per_axis("patch_size", self.patch_size, 3)
        ]
        self.mirror_axes = sorted({settings.choice("mirror_axes", axis, range(3)) for axis in self.mirror_axes})
        for rule in settings.per_axis("normalization", self.normalization, len(self.channels)):
            if settings.choice("normalization", rule["kind"], NORMALIZATIONS) == "ct":
                for key in ("low", "high", "mean", "std"):
                    settings.number(f"The normalization's {key}", rule[key])

    @classmethod
    def example(cls) -> Plan:
        arguments = {
            "channels": [16, 32, 64],
            "strides": [2, 2],
            "num_res_units": 2,
            "norm": "batch",
            "act": "leakyrelu",
        }
        labels = {"background": 0, "label_1": 1, "label_2": 2}
        return cls(labels, ["image"], [1.0] * 3, [{"kind": "volume"}], [32] * 3, "UNet", arguments)

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        return {"inputs": (self.channels, self.patch_size), "outputs": (list(self.labels), self.patch_size)}

    def planned_network(self) -> nn.Module:
        derived = {"spatial_dims": 3, "in_channels": len(self.channels), "out_channels": len(self.labels)}
        return build_network(self.network_name, self.network_args, {**derived, "img_size": self.patch_size})

    def describe(self) -> str:
        rules = [
            "{kind}, clipped to {low:g}..{high:g}, mean {mean:g}, deviation {std:g}".format(**rule)
            if rule["kind"] == "ct"
            else rule["kind"]
            for rule in self.normalization
        ]
        lines = {
            "labels": ", ".join(f"{name} = {value}" for name, value in self.labels.items()),
            "channels": ", ".join(self.channels),
            "spacing": " x ".join(f"{side:g}" for side in self.spacing) + " mm",
            "normalization": "; ".join(rules),
            "patch_size": " x ".join(map(str, self.patch_size)),
            "mirror_axes": str(self.mirror_axes),
            "network": f"{self.network_name} {self.network_args}",
        }
        return "\n".join(["Plan:", *(f"  {name}: {text}" for name, text in lines.items())])

    def shape_for(self, grid: Grid, name: object) -> list[int]:
        """The sides of a scan after preprocessing."""
        shape = resampled_shape(*ras_extent(grid), self.spacing)
        if math.prod(shape) > MAX_VOXELS:
            raise DataError(
                f"{name} would have the shape {shape} at the plan's spacing of {self.spacing} mm; the limit is "
                f"{MAX_VOXELS:,} voxels. Check the voxel size and units in its header, and the spacing setting."
            )
        return shape

    def preprocess(self, volumes: Sequence[Volume], name: object) -> torch.Tensor:
        """Reorient, normalize and resample the files of one scan into (channels, R, A, S), float32."""
        shape = self.shape_for(volumes[0].grid, name)
        channels = [channel for volume in volumes for channel in to_ras(volume.array, volume.grid)]
        rules = zip(channels, self.normalization, strict=True)
        return torch.cat([resize(torch.from_numpy(_normalize(channel, rule))[None], shape) for channel, rule in rules])
