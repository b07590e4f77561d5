"""Several trained models, such as those of five folds, as one."""

from __future__ import annotations

import copy
import glob
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.inferers import SlidingWindowInfererAdapt
from torch import nn

from monai_ext.datasets.volumes.reading import read_scan
from monai_ext.errors import DataError, SettingError
from monai_ext.tasks.segmentation.inferer import (
    budget_for,
    needs_logits,
    predict_labels,
    predict_whole,
    target_of,
    traced_like,
    windows_over,
)
from monai_ext.tasks.segmentation.inputs import UnlabeledScans
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.networks import keep_first_output
from monai_ext.workflow.run import Run

logger = logging.getLogger(__name__)


class Ensemble(nn.Module):
    """Averages the models' probabilities on the first one's grid. Each prepares the scan by its own plan.

    Args:
        run: the bundle's run.
        model_dirs: folders with a plan.json and weights, or a pattern for them. By default `fold_*/models` under the
            run's `output_dir`.
        weights: the file's name in each.
    """

    def __init__(self, run: Run, model_dirs: Any = None, weights: str = "model.pt") -> None:
        super().__init__()
        self._config, self._gives_logits = run.config, False
        if len(run.devices) > 1:
            raise SettingError("An ensemble takes one device in each process. Use torchrun for several.")
        given = settings.literal(model_dirs) or f"{glob.escape(str(run.output_dir))}/fold_*/models"
        listed = [os.path.expanduser(str(entry)) for entry in (given if isinstance(given, list | tuple) else [given])]
        folders = [
            f for entry in listed for f in ([entry] if os.path.exists(entry) else sorted(glob.glob(entry)) or [entry])
        ]
        self.plans = [Plan.load(folder) for folder in folders]
        for folder, plan in zip(folders, self.plans, strict=True):
            if any(getattr(plan, key) != getattr(self.plans[0], key) for key in ("labels", "channels", "regions")):
                raise DataError(f"{folder} has other labels or channels than {folders[0]}. Leave one of them out.")
        agreed = set.intersection(*(set(plan.largest_component) for plan in self.plans))
        self.plans[0].largest_component = sorted(agreed)
        run.weights = [Path(folder) / weights for folder in folders]
        self.members = nn.ModuleList(map(load_weights, (plan.build_network() for plan in self.plans), run.weights))
        for member in self.members:
            keep_first_output(member)
        logger.info("An ensemble of %d: %s.", len(folders), ", ".join(map(str, folders)))

    @staticmethod
    def prepare_batch(batch: Mapping[str, Any], device: torch.device, *_: Any, **__: Any) -> tuple[Any, ...]:
        return batch["image"].to(device), None, tuple(batch.get("others", {}).values()), {}

    def _windows(self, plan: Plan) -> Any:
        """The config's `windows`. If those have the first member's patch size, each member gets its own."""
        if "windows" not in self._config:
            return SlidingWindowInfererAdapt(plan.patch_size, sw_batch_size=4, overlap=0.5, mode="gaussian")
        windows = copy.copy(self._config.value("windows"))
        if self._config.raw("windows#roi_size") == "$@plan.patch_size":
            windows.roi_size = plan.patch_size
        return windows

    def expect_postprocessing(self, postprocessing: Any) -> None:
        """As `LabelMapInferer` does."""
        self._gives_logits = needs_logits(postprocessing)

    def forward(self, first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """The label values or the logits, as `LabelMapInferer` gives them."""
        budget, members = budget_for(first.device, None), []
        for plan, network, image in zip(self.plans, self.members, (first, *others), strict=True):
            members.append(windows_over(image.to(first.device), plan, network, self._windows(plan), budget))
        if self._gives_logits:
            return traced_like(predict_whole(members, self.plans[0]), first)
        return predict_labels(members, self.plans[0], target_of(first), budget)


class EnsembleScans(UnlabeledScans):
    """`UnlabeledScans` whose items also have, as `others`, the scan as the `ensemble`'s later members prepare it."""

    def __init__(self, run: Run, ensemble: Ensemble, dataset_dir: PathLike | None) -> None:
        given = run.config.value("preprocessing") if "preprocessing" in run.config else None
        is_given = bool(getattr(given, "transforms", given))
        self.others: list[tuple[Plan, Any]] = [
            (plan, given if is_given else plan.recorded_preprocessing()) for plan in ensemble.plans[1:]
        ]
        super().__init__(run, ensemble.plans[0], dataset_dir)

    def __getitem__(self, index: Any) -> Any:
        item, files = super().__getitem__(index), self.cases[index].images
        volumes = read_scan(files) if self.others else []
        others = {
            str(number): transform({**item, "image": plan.preprocess(volumes, files[0], item["box"].tolist())})["image"]
            for number, (plan, transform) in enumerate(self.others)
        }
        return {**item, "others": others} if others else item
