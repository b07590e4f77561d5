"""Losses that MONAI lacks."""

from monai_ext.losses.adversarial import DiscriminatorLoss, GeneratorLoss
from monai_ext.losses.charbonnier import CharbonnierLoss
from monai_ext.losses.detection import DetectionLoss
from monai_ext.losses.dice import PartialDiceCELoss
from monai_ext.losses.heads import AllHeadsLoss
from monai_ext.losses.margin import MarginLoss
from monai_ext.losses.perceptual import VGGPerceptualLoss
from monai_ext.losses.pooled import PooledDiceCELoss
from monai_ext.losses.psnr import PSNRLoss
from monai_ext.losses.weighted import WeightedLosses

__all__ = [
    "AllHeadsLoss",
    "CharbonnierLoss",
    "DetectionLoss",
    "DiscriminatorLoss",
    "GeneratorLoss",
    "MarginLoss",
    "PSNRLoss",
    "PartialDiceCELoss",
    "PooledDiceCELoss",
    "VGGPerceptualLoss",
    "WeightedLosses",
]
