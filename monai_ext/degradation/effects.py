"""Each effect's settings, what severities 1 to 5 mean for it, and how its parameters are drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_ext.degradation.compression import JPEG_MODES
from monai_ext.degradation.ranges import Range, Rng, as_range, draw_seed
from monai_ext.degradation.recipes import KERNEL_SIZE, draw_blur
from monai_ext.degradation.resampling import RESIZE_MODES
from monai_ext.degradation.scans import BIAS_DEGREE
from monai_ext.errors import SettingError
from monai_ext.utils import settings

Values = dict[str, Any]


@dataclass(frozen=True)
class Number:
    """A setting that is drawn uniformly from a range. The first of an effect's has the `severities`."""

    default: Range
    bounds: Range
    severities: Sequence[float] = ()
    whole: bool = False

    def check(self, name: str, value: Any) -> Range:
        ends = as_range(name, value, *self.bounds)
        return (settings.integer(name, ends[0]), settings.integer(name, ends[1])) if self.whole else ends

    def describe(self) -> str:
        legal = f"From {self.bounds[0]:g} to {self.bounds[1]:g}."
        return f"{legal} By severity: {', '.join(map(str, self.severities))}." if self.severities else legal

    def draw(self, rng: Rng, ends: Range, shape: Sequence[int]) -> float:
        return int(rng.randint(int(ends[0]), int(ends[1]) + 1)) if self.whole else rng.uniform(*ends)


@dataclass(frozen=True)
class Option:
    """A setting that is drawn from a list; one value fixes it."""

    default: Sequence[Any]
    options: Sequence[Any]

    def check(self, name: str, value: Any) -> list[Any]:
        values = value if isinstance(value, list | tuple) and value else [value]
        return [settings.choice(name, item, self.options) for item in values]

    def describe(self) -> str:
        return f"One of {', '.join(map(repr, self.options))}."

    def draw(self, rng: Rng, values: Sequence[Any], shape: Sequence[int]) -> Any:
        return values[rng.randint(len(values))]


class Axis(Option):
    """A spatial axis, of those that the image has and, if possible, that are longer than one voxel."""

    def draw(self, rng: Rng, values: Sequence[Any], shape: Sequence[int]) -> Any:
        if not (present := [axis for axis in values if axis < len(shape)]):
            raise SettingError(f"axis is {list(values)}, but the image has {len(shape)} spatial axes, counted from 0.")
        return super().draw(rng, [axis for axis in present if shape[axis] > 1] or present, shape)


@dataclass(frozen=True)
class Effect:
    """`complete` turns the drawn settings into all that applying needs."""

    settings: Mapping[str, Number | Option]
    complete: Callable[[Rng, Values, int], Values] = lambda rng, values, axes: values

    def configure(self, given: Mapping[str, Any], severity: int | None = None) -> Values:
        """Check `given` and fill in the rest; a `severity` fixes the effect's strength."""
        chosen: Values = {name: setting.default for name, setting in self.settings.items()}
        if severity is not None:
            name, strength = next(iter(self.settings.items()))
            assert isinstance(strength, Number)
            if name in given:
                raise SettingError(f"Give either severity or {name}, not both.")
            chosen[name] = (strength.severities[int(settings.choice("severity", severity, range(1, 6))) - 1],) * 2
        for key, value in given.items():
            name = settings.choice("The effect's setting", key, self.settings)
            chosen[name] = self.settings[name].check(name, value)
        return chosen

    def draw(self, rng: Rng, chosen: Values, shape: Sequence[int]) -> Values:
        """Parameters, as JSON data, for an image with these spatial sides."""
        values = {name: setting.draw(rng, chosen[name], shape) for name, setting in self.settings.items()}
        return self.complete(rng, values, len(shape))


def _seeded(rng: Rng, values: Values, axes: int) -> Values:
    return {**values, "seed": draw_seed(rng)}


def _pixel_noise(kind: str, strength: str) -> Callable[[Rng, Values, int], Values]:
    return lambda rng, v, _: {"kind": kind, "strength": v[strength], "gray": v["gray"], "seed": draw_seed(rng)}


def _kernel(rng: Rng, values: Values, axes: int) -> Values:
    number = ("gaussian", "generalized", "plateau").index(values["family"])
    kernel = draw_blur(rng, (values["sigma"],) * 2, [place == 2 * number for place in range(6)])
    size = max(KERNEL_SIZE, 2 * math.ceil(3 * values["sigma"]) + 1)
    return {**kernel, "size": size, "sigma_y": values["sigma"] * values["aspect"], "angle": rng.uniform(0, math.pi)}


def _directions(rng: Rng, count: int, axes: int) -> np.ndarray:
    vectors = rng.standard_normal((count, axes))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _motion(rng: Rng, values: Values, axes: int) -> Values:
    """Each movement lasts half of its own stretch of the scan, and ends at rest, where the labels are."""
    times: list[float] = []
    shifts: list[list[float]] = []
    stretch = 0.6 / values["count"]
    for number, direction in enumerate(_directions(rng, values["count"], axes)):
        start = 0.05 + stretch * (number + rng.uniform(0, 0.3))
        times += [start, start + stretch / 2]
        shifts += [(values["shift_mm"] * direction).tolist(), [0.0] * axes]
    return {"axis": values["axis"], "times": times, "shifts_mm": shifts}


def _spikes(rng: Rng, values: Values, axes: int) -> Values:
    count = values["count"]
    frequencies = rng.uniform(0.05, 0.35, (count, 1)) * _directions(rng, count, axes)
    phases = 2 * math.pi * rng.random_sample(int(count))
    return {"amplitude": values["amplitude"], "frequencies": frequencies.tolist(), "phases": phases.tolist()}


def _bias(rng: Rng, values: Values, axes: int) -> Values:
    degree = np.indices([BIAS_DEGREE + 1] * axes).sum(axis=0)
    core = np.where((degree > 0) & (degree <= BIAS_DEGREE), rng.standard_normal(degree.shape) / 2.0**degree, 0.0)
    return {"coefficients": (core * values["strength"] / np.linalg.norm(core)).round(6).tolist()}


_AXIS = Axis((0, 1, 2), (0, 1, 2))
_GRAY = Option((False, True), (False, True))
_PROFILES = ("gaussian", "box")

IMAGE_EFFECTS = {
    "unsharp_mask": Effect({"weight": Number((0.3, 1.0), (0, 10), (0.5, 1, 1.5, 2.25, 3))}),
    "blur": Effect(
        {
            "sigma": Number((0.2, 3.0), (0.01, 32), (0.6, 1, 1.6, 2.4, 3.3)),
            "aspect": Number((0.5, 1.0), (0.01, 1)),
            "family": Option(("gaussian",), ("gaussian", "generalized", "plateau")),
        },
        _kernel,
    ),
    "low_resolution": Effect(
        {"factor": Number((1.5, 4.0), (1, 64), (1.5, 2, 3, 4, 6)), "mode": Option(RESIZE_MODES[:3], RESIZE_MODES)}
    ),
    "ringing": Effect(
        {"cutoff": Number((math.pi / 3, math.pi), (0.1, math.pi), (2.2, 1.6, 1.2, 0.9, 0.65))},
        lambda rng, values, axes: {"family": "sinc", "size": KERNEL_SIZE, **values},
    ),
    "gaussian_noise": Effect(
        {"sigma": Number((1, 30), (0, 255), (4, 8, 15, 25, 40)), "gray": _GRAY}, _pixel_noise("gaussian", "sigma")
    ),
    "poisson_noise": Effect(
        {"scale": Number((0.05, 3), (0, 100), (0.4, 0.8, 1.5, 2.5, 4)), "gray": _GRAY}, _pixel_noise("poisson", "scale")
    ),
    "jpeg": Effect(
        {"quality": Number((30, 95), (1, 100), (70, 45, 25, 14, 7)), "mode": Option(("libjpeg",), JPEG_MODES)}
    ),
}

MRI_EFFECTS = {
    "blur": Effect({"fwhm_mm": Number((1.0, 2.5), (0, 100), (1.25, 2, 3, 4, 6))}),
    "thick_slices": Effect(
        {
            "thickness_mm": Number((2.0, 5.0), (0.01, 100), (2, 3, 4, 6, 8)),
            "axis": _AXIS,
            "profile": Option(("gaussian",), _PROFILES),
        }
    ),
    "gibbs": Effect({"keep": Number((0.45, 0.9), (0.01, 1), (0.8, 0.6, 0.45, 0.35, 0.25))}),
    "ghosting": Effect(
        {
            "intensity": Number((0.1, 0.5), (0, 1), (0.15, 0.3, 0.5, 0.7, 0.9)),
            "count": Number((2, 6), (2, 64), whole=True),
            "axis": _AXIS,
        }
    ),
    "motion": Effect(
        {
            "shift_mm": Number((0.5, 3.0), (0, 100), (0.5, 1, 1.75, 3, 6)),
            "count": Number((1, 3), (1, 64), whole=True),
            "axis": _AXIS,
        },
        _motion,
    ),
    "spikes": Effect(
        {
            "amplitude": Number((0.01, 0.05), (0, 10), (0.015, 0.03, 0.05, 0.09, 0.15)),
            "count": Number((1, 2), (1, 64), whole=True),
        },
        _spikes,
    ),
    "bias_field": Effect({"strength": Number((0.05, 0.2), (0, 2), (0.08, 0.15, 0.25, 0.35, 0.5))}, _bias),
    "noise": Effect({"sigma": Number((0.01, 0.05), (0, 10), (0.015, 0.03, 0.05, 0.08, 0.12))}, _seeded),
}

CT_EFFECTS = {
    "blur": Effect({"fwhm_mm": Number((0.8, 3.0), (0, 100), (1, 2, 3, 4.5, 6.5))}),
    "noise": Effect(
        {
            "dose": Number((0.1, 1.0), (1e-4, 100), (0.5, 0.25, 0.1, 0.04, 0.015)),
            "full_dose_hu": Number((12, 12), (0, 1000)),
            "grain_mm": Number((2.0, 5.0), (0.01, 100)),
        },
        _seeded,
    ),
    "thick_slices": Effect(
        {"thickness_mm": Number((2.5, 7.0), (0.01, 100), (2.5, 4, 5, 7.5, 10)), "profile": Option(("box",), _PROFILES)}
    ),
}
