"""The `Run` of configs from before tasks declared their settings."""

import importlib
from collections.abc import Mapping
from typing import Any

from monai_ext import workflow
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.plan import overlays_beside
from monai_ext.workflow.thresholds import THRESHOLDS_FILE

_TASKS = ("segmentation", "restoration", "video_sr", "detection", "embedding")


class Run(workflow.Run):
    """A run of the task whose settings in `mode` are most like the given `settings`, with `share` for each device."""

    def __init__(self, mode: str, settings: Mapping[str, Any], share: int = 1) -> None:
        def difference(task: workflow.Task) -> tuple[int, int]:
            """A task gains settings over time, so those that it lacks count first."""
            own = {name for name, setting in task.declared.items() if mode in setting.modes}
            return len(set(settings) - own), len(own - set(settings))

        tasks = [importlib.import_module(f"monai_ext.tasks.{name}").TASK for name in _TASKS]
        super().__init__(min(tasks, key=difference), mode, settings, share)
        recorded = mode != "train" and overlays_beside(self.model_dir / "model.pt")
        if recorded and "preprocessing" in recorded:
            job_logger.warning(
                "The model was validated with a preprocessing of its own, which this config of an earlier release "
                "does not repeat. Add it here, or take the present config from `monai-ext new`."
            )
        if mode != "train" and (self.model_dir / THRESHOLDS_FILE).is_file():
            job_logger.warning(
                "The model has a threshold, which this config of an earlier release does not use. Take the present "
                "config from `monai-ext new`."
            )
