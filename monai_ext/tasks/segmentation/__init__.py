"""The parts of the segmentation bundle. `TASK` declares its settings and outputs."""

from monai_ext.aliases import released_names
from monai_ext.tasks.segmentation.augmentation import RandAugmentd
from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.components import ComponentChooser
from monai_ext.tasks.segmentation.configuring import configure
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.ensemble import Ensemble, EnsembleCases, EnsembleScans
from monai_ext.tasks.segmentation.examples import LabelExamples
from monai_ext.tasks.segmentation.inferer import LabelMapInferer
from monai_ext.tasks.segmentation.inputs import UnlabeledScans
from monai_ext.tasks.segmentation.patches import RandPatchd
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planner import make_plan
from monai_ext.tasks.segmentation.robustness import DegradedCases, RobustnessSaver, training_degradation
from monai_ext.tasks.segmentation.task import TASK
from monai_ext.tasks.segmentation.training import (
    device_transforms,
    fit_epoch_length,
    loss_of,
    make_augmentation,
    optimizer_of,
    over_heads,
)
from monai_ext.tasks.segmentation.transforms import RestoreLabelMapd, SaveLabelMapd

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
__getattr__ = released_names(__name__)
