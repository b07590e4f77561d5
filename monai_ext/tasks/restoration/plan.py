"""The restoration plan."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_ext.errors import DataError, SettingError
from monai_ext.io.pixels import shows_air
from monai_ext.losses import CharbonnierLoss, PSNRLoss
from monai_ext.models.plan import StoredPlan, channel_names
from monai_ext.networks import AfterInterpolation, ResidualUpscaler, RRDBNet, SRVGGNetCompact
from monai_ext.tasks.restoration.generators import BASICSR, BICUBIC, Bicubic, generator_of
from monai_ext.utils import settings
from monai_ext.utils.arguments import check_arguments
from monai_ext.workflow.degradation_setting import DEGRADATION_OWNERS, HU_PER_UNIT, Degrader, check_scale
from monai_ext.workflow.networks import build_network

_AIR = -1000.0
_UPSCALERS = (ResidualUpscaler, RRDBNet, SRVGGNetCompact)
_LOSSES = {"charbonnier": CharbonnierLoss, "psnr": PSNRLoss}


def _whole_range(low: float, span: float) -> list[float]:
    """For BasicSR's networks, which take 0..1. White is the least of 1, 3, ..., 255, ..., 65535 that holds all."""
    black = low if low <= -0.5 else 0.0
    return [black, 2.0 ** math.ceil(math.log2(max(low + span - black, 1) + 0.5)) - 1]


@dataclass
class Plan(StoredPlan):
    """How images are degraded and scaled, and which network restores them. A volume's axes are in R, A, S order.

    Attributes:
        channels: 3 for RGB. With 1, each channel of an image is restored by itself.
        scale: the enlargement along each of the two or three axes.
        degradation: a `Degrader`'s kind, made with `noise` and `degradation_args`; None for paired data.
        hounsfield: the network sees all images in one fixed window, and not each in its own range.
        patch_size: of the training targets.
        network_name: one of our upscalers or a class in `monai.networks.nets`, built with `network_args`.
        train_cases: the names of the cases that were trained on; `validation_cases` likewise.
        layout: how its folder was read. In "marked", words such as `HR` and `LR` anywhere in a path tell clean images
            from low-quality ones; in "plain" only folders do; "every_file" takes all images as clean ones.
        loss_kind: "charbonnier" or "psnr".
        clean_prob: the share of the training patches that stay nearly clean.
    """

    task = "restoration"
    inherited = ("scale", "patch_size", "network_name", "network_args", "degradation", *DEGRADATION_OWNERS)
    shared = ("scale", "hounsfield", "input_range")
    records = ("layout",)
    is_scored_as_written = False
    owners = StoredPlan.owners | DEGRADATION_OWNERS | {"clean_prob": "degradation", "patch_size": "scale"}
    network_advice = "Make each side of patch_size a multiple of its total stride, and check its scale."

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
    clean_prob: float = 0.0
    layout: str = "marked"
    loss_kind: str = "charbonnier"

    def __post_init__(self) -> None:
        self.knows_units = True  # weights alone do not tell whether they were trained in Hounsfield units
        self.loss_kind = settings.choice("loss_kind", self.loss_kind, _LOSSES)
        self.channels = settings.choice("channels", self.channels, (1, 3))
        self.scale = [check_scale(factor) for factor in self.scale]
        sides = settings.per_axis("patch_size", self.patch_size, settings.choice("axes", len(self.scale), (2, 3)))
        self.patch_size = [settings.integer("patch_size", side) for side in sides]
        if self.network_name in BASICSR and self.scale != [self.scale[0]] * 2:
            raise SettingError(f"{self.network_name} needs 2D images and one scale, and not the scale {self.scale}.")
        if self.network_name == "RRDBNet" and 4 % self.scale[0]:
            raise SettingError(f"RRDBNet enlarges by 1, 2 or 4. For the scale {self.scale[0]}, use SRVGGNetCompact.")
        if self.network_name == "RRDBNet" and np.mod(self.patch_size, 4).any():
            raise SettingError(f"patch_size {self.patch_size} must be a multiple of 4 for RRDBNet.")
        if np.mod(self.patch_size, self.scale).any():
            raise SettingError(f"patch_size {self.patch_size} must be a multiple of scale {self.scale}.")

    @classmethod
    def example(cls) -> Plan:
        return cls(3, [4, 4], "real-esrgan", 0, {}, False, [128, 128], "ResidualUpscaler", {})

    @classmethod
    def of_weights(cls, weights: Path, settings: Mapping[str, Any], gives_network: bool) -> Plan:
        """The keys and shapes of the weights tell the network."""
        found = generator_of(weights, settings, gives_network)
        scale = found.scale or [4, 4]
        plan = cls(found.channels, scale, None, 0, {}, False, [32 * s for s in scale], found.name, found.arguments)
        plan.knows_units = found.name != "ResidualUpscaler" or found.channels != 1
        return plan

    def under(self, settings: Mapping[str, Any]) -> Plan:
        """The settings may repeat the scale and the network's arguments, and their `weights` may be bicubic."""
        scale, arguments = json.loads(json.dumps([settings.get("scale"), settings.get("network_args")]))
        if scale is not None and (scale if isinstance(scale, list) else [scale]) not in (self.scale, [max(self.scale)]):
            raise SettingError(
                f"scale is {scale}, and this model enlarges by {self.scale}. Leave scale out, or use another model."
            )
        if arguments and not (isinstance(arguments, dict) and arguments.items() <= self.network_args.items()):
            raise SettingError(
                f"network_args cannot change a trained model, and this one has {self.network_args}. Leave it out."
            )
        if settings.get("weights") != BICUBIC:
            return self
        overlays = {name: recipe for name, recipe in self.overlays.items() if name != "network_def"}
        return replace(self, network_name=BICUBIC, network_args={}, overlays=overlays)

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        names = channel_names(self.channels)
        return {
            "inputs": (names, np.floor_divide(self.patch_size, self.scale).tolist()),
            "outputs": (names, self.patch_size),
        }

    def planned_network(self) -> nn.Module:
        if self.network_name == BICUBIC:
            return Bicubic(self.scale)
        axes = len(self.scale)
        channels = self.channels
        derived = {"spatial_dims": axes, "in_channels": channels, "out_channels": channels, "scale": self.scale}
        if self.network_name in BASICSR:
            derived = {"num_in_ch": channels, "scale": self.scale[0], "upscale": self.scale[0]}
        network = build_network(self.network_name, self.network_args, derived, _UPSCALERS)
        return network if isinstance(network, _UPSCALERS) else AfterInterpolation(network, axes, self.scale)

    def degrader(self, training: bool = True) -> Degrader | None:
        """None for paired data. Only in `training` does it leave some samples nearly clean."""
        if not self.degradation:
            return None
        clean_prob = self.clean_prob if training else 0
        return Degrader(self.degradation, self.scale, self.noise, self.degradation_args, clean_prob)

    def make_loss(self, **options: Any) -> nn.Module:
        """The planned loss, with these arguments."""
        check_arguments("loss", _LOSSES[self.loss_kind], options, "For another class, name it in loss#_target_.")
        return _LOSSES[self.loss_kind](**options)

    def tile_size(self, given: int | None) -> int:
        """The setting; else a side at which a tile's features take a few hundred MB."""
        if self.network_name == "RRDBNet":
            return settings.literal(given) or 256
        return settings.literal(given) or {2: 384, 3: 96}[len(self.scale)]

    @property
    def input_range(self) -> str:
        """What the network takes for 0..1, where an image has neither 8 bits nor Hounsfield units."""
        return "whole" if self.network_name in BASICSR else "robust"

    def window(self, own_range: list[list[float]], robust: bool) -> torch.Tensor:
        """(2, channels, 1, ...): the value that counts as 0, and the difference that counts as 1.

        The network sees an image in its `robust` window. A `Degrader` sees it in the other, which holds all values.
        """
        if not self.knows_units and any(shows_air(low) for low, *_ in own_range):
            raise DataError(
                "The image is in Hounsfield units, and weights alone do not tell whether they were trained in those. "
                "Keep them beside their run's plan.json."
            )
        ends = [[_AIR, HU_PER_UNIT] if self.hounsfield else [low, spans[robust]] for low, *spans in own_range]
        if robust and self.input_range == "whole" and not self.hounsfield:
            ends = [_whole_range(low, span) for low, span, _ in own_range]
        return torch.tensor(ends).T.reshape(2, -1, *[1] * len(self.scale))
