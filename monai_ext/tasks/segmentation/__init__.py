"""The parts that the segmentation bundle names. `TASK` declares its settings and roles."""

from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.components import ComponentChooser
from monai_ext.tasks.segmentation.prediction.inferer import LabelMapInferer
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd
from monai_ext.tasks.segmentation.prediction.saving import SaveLabelMapd
from monai_ext.tasks.segmentation.task import TASK
from monai_ext.tasks.segmentation.training.pacing import fit_epoch_length
from monai_ext.tasks.segmentation.training.planned_parts import (
    PlannedPatchd,
    device_transforms,
    make_augmentation,
    over_heads,
)
from monai_ext.tasks.segmentation.training.robustness import DegradedCases, RobustnessSaver, training_degradation
from monai_ext.volumes.augmentation import RandAugmentd
from monai_ext.volumes.patches import RandPatchd

__all__ = [
    "TASK",
    "ComponentChooser",
    "DegradedCases",
    "LabelMapInferer",
    "Plan",
    "PlannedPatchd",
    "RandAugmentd",
    "RandPatchd",
    "RestoreLabelMapd",
    "RobustnessSaver",
    "SaveLabelMapd",
    "device_transforms",
    "fit_epoch_length",
    "make_augmentation",
    "over_heads",
    "training_degradation",
]
