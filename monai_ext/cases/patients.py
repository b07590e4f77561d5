"""Which cases belong to one patient: for certain, by ids, names and folders, or only probably."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monai_ext.cases.channels import numbered_channel_sets
from monai_ext.cases.folders import is_layout_folder, side_of_folder
from monai_ext.cases.groups import Mark, join
from monai_ext.cases.names import shared_start, words
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.io.dicom.folders import first_header
from monai_ext.io.volumes import stem
from monai_ext.utils.paths import casefold

_PATIENT_IN_NAME = re.compile(
    r"(?<![a-z\d])(?:"
    r"(?P<bids>sub-[a-z\d]+)"
    r"|(?P<brats>brats(?:-[a-z]+)+-\d{4,5})-\d{3}(?!\d)"
    r"|(?:patient|participant|subject|subj)[ _-]?(?:id)?[ _-]?0*(?P<number>\d+)"
    r"|^p(?:t|at)?[_-]?0*(?P<short>\d+)[ _-][a-z\d]"
    r")"
)
_PATIENT_FOLDER = re.compile(r"(?:patient|participant|subject)[ _-]([^\W_]+)")
_NUMBERED_FOLDER = re.compile(r"(?:p|pt|pat|s|id|case)[ _-]?\d+")
_SITE_WORDS = r"site|cent(?:er|re)|hospital|clinic|vendor|scanner|batch|part|(?:data)?set|[hl]gg"
_SITE = re.compile(rf"(?:.*[ _-])?(?:{_SITE_WORDS})(?:[ _\d-].*|[a-z])?")
_FIRST_NUMBER = re.compile(r"(.*?\d+)[\s._/-]")
_MANY_GROUPS = 5
_FEW_CASES = 10


def patient_in_name(name: str) -> str:
    """The patient that a name such as `sub-01_ses-2`, `BraTS-GLI-00005-001`, `patient7_ED` or `P7_pre` gives."""
    match = _PATIENT_IN_NAME.search(casefold(name))
    return "".join(match.groups("")) if match else ""


def is_patient_folder(name: str) -> bool:
    """Whether a folder's name says that it holds one patient."""
    match = _PATIENT_FOLDER.fullmatch(casefold(name))
    return bool(patient_in_name(name) or (match and not is_layout_folder(match[1])))


def _paths(cases: Sequence[Case]) -> dict[str, tuple[str, ...]]:
    """By case, the parts of its first file's path below the folder that holds all cases."""
    paths = {case.name: Path(os.path.abspath(case.images[0])).parts for case in cases if case.images}
    depth = shared_start([parts[:-1] for parts in paths.values()])
    return {name: parts[depth:] for name, parts in paths.items()}


def _by_header(cases: Sequence[Case]) -> dict[str, str]:
    headers = {case.name: first_header(case.images[0]) for case in cases if case.images}
    return {name: header.patient for name, header in headers.items() if header and header.patient}


def _by_name(cases: Sequence[Case]) -> dict[str, str]:
    paths = _paths(cases)
    found = {}
    for case in cases:
        parts = paths.get(case.name, ())
        named = [*map(patient_in_name, (*parts, case.name)), *map(casefold, filter(is_patient_folder, parts[:-1]))]
        if patient := next(filter(None, named), ""):
            found[case.name] = patient
    return found


def _in_folders(paths: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """By case, the folder with these parts, unless its name says that it is no patient's.

    A folder under `train` is the same as its namesake under `val`.
    """
    folders = {
        parts: "/".join(casefold(part) for part in parts if not side_of_folder(part))
        for parts in set(paths.values())
        if parts and not is_layout_folder(parts[-1]) and not _SITE.fullmatch(casefold(parts[-1]))
    }
    return {name: folders[parts] for name, parts in paths.items() if parts in folders}


def _by_case_folder(cases: Sequence[Case]) -> dict[str, str]:
    """The folders that the cases lie in, if they are many and hold few cases each, as ACDC's do."""
    homes = _in_folders({name: parts[:-1] for name, parts in _paths(cases).items()})
    sizes = Counter(homes.values())
    return homes if 1 < max(sizes.values(), default=0) <= len(sizes) else {}


def _by_shared_files(cases: Sequence[Case]) -> Iterator[Mark]:
    """Cases that have one label file, or that are the numbered channels of one scan."""
    labels = Counter(case.label for case in cases)
    for case in cases:
        if case.label and 1 < labels[case.label] < len(cases):
            yield case.name, case.label
    names = {case.images[0]: case.name for case in cases if len(case.images) == 1 and case.label is None}
    for files in numbered_channel_sets(list(names)):
        yield from ((names[path], files[0]) for path in files)


def find_patients(table: Table) -> None:
    """Set each case's `patient` to the name of that patient's first case, so that no id is kept.

    A list's patient column decides where it is filled in. Otherwise DICOM ids, names and folders all count, beside what
    the layout has put into `patient`.
    """
    cases = table.cases + table.unlabeled_tests
    given = {case.name: case.patient for case in cases if case.patient}
    if table.lists_patients:
        sources = [given, _by_header([case for case in cases if not case.patient])]
        marks = []
    else:
        sources = [given, _by_header(cases), _by_name(cases)]
        marks = list(_by_shared_files(cases))
        if not table.folders_are_classes:
            sources.append(_by_case_folder(cases))
    for number, patients in enumerate(sources):
        is_stated = patients is not given or table.is_listed  # and not the layout's own finding
        if is_stated and len(patients) == len(cases) > 1 and len(set(patients.values())) == 1:
            text = "All cases have one patient id, as after some anonymizers, so that id is not used."
            table.add_note(text)
        else:
            marks += [(name, (number, patient)) for name, patient in patients.items()]
    firsts = join([case.name for case in cases], marks)
    known = {name for name, _ in marks}
    for rows in (table.cases, table.unlabeled_tests):
        rows[:] = [case._replace(patient=firsts[case.name] if case.name in known else "") for case in rows]


def _may_be_patients(groups: Mapping[str, str], count: int) -> bool:
    """Sites and classes are few and large, or one of them holds most of the `count` cases."""
    sizes = Counter(groups.values())
    largest = max(sizes.values(), default=0)
    if len(sizes) < 2 or largest < 2 or largest > max(count / 2, _FEW_CASES):
        return False
    return len(sizes) >= _MANY_GROUPS or statistics.median(sizes.values()) <= len(sizes)


def _by_outer_folder(cases: Sequence[Case]) -> dict[str, str]:
    """The outermost level of folders that may be patients', as in `anna/2019/ct.nii`."""
    paths = _paths(cases)
    for depth in range(1, max(map(len, paths.values()), default=0)):
        folders = _in_folders({name: parts[:depth] for name, parts in paths.items() if len(parts) > depth})
        names = {casefold(folder.rpartition("/")[2]) for folder in folders.values()}
        are_numbered = 1 < len(names) < len(folders) and all(map(_NUMBERED_FOLDER.fullmatch, names))
        if are_numbered or _may_be_patients(folders, len(cases)):
            return folders
    return {}


def _by_first_number(cases: Sequence[Case]) -> dict[str, str]:
    """The starts of names such as `P12_pre` and `P12_post`, or `07_slice031` and `07_slice032`."""
    matches = {case.name: _FIRST_NUMBER.match(casefold(case.name)) for case in cases}
    starts = {name: match[1] for name, match in matches.items() if match and not _SITE.fullmatch(match[1])}
    return starts if _may_be_patients(starts, len(cases)) else {}


def _by_all_but_last_word(cases: Sequence[Case]) -> dict[str, str]:
    """The starts of names such as `anna_left` and `anna_right`, or `OAS1_0001_MR1` and `OAS1_0001_MR2`."""
    split = {case.name: words(stem(case.name)) for case in cases}
    starts = {name: "_".join(own[:-1]) for name, own in split.items() if own[1:] and not own[-1].isdecimal()}
    sizes = Counter(starts.values())
    return starts if len(sizes) >= _MANY_GROUPS and max(sizes.values()) <= len(sizes) else {}


def probable_patients(table: Table) -> list[Mark]:
    """What suggests that cases are of one patient. A seeded split keeps those together."""
    if table.lists_patients:
        return []
    cases = [case for case in table.cases if case.split != TEST]
    sources = [_by_first_number(cases), _by_all_but_last_word(cases)]
    if not table.folders_are_classes:
        sources.append(_by_outer_folder(cases))
    return [(name, ("probably", number, key)) for number, keys in enumerate(sources) for name, key in keys.items()]


def patient_pseudonyms(patients: Mapping[str, str]) -> dict[str, str]:
    """By case, the name of its patient's first case. Empty if all have one patient, as after some anonymizers."""
    firsts = join(list(patients), patients.items())
    return firsts if len(set(firsts.values())) > 1 else {}
