"""Scores as plain functions, each with an Ignite metric over it."""

from monai_ext.metrics.base import CaseMetric
from monai_ext.metrics.fidelity import FidelityScores, psnr, ssim
from monai_ext.metrics.overlap import label_confusion, label_dice, label_scores
from monai_ext.metrics.segmentation import LabelScores
from monai_ext.metrics.surface import surface_scores

__all__ = [
    "CaseMetric",
    "FidelityScores",
    "LabelScores",
    "label_confusion",
    "label_dice",
    "label_scores",
    "psnr",
    "ssim",
    "surface_scores",
]
