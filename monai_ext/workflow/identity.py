"""What makes a run the run that it is, and so must stay as it was when the run is resumed."""

from __future__ import annotations

from typing import Any

from monai_ext.data.fingerprints import fingerprint
from monai_ext.engines.scheduler_state import SCHEDULE_LENGTHS
from monai_ext.models.config import Config
from monai_ext.models.plan import StoredPlan
from monai_ext.models.stored_parts import describe
from monai_ext.workflow.run import Run
from monai_ext.workflow.schema import FIXED

_FIXED_PARTS = (
    "network_def",
    "loss",
    "optimizer",
    "lr_scheduler",
    "train#trainer#max_grad_norm",
    "train#batch_transform",
    "train#preprocessing",
    "train#dataset#transform",
    "train#augmentation",
    "validate#preprocessing",
    "validate#dataset#transform",
)
_FREE_ARGUMENTS = ("optimizer", "fused", "foreach", *SCHEDULE_LENGTHS)


def _describe_part(config: Config, name: str) -> str:
    raw = config.raw(name)
    if str(raw).removeprefix("@") in _FIXED_PARTS:  # which has a line of its own
        return "none"
    recipe = config.recipe(name)
    if isinstance(raw, dict) and recipe is not None:  # a run may be extended, or move to another device
        recipe = {k: v for k, v in recipe.items() if k not in _FREE_ARGUMENTS and "@max_epochs" not in str(raw[k])}
    return "none" if recipe is None or describe(recipe) == "Compose(transforms=[])" else describe(recipe)


def describe_parts(config: Config) -> dict[str, str]:
    """The network, loss, optimizer, schedule, transforms and key metric, each in one line, by their ids."""
    names = list(_FIXED_PARTS)
    if not config.is_built("lr_scheduler"):  # building it would set the optimizer's rate
        names.remove("lr_scheduler")
    metrics = config.value("validate#key_metric") or {}
    kinds = ", ".join(f"{name} ({type(metric).__name__})" for name, metric in metrics.items())
    return {name: _describe_part(config, name) for name in names} | {"validate#key_metric": kinds}


def identity_of(run: Run, plan: StoredPlan, validation: Any) -> dict[str, Any]:
    """The settings, parts, plan and `validation` items that a checkpoint holds a resumed run to."""
    fixed = {setting.name for setting in run.task.declared.values() if setting.resume == FIXED}
    return {
        **{name: value for name, value in run.settings.items() if name in fixed},
        **{f"the config's {name}": text for name, text in describe_parts(run.config).items()},
        **plan.identity(),
        "loss_function": "as the config and the plan have it",  # in place of its name, which may be one of ours
        "validation set": fingerprint(validation),
    }
