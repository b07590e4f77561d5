"""Several trained models, such as those of five folds, as one."""

from __future__ import annotations

import copy
import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.inferers import SlidingWindowInfererAdapt
from torch import nn

from monai_ext.cases.scans.reading import read_scan
from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError
from monai_ext.inferers.slabs import Windows
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.inferer import (
    budget_for,
    needs_logits,
    predict_labels,
    predict_whole,
    target_of,
    traced_like,
    windows_over,
)
from monai_ext.tasks.segmentation.prediction.inputs import UnlabeledScans
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.networks import keep_first_output
from monai_ext.workflow.run import Run

SHARED = ("labels", "channels", "regions")  # by all the plans of an ensemble

logger = logging.getLogger(__name__)


class MeanOfModels(nn.Module):
    """Averages the `networks`' probabilities on the first one's grid, each over its own `windows`.

    The first of the `plans` is changed: it keeps the largest part only of those labels for which all do.
    """

    def __init__(self, plans: Sequence[Plan], networks: Sequence[nn.Module], windows: Sequence[Any]) -> None:
        super().__init__()
        self.plans = list(plans)
        self.members = nn.ModuleList(networks)
        self.windows = windows
        self.plans[0].largest_component = sorted(set.intersection(*(set(plan.largest_component) for plan in plans)))
        self.gives_logits = False

    def expect_postprocessing(self, postprocessing: Any) -> None:
        """As `LabelMapInferer` does."""
        self.gives_logits = needs_logits(postprocessing)

    def _over(self, images: Sequence[torch.Tensor]) -> list[Windows]:
        device = images[0].device
        budget = budget_for(images[0].device, None)
        parts = zip(images, self.plans, self.members, self.windows, strict=True)
        return [windows_over(image.to(device), plan, network, like, budget) for image, plan, network, like in parts]

    def logits(self, *images: torch.Tensor) -> torch.Tensor:
        """Those of the mean probabilities, from the scan as each member prepares it."""
        return traced_like(predict_whole(self._over(images), self.plans[0]), images[0])

    def forward(self, first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """The label values or the logits, as `LabelMapInferer` gives them."""
        if self.gives_logits:
            return self.logits(first, *others)
        members = self._over([first, *others])
        return predict_labels(members, self.plans[0], target_of(first), budget_for(first.device, None))


def _folders(run: Run, model_dirs: Any) -> list[Path]:
    given = settings.literal(model_dirs) or f"{glob.escape(str(run.output_dir))}/fold_*/models"
    listed = [os.path.expanduser(str(entry)) for entry in (given if isinstance(given, list | tuple) else [given])]
    found = [f for entry in listed for f in ([entry] if os.path.exists(entry) else sorted(glob.glob(entry)) or [entry])]
    return [Path(f, "models") if Path(f, "models", "plan.json").exists() else Path(f) for f in found]


def _configured_windows(run: Run, plan: Plan) -> Any:
    """The config's `windows`. If those have the first member's patch size, each member gets its own."""
    name = "windows" if run.mode == "inference" else "validate#windows"
    if name not in run.config:
        return SlidingWindowInfererAdapt(plan.patch_size, sw_batch_size=4, overlap=0.5, mode="gaussian")
    windows = copy.copy(run.config.value(name))
    if run.config.raw(f"{name}#roi_size") == "$@plan.patch_size":
        windows.roi_size = plan.patch_size
    return windows


class Ensemble(MeanOfModels):
    """Averages the models' probabilities on the first one's grid. Each prepares the scan by its own plan.

    The first plan counts every case that any of them was trained on as trained on.

    Args:
        run: the bundle's run.
        model_dirs: runs, or folders with a plan.json and weights, or a pattern for them. By default `fold_*/models`
            under the run's `output_dir`.
        weights: the file's name in each.
    """

    def __init__(self, run: Run, model_dirs: Any = None, weights: str = "model.pt") -> None:
        if len(run.devices) > 1:
            raise SettingError("An ensemble takes one device in each process. Use torchrun for several.")
        folders = _folders(run, model_dirs)
        first, *others = plans = [Plan.load(folder) for folder in folders]
        for folder, plan in zip(folders[1:], others, strict=True):
            if any(getattr(plan, key) != getattr(first, key) for key in SHARED):
                raise DataError(f"{folder} has other labels or channels than {folders[0]}. Leave one of them out.")
            first.train_cases = list(dict.fromkeys(first.train_cases + plan.train_cases))
            first.sample_digests |= plan.sample_digests
            first.trained_digests = sorted({*(first.trained_digests or ()), *(plan.trained_digests or ())})
        first.validation_cases = sorted(set(first.validation_cases) - set(first.train_cases))
        if run.mode == "evaluate" and not first.validation_cases:
            logger.info(
                "Each case of the members' own data set has trained one of them. So give other data, or --split_file "
                "test. To score the folds on their own cases, use monai-ext summarize."
            )
        run.weights = [folder / weights for folder in folders]
        members = zip(plans, run.weights, strict=True)
        key = run.settings.get("weights_key")
        networks = [load_weights(plan.build_network(), path, key=key) for plan, path in members]
        for network in networks:
            keep_first_output(network)
        super().__init__(plans, networks, [])
        self._run = run
        logger.info("An ensemble of %d: %s.", len(folders), ", ".join(map(str, folders)))

    def _over(self, images: Sequence[torch.Tensor]) -> list[Windows]:
        # The config's windows refer to the plan, so they cannot be built before the ensemble is.
        self.windows = self.windows or [_configured_windows(self._run, plan) for plan in self.plans]
        return super()._over(images)

    @staticmethod
    def prepare_batch(batch: Mapping[str, Any], device: torch.device, *_: Any, **__: Any) -> tuple[Any, ...]:
        return batch["image"].to(device), batch.get("label"), tuple(batch.get("others", {}).values()), {}


class _OtherMembers:
    """Adds to an item, as `others`, the scan as an ensemble's later members prepare it."""

    def __init__(self, run: Run, ensemble: Ensemble) -> None:
        name = "preprocessing" if run.mode == "inference" else "validate#preprocessing"
        given = run.config.value(name) if name in run.config else None
        is_given = bool(getattr(given, "transforms", given))
        self.members = [(plan, given if is_given else plan.recorded_preprocessing()) for plan in ensemble.plans[1:]]

    def __call__(self, item: dict[str, Any], files: Sequence[Path]) -> dict[str, Any]:
        volumes = read_scan(files) if self.members else []
        others = {}
        for number, (plan, transform) in enumerate(self.members):
            image = plan.preprocess(volumes, files[0], item["box"].tolist())
            others[str(number)] = transform({**item, "image": image})["image"]  # type: ignore[misc]
        return {**item, "others": others} if others else item


class EnsembleScans(UnlabeledScans):
    """`UnlabeledScans` whose items also have, as `others`, the scan as the `ensemble`'s later members prepare it."""

    def __init__(self, run: Run, ensemble: Ensemble, dataset_dir: PathLike | None) -> None:
        self._with_others = _OtherMembers(run, ensemble)
        super().__init__(run, ensemble.plans[0], dataset_dir)

    def __getitem__(self, index: Any) -> Any:
        return self._with_others(super().__getitem__(index), self.cases[index].images)


class EnsembleCases(PreprocessedCases):
    """Likewise for the labeled `cases` on which a `run` evaluates the `ensemble`."""

    def __init__(self, run: Run, ensemble: Ensemble, cases: Sequence[tuple[Case, CaseStatistics]]) -> None:
        self._with_others = _OtherMembers(run, ensemble)
        super().__init__(run, ensemble.plans[0], cases, training=False)

    def __getitem__(self, index: Any) -> Any:
        return self._with_others(super().__getitem__(index), self.cases[index].images)
