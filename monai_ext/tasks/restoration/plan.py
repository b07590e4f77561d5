"""The restoration plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.losses import CharbonnierLoss, PSNRLoss
from monai_ext.networks import AfterInterpolation, ResidualUpscaler
from monai_ext.utils import settings
from monai_ext.workflow.degrader import DEGRADATION_OWNERS, HU_PER_UNIT, Degrader, check_scale
from monai_ext.workflow.networks import build_network
from monai_ext.workflow.plan import StoredPlan, channel_names

_AIR = -1000.0


@dataclass
class Plan(StoredPlan):
    """How images are degraded and scaled, and which network restores them. A volume's axes are in R, A, S order.

    Attributes:
        channels: 3 for RGB. With 1, each channel of an image is restored by itself.
        scale: the enlargement along each of the two or three axes.
        degradation: a `Degrader`'s kind, made with `noise` and `degradation_args`; None for paired data.
        hounsfield: the network sees all images in one fixed window, and not each in its own range.
        patch_size: of the training targets.
        network_name: `ResidualUpscaler` or a class in `monai.networks.nets`, built with `network_args`.
        train_cases: the names of the cases that were trained on; `validation_cases` likewise.
        names_by_path: repeated names were told apart by their whole paths, which format 1 did not do.
        roles_by_path: words such as `HR` and `LR` anywhere in a path told clean images from low-quality ones.
        clean_prob: the share of the training patches that stay nearly clean.
    """

    task: ClassVar[str] = "restoration"
    owners: ClassVar[Mapping[str, str]] = {**StoredPlan.owners, **DEGRADATION_OWNERS, "clean_prob": "degradation"}
    network_advice: ClassVar[str] = "Make each side of patch_size a multiple of its total stride, and check its scale."

    channels: int
    scale: list[int]
    degradation: str | None
    noise: float
    degradation_args: dict[str, Any]
    hounsfield: bool
    patch_size: list[int]
    network_name: str
    network_args: dict[str, Any]
    train_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)
    names_by_path: bool = False
    roles_by_path: bool = False
    clean_prob: float = 0.0

    def __post_init__(self) -> None:
        self.channels = settings.choice("channels", self.channels, (1, 3))
        self.scale = [check_scale(factor) for factor in self.scale]
        sides = settings.per_axis("patch_size", self.patch_size, settings.choice("axes", len(self.scale), (2, 3)))
        self.patch_size = [settings.integer("patch_size", side) for side in sides]
        if np.mod(self.patch_size, self.scale).any():
            raise SettingError(f"patch_size {self.patch_size} must be a multiple of scale {self.scale}.")

    @classmethod
    def example(cls) -> Plan:
        return cls(3, [4, 4], "real-esrgan", 0, {}, False, [128, 128], "ResidualUpscaler", {})

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        names = channel_names(self.channels)
        return {
            "inputs": (names, np.floor_divide(self.patch_size, self.scale).tolist()),
            "outputs": (names, self.patch_size),
        }

    def planned_network(self) -> nn.Module:
        axes, channels = len(self.scale), self.channels
        derived = {"spatial_dims": axes, "in_channels": channels, "out_channels": channels, "scale": self.scale}
        network = build_network(self.network_name, self.network_args, derived, [ResidualUpscaler])
        return network if isinstance(network, ResidualUpscaler) else AfterInterpolation(network, axes, self.scale)

    def degrader(self, training: bool = True) -> Degrader | None:
        """None for paired data. Only in `training` does it leave some samples nearly clean."""
        if not self.degradation:
            return None
        clean_prob = self.clean_prob if training else 0
        return Degrader(self.degradation, self.scale, self.noise, self.degradation_args, clean_prob)

    def loss_class(self) -> type[nn.Module]:
        """Nearly clean patches have small errors, which teach little unless each patch's counts relative to itself."""
        return PSNRLoss if self.clean_prob else CharbonnierLoss

    def tile_size(self, given: int | None) -> int:
        """The setting; else a side at which a tile's features take a few hundred MB."""
        return settings.literal(given) or (384 if len(self.scale) == 2 else 96)

    def window(self, own_range: list[list[float]], robust: bool) -> torch.Tensor:
        """(2, channels, 1, ...): the value that counts as 0, and the difference that counts as 1.

        The network sees an image in its `robust` window. A `Degrader` sees it in the other, which holds all values.
        """
        ends = [[_AIR, HU_PER_UNIT] if self.hounsfield else [low, spans[robust]] for low, *spans in own_range]
        return torch.tensor(ends).T.reshape(2, -1, *[1] * len(self.scale))
