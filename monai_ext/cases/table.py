"""The table of cases. Finding data ends in it, and the split and the checks for leaks work on it alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.problems import Problem
from monai_ext.io.planes import AS_STORED, Coding

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"


class Case(NamedTuple):
    """One row of the table: a scan, an image, a clip or an identity.

    Attributes:
        images: a file for each channel, or one with all channels. A row of Parquet or RecordIO has none.
        label: its label map, mask or named structures.
        structures: if `label` has named structures, the value for each name.
        recoding: if its label map has other values than the labels, pairs of a stored value and the label's.
        annotated: what a list says of the labels that are drawn in it; empty if it says nothing.
        unknown: the names of the labels, or regions, that are not drawn in it, though its scan may show them.
        description: the `dataset.json` of its own data set, if several are joined.
        low_quality: in a pair, the input that is to be restored to `images`.
        split: TRAIN, VALIDATION or TEST, if the data set says so.
        fold: the one in which it validates, if the data set says so.
        patient: what the cases of one patient share; empty if that is unknown.
        identity: what a manifest for embedding says that it shows.
        fault: why its files cannot be used, as far as their names show.
        coding: how the pixels of a plain `label` become values.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    structures: tuple[tuple[str, int], ...] = ()
    recoding: tuple[tuple[int, int], ...] = ()
    annotated: str = ""
    unknown: tuple[str, ...] = ()
    description: Path | None = None
    low_quality: Path | None = None
    split: str = ""
    fold: int | None = None
    patient: str = ""
    identity: str = ""
    fault: str = ""
    coding: Coding = AS_STORED


@dataclass
class Table:
    """What a data set holds. A case that has a problem keeps its row, so that it does not move the others' split.

    Attributes:
        root: its folder, or its list.
        problems: what keeps cases from being used.
        doubts: what may make a result wrong. They count as problems, except among the cases of a stored run.
        notes: what is odd, but cannot make a result wrong.
        is_listed: the cases come from a manifest or datalist.
        lists_patients: that list says whose they are, so nothing is concluded from names and folders.
        folders_are_classes: cases that share a folder are of one kind, and not of one patient.
        splits_by_place: a seeded split goes by the cases' order, since their names differ between formats.
        description: the keys of its `dataset.json` or datalist, in lower case.
        description_file: that file.
        channels: their names, if it gives them.
        unlabeled_tests: the test cases of its list that are only for inference.
        list_beside: the one list in its folder that splits all its cases, with its rows under those cases' names.
        summary: a few lines on what was read, for `monai-ext check`.
    """

    root: Path = field(default_factory=Path)
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    doubts: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    is_listed: bool = False
    lists_patients: bool = False
    folders_are_classes: bool = False
    splits_by_place: bool = False
    description: dict[str, Any] = field(default_factory=dict)
    description_file: Path | None = None
    channels: list[str] | None = None
    unlabeled_tests: list[Case] = field(default_factory=list)
    list_beside: Table | None = None
    summary: str = ""

    def add_problem(self, text: str, case: str | None = None) -> None:
        """Enter a problem of the named case, or of the whole data set."""
        self.problems.append(Problem(case, text))

    def add_doubt(self, text: str, case: str | None = None) -> None:
        """Enter a doubt on the named case, or on the whole data set."""
        self.doubts.append(Problem(case, text))

    def add_note(self, text: str, case: str | None = None) -> None:
        """Enter a note on the named case, or on the whole data set."""
        self.notes.append(Problem(case, text))

    @property
    def names(self) -> list[str]:
        """Of all cases."""
        return [case.name for case in self.cases]

    @property
    def usable(self) -> list[str]:
        """The names of the cases that may train or validate, which are all but the test cases."""
        return [case.name for case in self.cases if case.split != TEST]

    @property
    def validation(self) -> list[str]:
        """The names of the cases that the data set itself sets aside to validate."""
        return [case.name for case in self.cases if case.split == VALIDATION]

    @property
    def test(self) -> list[str]:
        """The names of its test cases."""
        return [case.name for case in self.cases if case.split == TEST]

    @property
    def folds(self) -> dict[str, int]:
        """By name, the fold in which the data set has a case validate."""
        return {case.name: case.fold for case in self.cases if case.fold is not None and case.split != TEST}

    @property
    def patients(self) -> dict[str, str]:
        """By name, the patient of each case for which that is known."""
        return {case.name: case.patient for case in self.cases if case.patient}
