"""Using a trained model outside of its bundle."""

from monai_ext.inference.exporting import export
from monai_ext.inference.predictor import Predictor
from monai_ext.inference.task_export import TaskExport
from monai_ext.inference.task_prediction import TaskPrediction

__all__ = ["Predictor", "TaskExport", "TaskPrediction", "export"]
