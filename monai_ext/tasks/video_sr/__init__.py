"""The parts that the video super-resolution bundle names. `TASK` declares its settings and roles."""

from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.task import TASK
from monai_ext.tasks.video_sr.transforms import RoundFramed

__all__ = ["TASK", "Plan", "RoundFramed"]
