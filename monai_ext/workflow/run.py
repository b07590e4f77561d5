"""What every bundle does first: check its settings, start the runtime and claim its output folder."""

from __future__ import annotations

import contextlib
import difflib
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from monai_ext import __version__
from monai_ext.data.fingerprints import fingerprint
from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.engines.precision import Precision
from monai_ext.errors import ResumeError, SettingError
from monai_ext.runtime import DEFAULT_TIMEOUT, Runtime
from monai_ext.utils import failures
from monai_ext.utils import settings as check
from monai_ext.utils.files import read_json, remove_partial_files
from monai_ext.utils.locking import locked
from monai_ext.utils.logs import job_logger
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.plan import PlanType, StoredPlan, require_plan

_count = functools.partial(check.integer, minimum=0)
_REQUIRED: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("max_epochs", "val_interval", "accumulation_steps"), check.integer),
    **dict.fromkeys(("seed", "num_workers"), _count),
    **dict.fromkeys(("compile", "sync_batch_norm", "deterministic", "skip_bad_cases"), check.flag),
    "learning_rate": check.positive,
    "ema_decay": functools.partial(check.number, minimum=0, maximum=1),
}
_OPTIONAL: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("batch_size", "epoch_length", "checkpoint_interval"), check.integer),
    "fold": _count,
    "time_limit": check.duration,
}
_FIXED = (
    *("ema_decay", "degradation", "frame_steps", "reverse", "y_channel", "crop_border", "stage", "flip", "jitter"),
    *("head", "margin", "logit_scale", "channel_order"),
)
_SCORING = ("y_channel", "crop_border", "channel_order", "far", "mask_column")
_READING = ("low_quality_dir", "pairs", "class_depth", "picture_root", "label_column", "name_column", *_SCORING)

logger = logging.getLogger(__name__)


def _checked(name: str, value: Any) -> Any:
    value = check.literal(value)
    if name in _REQUIRED:
        return _REQUIRED[name](name, value)
    return _OPTIONAL[name](name, value) if name in _OPTIONAL and value is not None else value


class Run:
    """One call of a bundle.

    Args:
        mode: "train", "evaluate" or "inference". The first two keep other jobs out of `output_dir`.
        settings: the bundle's settings by name. Those that all bundles share are checked here.
        share: the bundle's batch size for each device, for when `batch_size` is unset.

    Attributes:
        settings: the values in force.
        device: the device to compute on; `devices` has several for DataParallel.
        world: the ranks.
        resumed: the identity in the checkpoint that training will continue from; empty for a new run.
        batch_size: global.
    """

    def __init__(self, mode: str, settings: Mapping[str, Any], share: int = 1) -> None:
        self._start = time.monotonic()
        failures.report_errors()
        self.mode = check.choice("mode", mode, ("train", "evaluate", "inference"))
        self.settings = given = {name: _checked(name, value) for name, value in settings.items()}
        if given.get("output_dir") in (None, "") or given["output_dir"] is True:
            raise SettingError("output_dir needs a path.")
        self.output_dir = Path(str(given["output_dir"])).expanduser()
        self.model_dir = Path(str(given.get("model_dir") or self.output_dir / "models")).expanduser()
        self.cache_dir = Path(str(given.get("cache_dir") or self.output_dir / "cache")).expanduser()
        if self.mode == "evaluate":
            self._recall()
        self.seed: int = given.get("seed", 0)
        runtime = Runtime(
            given.get("device"),
            given.get("distributed"),
            self.seed,
            given.get("timeout") or DEFAULT_TIMEOUT,
            given.get("deterministic", False),
        )
        self.devices, self.device, self.world = runtime.devices, runtime.device, runtime.world
        Precision(given.get("amp", False), self.device, None)
        self._stack = contextlib.ExitStack()
        self.resumed: dict[str, Any] = self.world.on_first(self._claim)
        self._batch_on_one_device: int = given.get("batch_size") or share
        self.batch_size: int = (
            given.get("batch_size") or self.resumed.get("batch_size") or share * len(self.devices) * self.world.size
        )
        if mode == "train":
            given["batch_size"] = self.batch_size
        self._announce()
        runtime.mention_idle_gpus()

    def _recall(self) -> None:
        """On the data set that the model was trained on, read it as training did, unless a setting says otherwise."""
        path = self.model_dir.parent / "run.json"
        record = read_json(path) if path.is_file() else None
        trained = record.get("settings", {}) if isinstance(record, dict) else {}
        if len({os.path.realpath(str(given.get("dataset_dir"))) for given in (trained, self.settings)}) > 1:
            return
        for name in (name for name in _READING if name in self.settings and trained.get(name) is not None):
            if self.settings[name] is None:
                self.settings[name] = trained[name]
            elif name in _SCORING and self.settings[name] != trained[name]:
                job_logger.warning("%s is %s, and was %s in training.", name, self.settings[name], trained[name])

    def _claim(self) -> dict[str, Any]:
        if self.mode == "inference":
            return {}
        self._stack.enter_context(locked(self.output_dir))
        for folder in (self.output_dir, self.output_dir / "eval", self.cache_dir):
            remove_partial_files(folder, exclusive=folder != self.cache_dir)
        if self.mode == "evaluate":
            return {}
        checkpoints = CheckpointFolder(self.model_dir)
        if not checkpoints.exists() and (weights := sorted(self.model_dir.glob("model*.pt"))):
            raise ResumeError(
                f"{weights[0]} exists, with no checkpoint to continue from, and a new run would overwrite it. "
                f"Choose another output_dir; to fine-tune, add --init_weights {weights[0]}."
            )
        return (checkpoints.load(quiet=True) or {}).get("identity", {})

    def _announce(self) -> None:
        processes = f"{self.world.size} process{'es' * (self.world.size > 1)}"
        lines = [f"  {name}: {value}" for name, value in self.settings.items() if value is not None]
        where = ", ".join(map(str, self.devices))
        logger.info("\n".join([f"monai_ext {__version__}, {self.mode}: {processes} on {where}. Settings:", *lines]))
        for flag in (word[2:].split("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")):
            near = difflib.get_close_matches(flag, self.settings, n=1, cutoff=0.75)
            if near and flag not in self.settings and "#" not in flag and flag not in ("network_def", "config_file"):
                job_logger.warning("--%s is not one of this bundle's settings. Did you mean --%s?", flag, near[0])

    def saved_plan(self, kind: type[PlanType]) -> PlanType | None:
        """The plan of the model that is resumed or evaluated; None for a new run."""
        has_plan = self.mode != "train" or (self.resumed and (self.model_dir / "plan.json").exists())
        return kind.load(self.model_dir) if has_plan else None

    def written_folders(self) -> list[Path]:
        """Where the bundles put images, which are no inputs even if `output_dir` lies among the data."""
        return [self.output_dir / "predictions", self.output_dir / "eval"]

    def protect_inputs(self, paths: Iterable[Path]) -> None:
        """Refuse inputs that predictions would overwrite."""
        folder = self.output_dir / "predictions"
        if any(
            (parent / "input").resolve().is_relative_to(folder.resolve()) for parent in {path.parent for path in paths}
        ):
            raise SettingError(f"The inputs lie in {folder}, and would be overwritten. Choose another output_dir.")

    def epoch_length(self, samples: int) -> int:
        """The setting; else the resumed run's; else the steps that one device needs for this many samples.

        So the number of updates never depends on the number of devices.
        """
        alone = self._batch_on_one_device
        steps = self.settings.get("epoch_length") or self.resumed.get("epoch_length") or -(-samples // alone)
        self.settings["epoch_length"] = steps
        logger.info("An epoch has %d steps, each of %d samples over all processes.", steps, self.batch_size)
        if self.batch_size != alone and not self.resumed:
            logger.info(
                "One device would make as many steps at the same learning rate, with %d samples each. So more devices "
                "give a larger batch, and no shorter run. To finish sooner, lower max_epochs or set batch_size.",
                alone,
            )
        return steps

    def time_left(self) -> float | None:
        """What start-up has left of `time_limit`."""
        limit = self.settings.get("time_limit")
        return None if limit is None else max(1e-3, limit - (time.monotonic() - self._start))

    def prepare(self, network: Any) -> Any:
        """Give the network its weights: `init_weights` for a new run, else `weights`, by default the best model's."""
        if self.mode != "train":
            require_plan(self.model_dir)
            load_weights(network, Path(str(self.settings.get("weights") or self.model_dir / "model.pt")).expanduser())
        elif self.settings.get("init_weights") and not self.resumed:
            load_weights(network, Path(str(self.settings["init_weights"])).expanduser(), strict=False)
        return network.to(self.device)

    def identity(self, plan: StoredPlan, validation: Any) -> dict[str, Any]:
        """What a resumed run must not change, beyond what the trainer itself watches."""
        fixed = {name: self.settings.get(name) for name in _FIXED if name in self.settings}
        return {**fixed, **plan.identity(), "validation set": fingerprint(validation)}

    def close(self) -> None:
        """Free `output_dir`, once every rank is done."""
        self.world.sum([0])
        self._stack.close()
