"""The video super-resolution plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from monai_ext.datasets.video.windows import PADDINGS
from monai_ext.errors import SettingError
from monai_ext.io.depth import FULL_WHITE, WHITES
from monai_ext.models.plan import StoredPlan, channel_names
from monai_ext.networks import FrameFusion
from monai_ext.utils import settings
from monai_ext.workflow.degradation_setting import DEGRADATION_OWNERS, Degrader, check_scale
from monai_ext.workflow.networks import build_network

DEFAULT_FRAMES = 5


@dataclass
class Plan(StoredPlan):
    """Which windows a model sees, how they are degraded, and the network's settings.

    Attributes:
        channels: 1 or 3.
        scale: the enlargement.
        frames: in a window; `padding`, `border_mode` and `centre_only` are as in `FrameWindows`.
        degradation: a `Degrader`'s kind, made with `noise` and `degradation_args`; None for paired data.
        patch_size: the side of the training targets.
        network_args: for `FrameFusion`.
        held_out_frames: this many at the end of each clip were kept for validation, in place of whole clips.
        train_cases: the names of the clips that were trained on; `validation_cases` likewise.
        white_level: the value of white in 16-bit frames, as the training data shows it. A brighter clip gets its own.
    """

    task = "video_sr"
    inherited = (
        "scale",
        "frames",
        "padding",
        "border_mode",
        "patch_size",
        "network_args",
        "degradation",
        *DEGRADATION_OWNERS,
    )
    shared = ("scale", "frames", "padding", "border_mode", "white_level")
    owners = StoredPlan.owners | DEGRADATION_OWNERS | {"patch_size": "scale"}
    network_advice = "It takes (batch, frames, channels, rows, columns). Check its scale."

    channels: int
    scale: int
    frames: int
    padding: str
    border_mode: bool
    centre_only: bool
    degradation: str | None
    noise: float
    degradation_args: dict[str, Any]
    patch_size: int
    network_args: dict[str, Any]
    held_out_frames: float | None = None
    train_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)
    white_level: int = FULL_WHITE

    def __post_init__(self) -> None:
        self.white_level = settings.choice("white_level", self.white_level, WHITES)
        self.channels = settings.choice("channels", self.channels, (1, 3))
        self.scale = check_scale(self.scale)
        self.padding = settings.choice("padding", self.padding, PADDINGS)
        self.border_mode = settings.flag("border_mode", self.border_mode)
        self.centre_only = settings.flag("centre_only", self.centre_only)
        if settings.integer("frames", self.frames) % 2 == 0:
            raise SettingError(f"frames must be odd, so that a window has a middle; got {self.frames}.")
        if settings.integer("patch_size", self.patch_size) % self.scale:
            raise SettingError(f"patch_size {self.patch_size} must be a multiple of scale {self.scale}.")
        if self.degradation == "ct":
            raise SettingError("Frames have no Hounsfield units. Use degradation bicubic, real-esrgan or mri.")

    @classmethod
    def example(cls) -> Plan:
        return cls(3, 4, 5, "new_info", False, False, "bicubic", 0, {}, 128, {})

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        frames = [f"frame_{number}" for number in range(self.frames)]
        side = self.patch_size // self.scale
        return {
            "inputs": (frames, [self.channels, side, side]),
            "outputs": (channel_names(self.channels), [self.patch_size] * 2),
        }

    def planned_network(self) -> nn.Module:
        derived = {"in_channels": self.channels, "scale": self.scale, "first_is_target": self.border_mode}
        return build_network("FrameFusion", self.network_args, derived, [FrameFusion])

    def degrader(self) -> Degrader | None:
        if self.degradation is None:
            return None
        return Degrader(self.degradation, [self.scale] * 2, self.noise, self.degradation_args)
