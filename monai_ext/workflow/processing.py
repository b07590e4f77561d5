"""Holding the transforms around a trained model to those that it was validated with."""

from __future__ import annotations

from typing import Any

from monai.transforms import Invertd

from monai_ext.errors import SettingError
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.plan import StoredPlan, steps_of

_GEOMETRIC = ("monai.transforms.spatial.", "monai.transforms.croppad.")


def checked_preprocessing(plan: StoredPlan, given: Any, postprocessing: Any) -> Any:
    """The `given` transforms or, if there are none, the recorded ones. They must leave predictions in place."""
    if "preprocessing" in plan.overlays and not steps_of(given):
        given = plan.recorded_preprocessing()
    moving = [step for step in steps_of(given) if step.__module__.startswith(_GEOMETRIC)]
    has_axes = plan.network_io()["outputs"][1]
    if moving and has_axes and not any(isinstance(step, Invertd) for step in steps_of(postprocessing)):
        raise SettingError(
            f"{type(moving[0]).__name__} in the preprocessing moves the image, so the predictions would not lie on "
            "their inputs. Leave sizes and spacing to the plan's settings, or begin the postprocessing with Invertd."
        )
    return given


def mention_lacking_postprocessing(plan: StoredPlan, postprocessing: Any) -> None:
    """Warn of the steps that validation had, and `postprocessing` has not."""
    names = {type(step).__name__ for step in steps_of(postprocessing)}
    if lacking := [name for name in plan.overlays.get("postprocessing", ()) if name not in names]:
        job_logger.warning(
            "The model was validated with %s in its postprocessing, and this run has none. To repeat it, add it here.",
            ", ".join(lacking),
        )
