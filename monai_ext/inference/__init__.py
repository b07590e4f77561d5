"""Using a trained model outside of its bundle."""

from monai_ext.inference.exporting import export
from monai_ext.inference.predictor import Predictor

__all__ = ["Predictor", "export"]
