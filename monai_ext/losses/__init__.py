"""Losses that MONAI lacks."""

from monai_ext.losses.charbonnier import CharbonnierLoss
from monai_ext.losses.dice import PartialDiceCELoss

__all__ = ["CharbonnierLoss", "PartialDiceCELoss"]
