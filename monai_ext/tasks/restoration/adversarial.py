"""The discriminator of a restoration run's adversarial phase."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from monai_ext.errors import SettingError
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import literal
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.run import Run

_LEAST_SIDE = 16  # a VGG halves it four times


def prepare_discriminator(run: Run, plan: Plan, network: nn.Module, weights: PathLike | None = None) -> nn.Module:
    """Check that the run suits an adversarial phase, and give the discriminator its first weights and its device.

    Args:
        run: the bundle's run.
        plan: its plan.
        network: the discriminator.
        weights: a file, which a resumed run passes over.
    """
    if len(plan.scale) != 2:
        raise SettingError("The adversarial phase is for 2D images. Train on volumes without adversarial.json.")
    if min(plan.patch_size) < _LEAST_SIDE:
        raise SettingError(f"The adversarial phase needs a patch_size of {_LEAST_SIDE} or more, got {plan.patch_size}.")
    if not run.resumed and not run.settings.get("init_weights"):
        job_logger.warning(
            "The adversarial phase starts from a generator that has learned nothing. Train one without "
            "adversarial.json first, and give its model.pt as --init_weights."
        )
    if not run.resumed and literal(weights):
        load_weights(network, Path(str(weights)).expanduser())
    return network.to(run.device)
