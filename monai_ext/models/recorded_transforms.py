"""Recording the transforms that a model was validated with, and repeating them wherever it predicts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai.transforms import Compose, Invertd, MapTransform, Transform

from monai_ext.errors import SettingError
from monai_ext.models.config import Config
from monai_ext.models.plan import StoredPlan
from monai_ext.models.stored_parts import PLANNED, class_name, describe, rebuild, single_steps
from monai_ext.utils.logs import job_logger

_GEOMETRIC = ("monai.transforms.spatial.", "monai.transforms.croppad.")


def steps_of(transform: Any) -> Sequence[Any]:
    """The single transforms in a chain, which may be None."""
    return () if transform is None else Compose(transform).flatten().transforms


def _is_planned(recipe: Any) -> bool:
    return class_name(recipe) == class_name(PLANNED)


def own_steps(recipe: Any) -> list[Any]:
    """The recipes of the user's transforms in that of a chain, without the bundle's."""
    return [step for step in single_steps(recipe) if not _is_planned(step)]


def overlays_of(config: Config) -> dict[str, Any]:
    """For a plan: the recipes of the network and of validation's transforms, where the user has put in their own."""
    overlays = {}
    if config.gives_network:
        overlays["network_def"] = config.recipe("network_def")
    if single_steps(preprocessing := config.recipe("validate#preprocessing")):
        overlays["preprocessing"] = preprocessing
    steps = single_steps(config.recipe("validate#postprocessing"))
    steps = [step for step in steps if not class_name(step).startswith("Save")]
    if own_steps(steps):
        overlays["postprocessing"] = steps
    return overlays


def _rebuilt(name: str, recipes: Any) -> list[Any]:
    steps = list(steps_of(rebuild(name, recipes, Transform)))
    for step in steps:
        if isinstance(step, MapTransform):
            step.allow_missing_keys = True  # inference has no label
    return steps


def _without_empty_label(sample: dict[str, Any]) -> dict[str, Any]:
    """In inference an evaluator gives the label as None, which a transform would not pass over."""
    return {key: value for key, value in sample.items() if key != "label" or value is not None}


def preprocessing_for(plan: StoredPlan, given: Any) -> Any:
    """The `given` transforms or, if there are none, those that the model was validated with."""
    if "preprocessing" in plan.overlays and not steps_of(given):
        return Compose(_rebuilt("preprocessing", plan.overlays["preprocessing"]))
    return given


def _with_recorded_steps(plan: StoredPlan, given: Any, preprocessing: Any, is_scored: bool) -> Any:
    """The `given` postprocessing, with the recorded steps of other classes around the bundle's own step."""
    steps = list(steps_of(given))
    present = {type(step).__name__ for step in steps}
    if lacking := [name for name in plan.overlays.get("unknown_postprocessing", ()) if name not in present]:
        job_logger.warning(
            "The model was validated with %s, whose arguments its plan lacks. Add that to the postprocessing.",
            ", ".join(lacking),
        )
    recorded = [step for step in plan.overlays.get("postprocessing", ()) if class_name(step) not in present]
    if "function" in present:  # an expression has no class by which to tell that it is given again
        recorded = [step for step in recorded if isinstance(step, dict)]
    if not own_steps(recorded):
        return given
    count = next((number for number, step in enumerate(recorded) if _is_planned(step)), len(recorded))
    if own_steps(recorded[count:]) and not (is_scored or plan.is_scored_as_written):
        raise SettingError(
            f"The model was validated with {describe(own_steps(recorded[count:]))} on values in 0..1, and results have "
            "their inputs' units. Add that to this command's postprocessing, with its numbers in those units."
        )
    before = _rebuilt("postprocessing", recorded[:count])
    after = _rebuilt("postprocessing", own_steps(recorded[count:]))
    for step in before + after:
        if isinstance(step, Invertd):
            step.transform = preprocessing  # it can undo only the very transforms that have run
    ends = [number + 1 for number, step in enumerate(steps) if step.__module__.startswith("monai_ext.tasks.")]
    end = max(ends, default=0)
    if before:
        before.insert(0, _without_empty_label)
    return Compose([*before, *steps[:end], _without_empty_label, *after, *steps[end:]])


def postprocessing_for(plan: StoredPlan, given: Any, preprocessing: Any, is_scored: bool) -> Any:
    """The `given` transforms, with those that the model was validated with. They must put predictions in place.

    A prediction that `is_scored` has its label beside it.
    """
    postprocessing = _with_recorded_steps(plan, given, preprocessing, is_scored)
    moving = [step for step in steps_of(preprocessing) if step.__module__.startswith(_GEOMETRIC)]
    has_axes = plan.network_io()["outputs"][1]
    if moving and has_axes and not any(isinstance(step, Invertd) for step in steps_of(postprocessing)):
        raise SettingError(
            f"{type(moving[0]).__name__} in the preprocessing moves the image, so the predictions would not lie on "
            "their inputs. Leave sizes and spacing to the plan's settings, or begin the postprocessing with Invertd."
        )
    return postprocessing
