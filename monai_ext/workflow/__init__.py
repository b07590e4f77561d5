"""What all bundles share. Their JSON only wires it."""

from monai_ext.workflow.backbones import parameter_groups
from monai_ext.workflow.engines import make_evaluator, make_loader, make_trainer
from monai_ext.workflow.inputs import ImageInputs
from monai_ext.workflow.outputs import PredictionSaver
from monai_ext.workflow.per_sample import PerSample
from monai_ext.workflow.plan import StoredPlan
from monai_ext.workflow.recorder import RunRecorder
from monai_ext.workflow.report import ReportWriter
from monai_ext.workflow.run import Run
from monai_ext.workflow.schedule import warmup_linear_decay
from monai_ext.workflow.schema import Setting, Task

__all__ = [
    "ImageInputs",
    "PerSample",
    "PredictionSaver",
    "ReportWriter",
    "Run",
    "RunRecorder",
    "Setting",
    "StoredPlan",
    "Task",
    "make_evaluator",
    "make_loader",
    "make_trainer",
    "parameter_groups",
    "warmup_linear_decay",
]
