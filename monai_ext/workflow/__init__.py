"""What all bundles share. Their JSON only wires it."""

from monai_ext.models.plan import StoredPlan
from monai_ext.workflow.backbones import parameter_groups
from monai_ext.workflow.command import include
from monai_ext.workflow.engines import make_evaluator, make_trainer
from monai_ext.workflow.inputs import ImageInputs
from monai_ext.workflow.items import make_items, make_loader
from monai_ext.workflow.per_sample import PerSample
from monai_ext.workflow.planning import make_plan
from monai_ext.workflow.run import Run
from monai_ext.workflow.saving import PredictionSaver
from monai_ext.workflow.schedule import warmup_linear_decay
from monai_ext.workflow.schema import Setting, Task

__all__ = [
    "ImageInputs",
    "PerSample",
    "PredictionSaver",
    "Run",
    "Setting",
    "StoredPlan",
    "Task",
    "include",
    "make_evaluator",
    "make_items",
    "make_loader",
    "make_plan",
    "make_trainer",
    "parameter_groups",
    "warmup_linear_decay",
]
