"""The files that describe a run."""

from __future__ import annotations

import copy
import importlib.metadata
import platform
import sys
from typing import Any

from ignite.engine import Events

from monai_ext import __version__
from monai_ext.errors import DataError
from monai_ext.utils.files import read_json, write_json
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.backbones import public_backbone
from monai_ext.workflow.config import as_text, describe
from monai_ext.workflow.plan import PLANNED_NETWORK, StoredPlan, overlays_beside, steps_of
from monai_ext.workflow.run import Run

_PACKAGES = ("monai", "pytorch-ignite", "torch", "numpy", "scipy", "nibabel", "pillow")


def _versions(plan: StoredPlan) -> dict[str, str]:
    packages = list(_PACKAGES)
    if "monai_ext.degradation.loops" in sys.modules:
        packages.append("numba")
    if public_backbone(plan):
        packages.append("transformers")
    own = {"monai_ext": __version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in packages}


class RunRecorder:
    """Writes `run.json` and `models/plan.json` when training starts, and so not for a run that is refused.

    Args:
        run: the bundle's run.
        plan: its plan.
        metadata: the bundle's. It goes beside the plan with this model's channels and shapes, for MONAI's exports.
    """

    def __init__(self, run: Run, plan: StoredPlan, metadata: dict[str, Any]) -> None:
        self.run = run
        self.plan = plan
        self.metadata = copy.deepcopy(metadata)

    def attach(self, trainer: Any) -> None:
        if trainer.state.rank == 0:
            trainer.add_event_handler(Events.STARTED, self._write)

    def _overlays(self) -> dict[str, Any]:
        config = self.run.config
        overlays = dict(self.plan.overlays)
        if config.raw("network_def") not in (None, PLANNED_NETWORK):
            overlays["network_def"] = config.recipe("network_def")
        if "validate#preprocessing" in config and getattr(config.value("validate#preprocessing"), "transforms", True):
            overlays["preprocessing"] = config.recipe("validate#preprocessing")
        steps = steps_of(config.value("validate#postprocessing") if "validate#postprocessing" in config else None)
        if added := [type(step).__name__ for step in steps if step.__module__.startswith("monai.transforms.post.")]:
            overlays["postprocessing"] = added
        return overlays

    def _warn_of_other_software(self, versions: dict[str, str]) -> None:
        path = self.run.output_dir / "run.json"
        if not (self.run.resumed and path.is_file()):
            return
        try:
            before = dict(read_json(path)["versions"])
        except (DataError, KeyError, TypeError, ValueError):
            job_logger.warning("%s is damaged, so the software cannot be compared. It is written anew.", path)
            return
        changes = [
            f"{name} was {before.get(name, 'not in use')} and is {versions.get(name, 'not in use')}"
            for name in before | versions
            if before.get(name) != versions.get(name)
        ]
        if changes:
            job_logger.warning(
                "This run goes on with other software: %s. It may round differently, and so not end in the same bytes "
                "as an undisturbed run.",
                "; ".join(changes),
            )

    def _write(self) -> None:
        run = self.run
        self.plan.overlays = self._overlays()
        self.plan.sample_digests = run.sample_digests
        self.plan.trained_digests = run.trained_digests
        self.plan.save(run.model_dir)
        start = None if run.resumed else run.settings.get("init_weights")
        theirs = (start and overlays_beside(start)) or {}
        if "network_def" in theirs and "network_def" not in self.plan.overlays:
            job_logger.warning(
                "%s was trained as the network_def %s, and this run has the planned network. To train that one "
                "further, give its overlay again.",
                *(start, describe(theirs["network_def"])),
            )
        for side, (names, shape) in self.plan.network_io().items():
            for entry in self.metadata.get("network_data_format", {}).get(side, {}).values():
                entry.update(num_channels=len(names), spatial_shape=shape, channel_def=dict(enumerate(as_text(names))))
        write_json(run.model_dir / "metadata.json", self.metadata)
        versions = _versions(self.plan)
        self._warn_of_other_software(versions)
        record = {
            "settings": run.settings,
            "parts": run.parts(),
            "processes": run.world.size,
            "devices": [str(device) for device in run.devices],
            "versions": versions,
        }
        write_json(run.output_dir / "run.json", record)
