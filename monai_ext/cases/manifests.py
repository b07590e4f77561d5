"""Lists of cases: MONAI's and Auto3DSeg's datalists, Decathlon's and nnU-Net's `dataset.json`, and CSV manifests."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from monai_ext.cases.names import SIDES, TEST, VALIDATION, Entry, Listing, with_distinct_names
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import SPLIT_FILES
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.io.volumes import has_volume_ending, stem
from monai_ext.utils.files import read_json
from monai_ext.utils.paths import casefold, locate, safe_name, visible

MANIFEST_EXAMPLE = """    image,label,patient,fold
    scans/a_ct.nii.gz,masks/a.nii.gz,1,0
    scans/b_dicom_folder,masks/b_rtstruct.dcm,2,1"""

_TABLES = (".csv", ".tsv", ".txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_SYNONYMS = {
    "image": ("image", "images", "image1", "img", "imagepath", "imagefile"),
    "label": ("label", "labels", "labelpath", "labelfile", "mask", "maskpath", "seg", "segmentation"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "case": ("case",),
    "fold": ("fold",),
    "split": ("split",),
}
_FURTHER_CHANNEL = re.compile(r"(?:image|img)(\d{1,4})")
_NO_VALUE = re.compile(r"nan|n/?a|none|null|<na>|unknown|[-?]+|#n/a|#[\w/]+[!?]")  # of R, pandas, people and Excel
_READ = {"labels", "modality", "channel_names", "file_ending", "regions_class_order", "dataset", "dataroot"}
_FOR_PEOPLE = re.compile(
    r"name|description|reference|licen[cs]e|rel(e)?ase|citation|num.*|tensorimagesize|converted_by"
)


def is_list(path: Path) -> bool:
    """Whether `dataset_dir` is a file that lists cases."""
    return path.is_file() and path.suffix.lower() in (".json", *_TABLES, *_SPREADSHEETS)


def _roles(keys: Iterable[str], where: str) -> dict[str, str]:
    """The column or key for each role. Further channels have the roles "image2" and so on."""
    given: dict[str, list[str]] = {}
    for key in keys:
        given.setdefault(column_key(key), []).append(key)
    roles = {role: next((word for word in words if word in given), "") for role, words in _SYNONYMS.items()}
    for word in given:
        if (match := _FURTHER_CHANNEL.fullmatch(word)) and word != roles["image"]:
            roles[f"image{int(match[1])}"] = word
    if twice := [given[word][0] for word in roles.values() if len(given.get(word, ())) > 1]:
        raise DataError(f"{where} has {twice[0]!r} twice. Remove one; further channels are image2, image3 and so on.")
    return {role: given[word][0] for role, word in roles.items() if word}


def _fold(value: Any, where: str) -> int | None:
    """Spreadsheets may have turned 1 into 1.0 or 1,0. Auto3DSeg's -1 is a case that always trains."""
    if value is None or value == "":
        return None
    with contextlib.suppress(ValueError):
        if (number := float(re.sub(r"^fold[ _]?", "", str(value).strip().lower()).replace(",", "."))).is_integer():
            return int(number)
    raise DataError(f"{where}: the fold must be a whole number, such as 0. Correct it, or leave it empty.")


def _side(value: Any, where: str) -> str:
    if value and (word := str(value).strip().lower()) not in SIDES:
        raise DataError(f"{where}: the split must be train, val or test. Correct it, or leave it empty.")
    return SIDES[word] if value else ""


def _patient(value: Any) -> str:
    """Numbers match by value, since spreadsheets turn 007 into 7, 7.0 or 7.00E+00. A placeholder is no id."""
    text = "" if value is None else casefold(" ".join(str(value).split()))
    if _NO_VALUE.fullmatch(text):
        return ""
    if re.fullmatch(r"\d([.,]\d+)?e\+\d\d?", text):
        text = f"{Decimal(text.replace(',', '.')):f}"
    if re.fullmatch(r"\d{1,3}( \d{3})+", text):
        text = text.replace(" ", "")
    number = re.fullmatch(r"0*(\d+)(\.0+|,00?)?", text)
    return number[1] if number else text


def _case_name(images: list[Path]) -> str:
    """The words with which all its files' names begin, or else the first one's name."""
    first, *others = map(name_of, images)
    starts = [first[: match.start()] for match in re.finditer(r"[\s._-]+|$", first)]
    shared = (
        start for start in reversed(starts) if all(re.match(rf"{re.escape(start)}([\s._-]|$)", o) for o in others)
    )
    return next(shared, "") or first


def _entry(item: Mapping[str, Any], roles: Mapping[str, str], folder: Path, where: str, side: str = "") -> Entry:
    values = {role: item[key] for role, key in roles.items()}
    channels = sorted((role for role in roles if role.startswith("image")), key=lambda role: int(role[5:] or -1))
    cells = [values[role] for role in channels]
    empty = [roles[role] for role in channels[1:] if values[role] in ("", None)]
    filled = [values[role] for role in channels if roles[role] not in empty]
    written = [path for cell in filled for path in (cell if isinstance(cell, list) else [cell])]
    label = values.get("label") or None
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    paths = [*written, *([] if label is None else [label])]
    if (
        "image" not in roles
        or not written
        or not all(isinstance(p, str) and p.strip() and "\0" not in p for p in paths)
    ):
        raise DataError(f'{where}: each case needs the paths "image" and "label", and one for each further channel.')
    found = [locate(folder, os.path.expanduser(os.path.expandvars(path.strip()))) for path in paths]
    images, label = found[: len(written)], None if label is None else found[-1]
    fold, split = values.get("fold"), values.get("split")
    if str(fold).strip().lower() in SIDES:
        if split and _side(split, where) != _side(fold, where):
            raise DataError(f"{where}: the fold says {fold}, and the split {split}. Correct one of them.")
        fold, split = None, split or fold
    name = _case_name(images)
    if len(cells) == 1 < len(images) and label is not None and has_volume_ending(label):  # as nnU-Net names cases
        name = stem(label)
    if values.get("case") is not None:
        name = safe_name(str(values["case"]).strip()) or name
    patient = _patient(values.get("patient"))
    fault = f"{where} has no path under {', '.join(empty)}. Add that channel's file." if empty else ""
    return Entry(name, tuple(images), label, _side(split, where) or side, _fold(fold, where), patient, fault)


def _passed_over(source: Path, kind: str, keys: Iterable[str]) -> list[Problem]:
    names = [repr(key) for key in dict.fromkeys(keys)]
    return [Problem(None, f"{source} has {kind} that are not used: {abbreviate(names, 20)}.")] if names else []


def _read_manifest(source: Path) -> Listing:
    known = {word for words in _SYNONYMS.values() for word in words}
    if (table := read_table(source, _SYNONYMS["image"], known)) is None:
        raise DataError(f'{source} has no header with a column "image". Write it like this:\n{MANIFEST_EXAMPLE}')
    header, rows = table
    roles = _roles(filter(None, header), str(source))
    empty = [key for key in roles.values() if not any(cells[header.index(key)] for _, cells in rows)]
    roles = {role: key for role, key in roles.items() if key not in empty or role == "image"}
    entries = [
        _entry(dict(zip(header, cells, strict=True)), roles, source.parent, f"{source}, line {number}")
        for number, cells in rows
    ]
    filled = [name or f"column {n + 1}" for n, name in enumerate(header) if any(cells[n] for _, cells in rows)]
    return Listing(entries, notes=_passed_over(source, "columns", (n for n in filled if n not in roles.values())))


def _read_datalist(source: Path) -> Listing:
    content = read_json(source)
    if not isinstance(content, Mapping | list):
        raise DataError(f'{source} must hold a JSON object, with entries such as "labels" and "training".')
    content = {"training": content} if isinstance(content, list) else content
    description = {key.strip().lower(): value for key, value in content.items()}
    if len(description) < len(content):
        raise DataError(f"{source} has a key twice, in upper and lower case. Remove one.")
    root = description.get("dataroot")
    folder = locate(source.parent, os.path.expanduser(root)) if isinstance(root, str) else source.parent
    items: list[tuple[str, Any, str, str | None]] = []
    if isinstance(description.get("dataset"), Mapping):
        items += [(f'"dataset", {name}', item, "", name) for name, item in description["dataset"].items()]
    for key in (key for key in SIDES if isinstance(description.get(key), list)):
        items += [(f'"{key}", case {n}', item, SIDES[key], None) for n, item in enumerate(description[key], 1)]
    listing, unused = Listing(description=description), []
    for place, item, side, name in items:
        item = item if isinstance(item, Mapping) else {"image": item}
        roles = _roles(item, f"{source}, {place}")
        entry = _entry(item, roles, folder, f"{source}, {place}", side)
        listing.entries.append(entry._replace(name=name or entry.name))
        unused += [key for key in item if key not in roles.values()]
    read = _READ | {key for key in SIDES if isinstance(description.get(key), list)}
    others = (key for key in description if key not in read and not _FOR_PEOPLE.fullmatch(key))
    listing.notes = _passed_over(source, "keys", others) + _passed_over(source, "keys in its cases", unused)
    return listing


def read_list(source: Path) -> Listing:
    """The cases of a datalist or a manifest, with a note on each key or column that is not used.

    Paths start at the list's folder, or at a datalist's `dataroot`. The files need not exist.
    """
    if source.suffix.lower() in _SPREADSHEETS:
        raise DataError(f"{source} is a workbook. Save its sheet as CSV, and give that file.")
    listing = _read_manifest(source) if source.suffix.lower() in _TABLES else _read_datalist(source)
    # Test cases are named apart, so that the names of those that train do not depend on them.
    is_test = [entry.side == TEST for entry in listing.entries]
    others = with_distinct_names([entry for entry, test in zip(listing.entries, is_test, strict=True) if not test])
    tests = [entry for entry, test in zip(with_distinct_names(listing.entries), is_test, strict=True) if test]
    listing.entries = others + tests
    return listing


def row_notes(entries: Sequence[Entry], source: Path) -> list[Problem]:
    """On a patient column that is partly empty, and on labels that two cases share."""
    notes, owners = [], dict[str, Entry]()
    unknown = [entry.name for entry in entries if not entry.patient]
    if 0 < len(unknown) < len(entries):
        text = f"{source} gives no patient for {abbreviate(unknown)}. They may be split from their patients' cases."
        notes.append(Problem(None, f"{text} Fill in each row; merged cells are saved only once."))
    for entry in entries:
        first = entry if entry.label is None else owners.setdefault(os.path.abspath(entry.label), entry)
        if first.name != entry.name:
            notes.append(Problem(entry.name, f"{entry.label} is also the label of {first.name}. Check the list."))
    return notes


def unread_lists(folder: Path) -> list[Problem]:
    """A note on each list in a folder that says how to split its labeled cases, but counts only if it is given."""
    notes = []
    for path in visible(folder):
        if casefold(path.name) in ("dataset.json", *SPLIT_FILES):
            continue
        if path.suffix.lower() not in (".json", ".csv", ".tsv") or not path.is_file():
            continue
        with contextlib.suppress(DataError):
            labeled = (entry for entry in read_list(path).entries if entry.label is not None)
            if any(entry.fold is not None or entry.patient or entry.side in (VALIDATION, TEST) for entry in labeled):
                notes.append(Problem(None, f"{path} lists cases with a split. That counts only if you give the file."))
    return notes
