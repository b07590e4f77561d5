"""What every bundle does first: check its settings, start the runtime and claim its output folder."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import pydoc
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from monai_ext import __version__
from monai_ext.cases.splits import Split
from monai_ext.cases.table import Table
from monai_ext.data.fingerprints import fingerprint
from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.engines.precision import Precision
from monai_ext.errors import ResumeError, SettingError
from monai_ext.runtime import DEFAULT_TIMEOUT, Runtime
from monai_ext.utils import failures, warning_log
from monai_ext.utils.files import remove_partial_files
from monai_ext.utils.locking import locked
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import choice, literal
from monai_ext.utils.weights import load_weights
from monai_ext.workflow import schema
from monai_ext.workflow.config import Config
from monai_ext.workflow.given import check_given, read_settings, recalled_settings
from monai_ext.workflow.model_files import ModelFiles
from monai_ext.workflow.parts import describe_parts
from monai_ext.workflow.plan import PlanType, StoredPlan

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT_SECONDS = 15.0  # at most; a notebook may have worked for hours

logger = logging.getLogger(__name__)


def from_settings(function: Function) -> Function:
    """Give the arguments that a config leaves out the values of the run's settings of the same names.

    One of the function's arguments must be the `Run`, or have it as `run`.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {*signature.bind_partial(*args).arguments, *kwargs}
        runs = (getattr(value, "run", value) for value in (*args, *kwargs.values()))
        settings = next((run.settings for run in runs if isinstance(run, Run)), {})
        left_out = [name for name in signature.parameters if name in settings and name not in given]
        return function(*args, **kwargs, **{name: settings[name] for name in left_out})

    return call  # type: ignore[return-value]


class Run:
    """One call of a bundle.

    Args:
        task: the bundle's, or its dotted name.
        mode: "train", "evaluate" or "inference". The first two keep other jobs out of `output_dir`.
        settings: by name. By default they are the config's ids that the task declares.
        share: in place of the task's `batch_share`.

    Attributes:
        settings: the values in force.
        device: the device to compute on; `devices` has several for DataParallel.
        world: the ranks.
        resumed: the identity in the checkpoint that training will continue from; empty for a new run.
        batch_size: global.
        weights: the files that the network was loaded from, outside of training.
        sample_digests: of the contents of some cases, for the plan.
        trained_digests: of all cases that the weights have learned, for the plan.
        checks_only: nothing will train, so all cases are checked, and none is cached.
        table: the data set's cases, once they are found; `split` has their sides.
        patients: by case, a pseudonym of its patient, where that is known.
        outputs: the `Outputs`, once the inputs are known.
    """

    def __init__(
        self,
        task: schema.Task | str,
        mode: str = "train",
        settings: Mapping[str, Any] | None = None,
        share: int | None = None,
    ) -> None:
        self._start = time.monotonic()
        self._before = min(time.process_time(), _IMPORT_SECONDS)
        failures.report_errors()
        found = pydoc.locate(task) if isinstance(task, str) else task
        if not isinstance(found, schema.Task):
            raise SettingError(f"task must name a monai_ext.workflow.Task that can be imported, got {task!r}.")
        self.task = found
        self.config = Config()
        self.mode = choice("mode", mode, schema.ALWAYS)
        warning_log.start_recording(self.mode)
        self.settings = given = read_settings(self.config, self.task, self.mode, settings)
        if given.get("output_dir") in (None, "") or given["output_dir"] is True:
            raise SettingError("output_dir needs a path.")
        self.output_dir = Path(str(given["output_dir"])).expanduser()
        self.model_dir = Path(str(given.get("model_dir") or self.output_dir / "models")).expanduser()
        self.cache_dir = Path(str(given.get("cache_dir") or self.output_dir / "cache")).expanduser()
        self.weights: list[Path] = []
        self.sample_digests: dict[str, str] = {}
        self.trained_digests: list[str] | None = None
        self.checks_only = False
        self.table: Table | None = None
        self.split: Split | None = None
        self.patients: dict[str, str] = {}
        self.outputs: Any = None
        self._follow_weights()
        check_given(self.config, self.task, self.mode, self.settings, self.model_dir)
        if self.mode == "evaluate":
            self.settings |= recalled_settings(self.task, self.settings, self.model_dir.parent / "run.json")
        self.seed: int = given.get("seed", 0)
        runtime = Runtime(
            given.get("device"),
            given.get("distributed"),
            self.seed,
            given.get("timeout") or DEFAULT_TIMEOUT,
            given.get("deterministic", False),
        )
        self.devices = runtime.devices
        self.device = runtime.device
        self.world = runtime.world
        Precision(given.get("amp", False), self.device, None)
        self._stack = contextlib.ExitStack()
        self.resumed: dict[str, Any] = self.world.on_first(self._claim)
        self.given_batch_size: int | None = given.get("batch_size")
        self.device_count = len(self.devices) * self.world.size
        self.share_batch(share or self.task.batch_share)
        self._announce()
        runtime.mention_idle_gpus()

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers that are not forked, which need neither the lock, the task nor the table."""
        return {**vars(self), "_stack": None, "task": None, "table": None, "split": None}

    def given_weights(self) -> Path | None:
        """The setting `weights`, where it has an effect."""
        given = None if self.mode == "train" else self.settings.get("weights")
        return Path(str(given)).expanduser() if given else None

    def _model_files(self) -> ModelFiles:
        is_default = self.model_dir == self.output_dir / "models"
        key = self.settings.get("weights_key")
        return ModelFiles(self.model_dir, is_default, self.given_weights(), key, self.task.needs_plan)

    def _follow_weights(self) -> None:
        if folder := self._model_files().folder_of_weights():
            self.model_dir = folder
            self.settings["model_dir"] = str(folder)
            if "model_dir" in self.config:
                self.config.correct("model_dir", str(folder), [])

    def _claim(self) -> dict[str, Any]:
        if self.mode == "inference":
            return {}
        self._stack.enter_context(locked(self.output_dir))
        for folder in (self.output_dir, self.output_dir / "eval", self.output_dir / "logs", self.cache_dir):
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
        shown = self.settings | {"batch_size": self.given_batch_size}  # a plan may yet choose it
        lines = [f"  {name}: {value}" for name, value in shown.items() if value is not None]
        where = ", ".join(map(str, self.devices))
        logger.info("\n".join([f"monai_ext {__version__}, {self.mode}: {processes} on {where}. Settings:", *lines]))

    def saved_plan(self, kind: type[PlanType]) -> PlanType | None:
        """The plan of the model that is resumed or evaluated; None for a new run, or for `weights` alone."""
        is_resumed = self.resumed and (self.model_dir / "plan.json").exists()
        has_plan = is_resumed if self.mode == "train" else self._model_files().has_plan()
        return kind.load(self.model_dir) if has_plan else None

    def written_folders(self) -> list[Path]:
        """Where the bundles write. They hold no inputs, even if `output_dir` lies among the data."""
        return [self.output_dir / name for name in ("predictions", "eval", "earlier", "cache", "logs", "models")]

    def protect_inputs(self, paths: Iterable[Path]) -> None:
        """Refuse inputs that predictions would overwrite."""
        folder = self.output_dir / "predictions"
        if any(
            (parent / "input").resolve().is_relative_to(folder.resolve()) for parent in {path.parent for path in paths}
        ):
            raise SettingError(f"The inputs lie in {folder}, and would be overwritten. Choose another output_dir.")

    def fill_in(self, **planned: Any) -> None:
        """Give the settings that are unset the values that a plan has for them, in the config too."""
        for name, value in planned.items():
            if name in self.settings and self.settings[name] is None:
                self.settings[name] = value
            if name in self.config and literal(self.config.value(name)) is None:
                self.config.correct(name, value, [])

    def share_batch(self, share: int) -> None:
        """Set the batch size for each device, which counts where `batch_size` is unset."""
        self._batch_on_one_device = self.given_batch_size or share
        self.batch_size = self.given_batch_size or self.resumed.get("batch_size") or share * self.device_count
        if self.mode == "train":
            self.settings["batch_size"] = self.batch_size

    def seconds(self) -> float:
        """Since the process started. What came before the run, mostly imports, is counted by its processor time."""
        return time.monotonic() - self._start + self._before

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
        source = "init_weights" if self.mode == "train" else "weights"
        if self.settings.get("weights_key") and not self.settings.get(source):
            job_logger.warning("weights_key has no effect without %s.", source)
        if self.mode != "train":
            self.weights = self._model_files().load_into(network) or self.weights
        elif self.settings.get("init_weights") and not self.resumed:
            path = Path(str(self.settings["init_weights"])).expanduser()
            load_weights(network, path, strict=False, key=self.settings.get("weights_key"))
        return network.to(self.device)

    def parts(self) -> dict[str, str]:
        """The network, loss, optimizer, schedule, transforms and key metric of the config, each in one line."""
        return describe_parts(self.config)

    def identity(self, plan: StoredPlan, validation: Any) -> dict[str, Any]:
        """What a resumed run must not change, beyond what the trainer itself watches."""
        fixed = {setting.name for setting in self.task.declared.values() if setting.resume == schema.FIXED}
        return {
            **{name: value for name, value in self.settings.items() if name in fixed},
            **{f"the config's {name}": text for name, text in self.parts().items()},
            **plan.identity(),
            "validation set": fingerprint(validation),
        }

    def close(self) -> None:
        """Free `output_dir`, once every rank is done."""
        self.world.sum([0])
        warning_log.stop_recording()
        self._stack.close()
