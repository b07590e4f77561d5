"""The parts that the restoration bundle names. `TASK` declares its settings and roles."""

from monai_ext.tasks.restoration.adversarial import prepare_discriminator
from monai_ext.tasks.restoration.large import StripwiseIteration
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.tasks.restoration.task import TASK
from monai_ext.tasks.restoration.transforms import RestoreUnitsd

__all__ = ["TASK", "Plan", "RestoreUnitsd", "StripwiseIteration", "prepare_discriminator"]
