"""A labeled data set, checked and split for a run."""

from __future__ import annotations

from typing import Any

from monai_ext.datasets.volumes.check import case_names, check_data_set
from monai_ext.datasets.volumes.layouts import Layout, read_layout
from monai_ext.datasets.volumes.statistics import cached_statistics
from monai_ext.errors import DataError, abbreviate
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import announce_split, check_problems, namesakes, split_for


class LabeledScans:
    """Reads, splits and checks a data set, and stops with all its problems at once.

    Args:
        run: the bundle's run.
        dataset_dir: a Decathlon or nnU-Net v2 folder, or one with `images/` and `labels/`.
        split_file: case names under `train` and `val`. Without it, evaluation takes the cases that the model was
            validated on, or all cases of a data set that it has never seen.
        fold: which split of several.
        labels: name -> value, in place of the data set's.
        skip_bad_cases: leave out, and log, the cases that have problems.

    Attributes:
        train: the cases with their statistics, in order of name; `validation` likewise.
        saved_plan: the plan of the model that is resumed or evaluated.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        dataset_dir: PathLike | None,
        split_file: PathLike | None = None,
        fold: int | None = None,
        labels: Any = None,
        skip_bad_cases: bool = False,
    ) -> None:
        self.run, training = run, run.mode == "train"
        self.saved_plan = run.saved_plan(Plan)
        layout = read_layout(dataset_dir, labels)
        if self.saved_plan is not None and not training:
            self._hold_to_model(layout, self.saved_plan)
        by_name = {case.name: case for case in layout.cases}

        def digest(name: str) -> str:
            return cached_statistics(by_name[name], layout.ignore_label, run.cache_dir).image_digest

        new = namesakes(run, self.saved_plan, list(by_name), digest)
        split = split_for(
            run, layout.root, case_names(layout), split_file, fold, self.saved_plan, layout.validation, new
        )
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
        self.labels, self.channels, self.ignore_label = findings.labels, findings.channels, layout.ignore_label

    def _hold_to_model(self, layout: Layout, plan: Plan) -> None:
        """Hold the data set to the model's labels and channels."""
        declared = layout.labels.as_dict() if layout.labels is not None else {}
        if moved := [name for name, value in declared.items() if plan.labels.get(name, value) != value]:
            raise DataError(
                f"{layout.root} gives other values than the model to {abbreviate(moved)}; the model has {plan.labels}. "
                "Convert the label maps to those values."
            )
        theirs, ours = (
            [name.casefold() for name in names] for names in (layout.channels or plan.channels, plan.channels)
        )
        if theirs != ours:
            difference = f"{layout.root} has the channels {layout.channels}, and the model takes {plan.channels}."
            if sorted(theirs) == sorted(ours):
                raise DataError(f"{difference} Put them in the model's order.")
            job_logger.warning(difference)
        layout.labels, layout.channels = plan.table, plan.channels
        layout.ignore_label = plan.ignore_label = layout.ignore_label or plan.ignore_label
