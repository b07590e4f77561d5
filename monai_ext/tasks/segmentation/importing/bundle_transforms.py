"""What the transforms of a MONAI bundle do to a scan and to its prediction, in a plan's terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_ext.tasks.segmentation.importing.bundle_config import Component, is_open
from monai_ext.volumes.stock_steps import INTENSITY_TRANSFORMS, RESAMPLING, Step, built

_CONVERSIONS = ("EnsureTyped", "ToTensord", "ToDeviced", "CastToTyped", "ToNumpyd")
_CHANNEL_STEPS = ("EnsureChannelFirstd", "AddChanneld", "AsChannelFirstd")
_READERS = (None, "nibabelreader", "itkreader", "nrrdreader", "pydicomreader")
_LINEAR = ("bilinear", "trilinear", "linear", 1)
_OF_RESAMPLING = ("pixdim", "mode", "align_corners", "padding_mode", "dtype", "lazy", "recompute_affine")
_OF_LOADING = ("reader", "dtype", "image_only", "ensure_channel_first", "simple_keys", "overwriting")


def _for_key(step: Component, key: str, argument: str, default: Any = None) -> Any:
    """An argument that may have a value for each of a transform's keys."""
    value = step.arguments.get(argument, default)
    if isinstance(value, list) and len(value) == len(step.keys) and key in step.keys:
        return value[step.keys.index(key)]
    return value


def _is_by_scan(step: Step) -> bool:
    """Whether it scales by a scan's own figures, and so takes out the scan's units."""
    if step["_target_"] == "NormalizeIntensityd":
        return step.get("subtrahend") is None
    if step["_target_"] == "ScaleIntensityd":
        return step.get("factor") is None
    return step["_target_"] == "ScaleIntensityRangePercentilesd"


class Preprocessing:
    """Reads the `transforms` before a network whose windows have the size `window`.

    Attributes:
        axis_order: the codes of `Orientationd`; None without one.
        spacing: the `pixdim` of `Spacingd`, which may be an expression; None without one.
        steps: the intensity transforms, and the resampling in its place among them.
        others: in words, the transforms that a plan cannot repeat.
    """

    def __init__(self, transforms: Sequence[Component], window: Any) -> None:
        loaded = next((step.keys for step in transforms if step.name == "LoadImaged"), [])
        self._key = "image" if "image" in loaded or not loaded else loaded[0]
        self.axis_order: str | None = None
        self.spacing: Any = None
        self.steps: list[Step] = []
        self.others: list[str] = [] if transforms else ["no transforms under the usual id, preprocessing"]
        changing = [step for step in transforms if step.may_change(self._key) and not self._is_idle(step)]
        if changing and self._pads_to(changing[-1], window):
            changing.pop()
        for step in changing:
            if not self._take(step):
                options = ", ".join(f"{name}={value}" for name, value in step.options().items())
                self.others.append(f"{step.name}({options})" if options else step.name)
        if RESAMPLING not in self.steps:
            self.steps.append(RESAMPLING)

    def _keeps_values(self, step: Component) -> bool:
        """Whether any `dtype` of the image is a float's."""
        dtype = _for_key(step, self._key, "dtype")
        return dtype is None or "float" in str(dtype)

    def _is_idle(self, step: Component) -> bool:
        """Whether it does no more than our reading of a scan."""
        if step.name == "LoadImaged":
            reader = step.arguments.get("reader")
            is_plain = set(step.options()) <= set(_OF_LOADING) and (reader and str(reader).lower()) in _READERS
            return is_plain and self._keeps_values(step)
        return step.name in _CHANNEL_STEPS or (step.name in _CONVERSIONS and self._keeps_values(step))

    @staticmethod
    def _pads_to(step: Component, window: Any) -> bool:
        """Whether it pads as the windows do anyway."""
        return step.name == "SpatialPadd" and step.options() == {"spatial_size": window}

    def _take(self, step: Component) -> bool:
        """Note what a transform does, and say whether a plan can repeat that."""
        options = step.options()
        if step.name == "Orientationd":
            if self.axis_order is None and not is_open(self.spacing) and len(np.unique(self.spacing or 1)) > 1:
                self.others.append("a Spacingd before its Orientationd, so that its pixdim follows each file's axes")
            self.axis_order = str(options.get("axcodes"))
            if options.get("labels", "") is None:  # which asks for the usual ones
                del options["labels"]
            return set(options) <= {"axcodes", "lazy"} and not is_open(options)
        if step.name == "Spacingd":
            return self._take_spacing(step)
        if step.name not in INTENSITY_TRANSFORMS or not self._keeps_values(step):
            return False
        options.pop("dtype", None)
        taken = {"_target_": step.name, **options}
        try:
            built(taken)
        except (TypeError, ValueError):
            return False
        self.steps.append(taken)
        return not is_open(options)

    def _take_spacing(self, step: Component) -> bool:
        is_first = RESAMPLING not in self.steps
        self.spacing = step.arguments.get("pixdim")
        self.steps.append(RESAMPLING)
        is_linear = _for_key(step, self._key, "mode", "bilinear") in _LINEAR
        return is_first and is_linear and set(step.options()) <= set(_OF_RESAMPLING)

    def rule(self, is_ct: bool) -> dict[str, Any]:
        """A plan's normalization. The steps do the work, and its kind tells the checks which units they need."""
        scaling = [step for step in self.steps if step != RESAMPLING]
        if not scaling:
            return {"kind": "none"}
        if any(map(_is_by_scan, scaling)):
            return {"kind": "volume", "steps": self.steps}
        window = scaling[0]
        is_a_window = len(scaling) == 1 and None not in (window.get("b_min"), window.get("b_max"))
        if not is_a_window or not (is_ct or window["a_min"] < 0):
            return {"kind": "none", "steps": self.steps}
        deviation = (window["a_max"] - window["a_min"]) / (window["b_max"] - window["b_min"])
        mean = window["a_min"] - window["b_min"] * deviation
        figures = {"low": window["a_min"], "high": window["a_max"], "mean": mean, "std": deviation}
        return {"kind": "ct", **figures, "steps": self.steps}


def activation_of(postprocessing: Sequence[Component]) -> str | None:
    """How the outputs decide: "softmax" if the largest wins, "sigmoid" if each does alone, or None if no step says."""
    steps = [step for step in postprocessing if step.name in ("Activationsd", "AsDiscreted") and "pred" in step.keys]
    if any(_for_key(step, "pred", name) is True for step in steps for name in ("argmax", "softmax")):
        return "softmax"
    for step in steps:
        if _for_key(step, "pred", "sigmoid") is True or _for_key(step, "pred", "threshold") is not None:
            return "sigmoid"
    return None
