"""The detection plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.io.depth import FULL_WHITE, WHITES
from monai_ext.io.pixels import any_to_unit, resized, to_unit
from monai_ext.models.plan import channel_names
from monai_ext.networks import PatchDetector, PyramidDetector
from monai_ext.utils import settings
from monai_ext.utils.interpolation import interpolate_linear
from monai_ext.workflow.backbones import PRETRAINED, BackbonePlan
from monai_ext.workflow.networks import build_network

FEATURES = 8
UNET = {"channels": [16, 32, 64, 96], "strides": [2, 2, 2], "num_res_units": 2, "norm": "batch", "act": "leakyrelu"}


@dataclass
class Plan(BackbonePlan):
    """How images are resized, and which backbone reads them.

    Attributes:
        image_size: rows and columns; every image is resized to these, whatever its shape.
        crop_size: of the training crops, at that size.
        patch_size: the side of the patches that get soft labels.
        network_name: a class in `monai.networks.nets` that keeps its input's size, built with `network_args`.
        train_cases: digests of `<split>:<name>` for the rows whose masks this run or an earlier stage trained on.
        own_cases: likewise, of the rows that this run itself trains or adapts on.
        validation_cases: likewise, of those that it was validated on.
        data_digest: tells the data set that has those from another with such names.
        false_positive_rate: what validation chooses the threshold for. With None it chooses none.
        empty_masks: whether an image whose mask marks nothing is a "negative" or a "positive".
        white_level: the value of white in 16-bit images, as the training data shows it. A brighter image gets its own.
        groups_copies: its seeded split kept copies together.
    """

    task = "detection"
    inherited = ("image_size", "crop_size", "patch_size", "network_name", "network_args")
    shared = ("task",)
    owners = BackbonePlan.owners | {"crop_size": "image_size"}
    network_advice = (
        "Its three channels are mask, patch and image logits, which a PatchDetector makes of any backbone's features. "
        "Make image_size and crop_size multiples of the backbone's total stride."
    )

    image_size: list[int]
    crop_size: list[int]
    patch_size: int
    network_name: str
    network_args: dict[str, Any]
    train_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)
    data_digest: str = ""
    false_positive_rate: float | None = None
    empty_masks: str = "negative"
    white_level: int = FULL_WHITE
    own_cases: list[str] = field(default_factory=list)
    groups_copies: bool = True

    def __post_init__(self) -> None:
        self.white_level = settings.choice("white_level", self.white_level, WHITES)
        self.patch_size = settings.integer("patch_size", self.patch_size)
        if (rate := self.false_positive_rate) is not None:
            name = "false_positive_rate"
            self.false_positive_rate = settings.number(name, settings.positive(name, rate), 0, 1)
        self.image_size, self.crop_size = (
            settings.each_axis(settings.integer, name, getattr(self, name), 2) for name in ("image_size", "crop_size")
        )
        if any(side % self.patch_size for side in self.image_size + self.crop_size):
            raise SettingError(
                f"image_size {self.image_size} and crop_size {self.crop_size} must be multiples of patch_size "
                f"{self.patch_size}."
            )
        if any(crop > side for crop, side in zip(self.crop_size, self.image_size, strict=True)):
            raise SettingError(f"crop_size {self.crop_size} is larger than image_size {self.image_size}. Lower it.")

    @classmethod
    def example(cls) -> Plan:
        return cls([384, 384], [128, 128], 16, "UNet", UNET)

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        return {"inputs": (channel_names(3), self.image_size), "outputs": (["mask", "patch", "image"], self.image_size)}

    def planned_network(self) -> nn.Module:
        if self.network_name == PRETRAINED:
            encoder = self.encoder()
            return PyramidDetector(encoder, [shape[0] for shape in encoder.shapes], self.patch_size)
        features = self.network_args.get("out_channels", FEATURES)
        derived = {"spatial_dims": 2, "in_channels": 3, "out_channels": features}
        return PatchDetector(build_network(self.network_name, self.network_args, derived), features, self.patch_size)

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The logits of the mean probabilities, at the first member's size."""
        logits = [interpolate_linear(one.float(), list(outputs[0].shape[2:])) for one in outputs]
        return super().combine([one.cpu().double().sigmoid() for one in logits]).logit(1e-15)

    def fit(self, image: torch.Tensor) -> torch.Tensor:
        """Resize an image as it was read. It keeps its channels, and its type if that is uint8."""
        return resized(image if image.dtype == torch.uint8 else any_to_unit(image, self.white_level), self.image_size)

    @staticmethod
    def normalize(image: torch.Tensor) -> torch.Tensor:
        """What `fit` gives, as RGB in -1..1."""
        return to_unit(image.expand(3, -1, -1)).mul_(2).sub_(1)
