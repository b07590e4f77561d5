"""The parts that the detection bundle names. `TASK` declares its settings and roles."""

from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.task import TASK
from monai_ext.tasks.detection.transforms import RestoreMaskd

__all__ = ["TASK", "Plan", "RestoreMaskd"]
