"""Degradation of 2D images (channels, rows, columns) and clips."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_ext.degradation import IMAGE_EFFECTS, RealESRGANRecipe, image_effects, real_esrgan
from monai_ext.degradation.ranges import Drawn
from monai_ext.errors import SettingError
from monai_ext.transforms.arguments import effect_transform, inherit_args
from monai_ext.transforms.degradation import Pair, RandDegradationd, Source
from monai_ext.transforms.effects import RandEffectsd
from monai_ext.transforms.value_range import UnitScale, ValueRange, check_value_range


@inherit_args(RealESRGANRecipe)
class RandRealESRGANd(RandDegradationd):
    """Real-ESRGAN's second-order degradation: twice blur, resize, noise and JPEG, then ringing.

    Every choice is drawn for each sample. The result has the sides divided by `scale`, rounded down, and 256 levels.

    Args:
        keys: 2D images (channels, rows, columns). Three channels are RGB; any other number works too.
        value_range: (low, high); "image" for each image's own; by default 0..1, or all of uint8 or uint16.
        prob: the chance, from 0 to 1, that a sample is degraded; below 1 the size must be kept.

    Example:
        >>> degrade = RandRealESRGANd("image", scale=4, target_key="label")
        >>> pair = degrade({"image": torch.rand(3, 64, 48)})
        >>> pair["image"].shape, pair["label"].shape
        (torch.Size([3, 16, 12]), torch.Size([3, 64, 48]))
    """

    def __init__(
        self,
        keys: KeysCollection,
        scale: Drawn = 4,
        sharpen: bool = False,
        *,
        preset: str = "x4plus",
        first: Mapping[str, Any] | None = None,
        second: Mapping[str, Any] | None = None,
        final_sinc_prob: float = 0.8,
        jpeg_mode: str = "libjpeg",
        resize_back: bool = False,
        resize_target: bool = False,
        value_range: ValueRange = None,
        prob: float = 1.0,
        target_key: KeysCollection | None = None,
        record: bool = True,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, prob=prob, target_key=target_key, record=record, allow_missing_keys=allow_missing_keys)
        self.value_range = check_value_range(value_range)
        self.recipe = RealESRGANRecipe(
            scale, sharpen, preset, first, second, final_sinc_prob, jpeg_mode, resize_back, resize_target
        )
        if self.prob < 1 and self.recipe.scale != (1, 1) and not self.recipe.flags["resize_back"]:
            raise SettingError("With prob below 1 only some images would shrink. Use scale=1 or resize_back=True.")

    def draw_params(self, rng: np.random.RandomState, shape: Sequence[int]) -> dict[str, Any]:
        return self.recipe.draw(rng)

    def degrade(self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source) -> Pair:
        scale = UnitScale(images, source.dtype, self.value_range, repr(source.key))
        with torch.inference_mode():  # which makes each of the many small operations cheaper
            degraded, target = real_esrgan(scale.images, params)
        return scale.back(degraded).clone(), images if target is scale.images else scale.back(target).clone()


@inherit_args()
class RandClipRealESRGANd(RandRealESRGANd):
    """`RandRealESRGANd` for clips: one draw for all frames, and fresh noise in each.

    Args:
        keys: clips (frames, channels, rows, columns).
    """

    layout = ("frames", "channels")


@effect_transform()
class RandImageEffectsd(RandEffectsd):
    """A chain of effects for 2D images, which keeps their size and value range.

    In order: `unsharp_mask`, `blur`, `low_resolution`, `ringing`, `gaussian_noise`, `poisson_noise` and `jpeg`.

    Args:
        keys: 2D images (channels, rows, columns). Three channels are RGB; any other number works too.
        value_range: (low, high); "image" for each image's own; by default 0..1, or all of uint8 or uint16.

    Example:
        >>> degrade = RandImageEffectsd("image", 1, effects={"jpeg": {"quality": 40}})
        >>> degrade.recorded(degrade({"image": torch.rand(3, 32, 32)}))
        {'jpeg': {'quality': 40.0, 'mode': 'libjpeg'}}
    """

    table = IMAGE_EFFECTS
    value_range: ValueRange = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.value_range = check_value_range(self.value_range)

    def degrade(self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source) -> Pair:
        scale = UnitScale(images, source.dtype, self.value_range, repr(source.key))
        return scale.back(image_effects(scale.images, params)), images


@effect_transform()
class RandClipEffectsd(RandImageEffectsd):
    """`RandImageEffectsd` for clips: one draw for all frames, and fresh noise in each.

    Args:
        keys: clips (frames, channels, rows, columns).
    """

    layout = ("frames", "channels")


@effect_transform("unsharp_mask")
class RandUnsharpMaskd(RandImageEffectsd):
    """Real-ESRGAN's unsharp mask.

    Args:
        weight: how many times the image's difference from its blur is added.
    """

    weight: Drawn = (0.3, 1.0)


@effect_transform("blur")
class RandImageBlurd(RandImageEffectsd):
    """An elliptical blur at a random angle.

    Args:
        sigma: the kernel's width along that angle, in pixels.
        aspect: its width across, as a fraction of `sigma`.
        family: the kernel's shape; see `make_kernels`.
    """

    sigma: Drawn = (0.2, 3.0)
    aspect: Drawn = (0.5, 1.0)
    family: str | Sequence[str] = ("gaussian",)


@effect_transform("low_resolution")
class RandLowResolutiond(RandImageEffectsd):
    """Downsampling, and bicubic upsampling back to the size.

    Args:
        factor: the sides are divided by this.
        mode: the downsampling.
    """

    factor: Drawn = (1.5, 4.0)
    mode: str | Sequence[str] = ("area", "bilinear", "bicubic")


@effect_transform("ringing")
class RandRingingd(RandImageEffectsd):
    """Ringing at edges, from a circular sinc filter.

    Args:
        cutoff: the highest frequency that passes, in radians per pixel.
    """

    cutoff: Drawn = (math.pi / 3, math.pi)


@effect_transform("gaussian_noise")
class RandPixelNoised(RandImageEffectsd):
    """Additive Gaussian noise.

    Args:
        sigma: the standard deviation, in 255ths of the value range.
        gray: whether the noise is the same in all channels.
    """

    sigma: Drawn = (1, 30)
    gray: bool | Sequence[bool] = (False, True)


@effect_transform("poisson_noise")
class RandPoissonNoised(RandImageEffectsd):
    """Shot noise, as Real-ESRGAN defines it; `poisson_noise` gives the formula.

    Args:
        scale: the noise is multiplied by this.
        gray: whether the noise is the same in all channels.
    """

    scale: Drawn = (0.05, 3)
    gray: bool | Sequence[bool] = (False, True)


@effect_transform("jpeg")
class RandJPEGd(RandImageEffectsd):
    """JPEG compression.

    Args:
        quality: libjpeg's quality factor.
        mode: the codec; see `jpeg`.
    """

    quality: Drawn = (30, 95)
    mode: str | Sequence[str] = ("libjpeg",)
