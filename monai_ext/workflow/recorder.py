"""The files that describe a run."""

from __future__ import annotations

import copy
import importlib.metadata
import os
import platform
import sys
from typing import Any

from ignite.engine import Events

from monai_ext import __version__
from monai_ext.errors import DataError
from monai_ext.models.plan import StoredPlan
from monai_ext.models.recorded_transforms import overlays_of
from monai_ext.models.stored_parts import as_text
from monai_ext.utils.files import read_json, write_json
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.backbones import public_backbone
from monai_ext.workflow.identity import describe_parts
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
    """Writes `run.json` and the `plan` when training starts, and so not for a `run` that is refused.

    The bundle's metadata goes beside the plan, with this model's channels and shapes, for MONAI's exports.
    """

    def __init__(self, run: Run, plan: StoredPlan) -> None:
        self.run = run
        self.plan = plan
        self.metadata = copy.deepcopy(run.config.raw("_meta_") or {})

    def attach(self, trainer: Any) -> None:
        if trainer.state.rank == 0:
            trainer.add_event_handler(Events.STARTED, self._write)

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
        self.plan.overlays = self.plan.overlays | overlays_of(run.config)
        self.plan.sample_digests = run.sample_digests
        self.plan.trained_digests = run.trained_digests
        self.plan.save(run.model_dir)
        for side, (names, shape) in self.plan.network_io().items():
            for entry in self.metadata.get("network_data_format", {}).get(side, {}).values():
                entry.update(num_channels=len(names), spatial_shape=shape, channel_def=dict(enumerate(as_text(names))))
        write_json(run.model_dir / "metadata.json", self.metadata)
        versions = _versions(self.plan)
        self._warn_of_other_software(versions)
        record = {
            "settings": run.settings,
            "working_dir": os.getcwd(),
            "parts": describe_parts(run.config),
            "processes": run.world.size,
            "devices": [str(device) for device in run.devices],
            "versions": versions,
        }
        write_json(run.output_dir / "run.json", record)
