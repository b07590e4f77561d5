"""The plan and the weights that evaluation and inference use."""

from __future__ import annotations

import filecmp
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.utils.weights import WeightsMismatchError, load_weights
from monai_ext.workflow.plan import require_plan


@dataclass(frozen=True)
class ModelFiles:
    """Where a trained model lies.

    Args:
        folder: the run's `model_dir`.
        is_default: no setting has named that folder.
        weights: a file in place of the folder's `model.pt`.
        key: which of several sets in that file.
        needs_plan: false if the task can tell its network from the `weights` alone.
    """

    folder: Path
    is_default: bool
    weights: Path | None
    key: str | None
    needs_plan: bool

    def _has_only_weights(self) -> bool:
        return self.weights is not None and self.is_default and not (self.folder / "plan.json").exists()

    def folder_of_weights(self) -> Path | None:
        """That of the `weights`, if it has a plan and stands in for a default `folder` that has none."""
        beside = self.weights.parent if self.weights and self.weights.is_file() else None
        return beside if beside and self._has_only_weights() and (beside / "plan.json").is_file() else None

    def has_plan(self) -> bool:
        """Raises `DataError` if there is none, unless the task can do without."""
        if not self._has_only_weights():
            return bool(require_plan(self.folder))
        if self.needs_plan:
            raise DataError(
                f"{existing_path('weights', self.weights)} has no plan.json beside it, and this bundle cannot tell "
                "from weights how inputs were prepared. Give the folder with their run's plan.json as --model_dir. If "
                "they come from elsewhere, train with them as --init_weights."
            )
        return False

    def load_into(self, network: Any) -> list[Path]:
        """Give the network its weights, and return the files that were read."""
        has_plan = self.has_plan()
        path = self.weights or self.folder / "model.pt"
        if getattr(network, "needs_no_weights", False):
            return []
        if not path.exists() and (meant := self.folder / path.name).is_file():
            raise DataError(f"There are no weights at {path}. Did you mean --weights {meant}?")
        own = path.parent / "plan.json"
        used = self.folder / "plan.json"
        try:
            load_weights(network, path, key=self.key if self.weights else None)
        except WeightsMismatchError as error:
            if not has_plan or self.weights is None:
                raise
            raise DataError(
                f"{error} This one follows from {used}. If they are of another model, keep them apart from that "
                "file, and choose another output_dir."
            ) from error
        if has_plan and own.is_file() and not filecmp.cmp(own, used, shallow=False):
            job_logger.warning("The weights have another plan than %s. Add --model_dir %s.", used, own.parent)
        return [path]
