"""Cases as a list or a folder gives them, before their files are checked, and the names that they get."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case
from monai_ext.io.volumes import own_ending, stem
from monai_ext.utils.paths import casefold, safe_name

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SIDES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_CHANNEL = re.compile(r"(.+)_(\d{4})$")
_MAX_NAME = 200
_SIDE = "|".join(SIDES)
_SIDE_FOLDER = re.compile(rf"(.* )?({_SIDE}) ?(?:data ?set|data|set|cases|images|scans|split)")


class Entry(NamedTuple):
    """A case with what its data set says of it. `side` is TRAIN, VALIDATION, TEST or empty.

    `fault` says what its row in a list lacks.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    side: str = ""
    fold: int | None = None
    patient: str = ""
    fault: str = ""


@dataclass
class Listing:
    """The entries of a list or a folder.

    Attributes:
        incomplete: the entries of a list that lack a file, for work without labels. Each has a problem.
        faults: of files that may belong to an entry whose name is not settled yet.
        description: a datalist's other keys, in lower case.
        channels: their names, if the files' names give them.
        has_test_list: the data set names its test cases in a table, and not only by a folder.
        spare_labels: files and folders of labels that belong to no entry, each with the reason. They are no scans.
    """

    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    incomplete: list[Entry] = field(default_factory=list)
    faults: list[tuple[Path, str]] = field(default_factory=list)
    description: dict[str, Any] = field(default_factory=dict)
    channels: list[str] | None = None
    has_test_list: bool = False
    spare_labels: dict[Path, Problem] = field(default_factory=dict)

    def faults_as_problems(self) -> list[Problem]:
        """Each under the name of the case that has its file, so that leaving that case out gets round it."""
        owners = {path: entry.name for entry in self.entries for path in (*entry.images, entry.label)}
        return [Problem(owners.get(path, stem(path)), text) for path, text in self.faults]


def side_of_folder(name: str) -> str:
    """The side that a name such as `val`, `Test set` or `BraTS_ValidationData` gives; else empty."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\s._-]+", " ", name).casefold().strip()
    match = _SIDE_FOLDER.fullmatch(spaced)
    if match is None:
        return SIDES.get(casefold(name), "")
    sides = {SIDES[word] for word in (*(match[1] or "").split(), match[2]) if word in SIDES}
    return sides.pop() if len(sides) == 1 else ""


def split_channel(name: str) -> tuple[str, int] | None:
    """Take `case_0001` apart into the case and the channel's number."""
    match = _CHANNEL.match(name)
    return (match[1], int(match[2])) if match else None


def channel_files(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The numbered channel files among `paths`, in order, by their case's name in lower case."""
    groups = defaultdict(list)
    for path in sorted(paths, key=lambda path: casefold(stem(path))):
        if parts := split_channel(stem(path)):
            groups[casefold(parts[0])].append(path)
    return groups


def missing_channel(files: Sequence[Path]) -> str | None:
    """Say so if numbered channel files have a gap."""
    for number, path in enumerate(files):
        name, found = split_channel(stem(path)) or ("", number)
        if found != number:
            return f"{path} has no partner {name}_{number:04d}. Add that channel's file."
    return None


def without_twins(paths: Sequence[Path], notes: list[Problem]) -> list[Path]:
    """Leave out, with a note, what has a NIfTI file of its name beside it, as after a conversion in place."""
    niftis = {(path.parent, casefold(stem(path))): path for path in paths if _is_nifti(path)}
    if len(niftis) == len(paths):
        return list(paths)
    kept = []
    for path in paths:
        twin = niftis.get((path.parent, casefold(stem(path))))
        is_other_role = ".seg." in path.name.lower() or ".rtstruct." in path.name.lower()
        if twin is None or _is_nifti(path) or is_other_role or path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp"):
            kept.append(path)
        else:
            notes.append(Problem(stem(twin), f"{path} is left out, since {twin.name} has its name."))
    return kept


def _is_nifti(path: Path) -> bool:
    return stem(path) != path.name and own_ending(path) == ".nii.gz"


def with_distinct_names(entries: Sequence[Entry]) -> list[Entry]:
    """Where names repeat, add as much as is needed of what differs in the images' paths.

    If all have one name, as with a folder for each case, that name is dropped.
    """
    groups, named = defaultdict[str, list[int]](list), list(entries)
    for number, entry in enumerate(entries):
        groups[casefold(entry.name)].append(number)
    for numbers in (numbers for numbers in groups.values() if len(numbers) > 1):
        paths = [Path(os.path.abspath(entries[number].images[0])) for number in numbers]
        if len(set(paths)) == 1:  # one case that is listed twice
            continue
        parts = [(*path.parent.parts, stem(path)) for path in paths]
        shared = set.intersection(*map(set, parts))
        own = [[part for part in row if part not in shared] or list(row[-2:]) for row in parts]
        are_files = all(stem(path) != path.name for path in paths)
        choices = [[path.parent.name for path in paths]] if are_files else []
        choices += [["_".join(row[:depth]) for row in own] for depth in range(1, max(map(len, own)) + 1)]
        marks = next((marks for marks in choices if len(set(map(casefold, marks))) == len(marks)), choices[-1])
        for number, mark in zip(numbers, marks, strict=True):
            name = mark if len(groups) == 1 else f"{entries[number].name}_{mark}"
            named[number] = entries[number]._replace(name=name[:_MAX_NAME])
    return named


def _named_by_path(cases: Sequence[Case]) -> list[Case]:
    """Where a file's name and its folder's both repeat, add the parts of the path that differ."""
    groups, named = defaultdict[str, list[int]](list), list(cases)
    for number, case in enumerate(cases):
        groups[casefold(case.name)].append(number)
    for numbers in groups.values():
        paths = [cases[number].images[0] for number in numbers]
        if len({path.parts[-2:] for path in paths}) == len(paths):
            continue
        shared = set.intersection(*(set(path.parent.parts) for path in paths))
        for number, path in zip(numbers, paths, strict=True):
            own = [part for part in path.parent.parts if part not in shared]
            named[number] = cases[number]._replace(name=safe_name("_".join([cases[number].name, *own]))[:200])
    return named


def with_unique_names(cases: Sequence[Case], by_path: bool = True) -> list[Case]:
    """Where names repeat, add what differs of the path, and failing that a number.

    Without `by_path`, only the nearest folder and the ending count, as in plans of format 1.
    """
    cases = _named_by_path(cases) if by_path else cases
    marks: list[Callable[[Case, int], object]] = [
        lambda case, _: case.images[0].parent.name,
        lambda case, _: "_".join(case.images[0].name.split(".")[1:]),
    ]
    while len({casefold(case.name) for case in cases}) < len(cases):
        mark, groups = marks.pop(0) if marks else lambda _, number: number, dict[str, set[object]]()
        for number, case in enumerate(cases):
            groups.setdefault(casefold(case.name), set()).add(mark(case, number))
        cases = [
            case._replace(name=safe_name(f"{case.name}_{mark(case, number)}"))
            if len(groups[casefold(case.name)]) > 1
            else case
            for number, case in enumerate(cases)
        ]
    return list(cases)
