"""The parts of the detection bundle."""

from monai_ext.tasks.detection.data import LabelledPictures
from monai_ext.tasks.detection.examples import MaskExamples
from monai_ext.tasks.detection.export import RestoreMaskd, ScoreTableSaver
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.planner import make_plan
from monai_ext.tasks.detection.sources import TrainingCrops, UnlabelledPictures, ValidationPictures
from monai_ext.tasks.detection.stages import Stage

__all__ = [
    "LabelledPictures",
    "MaskExamples",
    "Plan",
    "RestoreMaskd",
    "ScoreTableSaver",
    "Stage",
    "TrainingCrops",
    "UnlabelledPictures",
    "ValidationPictures",
    "make_plan",
]
