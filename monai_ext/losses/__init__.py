"""Losses that MONAI lacks."""

from monai_ext.losses.charbonnier import CharbonnierLoss
from monai_ext.losses.detection import DetectionLoss
from monai_ext.losses.dice import PartialDiceCELoss
from monai_ext.losses.margin import MarginLoss

__all__ = ["CharbonnierLoss", "DetectionLoss", "MarginLoss", "PartialDiceCELoss"]
