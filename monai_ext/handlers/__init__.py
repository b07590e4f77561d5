"""Handlers that show and record a run. All write from rank 0 alone."""

from monai_ext.handlers.examples import ExampleSaver, FidelityExamples
from monai_ext.handlers.history import HistoryHandler
from monai_ext.handlers.progress import ProgressHandler
from monai_ext.handlers.savers import ModelSaver, ScoreSaver
from monai_ext.handlers.timing import TimingHandler
from monai_ext.handlers.validation import ValidationHandler

__all__ = [
    "ExampleSaver",
    "FidelityExamples",
    "HistoryHandler",
    "ModelSaver",
    "ProgressHandler",
    "ScoreSaver",
    "TimingHandler",
    "ValidationHandler",
]
