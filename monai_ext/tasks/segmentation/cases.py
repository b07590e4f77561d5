"""A labeled data set, checked and split for a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from monai_ext.cases.copies import Fingerprint
from monai_ext.cases.layouts.labeled import LabeledTable, order_channels, read_labeled
from monai_ext.cases.names import words
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.check import Findings, check_cases
from monai_ext.cases.scans.coded_cases import assign_codings
from monai_ext.cases.scans.drawn import question_of
from monai_ext.cases.scans.name_checks import doubt_unseen_labels, names_summary
from monai_ext.cases.scans.naming import assign_values
from monai_ext.cases.scans.outliers import misread_units
from monai_ext.cases.scans.stated_units import unknown_unit
from monai_ext.cases.scans.statistics import CaseStatistics, cached_statistics
from monai_ext.cases.selection import Selection
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.label_files import label_ending
from monai_ext.regions import Regions
from monai_ext.tasks.segmentation.importing.doubts import refuse_perhaps_learned, settle_axis_order
from monai_ext.tasks.segmentation.model_labels import match_labels, take_values
from monai_ext.tasks.segmentation.orientation import doubts_on_sides
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.workflow.run import Run


def _follow_channels(table: LabeledTable, learned: list[str]) -> None:
    """Put the channels in the order in which the weights that training starts from have `learned` them."""
    if order_channels(table, learned):
        return
    ours = [words(name) for name in table.channels or ()]
    theirs = [words(str(name)) for name in learned]
    is_moved = any(own != other and own in theirs for own, other in zip(ours, theirs, strict=False))
    if is_moved and len(ours) == len(theirs):
        text = (
            f"{table.root} has the channels {table.channels}, and init_weights take {learned}. Put them in that order."
        )
        table.add_doubt(text)


def _ask_about_missing(table: LabeledTable, names: Collection[str], is_training: bool) -> None:
    """Stop if any of the named cases lacks a label, and nothing says what that means. A stored training goes on."""
    lacking = {label: used for label, cases in table.lacking.items() if (used := [n for n in cases if n in names])}
    if lacking:
        (table.doubts if is_training else table.problems).append(Problem(None, question_of(lacking)))


class LabeledScans:
    """Reads, splits and checks the data set of a `run`, and stops with all its problems at once.

    Attributes:
        train: the cases with their statistics, in order of name; `validation` likewise.
        saved_plan: the plan of the model that is resumed or evaluated.
        regions: those of the data set, or one for each label where labels overlap; else None.
        has_guessed_channels: a list declares no channels, and they are named after its files.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.saved_plan = plan = run.saved_plan(Plan)
        given = run.settings
        is_training = run.mode == "train"
        table = read_labeled(given["dataset_dir"], given["labels"], run.written_folders())
        self.has_guessed_channels = table.is_listed and table.has_named_files
        if self.has_guessed_channels and plan is not None and plan.channels[0] == "channel_0":
            table.channels = None  # the model knows them only by their numbers
            table.has_named_files = False
        if plan is not None and all(name == f"label_{value}" for name, value in plan.labels.items() if value):
            table.own_labels.clear()  # a model without names knows its labels only by their values
        scored = None if is_training else plan
        if scored is not None:
            self._hold_to_model(table, scored)
        if is_training:
            settle_axis_order(run, table)
            if learned := plan or run.source_plan:
                _follow_channels(table, learned.channels)
        if plan is not None and plan.keeps_overlaps and table.labels is not None:
            take_values(table, plan)
        self.colors = assign_codings(table, plan, run.cache_dir, run.world)
        stored = None if plan is None else plan.table
        source = run.source_plan if is_training else None
        assign_values(table, given["missing_structures"], stored, source and source.table, run.world)
        if is_training:
            doubt_unseen_labels(table)
        self.ignore_label = table.ignore_label
        if scored is not None:
            scored.ignore_label = table.ignore_label

        selection = Selection(run, table, plan, self._fingerprint, lambda case: self._statistics(case).image_digest)
        split = selection.split(given["split_file"], given["fold"])
        names = set(table.names if run.checks_only else split.train + split.validation)
        check_units = given["check_units"]
        findings = check_cases(table, names, run.cache_dir, run.world, check_units and is_training)
        table.summary = "\n".join([findings.summary(), *names_summary(table)])
        _ask_about_missing(table, names, is_training)
        if check_units:
            self._check_units(table, findings.sound, run.source_plan if is_training else plan)
        table.doubts += doubts_on_sides(findings.sound, findings.labels, scored)
        if scored is not None:
            scored.check_axis_order([case.images[0] for case, _ in findings.sound.values()])
        refuse_perhaps_learned(run, table, split)
        split = selection.accept(split)
        self.train = [findings.sound[name] for name in split.train]
        self.validation = [findings.sound[name] for name in split.validation]
        if findings.labels is None:
            raise DataError(f"{table.root} has no labels. Name them in dataset.json, or with --labels.")
        if is_training and not any(set(stats.values) - {0, table.ignore_label} for _, stats in self.train):
            raise DataError(f"The training cases in {table.root} hold nothing but background. Change the split.")
        if is_training:
            self._require_drawn(table)
        else:
            for case, _ in self.validation:
                label_ending(case.images[0], run.settings.get("output_format"))
        self.labels = findings.labels
        self.regions = table.regions or self._regions_for_overlaps(findings)
        self.channels = findings.channels

    def _require_drawn(self, table: LabeledTable) -> None:
        """Nothing would tell a network where a label is not, if it is unknown wherever it is not absent."""
        unknown = {name for case, _ in self.train for name in case.unknown}
        found = {value for _, stats in self.train for value in stats.values}
        values = {name: [value] for name, value in (table.labels.as_dict() if table.labels else {}).items()}
        values |= table.regions.members if table.regions else {}
        if never := sorted(name for name in unknown if found.isdisjoint(values[name])):
            raise DataError(
                f"No training case in {table.root} has {abbreviate(never)} drawn, so that cannot be learned. Leave it "
                "out of --labels, or change the split."
            )

    def _regions_for_overlaps(self, findings: Findings) -> Regions | None:
        """A region for each label, if that is asked for, if the model has them, or if labels really overlap."""
        assert findings.labels is not None
        labels = findings.labels
        keeps_overlaps = self.run.settings.get("keep_overlaps")
        if keeps_overlaps is None and self.saved_plan is not None:
            keeps_overlaps = self.saved_plan.keeps_overlaps
        if keeps_overlaps is None:
            keeps_overlaps = (self.run.settings.get("plan_sizes") or {}).get("keeps_overlaps")
        if keeps_overlaps is None:
            source = self.run.source_plan
            do_overlap = any(stats.overlaps for _, stats in findings.sound.values())
            keeps_overlaps = do_overlap or (source is not None and source.keeps_overlaps)
        return Regions({name: [value] for name, value in labels.as_dict().items() if value}) if keeps_overlaps else None

    def _check_units(self, table: LabeledTable, cases: Mapping[str, Any], model: Plan | None) -> None:
        """Doubt the `cases` that a `model` would misread: one that is scored, or whose preprocessing is inherited."""
        is_training = self.run.mode == "train"
        if model is None or (is_training and self.run.settings["normalization"]):
            return
        for name, (case, stats) in cases.items():
            if len(stats.profiles) != len(model.channels):
                continue
            spacing = model.spacing if is_training and self.run.settings["spacing"] else stats.spacing
            if text := unknown_unit(model, case.images) or misread_units(
                model, case.images[0], spacing, stats.profiles
            ):
                advice = " To fine-tune on other units, set normalization and spacing." if is_training else ""
                table.add_doubt(text + advice, name)

    def _statistics(self, case: Case) -> CaseStatistics:
        return cached_statistics(case, self.ignore_label, self.run.cache_dir)

    def _fingerprint(self, case: Case) -> Fingerprint:
        return Fingerprint(*self._statistics(case).fingerprint)

    def _hold_to_model(self, table: LabeledTable, plan: Plan) -> None:
        """Hold the data set to the model's labels and channels."""
        match_labels(table, plan, bool(self.run.settings["labels"]))
        order_channels(table, plan.channels)
        theirs = [words(name) for name in table.channels or plan.channels]
        ours = [words(name) for name in plan.channels]
        is_unnamed = plan.channels[0] == "channel_0"
        difference = f"{table.root} has the channels {table.channels}, and the model takes {plan.channels}."
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise DataError(f"{difference} Put them in the model's order.")
        if theirs != ours and len(ours) > 1 and (table.has_named_files or not is_unnamed):
            advice = "Give them the model's names, or list each case's files in the model's order in a manifest."
            if not (table.is_listed and table.has_named_files):
                table.add_doubt(f"{difference} {advice}")
        elif theirs != ours and not is_unnamed:
            table.notes.append(Problem(None, difference))
        table.channels = plan.channels
