"""The embedding plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from monai_ext.io.depth import FULL_WHITE, WHITES
from monai_ext.io.pixels import resized
from monai_ext.models.plan import channel_names
from monai_ext.networks import CosineEmbedder, MapProjection
from monai_ext.utils import settings
from monai_ext.workflow.backbones import PRETRAINED, BackbonePlan
from monai_ext.workflow.networks import build_network

_WIDTHS = (32, 64, 128, 256, 512)
_LAST_SIDE = 7  # of the feature map that is flattened into the embedding


def regressor_args(image_size: list[int]) -> dict[str, Any]:
    """Arguments for MONAI's `Regressor`, a residual network that keeps the layout of its last features."""
    levels = min(len(_WIDTHS), max(2, math.ceil(math.log2(max(image_size) / _LAST_SIDE))))
    return {"channels": list(_WIDTHS[:levels]), "strides": [2] * levels, "norm": "batch", "bias": False}


@dataclass
class Plan(BackbonePlan):
    """How images are resized, and which backbone embeds them.

    Attributes:
        image_size: rows and columns; every image is resized to these, whatever its shape.
        embedding_size: numbers per image.
        num_classes: the identities that were trained on.
        mirror: add the embedding of each image's mirror image to its own.
        network_name: a class in `monai.networks.nets` that gives one vector, built with `network_args`.
        validation_cases: for each identity that was held out, the name of its first image; `train_cases` likewise.
        data_digest: of each source that was trained on.
        turned_copies: whether each of an identity's eight orientations was a class of its own.
        white_level: the value of white in 16-bit images, as the training data shows it. A brighter image gets its own.
        reads_folder_names: the names of all folders gave sides and identities, and not only that of `train`.
    """

    task = "embedding"
    inherited = ("image_size", "embedding_size", "network_name", "network_args")
    shared = ("white_level",)

    image_size: list[int]
    embedding_size: int
    num_classes: int
    mirror: bool
    network_name: str
    network_args: dict[str, Any]
    validation_cases: list[str] = field(default_factory=list)
    data_digest: list[str] = field(default_factory=list)
    turned_copies: bool = False
    train_cases: list[str] = field(default_factory=list)
    white_level: int = FULL_WHITE
    reads_folder_names: bool = True

    def __post_init__(self) -> None:
        self.white_level = settings.choice("white_level", self.white_level, WHITES)
        self.image_size = settings.each_axis(settings.integer, "image_size", self.image_size, 2)
        self.embedding_size = settings.integer("embedding_size", self.embedding_size, 2)
        self.num_classes = settings.integer("num_classes", self.num_classes)
        self.mirror = settings.flag("mirror", self.mirror)
        self.turned_copies = settings.flag("turned_copies", self.turned_copies)

    @property
    def orientations(self) -> int:
        """The classes for each identity."""
        return 8 if self.turned_copies else 1

    @classmethod
    def example(cls) -> Plan:
        return cls([112, 112], 128, 2, False, "Regressor", regressor_args([112, 112]))

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        return {"inputs": (channel_names(3), self.image_size), "outputs": (["embedding"] * self.embedding_size, [])}

    def planned_network(self) -> nn.Module:
        size = self.embedding_size
        classes = self.num_classes * self.orientations
        if self.network_name == PRETRAINED:
            encoder = self.encoder()
            return CosineEmbedder(MapProjection(encoder, encoder.shapes[-1], size), size, classes)
        derived = {
            **dict.fromkeys(("in_channels", "n_input_channels"), 3),
            **dict.fromkeys(("out_channels", "num_classes", "classes"), size),
            **{"spatial_dims": 2, "in_shape": [3, *self.image_size], "out_shape": [size], "img_size": self.image_size},
        }
        return CosineEmbedder(build_network(self.network_name, self.network_args, derived), size, classes)

    def under(self, settings: Mapping[str, Any]) -> Plan:
        """An evaluation may choose another `mirror`."""
        return self if settings.get("mirror") is None else replace(self, mirror=settings["mirror"])

    def class_names(self) -> list[str]:
        """An identity goes by its folder, or in a pack by its first record. A plan without cases has only numbers."""
        identities = [mark.rpartition("/")[0] or mark for mark in self.train_cases] or range(self.num_classes)
        return [f"{identity} {turn}" for identity in identities for turn in range(self.orientations)]

    def activation(self) -> str:
        return "cosine"

    def with_another_class(self) -> Plan:
        return replace(self, num_classes=self.num_classes * self.orientations + 1, turned_copies=False, train_cases=[])

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Models share no axes, so their embeddings are joined. A cosine is then the mean of the models' cosines."""
        return torch.cat(list(outputs), 1) / len(outputs) ** 0.5

    def logit_scale(self, given: float | None) -> float:
        """The setting; else one that grows with the number of classes, and reaches the published 64 at 100,000."""
        classes = self.num_classes * self.orientations
        return settings.literal(given) or min(64.0, max(16.0, 16 * math.log10(classes) - 16))

    def fit(self, image: torch.Tensor) -> torch.Tensor:
        return resized(image, self.image_size)
