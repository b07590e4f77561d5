"""A labeled data set, checked and split for a run."""

from __future__ import annotations

import logging
from typing import Any

from monai_ext.cases.layouts.labeled import Layout, order_channels, read_layout
from monai_ext.cases.splits import Grouping, Split
from monai_ext.datasets.volumes.check import case_names, check_data_set
from monai_ext.datasets.volumes.naming import assign_values
from monai_ext.datasets.volumes.statistics import cached_statistics
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.label_files import label_ending
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import announce_split, check_problems, namesakes, split_for

_NO_TEST = {True: "it is not for training", False: "this one has none"}

logger = logging.getLogger(__name__)


def _keep_sides(layout: Layout, plan: Plan, new: set[str]) -> None:
    """A run that began without the test list keeps the cases that it trained and validated on."""
    used = {*plan.train_cases, *plan.validation_cases} - new
    taken = [name for name in layout.test if name in used]
    if taken and case_names(layout, with_test=False):
        job_logger.warning("This run began with the test cases %s in its split, and keeps them.", abbreviate(taken))
        layout.test = [name for name in layout.test if name not in used]


class LabeledScans:
    """Reads, splits and checks a data set, and stops with all its problems at once.

    Args:
        run: the bundle's run.
        dataset_dir: a folder in one of the layouts, a datalist or a manifest.
        split_file: case names under `train` and `val`. Without it, evaluation takes the cases that the model was
            validated on, or all cases of a data set that it has never seen. "test" takes its test cases.
        fold: which split of several, or "all".
        labels: name -> value, in place of the data set's.
        skip_bad_cases: leave out, and log, the cases that have problems.
        plan: of the model to evaluate, in place of the one in the run's `model_dir`.

    Attributes:
        train: the cases with their statistics, in order of name; `validation` likewise.
        saved_plan: the plan of the model that is resumed or evaluated.
        regions: those of the data set, if it has any.
        has_guessed_channels: a list declares no channels, and they are named after its files.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        dataset_dir: PathLike | None,
        split_file: PathLike | None = None,
        fold: int | str | None = None,
        labels: Any = None,
        skip_bad_cases: bool = False,
        plan: Plan | None = None,
    ) -> None:
        self.run, training = run, run.mode == "train"
        self.saved_plan = plan or run.saved_plan(Plan)
        layout = read_layout(dataset_dir, labels, run.written_folders())
        declared = layout.labels.as_dict() if layout.labels is not None else {}
        self.has_guessed_channels = layout.is_listed and layout.has_named_files
        if self.has_guessed_channels and self.saved_plan is not None and self.saved_plan.channels[0] == "channel_0":
            layout.channels, layout.has_named_files = None, False  # the model began without their names
        if self.saved_plan is not None and not training:
            self._hold_to_model(layout, self.saved_plan)
        keeps_overlaps = run.settings.get("keep_overlaps", False)
        if self.saved_plan is not None and not training:
            keeps_overlaps = bool(self.saved_plan.regions) and self.saved_plan.painted is None
        assign_values(layout, declared, run.world, keeps_overlaps)
        self.regions = layout.regions
        by_name = {case.name: case for case in layout.cases}

        def digest(name: str) -> str:
            return cached_statistics(by_name[name], layout.ignore_label, run.cache_dir).image_digest

        new = namesakes(run, self.saved_plan, list(by_name), digest)
        if self.saved_plan is not None and split_file != "test":
            _keep_sides(layout, self.saved_plan, new)
        split = self._split(layout, split_file, fold, new)
        findings = check_data_set(layout, split, run.cache_dir, run.world)
        check_problems(layout.root, findings.problems, settings.flag("skip_bad_cases", skip_bad_cases))
        for note in findings.notes:
            job_logger.warning(note)
        self.train = [findings.sound[name] for name in split.train if name in findings.sound]
        self.validation = [findings.sound[name] for name in split.validation if name in findings.sound]
        announce_split(run, layout.root, len(self.train), len(self.validation), split.source)
        if findings.labels is None:
            raise DataError(f"{layout.root} has no labels. Name them in dataset.json, or with --labels.")
        if training and not any(set(stats.values) - {0, layout.ignore_label} for _, stats in self.train):
            raise DataError(f"The training cases in {layout.root} hold nothing but background. Change the split.")
        if not training:
            for case, _ in self.validation:
                label_ending(case.images[0], run.settings.get("output_format"))
        self.labels, self.channels, self.ignore_label = findings.labels, findings.channels, layout.ignore_label

    def _split(self, layout: Layout, split_file: PathLike | None, fold: int | str | None, new: set[str]) -> Split:
        """Test cases never train or validate. They are scored when asked for, or when there are no others."""
        names, is_training = case_names(layout, with_test=False), self.run.mode == "train"
        if split_file == "test":
            if is_training or not layout.test:
                raise SettingError(f"split_file test scores a data set's labeled test cases; {_NO_TEST[is_training]}.")
            names, split_file = layout.test, "all"
        elif not is_training and (split_file == "all" or not names):
            names = case_names(layout)
        elif layout.test:
            logger.info(
                "%d test case(s) are set aside. To score them, evaluate with --split_file test.", len(layout.test)
            )
        grouping = Grouping(layout.folds, layout.patients)
        return split_for(
            self.run, layout.root, names, split_file, fold, self.saved_plan, layout.validation, new, grouping
        )

    def _hold_to_model(self, layout: Layout, plan: Plan) -> None:
        """Hold the data set to the model's labels and channels."""
        declared = layout.labels.as_dict() if layout.labels is not None else {}
        is_bits = plan.regions and plan.painted is None
        if not is_bits and (
            moved := [name for name, value in declared.items() if plan.labels.get(name, value) != value]
        ):
            raise DataError(
                f"{layout.root} gives other values than the model to {abbreviate(moved)}; the model has {plan.labels}. "
                "Convert the label maps to those values."
            )
        order_channels(layout, plan.channels)
        theirs, ours = (
            [name.casefold() for name in names] for names in (layout.channels or plan.channels, plan.channels)
        )
        if theirs != ours and not (layout.has_named_files and ours == ["channel_0"]):
            difference = f"{layout.root} has the channels {layout.channels}, and the model takes {plan.channels}."
            if sorted(theirs) == sorted(ours):
                raise DataError(f"{difference} Put them in the model's order.")
            job_logger.warning(difference)
        layout.labels, layout.channels = plan.table, plan.channels
        layout.ignore_label = plan.ignore_label = layout.ignore_label or plan.ignore_label
