"""Which cases must stay on one side of a split, and the problems of a split that parts them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from monai_ext.cases.copies import ALIKE, IDENTICAL, REDUCED, Fingerprint, find_copies
from monai_ext.cases.groups import Mark, join
from monai_ext.cases.patients import probable_patients
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import Split
from monai_ext.cases.table import TEST, TRAIN, VALIDATION, Table
from monai_ext.errors import abbreviate
from monai_ext.io.formats import name_of

_SIDE_ORDER = (TRAIN, VALIDATION, TEST)
_CERTAIN = (IDENTICAL, REDUCED)
_BY_LIST = "Correct the split, or the list's patient column."
_BY_FILES = (
    "That goes by DICOM ids, names and folders. Put each patient or identity on one side. "
    "If they are different people, say so in the patient column of what `monai-ext check DATA --table FILE.csv` "
    "writes, and give that file."
)


class Relations:
    """How the cases of a `table` are related, by its patients and by the fingerprints of those that were read.

    Attributes:
        copies: of any kind.
    """

    def __init__(self, table: Table, prints: Mapping[str, Fingerprint]) -> None:
        self.table = table
        self.prints = prints
        file_names = {case.name: name_of(case.images[0]) for case in table.cases if case.images}
        self.copies = find_copies(prints, file_names)

    def _marks(self, kinds: Collection[str]) -> list[Mark]:
        """What the two cases of each copy of these kinds share."""
        return [(name, copy) for copy in self.copies if copy.kind in kinds for name in (copy.name, copy.original)]

    def groups(self) -> dict[str, str]:
        """The groups of a seeded split. They take in probable patients too, unless that leaves a single group."""
        marks = [*self.table.patients.items(), *self._marks((*_CERTAIN, ALIKE))]
        groups = join(self.table.usable, marks + probable_patients(self.table))
        return groups if len(set(groups.values())) > 1 else join(self.table.usable, marks)

    def with_relatives(self, names: Collection[str]) -> set[str]:
        """These cases, and all that are known to be of their patients, or to be their copies."""
        groups = join(self.table.names, [*self.table.patients.items(), *self._marks(_CERTAIN)])
        taken = {groups[name] for name in names}
        return {name for name, group in groups.items() if group in taken}

    def leaks(self, split: Split) -> list[Problem]:
        """The problems of patients and copies that lie on two sides of a split, the test side included."""
        tests = [*split.test, *self.table.test, *(case.name for case in self.table.unlabeled_tests)]
        sides = dict.fromkeys(tests, TEST) | dict.fromkeys(split.validation, VALIDATION)
        sides |= dict.fromkeys(split.train, TRAIN)
        return self._parted_patients(sides, split.source) + self._parted_copies(sides)

    def _parted_patients(self, sides: Mapping[str, str], source: str) -> list[Problem]:
        firsts: dict[str, str] = {}
        parted = []
        for case in self.table.cases + self.table.unlabeled_tests:
            if not case.patient or case.name not in sides:
                continue
            first = firsts.setdefault(case.patient, case.name)
            if sides[first] != sides[case.name]:
                parted.append(f"{first} ({sides[first]}) with {case.name} ({sides[case.name]})")
        if not parted:
            return []
        advice = _BY_LIST if self.table.lists_patients else _BY_FILES
        return [Problem(None, f"The split ({source}) has one patient on two sides: {abbreviate(parted)}. {advice}")]

    def _parted_copies(self, sides: Mapping[str, str]) -> list[Problem]:
        """Each is a problem of the case that would train, so that skipping it keeps the scored cases whole."""
        marks = self._marks(_CERTAIN)
        groups = join(list(dict(marks)), marks)
        reduced = dict(self._marks([REDUCED]))
        in_split = sorted((name for name in groups if name in sides), key=lambda name: _SIDE_ORDER.index(sides[name]))
        kept = {groups[name]: name for name in in_split}
        problems = []
        for name in in_split:
            other = kept[groups[name]]
            if sides[other] != sides[name]:
                how = "at two sizes" if name in reduced else "as identical copies"
                text = f"It ({sides[name]}) and {other} ({sides[other]}) hold the same scan or image, {how}."
                problems.append(Problem(name, f"{text} Keep copies on one side of the split."))
        return problems

    def similar_across(self, split: Split) -> list[Problem]:
        """A note on the cases on two sides that look nearly alike. They may as well be two scans of a phantom."""
        train = set(split.train)
        held_out = {*split.validation, *self.table.test} - train
        pairs = [copy[:2] for copy in self.copies if copy.kind == ALIKE]
        parted = [" and ".join(pair) for pair in pairs if train.intersection(pair) and held_out.intersection(pair)]
        text = f"These are on two sides, and look nearly alike: {abbreviate(parted)}. If they are copies, move one."
        return [Problem(None, text)] if parted else []

    def poorer_copies(self) -> list[Problem]:
        """For a task whose cases are its targets: the reduced copies, and folders that repeat each other's images."""
        files = {case.name: case.images[0] for case in self.table.cases if case.images}
        found = {
            copy.name: f"is a reduced copy of {files[copy.original]}" for copy in self.copies if copy.kind == REDUCED
        }
        namesakes = [
            copy for copy in self.copies if copy.kind == ALIKE and files[copy.name].name == files[copy.original].name
        ]
        if 4 * len(namesakes) >= len(files):
            found |= {copy.name: f"is another version of {files[copy.original]}" for copy in namesakes}
        advice = (
            "If these are the inputs, give the targets' folder as dataset_dir, and theirs as low_quality_dir. If both "
            "are targets, list them in a manifest."
        )
        return [Problem(name, f"{files[name]} {text}. {advice}") for name, text in found.items()]
