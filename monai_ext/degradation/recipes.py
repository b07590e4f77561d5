"""Real-ESRGAN's settings, and drawing one sample's parameters from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from monai_ext.degradation.compression import JPEG_MODES
from monai_ext.degradation.ranges import Drawn, Range, Rng, as_range, as_weights, draw_seed, pick
from monai_ext.errors import SettingError
from monai_ext.utils import settings

KERNEL_SIZE = 21
FAMILY_WEIGHTS = (0.45, 0.25, 0.12, 0.03, 0.12, 0.03)
_FAMILIES = (("gaussian", None), ("generalized", (0.5, 4.0)), ("plateau", (1.0, 2.0)))
_MODES = ("area", "bilinear", "bicubic")


def _draw_size(rng: Rng) -> int:
    return 7 + 2 * int(rng.randint((KERNEL_SIZE - 5) // 2))


def draw_blur(rng: Rng, sigma: Range, weights: Sequence[float] = FAMILY_WEIGHTS) -> dict[str, Any]:
    """Parameters for `make_kernels`; `weights` go isotropic, anisotropic for Gaussian, generalized and plateau."""
    number, anisotropic = divmod(pick(rng, weights), 2)
    family, betas = _FAMILIES[number]
    sigma_x = rng.uniform(*sigma)
    kernel = {"family": family, "size": _draw_size(rng), "sigma_x": sigma_x, "sigma_y": sigma_x}
    if anisotropic:
        kernel |= {"sigma_y": rng.uniform(*sigma), "angle": rng.uniform(-math.pi, math.pi)}
    if betas:
        kernel["beta"] = rng.uniform(betas[0], 1) if rng.random_sample() < 0.5 else rng.uniform(1, betas[1])
    return kernel


def _draw_sinc(rng: Rng, final: bool) -> dict[str, Any]:
    size = _draw_size(rng)
    return {"family": "sinc", "size": size, "cutoff": rng.uniform(math.pi / (3 if final or size < 13 else 5), math.pi)}


@dataclass(frozen=True)
class Stage:
    """One round of blur, resize, noise and JPEG. The defaults are the first stage of the published x4plus.

    Attributes:
        blur_prob: the chance of any blur; `sinc_prob` is the chance that its kernel is a sinc.
        blur_sigma: in pixels.
        kernel_prob: weights of the isotropic and anisotropic Gaussian, generalized Gaussian and plateau.
        resize_prob: weights of enlarging, reducing and keeping the size, by a factor within `resize_range`.
        gaussian_noise_prob: otherwise the noise is Poisson. `gray_noise_prob` is for either.
        noise_range: the Gaussian noise's standard deviation, in 255ths.
        jpeg_range: the quality.
    """

    blur_prob: float = 1.0
    sinc_prob: float = 0.1
    blur_sigma: Range = (0.2, 3.0)
    kernel_prob: Sequence[float] = FAMILY_WEIGHTS
    resize_prob: Sequence[float] = (0.2, 0.7, 0.1)
    resize_range: Range = (0.15, 1.5)
    gaussian_noise_prob: float = 0.5
    gray_noise_prob: float = 0.4
    noise_range: Range = (1.0, 30.0)
    poisson_scale_range: Range = (0.05, 3.0)
    jpeg_range: Range = (30.0, 95.0)

    def changed(self, changes: Mapping[str, Any] | None) -> Stage:
        """A copy with some settings replaced, and checked."""
        bounds = {"blur_sigma": (0.01, 100), "resize_range": (0.01, 8), "jpeg_range": (1, 100)}
        names = [field.name for field in dataclasses.fields(self)]
        checked = dict[str, Any]()
        if not isinstance(changes or {}, Mapping):
            raise SettingError(f"A stage's settings must be a dictionary, got {changes!r}.")
        for key, value in (changes or {}).items():
            name = settings.choice("A stage's setting", key, names)
            if name in ("kernel_prob", "resize_prob"):
                checked[name] = as_weights(name, value, len(getattr(self, name)))
            elif name.endswith("_prob"):
                checked[name] = settings.number(name, value, 0, 1)
            else:
                checked[name] = as_range(name, value, *bounds.get(name, (0, math.inf)))
        return dataclasses.replace(self, **checked)

    def draw_kernel(self, rng: Rng) -> dict[str, Any]:
        is_sinc = rng.random_sample() < self.sinc_prob
        return _draw_sinc(rng, final=False) if is_sinc else draw_blur(rng, self.blur_sigma, self.kernel_prob)

    def draw(self, rng: Rng, jpeg_mode: str) -> dict[str, Any]:
        blur = self.draw_kernel(rng) if rng.random_sample() < self.blur_prob else None
        low, high = self.resize_range
        middle = min(max(low, 1.0), high)
        factor = rng.uniform(*((middle, high), (low, middle), (1, 1))[pick(rng, self.resize_prob)])
        gaussian = rng.random_sample() < self.gaussian_noise_prob
        noise = {
            "kind": "gaussian" if gaussian else "poisson",
            "strength": rng.uniform(*(self.noise_range if gaussian else self.poisson_scale_range)),
            "gray": rng.random_sample() < self.gray_noise_prob,
            "seed": draw_seed(rng),
        }
        jpeg = {"quality": rng.uniform(*self.jpeg_range), "mode": jpeg_mode}
        return {"blur": blur, "factor": factor, "mode": _MODES[rng.randint(3)], "noise": noise, "jpeg": jpeg}


PRESETS = {
    "x4plus": (
        Stage(),
        Stage(0.8, 0.1, (0.2, 1.5), FAMILY_WEIGHTS, (0.3, 0.4, 0.3), (0.3, 1.2), 0.5, 0.4, (1, 25), (0.05, 2.5)),
    ),
    "mild": (
        Stage(
            blur_sigma=(0.2, 1.5),
            resize_range=(0.5, 1.2),
            noise_range=(1, 12),
            poisson_scale_range=(0.05, 1),
            jpeg_range=(60, 95),
        ),
        Stage(
            0.4, 0.1, (0.2, 0.7), FAMILY_WEIGHTS, (0.3, 0.3, 0.4), (0.8, 1.2), 0.5, 0.4, (1, 6), (0.05, 0.5), (70, 95)
        ),
    ),
}


class RealESRGANRecipe:
    """All settings of the second-order degradation.

    Args:
        scale: the sides are divided by this, rounding down; from 1 to 64. A range in a batch needs `resize_back`.
        sharpen: apply the unsharp mask first; the sharpened image is then also the target.
        preset: "x4plus", the published settings, or "mild".
        first: changes to the preset's first stage, by the names of `monai_ext.degradation.recipes.Stage`.
        second: the same for its second stage.
        final_sinc_prob: the chance of ringing at the end, from 0 to 1.
        jpeg_mode: "libjpeg", or "diffjpeg" to reproduce Real-ESRGAN's DiffJPEG.
        resize_back: enlarge the result to the input's size again, bicubically.
        resize_target: take the target down by `scale` and up again, so that it has no finer detail than the result.
    """

    def __init__(
        self,
        scale: Drawn = 4,
        sharpen: bool = False,
        preset: str = "x4plus",
        first: Mapping[str, Any] | None = None,
        second: Mapping[str, Any] | None = None,
        final_sinc_prob: float = 0.8,
        jpeg_mode: str = "libjpeg",
        resize_back: bool = False,
        resize_target: bool = False,
    ) -> None:
        self.scale = as_range("scale", scale, 1, 64)
        stages = PRESETS[settings.choice("preset", preset, PRESETS)]
        self.first = stages[0].changed(first)
        self.second = stages[1].changed(second)
        self.final_sinc_prob = settings.number("final_sinc_prob", final_sinc_prob, 0, 1)
        self.jpeg_mode = settings.choice("jpeg_mode", jpeg_mode, JPEG_MODES)
        flags = {"sharpen": sharpen, "resize_back": resize_back, "resize_target": resize_target}
        self.flags = {name: settings.flag(name, value) for name, value in flags.items()}

    def draw_final_sinc(self, rng: Rng) -> dict[str, Any] | None:
        return _draw_sinc(rng, final=True) if rng.random_sample() < self.final_sinc_prob else None

    def draw(self, rng: Rng) -> dict[str, Any]:
        """One sample's parameters for `real_esrgan`, as JSON data."""
        return {
            "scale": rng.uniform(*self.scale),
            **self.flags,
            "first": self.first.draw(rng, self.jpeg_mode),
            "second": self.second.draw(rng, self.jpeg_mode),
            "final": {
                "jpeg_first": rng.random_sample() < 0.5,
                "mode": _MODES[rng.randint(3)],
                "sinc": self.draw_final_sinc(rng),
            },
        }
