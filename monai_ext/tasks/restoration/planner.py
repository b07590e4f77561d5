"""Deriving a restoration plan from the training cases."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.tasks.restoration.cases import CleanImages
from monai_ext.tasks.restoration.doubts import are_ct
from monai_ext.tasks.restoration.generators import BASICSR, BICUBIC, Generator, generator_of, generator_to_tune
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils import settings
from monai_ext.workflow.degrader import check_scale, choose_degradation
from monai_ext.workflow.run import from_settings

_INPUT_SIDE = {2: 32, 3: 20}  # of a training patch
_LEAST_IMAGE_SIDE = 64  # of its target
_CLEAN_PROB = 0.1


def _for_evaluation(images: CleanImages, plan: Plan, degrading: dict[str, Any]) -> Plan:
    """The model's plan, with whichever degradation it is to be scored under."""
    if images.scale not in (None, plan.scale):
        raise DataError(f"The pairs have the scale {images.scale}, and the model {plan.scale}. Use its scale.")
    if (kind := degrading["degradation"]) not in (None, "bicubic") and (kind == "ct") != plan.hounsfield:
        raise SettingError(f"degradation {kind} does not suit this model's units. Use {plan.degradation or 'pairs'}.")
    return dataclasses.replace(plan, **degrading).under(images.run.settings)


def _generator(images: CleanImages, given: dict[str, Any]) -> Generator | None:
    """The network that is set by weights: those that are evaluated without a plan, or that training starts from."""
    run = images.run
    saved = images.saved_plan
    key = images.run.settings.get("weights_key")
    if saved is not None:  # its `init_weights` may be gone
        is_kept = saved.network_name in BASICSR and given["network_name"] == saved.network_name
        channels = saved.network_args.get("num_in_ch")
        return Generator(saved.network_name, saved.network_args, channels, None) if is_kept and channels else None
    if run.mode == "train":
        start = run.settings.get("init_weights")
        found = generator_to_tune(start, key, given["network_name"], given["network_args"]) if start else None
    elif run.settings["weights"] == BICUBIC:
        return generator_of(BICUBIC)
    else:
        found = generator_of(run.settings["weights"], key, given["scale"] or images.scale, given["network_args"])
    if found is not None and len(found.scale or ()) != images.spatial_dims:
        raise DataError(f"The weights are of {found.name} for 2D images, and the data set has volumes. Use others.")
    return found


def _clean_prob(images: CleanImages, given: float | None, degrading: dict[str, Any], scale: list[int]) -> float:
    """By default only for the usual MRI effects at the scan's own size. A config that lacks the setting has none."""
    kind = degrading["degradation"]
    if given and kind != "mri":
        raise SettingError(f"clean_prob goes with degradation mri. For {kind or 'pairs'}, leave it unset.")
    if given is not None:
        return given
    is_usual = kind == "mri" and not degrading["degradation_args"] and max(scale) == 1
    return _CLEAN_PROB if is_usual and "clean_prob" in images.run.config else 0.0


@from_settings
def make_plan(
    images: CleanImages,
    *,
    degradation: Any = None,
    noise: Any = None,
    degradation_args: Any = None,
    scale: Any = None,
    patch_size: Any = None,
    network_name: Any = None,
    network_args: Any = None,
    clean_prob: Any = None,
) -> Plan:
    """Derive what is not given from the training cases; a resumed or evaluated run has it in its saved plan.

    Args:
        images: the checked data set.
        degradation, noise, degradation_args, scale, patch_size, network_name, network_args, clean_prob: the bundle's
            settings.
    """
    chosen = Plan.fields_among(locals())
    given = Plan.fill_in(images.saved_plan, chosen)
    axes = images.spatial_dims
    facts = [pair.clean.facts for pair in images.train or images.validation]
    has_air = are_ct(facts) if images.saved_plan is None else images.saved_plan.hounsfield
    default = "real-esrgan" if axes == 2 else "ct" if has_air else "mri"
    degrading = choose_degradation(chosen, given, images.low_folder, default)
    if images.run.mode != "train" and images.saved_plan is not None:
        return _for_evaluation(images, images.saved_plan, degrading).logged()
    kind = degrading["degradation"]
    if kind == "ct" and any(fact.dtype == "uint8" for fact in facts):
        raise SettingError("degradation ct needs Hounsfield units, which 8-bit data lacks. Use another degradation.")
    shapes = np.array([fact.shape[1:] for fact in facts])
    median = np.median(shapes, axis=0).astype(int)
    found = _generator(images, given)
    usual = (
        images.scale
        or (found and found.scale)
        or {"real-esrgan": 4, "bicubic": 4 if axes == 2 else 2}.get(str(kind), 1)
    )
    scale = usual if given["scale"] is None else given["scale"]
    if not isinstance(scale, list):
        scale = np.where(median > 1, check_scale(scale), 1)
    scale = [check_scale(factor) for factor in settings.per_axis("scale", scale, axes)]
    if images.scale not in (None, scale):
        raise SettingError(f"scale is {scale}, but the pairs differ in size by {images.scale}. Leave scale unset.")
    wanted = np.maximum(np.multiply(scale, _INPUT_SIDE[axes]), _LEAST_IMAGE_SIDE * (axes == 2))
    name = found.name if found else given["network_name"] or "ResidualUpscaler"
    if name == BICUBIC and images.run.mode == "train":
        raise SettingError("bicubic has nothing to train. To score it, evaluate with --weights bicubic.")
    step = 4 if name == "RRDBNet" else scale  # whose trunk has a quarter of the target's sides
    patch = np.maximum(1, np.minimum(wanted, median) // step) * step
    arguments: dict[str, Any] = {}
    if name == "ResidualUpscaler":
        arguments = {"features": 48, "stride": 1 + (max(scale) == 1)} if axes == 2 else {"features": 16, "blocks": 3}
    arguments = {**(found.arguments if found else arguments), **(given["network_args"] or {})}
    channels = 3 if axes == 2 and any(fact.shape[0] == 3 for fact in facts) else 1
    plan = Plan(
        channels=arguments.get("num_in_ch", found.channels if found else channels),
        scale=scale,
        **degrading,
        hounsfield=kind == "ct" or (axes == 3 and has_air and kind in (None, "bicubic")),
        patch_size=patch.tolist() if given["patch_size"] is None else given["patch_size"],
        network_name=name,
        network_args=arguments,
        train_cases=[pair.name for pair in images.train],
        validation_cases=[pair.name for pair in images.validation],
        names_by_path=images.saved_plan is None or images.saved_plan.names_by_path,
        roles_by_path=images.saved_plan is None or images.saved_plan.roles_by_path,
        clean_prob=_clean_prob(images, given["clean_prob"], degrading, scale),
    )
    if (plan.patch_size > np.maximum(2 * shapes.max(axis=0), scale)).any():
        raise SettingError(
            f"patch_size {plan.patch_size} is over twice the largest image, {shapes.max(axis=0).tolist()}, so patches "
            "would be mostly padding. Lower it, or leave it unset."
        )
    return plan.logged()
