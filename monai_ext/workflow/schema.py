"""How a task declares itself and its settings, and the settings that all tasks have."""

from __future__ import annotations

import functools
import pydoc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.cases.splits import fold_number
from monai_ext.errors import SettingError
from monai_ext.models.plan import StoredPlan
from monai_ext.reports.page import Noted
from monai_ext.reports.wording import UNITS
from monai_ext.runtime import DEFAULT_TIMEOUT
from monai_ext.utils.bundles import bundle_names
from monai_ext.utils.settings import duration, flag, integer, literal, number, positive

TRAIN = ("train",)
EVALUATE = ("evaluate",)
INFERENCE = ("inference",)
LABELED = TRAIN + EVALUATE
TRAINED = EVALUATE + INFERENCE
ALWAYS = TRAIN + EVALUATE + INFERENCE
FREE = "free"
FIXED = "fixed"
PLANNED = "planned"

count = functools.partial(integer, minimum=0)


def anything(name: str, value: Any) -> Any:
    """The type of a setting that the part which uses it checks."""
    return literal(value)


def word(name: str, value: Any) -> Any:
    """Like `anything`, where "none" is one of the choices."""
    return None if str(value).lower() == "null" else value


def path(name: str, value: Any) -> Any:
    """The type of a file or folder, which is taken from the command line as it was typed."""
    return literal(value)


@dataclass(frozen=True)
class Setting:
    """One setting of a bundle.

    Args:
        name: its id in the config, and its flag.
        check: its type, as a function that takes the name and a value, and returns the value or raises.
        default: with None, it may be left unset.
        help: for the manual.
        modes: those in which it has an effect. With none, it has one wherever a config refers to it.
        resume: "free" to change; "fixed"; or "planned", so that what follows from it, such as the plan, is fixed.
        recalled: on the training data set, evaluation takes its value from training unless it is set.
        chooses_cases: while such settings stay as they were, a stored run keeps the cases that its plan lists.
    """

    name: str
    check: Callable[[str, Any], Any]
    default: Any
    help: str
    modes: tuple[str, ...] = TRAIN
    resume: str = PLANNED
    recalled: bool = False
    chooses_cases: bool = False

    def checked(self, value: Any) -> Any:
        """The value in its type."""
        if self.check is not word and self.default is None and literal(value) is None:
            return None
        return self.check(self.name, value)


COMMON = (
    Setting("dataset_dir", path, None, "The data; subfolders are searched 8 deep", ALWAYS, FREE),
    Setting("output_dir", path, ".", "Where all outputs go; `bundle_root` stands in for it", ALWAYS, FREE),
    Setting("model_dir", path, None, "A run, a cross-validation or an export; by default `output_dir`", TRAINED),
    Setting("model_dirs", path, None, "The members of an ensemble: a list or a pattern of runs", TRAINED),
    Setting("weights", path, None, "By default `model.pt` in `model_dir`; see [Weights](#weights)", TRAINED),
    Setting("weights_key", anything, None, "Which of several sets in `weights` or `init_weights`", ALWAYS, FREE),
    Setting("split_file", path, None, "See [Which cases](#which-cases)", LABELED, chooses_cases=True),
    Setting(
        "fold", fold_number, None, "Which split of several; `all` trains on every case", LABELED, chooses_cases=True
    ),
    Setting("seed", count, 0, "Of the initial weights, the split and all draws", LABELED, chooses_cases=True),
    Setting("max_epochs", integer, 20, "A larger number continues a finished run", resume=FREE),
    Setting("epoch_length", integer, None, "By default an epoch's samples over one device's batch"),
    Setting("batch_size", integer, None, "Over **all** processes; by default the bundle's for each device"),
    Setting("accumulation_steps", integer, 1, "Steps for each update"),
    Setting("ema_decay", functools.partial(number, minimum=0, maximum=1), 0.99, "Of the saved weights", resume=FIXED),
    Setting("val_interval", integer, 5, "In epochs; the last is always validated", resume=FREE),
    Setting("init_weights", path, None, "A run or a weights file to [fine-tune](../docs/fine_tuning.md)", resume=FREE),
    Setting("checkpoint_interval", integer, None, "Steps; else by the time that saving takes", resume=FREE),
    Setting("time_limit", duration, None, "Seconds or `HH:MM:SS`, after which it saves", resume=FREE),
    Setting("num_workers", count, 0, "For each process; with CUDA 4, or 1 in inference", ALWAYS, FREE),
    Setting("device", anything, None, "By default CUDA, MPS or the CPU. A list means DataParallel", ALWAYS, FREE),
    Setting("distributed", anything, None, "By default as the launcher has it", ALWAYS, FREE),
    Setting("timeout", anything, int(DEFAULT_TIMEOUT), "Seconds that a rank waits for the others", ALWAYS, FREE),
    Setting("amp", anything, "auto", "`fp16`, `bf16` or false; `auto` is fp16 on CUDA, or as planned", ALWAYS, FREE),
    Setting("compile", flag, False, "Use `torch.compile`", resume=FREE),
    Setting("sync_batch_norm", flag, False, "Take batch statistics over all ranks", resume=FREE),
    Setting("deterministic", flag, True, "Ask for the kernels that an exact resume needs", LABELED, FREE),
)
CACHE_DIR = Setting("cache_dir", path, None, "Decoded cases; by default `output_dir/cache`", LABELED, FREE)
NETWORK_ARGS = Setting("network_args", anything, None, "Arguments that change the planned network")
CHECK_UNITS = Setting(
    "check_units", flag, True, "Refuse scans whose intensities or voxels seem to be in other units", ALWAYS, FREE
)
THRESHOLD_SETTINGS = (
    Setting("choose_threshold", flag, False, "Choose it anew on this data, and store it with the model", EVALUATE),
    Setting("decision_threshold", anything, None, "In place of the stored one; `false` for none", TRAINED),
)


def learning_rate(default: float) -> Setting:
    return Setting("learning_rate", positive, default, "The peak; it rises for 5% of the run, and falls for 60%")


def skip_bad_cases(modes: tuple[str, ...]) -> Setting:
    return Setting("skip_bad_cases", flag, False, "Leave out, and log, the cases that have problems", modes)


@dataclass(frozen=True)
class Task:
    """All that the shared code knows of a task.

    Args:
        settings: its own, beside `COMMON`.
        batch_share: the batch size for each device, for when `batch_size` is unset.
        saver: makes the `PredictionSaver` for a run and a folder.
        suffixes: what that adds to an input's stem to name its file or folder.
        tables: the files that it writes for all inputs together.
        examples: the `ExampleSaver` that draws cases for the report.
        calibrator: makes, for a run and its plan, a handler that learns from the scored cases how to judge results.
        curves: the scores that the report plots, in groups that share an axis.
        groups: gives, from the task's metric, the names that have scores of their own.
        group_kind: what those names are.
        title: what the report calls the task; by default the plan's `task`.
        split_by: what the plan's `train_cases` and `validation_cases` list.
        units: gives, from the plan, the unit of each score that has one.
        plan_facts: gives, from the plan, the report's wording for some of its fields. A value of None hides one.
        rate_setting: in a task that decides by a threshold, the setting with its false-positive rate. In training, a
            field of that name in the plan comes first.
        plan: the class of its plans.
        open_cases: finds, checks and splits the data set of a run.
        make_plan: gives the plan for what `open_cases` gives.
        items: by "train", "validation" and "inputs", what makes those items from a run and its plan.
        prediction: its subclass of `TaskPrediction`; by default that class, which serves a task on 2D images.
        export: its subclass of `TaskExport`, likewise.
    """

    settings: Sequence[Setting]
    batch_share: int
    saver: Callable[[Any, Path], Any]
    suffixes: Sequence[str] = ()
    tables: Sequence[str] = ()
    examples: Callable[..., Any] | None = None
    calibrator: Callable[[Any, Any], Any] | None = None
    curves: Sequence[Sequence[str]] = ()
    groups: Callable[[Any], Sequence[str]] = lambda metric: ()
    group_kind: str = "label"
    title: str = ""
    split_by: str = "cases"
    units: Callable[[Any], Mapping[str, str]] = lambda plan: UNITS
    plan_facts: Callable[[Any], Mapping[str, Noted]] = lambda plan: {}
    rate_setting: str | None = None
    plan: type[StoredPlan] = StoredPlan
    open_cases: Any = None
    make_plan: Any = None
    items: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    prediction: Any = None
    export: Any = None

    @property
    def judges_results(self) -> bool:
        """Whether its saver gives a verdict on each result."""
        return self.calibrator is not None

    @functools.cached_property
    def declared(self) -> dict[str, Setting]:
        """All settings by name."""
        return {setting.name: setting for setting in (*COMMON, *self.settings)}


def find_task(name: Task | str) -> Task:
    """The task of one of our bundles by that one's name, or any task by its dotted name."""
    task = name
    if isinstance(name, str):
        task = pydoc.locate(f"monai_ext.tasks.{name}.TASK" if name in bundle_names() else name)  # type: ignore[assignment]
    if not isinstance(task, Task):
        raise SettingError(f"task must name a bundle, or a monai_ext.workflow.Task that can be imported; got {name!r}.")
    return task
