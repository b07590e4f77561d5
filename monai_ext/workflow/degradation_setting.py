"""The `degradation` setting of the restoration and video bundles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_ext.degradation import resize
from monai_ext.degradation.ranges import draw_seed
from monai_ext.errors import SettingError
from monai_ext.seeding import derive_seed
from monai_ext.transforms import RandClipEffectsd, RandClipRealESRGANd, RandCTDegradationd, RandMRIDegradationd
from monai_ext.transforms.degradation import RandDegradationd, offset_seeds
from monai_ext.utils import settings
from monai_ext.workflow.schema import FIXED, LABELED, Setting, anything, learning_rate, path

KINDS = ("real-esrgan", "bicubic", "mri", "ct")
HU_PER_UNIT = 1000.0
MAX_SCALE = 16
DEGRADATION_OWNERS = {"degradation_args": "degradation", "noise": "degradation"}
FIDELITY_CURVES = (("psnr", "input_psnr"), ("ssim", "input_ssim"))
FIDELITY_SETTINGS = (
    Setting("low_quality_dir", path, None, "The inputs, under the clean cases' names", LABELED, recalled=True),
    Setting("degradation_args", anything, None, "For its transform: `\"{'preset': 'mild'}\"`", LABELED),
    Setting("noise", anything, None, "With `bicubic` in 2D: Gaussian, in 255ths, or a range", LABELED),
    Setting("y_channel", settings.flag, False, "Score the luma", LABELED, FIXED, recalled=True),
    Setting("crop_border", anything, 0, "Leave a rim of this width unscored", LABELED, FIXED, recalled=True),
    learning_rate(0.002),
)
_REDRAWS = 100
# A fast acquisition. Of the other effects, motion, ghosts and bias span the field of view, which a patch cannot show.
_USUAL_MRI: dict[str, Any] = {"effect_prob": {"thick_slices": 0.75, "noise": 1}}
_FAINT_NOISE = 0.015  # the most that a nearly clean scan gets, as a fraction of its range


def check_scale(factor: Any) -> int:
    return int(settings.number("scale", settings.integer("scale", factor), 1, MAX_SCALE))


def check_kind(kind: Any) -> str:
    spelled = "real-esrgan" if str(kind).lower().replace("_", "") == "realesrgan" else kind
    return settings.choice("degradation", spelled, KINDS)


def choose_degradation(
    chosen: Mapping[str, Any], given: Mapping[str, Any], low_folder: Path | None, default: str
) -> dict[str, Any]:
    """A plan's three fields on degradation. `given` is `chosen`, filled in from a saved plan."""
    unset: dict[str, Any] = {"degradation": None, "noise": 0, "degradation_args": {}}
    if low_folder is None:
        fields = {name: given.get(name) or value for name, value in unset.items()}
        return {**fields, "degradation": check_kind(fields["degradation"] or default)}
    if named := [name for name in unset if settings.literal(chosen[name])]:
        raise SettingError(f"{low_folder} holds the inputs, so nothing is degraded. Leave {named[0]} unset.")
    return unset


def interpolated(image: torch.Tensor, scale: Sequence[int]) -> torch.Tensor:
    """Pillow's bicubic enlargement of (channels, ...), in two or three dimensions: the baseline to beat."""
    return resize(image[None].float(), np.multiply(image.shape[1:], scale).tolist(), "antialiased")[0]


class _SometimesClean(RandMRIDegradationd):
    """With the chance `clean_prob`, faint noise is the only effect."""

    clean_prob = 0.0

    def draw_params(self, rng: np.random.RandomState, shape: Sequence[int]) -> dict[str, Any]:
        if self.clean_prob and rng.random_sample() < self.clean_prob:
            return {"noise": {"sigma": rng.uniform(0, _FAINT_NOISE), "seed": draw_seed(rng)}}
        return super().draw_params(rng, shape)


class Degrader:
    """Makes low-quality inputs, `scale` times smaller, from clean images, volumes or clips in about 0..1.

    Args:
        kind: "real-esrgan"; "bicubic", an antialiased reduction; or "mri" or "ct", that and then their effects.
        scale: a whole factor for each spatial axis.
        noise: with "bicubic", the deviation of Gaussian noise in 255ths, or a range of it.
        arguments: for the kind's transform, such as `preset` or `effects`.
        clean_prob: with "mri", the chance that a sample gets nothing but faint noise.
    """

    host_keys = ("spacing",)

    def __init__(
        self,
        kind: str,
        scale: Sequence[int],
        noise: Any = 0,
        arguments: Mapping[str, Any] | None = None,
        clean_prob: float = 0,
    ) -> None:
        self.kind = check_kind(kind)
        self.scale = list(scale)
        if noise and (self.kind != "bicubic" or len(scale) != 2):
            raise SettingError(f"noise goes with degradation bicubic, in 2D. For {self.kind}, use degradation_args.")
        if self.kind == "real-esrgan" and self.scale != [scale[0]] * 2:
            raise SettingError("degradation real-esrgan needs 2D images and one scale. Use bicubic, mri or ct.")
        if self.kind == "bicubic" and (arguments or (max(scale) == 1 and not noise)):
            raise SettingError("degradation bicubic needs a scale above 1 or noise, and takes no degradation_args.")
        try:
            self.chain = self._chain(noise, clean_prob, {**(arguments or {}), "record": False, "target_key": "target"})
        except TypeError as error:
            raise SettingError(f"degradation_args {arguments} do not suit {self.kind}: {error}") from error

    def _chain(self, noise: Any, clean_prob: float, options: dict[str, Any]) -> RandDegradationd | None:
        if self.kind == "real-esrgan":
            return RandClipRealESRGANd("image", self.scale[0], **options)
        if self.kind == "mri":
            chosen = options.keys() & {"effects", "effect_prob"}
            chain = _SometimesClean("image", value_range=(0, 1), **options, **({} if chosen else _USUAL_MRI))
            chain.clean_prob = clean_prob
            return chain
        if self.kind == "ct":
            return RandCTDegradationd("image", hu_per_unit=HU_PER_UNIT, **options)
        effects = {"gaussian_noise": {"sigma": noise, "gray": False}}
        return RandClipEffectsd("image", 1, effects=effects, **options) if noise else None

    def _prepare(self, clean: torch.Tensor, spacing: torch.Tensor | None) -> torch.Tensor:
        """Reduce a batch, and give it the axes and the voxel size that the chain expects."""
        axes = len(self.scale)
        images = clean
        if self.kind != "real-esrgan":
            images = resize(clean, np.floor_divide(clean.shape[-axes:], self.scale).tolist(), "antialiased")
            images = images.clamp(0, 1) if self.kind == "mri" or (axes == 2 and self.kind != "ct") else images
        if self.kind in ("real-esrgan", "bicubic"):
            return images.reshape(len(images), -1, *images.shape[-3:])  # an image is a clip of one frame
        sizes = torch.ones(len(images), 4, dtype=torch.float64)
        sizes[:, :axes] = torch.tensor(self.scale) * (1 if spacing is None else spacing.cpu())
        return MetaTensor(images.flatten(1, -axes - 1), affine=torch.diag_embed(sizes))

    def _finish(self, degraded: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
        axes = len(self.scale)
        return degraded.as_subclass(torch.Tensor).reshape(*clean.shape[:-axes], *degraded.shape[-axes:])

    def batch(self, data: Mapping[str, Any], seeds: Sequence[int] | None = None) -> dict[str, Any]:
        """Degrade `image`, by its `spacing` in mm if it has one. Without a `label`, the clean image becomes that.

        If the batch has a `gain`, both are then multiplied by it.
        """
        clean: Any = data["image"]
        result: Any = {"image": self._prepare(clean, data.get("spacing"))}
        result = result if self.chain is None else self.chain.batch(result, seeds)
        target = result["target"].view_as(clean) if self.kind == "real-esrgan" else clean  # which may be sharpened
        gain = data.get("gain", 1)
        return {"label": target * gain, **data, "image": self._finish(result["image"], clean) * gain}

    def fixed(self, clean: torch.Tensor, name: str, frame: int = 0, spacing: Any = None) -> torch.Tensor:
        """Degrade one image, always alike for the same `name`, and by at least one effect. Noise differs by `frame`."""
        images = self._prepare(clean[None], None if spacing is None else torch.tensor(spacing))
        if self.chain is not None:
            rng = np.random.RandomState(divmod(derive_seed(0, name), 2**32))
            sides = images.shape[-len(self.scale) :]
            draws = (self.chain.draw_params(rng, sides) for _ in range(_REDRAWS))
            params = offset_seeds(next(filter(None, draws), None), frame)
            images = self.chain.apply_batch({"image": images}, [params])["image"]
        return self._finish(images, clean[None])[0]
