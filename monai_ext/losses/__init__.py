"""Losses that MONAI lacks."""

from monai_ext.losses.dice import PartialDiceCELoss

__all__ = ["PartialDiceCELoss"]
