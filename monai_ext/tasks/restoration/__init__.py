"""The parts of the restoration bundle. `TASK` declares its settings and outputs."""

from monai_ext.tasks.restoration.adversarial import prepare_discriminator
from monai_ext.tasks.restoration.cases import CleanImages
from monai_ext.tasks.restoration.datasets import LowQualityImages, TrainingPatches, ValidationPairs
from monai_ext.tasks.restoration.large import StripwiseIteration
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.tasks.restoration.planner import make_plan
from monai_ext.tasks.restoration.task import TASK
from monai_ext.tasks.restoration.transforms import RestoreUnitsd

__all__ = [
    "TASK",
    "CleanImages",
    "LowQualityImages",
    "Plan",
    "RestoreUnitsd",
    "StripwiseIteration",
    "TrainingPatches",
    "ValidationPairs",
    "make_plan",
    "prepare_discriminator",
]
