"""What every bundle does first: check its settings, start the runtime and claim its output folder."""

from __future__ import annotations

import contextlib
import difflib
import filecmp
import functools
import inspect
import logging
import os
import pydoc
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from monai_ext import __version__
from monai_ext.data.fingerprints import fingerprint
from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.engines.parts import SCHEDULE_LENGTHS
from monai_ext.engines.precision import Precision
from monai_ext.errors import DataError, ResumeError, SettingError
from monai_ext.runtime import DEFAULT_TIMEOUT, Runtime
from monai_ext.utils import failures, warning_log
from monai_ext.utils.files import read_json, remove_partial_files
from monai_ext.utils.locking import locked
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.utils.settings import choice, literal
from monai_ext.utils.weights import WeightsMismatchError, load_weights
from monai_ext.workflow import schema
from monai_ext.workflow.config import Config, as_typed, describe
from monai_ext.workflow.plan import PlanType, StoredPlan, require_plan

Function = TypeVar("Function", bound=Callable[..., Any])

_FIXED_PARTS = (
    *("network_def", "loss", "optimizer", "lr_scheduler", "train#trainer#max_grad_norm", "train#batch_transform"),
    *("train#preprocessing", "train#dataset#transform", "validate#preprocessing", "validate#dataset#transform"),
    "train#augmentation",
)
_IMPORT_SECONDS = 15.0  # at most; a notebook may have worked for hours
_FREE_ARGUMENTS = ("optimizer", "fused", "foreach", *SCHEDULE_LENGTHS)
_MONAIS_IDS = ("bundle_root", "imports", "initialize", "run", "finalize", "_meta_", "experiment_name", "run_name")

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
        self._start, self._before = time.monotonic(), min(time.process_time(), _IMPORT_SECONDS)
        failures.report_errors()
        found = pydoc.locate(task) if isinstance(task, str) else task
        if not isinstance(found, schema.Task):
            raise SettingError(f"task must name a monai_ext.workflow.Task that can be imported, got {task!r}.")
        self.task, self.config, self.mode = found, Config(), choice("mode", mode, schema.ALWAYS)
        warning_log.start_recording(self.mode)
        self.settings = given = self._read(settings)
        if given.get("output_dir") in (None, "") or given["output_dir"] is True:
            raise SettingError("output_dir needs a path.")
        self.output_dir = Path(str(given["output_dir"])).expanduser()
        self.model_dir = Path(str(given.get("model_dir") or self.output_dir / "models")).expanduser()
        self.cache_dir = Path(str(given.get("cache_dir") or self.output_dir / "cache")).expanduser()
        self.weights: list[Path] = []
        self.sample_digests: dict[str, str] = {}
        self.patients: dict[str, str] = {}
        self.outputs: Any = None
        self._follow_weights()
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
        self.given_batch_size: int | None = given.get("batch_size")
        self.device_count = len(self.devices) * self.world.size
        self.share_batch(share or self.task.batch_share)
        self._announce()
        runtime.mention_idle_gpus()

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers that are not forked, which need neither the lock nor the task."""
        return {**vars(self), "_stack": None, "task": None}

    def _read(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        config, declared = self.config, self.task.declared
        paths = [name for name, setting in declared.items() if setting.check is schema.path and name in config]
        mangled = False
        for name in ["bundle_root", *paths]:
            if name in config and (typed := as_typed(name, value := config.value(name))) != value:
                config.correct(name, typed, [other for other in paths if other != name])
                mangled = True
                if os.path.exists(str(value)) and not os.path.exists(typed):
                    job_logger.warning("%s is %s, as typed. Earlier releases read that as %s.", name, typed, value)
        if given is None:
            names = [n for n, s in declared.items() if self.mode in s.modes or (not s.modes and config.refers_to(n))]
            self._keep_common_defaults(names)
            given = {name: config.value(name) if name in config else declared[name].default for name in names}
        elif mangled:
            given = {**given, **{name: config.value(name) for name in paths if name in given}}
        return {name: declared[name].checked(v) if name in declared else literal(v) for name, v in given.items()}

    def _keep_common_defaults(self, names: list[str]) -> None:
        """Settings are read before there is a plan, so one that another refers to cannot be left to the plan."""
        written = [str(self.config.raw(name)) for name in names]
        for setting in schema.COMMON:
            is_unset = setting.name in names and setting.name in self.config and self.config.raw(setting.name) is None
            is_planned = is_unset and setting.default is not None and self.task.declared[setting.name].default is None
            if is_planned and any(re.search(rf"@{setting.name}\b", text) for text in written):
                self.config.value(setting.name)
                self.config.correct(setting.name, setting.default, [])
                job_logger.warning(
                    "Another setting refers to %s, which is therefore %s and not planned. Set it to choose another.",
                    setting.name,
                    setting.default,
                )

    def given_weights(self) -> Path | None:
        """The setting `weights`, where it has an effect."""
        given = None if self.mode == "train" else self.settings.get("weights")
        return Path(str(given)).expanduser() if given else None

    def _follow_weights(self) -> None:
        """Unless `output_dir` has a model or `model_dir` names one, take the plan that lies beside the `weights`."""
        weights, is_usual = self.given_weights(), self.model_dir == self.output_dir / "models"
        is_open = is_usual and not (self.model_dir / "plan.json").exists()
        if is_open and weights and weights.is_file() and (weights.parent / "plan.json").is_file():
            self.model_dir = weights.parent
            self.settings["model_dir"] = str(weights.parent)
            if "model_dir" in self.config:
                self.config.correct("model_dir", str(weights.parent), [])

    def _has_plan(self) -> bool:
        """Outside of training. It may lack only if the task can do with the `weights` alone."""
        weights, is_usual = self.given_weights(), self.model_dir == self.output_dir / "models"
        if weights is None or not is_usual or (self.model_dir / "plan.json").exists():
            return bool(require_plan(self.model_dir))
        if self.task.needs_plan:
            raise DataError(
                f"{existing_path('weights', weights)} has no plan.json beside it, and this bundle cannot tell from "
                "weights how inputs were prepared. Give the folder with their run's plan.json as --model_dir. If "
                "they come from elsewhere, train with them as --init_weights."
            )
        return False

    def _recall(self) -> None:
        """On the data set that the model was trained on, read it as training did, unless a setting says otherwise."""
        path = self.model_dir.parent / "run.json"
        record = read_json(path) if path.is_file() else None
        trained = record.get("settings", {}) if isinstance(record, dict) else {}
        if len({os.path.realpath(str(given.get("dataset_dir"))) for given in (trained, self.settings)}) > 1:
            return
        for name, setting in self.task.declared.items():
            if not setting.recalled or name not in self.settings or trained.get(name) is None:
                continue
            if self.settings[name] is None:
                self.settings[name] = trained[name]
            elif setting.default is not None and self.settings[name] != trained[name]:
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
        for flag in self.config.flags:
            if flag in self.settings or flag in _MONAIS_IDS:
                continue
            if flag in self.task.declared and self.mode in self.task.declared[flag].modes:
                job_logger.warning("--%s has no effect: this copy of the bundle lacks it. See monai-ext new.", flag)
            elif flag in self.task.declared:
                job_logger.warning("--%s has no effect in the mode %s.", flag, self.mode)
            elif not self.config.refers_to(flag):
                near = difflib.get_close_matches(flag, self.settings, n=1, cutoff=0.75)
                hint = f"Did you mean --{near[0]}?" if near else "The settings in force are listed above."
                job_logger.warning(
                    "--%s is not one of this bundle's settings, and nothing refers to it. %s", flag, hint
                )
        for name, meant in self.config.mistyped([*self.task.declared, *_MONAIS_IDS]).items():
            job_logger.warning("Nothing refers to the config's %s. Did you mean %s?", name, meant)

    def saved_plan(self, kind: type[PlanType]) -> PlanType | None:
        """The plan of the model that is resumed or evaluated; None for a new run, or for `weights` alone."""
        is_resumed = self.resumed and (self.model_dir / "plan.json").exists()
        has_plan = is_resumed if self.mode == "train" else self._has_plan()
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

    def _load_trained(self, network: Any) -> None:
        has_plan, path = self._has_plan(), self.given_weights() or self.model_dir / "model.pt"
        if getattr(network, "needs_no_weights", False):
            return
        self.weights, own, used = [path], path.parent / "plan.json", self.model_dir / "plan.json"
        try:
            load_weights(network, path, key=self.settings.get("weights_key") if self.given_weights() else None)
        except WeightsMismatchError as error:
            if not has_plan or self.given_weights() is None:
                raise
            raise DataError(
                f"{error} This one follows from {used}. If they are of another model, keep them apart from that "
                "file, and choose another output_dir."
            ) from error
        if has_plan and own.is_file() and not filecmp.cmp(own, used, shallow=False):
            job_logger.warning("The weights have another plan than %s. Add --model_dir %s.", used, own.parent)

    def prepare(self, network: Any) -> Any:
        """Give the network its weights: `init_weights` for a new run, else `weights`, by default the best model's."""
        source = "init_weights" if self.mode == "train" else "weights"
        if self.settings.get("weights_key") and not self.settings.get(source):
            job_logger.warning("weights_key has no effect without %s.", source)
        if self.mode != "train":
            self._load_trained(network)
        elif self.settings.get("init_weights") and not self.resumed:
            path = Path(str(self.settings["init_weights"])).expanduser()
            load_weights(network, path, strict=False, key=self.settings.get("weights_key"))
        return network.to(self.device)

    def _part(self, name: str) -> str:
        raw = self.config.raw(name)
        if str(raw).removeprefix("@") in _FIXED_PARTS:  # which has a line of its own
            return "none"
        recipe: Any = None if raw is None else self.config.recipe(name)
        if isinstance(raw, dict):  # a run may be extended, or move to another device
            recipe = {k: v for k, v in recipe.items() if k not in _FREE_ARGUMENTS and "@max_epochs" not in str(raw[k])}
        return "none" if recipe is None or describe(recipe) == "Compose(transforms=[])" else describe(recipe)

    def parts(self) -> dict[str, str]:
        """The network, loss, optimizer, schedule, transforms and key metric of the config, each in one line."""
        is_idle = not self.config.is_built("lr_scheduler")  # building it would set the optimizer's rate
        parts = {name: self._part(name) for name in _FIXED_PARTS if not (is_idle and name == "lr_scheduler")}
        metrics = self.config.value("validate#key_metric") if "validate#key_metric" in self.config else None
        kinds = [f"{name} ({type(metric).__name__})" for name, metric in (metrics or {}).items()]
        return {**parts, "validate#key_metric": ", ".join(kinds)}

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
