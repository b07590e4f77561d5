"""The parts of the segmentation bundle. `TASK` declares its settings and outputs."""

from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.examples import LabelExamples
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.planner import configure
from monai_ext.tasks.segmentation.planning.rules import make_plan
from monai_ext.tasks.segmentation.prediction.components import ComponentChooser
from monai_ext.tasks.segmentation.prediction.ensemble import Ensemble, EnsembleCases, EnsembleScans
from monai_ext.tasks.segmentation.prediction.inferer import LabelMapInferer
from monai_ext.tasks.segmentation.prediction.inputs import UnlabeledScans
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd, SaveLabelMapd
from monai_ext.tasks.segmentation.task import TASK
from monai_ext.tasks.segmentation.training.parts import (
    device_transforms,
    fit_epoch_length,
    loss_of,
    make_augmentation,
    optimizer_of,
    over_heads,
)
from monai_ext.tasks.segmentation.training.robustness import DegradedCases, RobustnessSaver, training_degradation
from monai_ext.volumes.augmentation import RandAugmentd
from monai_ext.volumes.patches import RandPatchd

__all__ = [
    "TASK",
    "ComponentChooser",
    "DegradedCases",
    "Ensemble",
    "EnsembleCases",
    "EnsembleScans",
    "LabelExamples",
    "LabelMapInferer",
    "LabeledScans",
    "Plan",
    "PreprocessedCases",
    "RandAugmentd",
    "RandPatchd",
    "RestoreLabelMapd",
    "RobustnessSaver",
    "SaveLabelMapd",
    "UnlabeledScans",
    "configure",
    "device_transforms",
    "fit_epoch_length",
    "loss_of",
    "make_augmentation",
    "make_plan",
    "optimizer_of",
    "over_heads",
    "training_degradation",
]
