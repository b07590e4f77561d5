"""The parts of the detection bundle. `TASK` declares its settings and outputs."""

from monai_ext.tasks.detection.cases import LabeledImages
from monai_ext.tasks.detection.datasets import TrainingCrops, UnlabeledImages, ValidationImages
from monai_ext.tasks.detection.examples import MaskExamples
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.planner import make_plan
from monai_ext.tasks.detection.stages import Stage
from monai_ext.tasks.detection.task import TASK
from monai_ext.tasks.detection.transforms import RestoreMaskd, ScoreTableSaver

__all__ = [
    "TASK",
    "LabeledImages",
    "MaskExamples",
    "Plan",
    "RestoreMaskd",
    "ScoreTableSaver",
    "Stage",
    "TrainingCrops",
    "UnlabeledImages",
    "ValidationImages",
    "make_plan",
]
