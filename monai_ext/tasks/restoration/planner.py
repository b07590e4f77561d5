"""Deriving a restoration plan from the training cases."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from monai_ext.errors import DataError, SettingError
from monai_ext.tasks.restoration.cases import CleanImages
from monai_ext.tasks.restoration.doubts import are_ct
from monai_ext.tasks.restoration.generators import BICUBIC, Generator, generator_to_tune
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils import settings
from monai_ext.workflow.degradation_setting import check_scale, choose_degradation
from monai_ext.workflow.model_choice import initial_weights

_INPUT_SIDE = {2: 32, 3: 20}  # of a training patch
_LEAST_TARGET_SIDE = {2: 64, 3: 0}
_CLEAN_PROB = 0.1


def _for_evaluation(images: CleanImages, plan: Plan, degrading: dict[str, Any]) -> Plan:
    """The model's plan, with whichever degradation it is to be scored under."""
    if images.scale not in (None, plan.scale):
        raise DataError(f"The pairs have the scale {images.scale}, and the model {plan.scale}. Use its scale.")
    if (kind := degrading["degradation"]) not in (None, "bicubic") and (kind == "ct") != plan.hounsfield:
        raise SettingError(f"degradation {kind} does not suit this model's units. Use {plan.degradation or 'pairs'}.")
    return dataclasses.replace(plan, **degrading)


def _generator(images: CleanImages, given: dict[str, Any]) -> Generator | None:
    """The network that is set by weights: those that are evaluated without a plan, or that training starts from."""
    run = images.run
    earlier = images.saved_plan or run.source_plan
    if earlier is not None:
        is_kept = given["network_name"] == earlier.network_name and len(earlier.scale) == images.spatial_dims
        return Generator(earlier.network_name, {}, earlier.channels, None) if is_kept else None
    if run.mode == "train":
        start = None if run.config.gives_network else initial_weights(run.settings)
        key = run.settings["weights_key"]
        found = generator_to_tune(start, key, given["network_name"], given["network_args"]) if start else None
    else:
        plan = run.model.plan
        if plan.network_name == BICUBIC:
            return Generator(BICUBIC, {}, 1, None)
        if images.scale not in (None, plan.scale):
            raise SettingError(
                f"The weights enlarge by {plan.scale}, and not by {images.scale}. Use weights of that scale."
            )
        found = Generator(plan.network_name, plan.network_args, plan.channels, plan.scale)
    if found is not None and len(found.scale or ()) != images.spatial_dims:
        raise DataError(f"The weights are of {found.name} for 2D images, and the data set has volumes. Use others.")
    return found


def _source(images: CleanImages) -> Plan | None:
    """The plan to inherit from: that of `init_weights`, with the scale of any pairs."""
    source = images.run.source_plan
    if source is not None and len(source.scale) != images.spatial_dims:
        raise DataError("init_weights and the data set are not both of 2D images, or both of volumes. Use others.")
    if source is not None and images.scale not in (None, source.scale):
        sides = np.floor_divide(source.patch_size, source.scale) * images.scale
        return dataclasses.replace(source, scale=images.scale, patch_size=sides.tolist())
    return source


def _clean_prob(given: float | None, degrading: dict[str, Any], scale: list[int]) -> float:
    """The share of nearly clean patches: by default only under the usual MRI effects at the scan's own size."""
    kind = degrading["degradation"]
    if given and kind != "mri":
        raise SettingError(f"clean_prob goes with degradation mri. For {kind or 'pairs'}, leave it unset.")
    if given is not None:
        return given
    is_usual = kind == "mri" and not degrading["degradation_args"] and max(scale) == 1
    return _CLEAN_PROB if is_usual else 0.0


def _scale(images: CleanImages, given: Any, degradation: str | None, median: np.ndarray) -> list[int]:
    """The enlargement by axis: the one `given`, that of the pairs, or the degradation's usual one."""
    axes = images.spatial_dims
    usual = {"real-esrgan": 4, "bicubic": 4 if axes == 2 else 2}.get(str(degradation), 1)
    scale = images.scale or usual if given is None else given
    if not isinstance(scale, list):
        scale = np.where(median > 1, check_scale(scale), 1)
    scale = [check_scale(factor) for factor in settings.per_axis("scale", scale, axes)]
    if images.scale not in (None, scale):
        raise SettingError(f"scale is {scale}, but the pairs differ in size by {images.scale}. Leave scale unset.")
    return scale


def _usual_arguments(network_name: str, scale: list[int]) -> dict[str, Any]:
    if network_name != "ResidualUpscaler":
        return {}
    if len(scale) == 3:
        return {"features": 16, "blocks": 3}
    return {"features": 48, "stride": 2 if max(scale) == 1 else 1}


def make_plan(images: CleanImages) -> Plan:
    """Derive what is neither set, stored nor inherited from the training cases."""
    run = images.run
    saved = images.saved_plan
    source = _source(images)
    chosen = dict.fromkeys(("patch_size", "network_name", "clean_prob")) | run.settings
    given = Plan.chosen_fields(chosen, saved, source)
    axes = images.spatial_dims
    facts = [pair.clean.facts for pair in images.train or images.validation]
    has_air = are_ct(facts) if saved is None else saved.hounsfield
    default = "real-esrgan"
    if axes == 3:
        default = "ct" if has_air else "mri"
    degrading = choose_degradation(chosen, given, images.low_folder, default)
    if run.mode != "train" and saved is not None:
        return _for_evaluation(images, saved, degrading)
    kind = degrading["degradation"]
    if kind == "ct" and any(fact.dtype == "uint8" for fact in facts):
        raise SettingError("degradation ct needs Hounsfield units, which 8-bit data lacks. Use another degradation.")
    shapes = np.array([fact.shape[1:] for fact in facts])
    median = np.median(shapes, axis=0).astype(int)
    found = _generator(images, given)
    if given["scale"] is None and images.scale is None and found is not None:
        given["scale"] = found.scale
    scale = _scale(images, given["scale"], kind, median)
    wanted = np.maximum(np.multiply(scale, _INPUT_SIDE[axes]), _LEAST_TARGET_SIDE[axes])
    name = found.name if found else given["network_name"] or "ResidualUpscaler"
    if name == BICUBIC and run.mode == "train":
        raise SettingError("bicubic has nothing to train. To score it, evaluate with --weights bicubic.")
    step = 4 if name == "RRDBNet" else scale  # whose trunk has a quarter of the target's sides
    patch = np.maximum(1, np.minimum(wanted, median) // step) * step
    arguments = (found.arguments if found else _usual_arguments(name, scale)) | (given["network_args"] or {})
    channels = 3 if axes == 2 and any(fact.shape[0] == 3 for fact in facts) else 1
    clean_prob = _clean_prob(given["clean_prob"], degrading, scale)
    is_hounsfield = kind == "ct" or (axes == 3 and has_air and kind in (None, "bicubic"))
    if source is not None and has_air and kind in (None, "bicubic"):
        is_hounsfield = source.hounsfield
    largest = np.maximum(2 * shapes.max(axis=0), scale)
    if source is not None and not chosen["patch_size"] and np.greater(given["patch_size"] or 0, largest).any():
        given["patch_size"] = None  # it would be mostly padding here
    plan = Plan(
        channels=arguments.get("num_in_ch", found.channels if found else channels),
        scale=scale,
        **degrading,
        hounsfield=is_hounsfield,
        patch_size=patch.tolist() if given["patch_size"] is None else given["patch_size"],
        network_name=name,
        network_args=arguments,
        train_cases=[pair.name for pair in images.train],
        validation_cases=[pair.name for pair in images.validation],
        clean_prob=clean_prob,
        # Nearly clean patches have small errors, which teach little unless each patch's counts relative to itself.
        loss_kind="psnr" if clean_prob else "charbonnier",
    )
    if saved is not None:
        plan = dataclasses.replace(plan, layout=saved.layout, loss_kind=saved.loss_kind)
    if run.mode != "train":
        plan.knows_units = run.model.plan.knows_units
    if (plan.patch_size > largest).any():
        raise SettingError(
            f"patch_size {plan.patch_size} is over twice the largest image, {shapes.max(axis=0).tolist()}, so patches "
            "would be mostly padding. Lower it, or leave it unset."
        )
    return plan
