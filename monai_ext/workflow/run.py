"""What every bundle does first: check its settings, start the runtime and claim its output folder."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from monai_ext import __version__
from monai_ext.cases.splits import Split
from monai_ext.cases.table import Table
from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.engines.precision import Precision
from monai_ext.errors import DataError, ResumeError, SettingError
from monai_ext.models.files import PLAN_FILE, has_plan, is_described, model_folders, read_record, read_settings
from monai_ext.models.fine_tuning import start_from
from monai_ext.models.model import Model
from monai_ext.models.plan import PlanType
from monai_ext.runtime import DEFAULT_TIMEOUT, Runtime
from monai_ext.utils import failures, warning_log
from monai_ext.utils.files import remove_partial_files
from monai_ext.utils.locking import locked
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import choice, literal
from monai_ext.utils.weights import load_weights
from monai_ext.workflow import schema
from monai_ext.workflow.command import Command
from monai_ext.workflow.idle_settings import check_idle_settings, check_replaced_settings
from monai_ext.workflow.model_choice import initial_weights, open_model, open_source
from monai_ext.workflow.settings import recall_settings, settings_in_force
from monai_ext.workflow.unknown_ids import refuse_unknown_ids

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT_SECONDS = 15.0  # at most; a notebook may have worked for hours

logger = logging.getLogger(__name__)


def from_settings(function: Function) -> Function:
    """For a task of one's own: give the arguments that a config leaves out the run's settings of the same names.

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
    """One call of a bundle. The other parts take the settings, the device and the model from it.

    Args:
        task: the name of one of our bundles, or a `Task` or its dotted name.
        mode: "train", "evaluate" or "inference". The first two keep other jobs out of `output_dir`.
        settings: by name. The others are the config's ids that the task declares, or their defaults.
        share: the batch size for each device, in place of the task's or the plan's.

    Attributes:
        settings: the values in force.
        device: the device to compute on; `devices` has several for DataParallel.
        world: the ranks.
        resumed: the identity in the checkpoint that training will continue from; empty for a new run.
        batch_size: global.
        model_dir: where training saves the model, or else the folder of the plan that is used.
        trained_settings: those in the `run.json` of that model.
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
        self.task = schema.find_task(task)
        self.mode = choice("mode", mode, schema.ALWAYS)
        self.command = Command()
        self.config = self.command.config
        self.config.shared["runtime"] = self
        warning_log.start_recording(self.mode)
        self.settings = given = settings_in_force(self.command, self.task, self.mode, settings or {})
        if self.command.exported_weights:
            given["weights"] = self.command.exported_weights
        if given["output_dir"] in (None, "") or given["output_dir"] is True:
            raise SettingError("output_dir needs a path.")
        self.output_dir = Path(str(given["output_dir"])).expanduser()
        self.cache_dir = Path(str(given.get("cache_dir") or self.output_dir / "cache")).expanduser()
        self.model_dir = self.output_dir / "models"
        self.sample_digests: dict[str, str] = {}
        self.trained_digests: list[str] = []
        self.checks_only = False
        self.table: Table | None = None
        self.split: Split | None = None
        self.patients: dict[str, str] = {}
        self.outputs: Any = None
        self._check_command()
        self.seed: int = given.get("seed", 0)
        timeout = given["timeout"] or DEFAULT_TIMEOUT
        runtime = Runtime(given["device"], given["distributed"], self.seed, timeout, given.get("deterministic"))
        self.devices = runtime.devices
        self.device = runtime.device
        self.world = runtime.world
        Precision(given["amp"], self.device, None)
        self._stack = contextlib.ExitStack()
        self.resumed: dict[str, Any] = self.world.on_first(self._claim)
        self.given_batch_size: int | None = given.get("batch_size")
        self.given_share = share
        self.device_count = len(self.devices) * self.world.size
        self.share_batch(share or self.task.batch_share)
        self._announce()
        runtime.mention_idle_gpus()

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers that are not forked, which need neither the lock, the task nor the table."""
        return vars(self) | dict.fromkeys(("_stack", "task", "command", "table", "split", "cases"))

    def _check_command(self) -> None:
        """Stop at a flag, or an id in a file, that would not do what it says. Nothing is written before that."""
        refuse_unknown_ids(self.command, self.task.declared)
        if self.mode != "train" and self.has_model():
            self.model_dir = self.model.folder
            if self.mode == "inference" and self.model.is_ensemble and self.command.flags.get("fold") is not None:
                raise SettingError("--fold chooses no member of an ensemble. Give that fold's folder as the model.")
        self.trained_settings: dict[str, Any] = {}
        plan = {}
        with contextlib.suppress(DataError):  # damage is reported where the run needs the file
            plan = read_record(self.model_dir / PLAN_FILE)
            self.trained_settings = read_settings(self.model_dir.parent)
        check_idle_settings(self.command, self.task, self.mode, self.settings, self.trained_settings, plan)
        if self.mode == "evaluate":
            recall_settings(self.command, self.task, self.settings, self.trained_settings)
        elif self.mode == "train" and not CheckpointFolder(self.model_dir).exists():
            check_replaced_settings(self.command)

    def setting(self, name: str) -> Any:
        """A setting's value in force, or its default in a mode that lacks it."""
        return self.settings.get(name, self.task.declared[name].default)

    def has_model(self) -> bool:
        """Whether a setting names a model, or `output_dir` has one."""
        is_named = any(self.settings.get(name) for name in ("model_dir", "model_dirs", "weights"))
        return is_named or bool(model_folders(self.output_dir))

    @functools.cached_property
    def model(self) -> Model:
        """The trained model that an evaluation or an inference uses."""
        return open_model(self.task.plan, self.config, self.settings, self.output_dir)

    @functools.cached_property
    def source(self) -> Model | None:
        """The model that a new run fine-tunes, if its `init_weights` have a plan of this task."""
        return None if self.resumed else open_source(self.task.plan, self.settings, self.config.gives_network)

    @property
    def source_plan(self) -> Any:
        """The plan of the `source`, or None."""
        return self.source and self.source.plan

    @functools.cached_property
    def cases(self) -> Any:
        """The data set, found, checked and split by the task."""
        return self.task.open_cases(self)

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
        processes = "1 process" if self.world.size == 1 else f"{self.world.size} processes"
        shown = self.settings | {"batch_size": self.given_batch_size}  # a plan may yet choose it
        lines = [f"  {name}: {value}" for name, value in shown.items() if value is not None]
        where = ", ".join(map(str, self.devices))
        if self.mode != "train" and self.has_model():
            kind = f"An ensemble of {len(self.model.plans)}" if self.model.is_ensemble else "The model"
            lines.append(f"{kind}: {', '.join(map(str, self.model.weights))}")
        logger.info("\n".join([f"monai_ext {__version__}, {self.mode}: {processes} on {where}. Settings:", *lines]))

    def saved_plan(self, kind: type[PlanType]) -> PlanType | None:
        """The plan of the model that is resumed or used; None for a new run, and for weights that have none."""
        if self.mode != "train":
            return self.model.plan if has_plan(self.model.folder) or is_described(self.model.weights[0]) else None
        if not self.resumed or not has_plan(self.model_dir):
            return None
        plan = kind.load(self.model_dir)
        plan.is_network_given = self.config.gives_network
        return plan

    def chooses_as_stored(self) -> bool:
        """Whether the settings that choose cases are those of the training that is resumed or evaluated."""
        names = [name for name in self.settings.keys() & self.task.declared if self.task.declared[name].chooses_cases]
        return all(str(self.settings[name] or "") == str(self.trained_settings.get(name) or "") for name in names)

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
                self.config.correct(name, value)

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
        """Give the network its weights and its device: `init_weights` in a new run, or else the model's."""
        if self.mode != "train":
            return self.model.load_into(network).to(self.device)
        path = None if self.resumed else initial_weights(self.settings)
        if self.source is not None:
            start_from(network, self.config.value("plan"), self.source)
        elif path is not None:
            load_weights(network, path, strict=False, key=self.settings["weights_key"], whole_layers=True)
        elif self.settings["weights_key"] and not self.resumed:
            job_logger.warning("weights_key has no effect without init_weights.")
        return network.to(self.device)

    def close(self) -> None:
        """Free `output_dir`, once every rank is done."""
        self.world.sum([0])
        warning_log.stop_recording()
        self._stack.close()


@contextlib.contextmanager
def trial_run(task: schema.Task | str, settings: Mapping[str, Any]) -> Iterator[Run]:
    """The start of a training run with these `settings`, which logs nothing and leaves nothing behind."""
    logging.disable(logging.INFO)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Run(task, "train", {**settings, "output_dir": folder})) as run,
        ):
            yield run
    finally:
        logging.disable(logging.NOTSET)
