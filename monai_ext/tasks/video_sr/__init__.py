"""The parts of the video super-resolution bundle."""

from monai_ext.tasks.video_sr.data import CleanClips
from monai_ext.tasks.video_sr.export import RoundFramed, join_clips
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.planner import make_plan
from monai_ext.tasks.video_sr.sources import ValidationWindows, input_windows, training_windows

__all__ = [
    "CleanClips",
    "Plan",
    "RoundFramed",
    "ValidationWindows",
    "input_windows",
    "join_clips",
    "make_plan",
    "training_windows",
]
