"""Scores as plain functions, each with an Ignite metric over it."""

from monai_ext.metrics.base import CaseMetric
from monai_ext.metrics.detection import DetectionScores, roc_auc
from monai_ext.metrics.fidelity import FidelityScores, psnr, ssim
from monai_ext.metrics.lesions import LesionCounts, lesion_counts
from monai_ext.metrics.overlap import label_dice, label_scores
from monai_ext.metrics.perceptual import PerceptualScores
from monai_ext.metrics.segmentation import LabelScores
from monai_ext.metrics.statistics import Summary, holm_adjusted, paired_p_value, summarize_values
from monai_ext.metrics.surface import surface_scores
from monai_ext.metrics.thresholds import Threshold, choose_threshold
from monai_ext.metrics.verification import PairSet, VerificationScores, tar_at_far, verification_accuracy

__all__ = [
    "CaseMetric",
    "DetectionScores",
    "FidelityScores",
    "LabelScores",
    "LesionCounts",
    "PairSet",
    "PerceptualScores",
    "Summary",
    "Threshold",
    "VerificationScores",
    "choose_threshold",
    "holm_adjusted",
    "label_dice",
    "label_scores",
    "lesion_counts",
    "paired_p_value",
    "psnr",
    "roc_auc",
    "ssim",
    "summarize_values",
    "surface_scores",
    "tar_at_far",
    "verification_accuracy",
]
