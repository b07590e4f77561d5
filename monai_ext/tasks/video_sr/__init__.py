"""The parts of the video super-resolution bundle. `TASK` declares its settings and outputs."""

from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.datasets import ValidationWindows, input_windows, training_windows
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.planner import make_plan
from monai_ext.tasks.video_sr.task import TASK
from monai_ext.tasks.video_sr.transforms import RoundFramed, join_clips

__all__ = [
    "TASK",
    "CleanClips",
    "Plan",
    "RoundFramed",
    "ValidationWindows",
    "input_windows",
    "join_clips",
    "make_plan",
    "training_windows",
]
