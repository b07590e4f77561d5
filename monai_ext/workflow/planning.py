"""The plan of a bundle's run: made by its task, or taken from its model."""

from __future__ import annotations

import logging
from typing import Any

from monai_ext.errors import SettingError
from monai_ext.models.plan import StoredPlan
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.models.stored_parts import describe
from monai_ext.workflow.run import Run

logger = logging.getLogger(__name__)


def _inherit_overlays(run: Run, plan: StoredPlan) -> None:
    """Keep the recorded network of the run that is resumed or fine-tuned, unless a setting describes another."""
    earlier = run.saved_plan(type(plan)) or run.source_plan
    if earlier is None or plan.overlays:
        return
    is_described = any(run.settings.get(name) for name in ("network_name", "network_args", "pretrained_backbone"))
    if "network_def" in earlier.overlays and not is_described and not run.config.gives_network:
        plan.adopt_network(earlier)
    if (
        "preprocessing" in earlier.overlays
        and not run.resumed
        and not steps_of(run.config.value("validate#preprocessing"))
    ):
        raise SettingError(
            f"init_weights were validated with the preprocessing {describe(earlier.overlays['preprocessing'])}, "
            "and this run has none. Give their overlay again, or another validate#preprocessing."
        )


def make_plan(run: Run, **options: Any) -> StoredPlan:
    """The plan of a `run`: derived from its cases in training, and else that of its model.

    Before any training, inference gets the task's example, so that MONAI's checks can build `network_def`.
    The `options` go to the task's planner.
    """
    if run.mode == "inference":
        return run.model.plan if run.has_model() else run.task.plan.example()
    plan = run.task.make_plan(run.cases, **options)
    plan.is_network_given = run.config.gives_network
    if run.mode == "train":
        _inherit_overlays(run, plan)
    else:
        plan.other_plans = run.model.plan.other_plans
    logger.info(plan.describe())
    if plan.is_network_given or "network_def" in plan.overlays:
        own = "as given" if plan.is_network_given else describe(plan.overlays["network_def"])
        logger.info("The plan's own network is not used. The network_def is %s.", own)
    return plan
