"""The parts of the restoration bundle."""

from monai_ext.tasks.restoration.data import CleanImages
from monai_ext.tasks.restoration.export import RestoreUnitsd
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.tasks.restoration.planner import make_plan
from monai_ext.tasks.restoration.sources import LowQualityImages, TrainingPatches, ValidationPairs

__all__ = [
    "CleanImages",
    "LowQualityImages",
    "Plan",
    "RestoreUnitsd",
    "TrainingPatches",
    "ValidationPairs",
    "make_plan",
]
