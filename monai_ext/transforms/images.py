"""Degradation of images (channels, rows, columns) and clips."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_ext.degradation import IMAGE_EFFECTS, RealESRGANRecipe, image_effects, real_esrgan
from monai_ext.errors import SettingError
from monai_ext.transforms.degradation import RandDegradationd, Source
from monai_ext.transforms.effects import RandEffectsd
from monai_ext.transforms.value_range import UnitScale, ValueRange, check_value_range


class RandRealESRGANd(RandDegradationd):
    """Real-ESRGAN's second-order degradation: twice blur, resize, noise and JPEG, then ringing.

    Every choice is drawn for each sample. The result has the sides divided by `scale`, rounded down, and 256 levels.

    Args:
        keys: images with any number of channels; three are RGB.
        scale: a number, or a range, which in a batch needs `resize_back`.
        value_range: (low, high); "image" for each image's own; by default 0..1, or all of uint8 or uint16.
        prob: the chance that a sample is degraded; below 1 the size must be kept.

    The other arguments are those of `monai_ext.degradation.RealESRGANRecipe` and `RandDegradationd`.

    Example:
        >>> degrade = RandRealESRGANd("image", scale=4, target_key="label")
        >>> pair = degrade({"image": torch.rand(3, 64, 48)})
        >>> pair["image"].shape, pair["label"].shape
        (torch.Size([3, 16, 12]), torch.Size([3, 64, 48]))
    """

    def __init__(
        self,
        keys: KeysCollection,
        scale: float | tuple[float, float] = 4,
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

    def degrade(
        self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scale = UnitScale(images, source.dtype, self.value_range, repr(source.key))
        with torch.inference_mode():  # which makes each of the many small operations cheaper
            degraded, target = real_esrgan(scale.images, params)
        return scale.back(degraded).clone(), images if target is scale.images else scale.back(target).clone()


class RandClipRealESRGANd(RandRealESRGANd):
    """`RandRealESRGANd` for clips (frames, channels, rows, columns): one draw for all frames, fresh noise in each."""

    layout = ("frames", "channels")


class RandImageEffectsd(RandEffectsd):
    """A chain of the single effects for images, in the order of the classes below. It keeps the size.

    `value_range` is as for `RandRealESRGANd`, and the result stays within it; see `RandEffectsd` for the rest.
    """

    table = IMAGE_EFFECTS

    def __init__(
        self, keys: KeysCollection, effect_prob: Any = None, *, value_range: ValueRange = None, **options: Any
    ):
        super().__init__(keys, effect_prob, **options)
        self.value_range = check_value_range(value_range)

    def degrade(
        self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scale = UnitScale(images, source.dtype, self.value_range, repr(source.key))
        return scale.back(image_effects(scale.images, params)), images


class RandClipEffectsd(RandImageEffectsd):
    """`RandImageEffectsd` for clips (frames, channels, rows, columns): one draw, and fresh noise in each frame."""

    layout = ("frames", "channels")


class RandUnsharpMaskd(RandImageEffectsd):
    """Real-ESRGAN's unsharp mask. `weight`: how much of the detail is added."""

    effect = "unsharp_mask"


class RandImageBlurd(RandImageEffectsd):
    """Blur at a random angle. `sigma`: pixels along it; `aspect`: the share of that across; `family`: the kernel's."""

    effect = "blur"


class RandLowResolutiond(RandImageEffectsd):
    """Reduce by `factor` with one of `mode`, and enlarge again bicubically."""

    effect = "low_resolution"


class RandRingingd(RandImageEffectsd):
    """A circular sinc filter. `cutoff`: in radians per pixel."""

    effect = "ringing"


class RandPixelNoised(RandImageEffectsd):
    """Gaussian noise. `sigma`: in 255ths of the range; `gray`: alike in all channels."""

    effect = "gaussian_noise"


class RandPoissonNoised(RandImageEffectsd):
    """Shot noise, as Real-ESRGAN defines it. `scale`: its strength; `gray`: alike in all channels."""

    effect = "poisson_noise"


class RandJPEGd(RandImageEffectsd):
    """JPEG compression. `quality`: 1 to 100; `mode`: "libjpeg" or "diffjpeg"."""

    effect = "jpeg"
