"""The parts of the segmentation bundle."""

from monai_ext.tasks.segmentation.cache import PreprocessedCases
from monai_ext.tasks.segmentation.data import LabelledScans
from monai_ext.tasks.segmentation.ensemble import Ensemble, EnsembleScans
from monai_ext.tasks.segmentation.examples import LabelExamples
from monai_ext.tasks.segmentation.export import RestoreLabelMapd, SaveLabelMapd
from monai_ext.tasks.segmentation.inputs import UnlabelledScans
from monai_ext.tasks.segmentation.patches import RandPatchd
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planner import make_plan
from monai_ext.tasks.segmentation.robustness import DegradedCases, RobustnessSaver, training_degradation

__all__ = [
    "DegradedCases",
    "Ensemble",
    "EnsembleScans",
    "LabelExamples",
    "LabelledScans",
    "Plan",
    "PreprocessedCases",
    "RandPatchd",
    "RestoreLabelMapd",
    "RobustnessSaver",
    "SaveLabelMapd",
    "UnlabelledScans",
    "make_plan",
    "training_degradation",
]
