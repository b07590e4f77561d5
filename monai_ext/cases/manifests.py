"""Lists of cases: MONAI's and Auto3DSeg's datalists, Decathlon's and nnU-Net's `dataset.json`, and CSV manifests."""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from monai_ext.cases.folders import SIDES
from monai_ext.cases.names import channel_files, missing_channel, with_distinct_names
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.io.planes import list_scans
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.io.volumes import has_volume_ending, stem
from monai_ext.utils.files import read_json
from monai_ext.utils.paths import casefold, locate, safe_name

MANIFEST_EXAMPLE = """    image,label,patient,fold
    scans/a_ct.nii.gz,masks/a.nii.gz,1,0
    scans/b_dicom_folder,masks/b_rtstruct.dcm,2,1"""

_TABLES = (".csv", ".tsv", ".txt")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_SYNONYMS = {
    "image": ("image", "images", "image1", "img", "imagepath", "imagefile"),
    "label": ("label", "labels", "labelpath", "labelfile", "mask", "maskpath", "seg", "segmentation"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "low_quality": ("lowquality", "lq", "lr", "lowres", "noisy", "degraded"),
    "problem": ("problem",),
    "identity": ("identity",),
    "description": ("datasetjson",),
    "case": ("case",),
    "fold": ("fold",),
    "split": ("split",),
}
_QUOTED_SIGN = re.compile(r"^'(?=[-=+@])")  # which keeps a spreadsheet from running a name as a formula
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
    text = "" if value is None else casefold(" ".join(unicodedata.normalize("NFKC", str(value)).split()))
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


def _located(folder: Path, written: str) -> Path:
    return locate(folder, os.path.expanduser(os.path.expandvars(written.strip())))


def _entry(item: Mapping[str, Any], roles: Mapping[str, str], folder: Path, where: str, side: str = "") -> Case:
    values = {role: item[key] for role, key in roles.items()}
    channels = sorted((role for role in roles if role.startswith("image")), key=lambda role: int(role[5:] or -1))
    cells = [values[role] for role in channels]
    empty = [roles[role] for role in channels[1:] if values[role] in ("", None)]
    filled = [values[role] for role in channels if roles[role] not in empty]
    written = [path for cell in filled for path in (cell if isinstance(cell, list) else [cell])]
    label = values.get("label") or None
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    low_quality = values.get("low_quality") or None
    paths = [*written, *(path for path in (label, low_quality) if path is not None)]
    if (
        "image" not in roles
        or not written
        or not all(isinstance(p, str) and p.strip() and "\0" not in p for p in paths)
    ):
        raise DataError(f'{where}: each case needs the paths "image" and "label", and one for each further channel.')
    images = [_located(folder, path) for path in written]
    label = label and _located(folder, label)
    fold = values.get("fold")
    split = values.get("split")
    if str(fold).strip().lower() in SIDES:
        if split and _side(split, where) != _side(fold, where):
            raise DataError(f"{where}: the fold says {fold}, and the split {split}. Correct one of them.")
        fold, split = None, split or fold
    name = _case_name(images)
    if len(cells) == 1 < len(images) and label is not None and has_volume_ending(label):  # as nnU-Net names cases
        name = stem(label)
    if values.get("case") is not None:
        name = safe_name(_QUOTED_SIGN.sub("", str(values["case"]).strip())) or name
    fault = f"{where} has no path under {', '.join(empty)}. Add that channel's file." if empty else ""
    if values.get("problem"):
        fault = f"{where} has a text under problem. Correct the row if need be, and empty that cell."
    return Case(
        name,
        tuple(images),
        label,
        low_quality=low_quality and _located(folder, low_quality),
        split=_side(split, where) or side,
        fold=_fold(fold, where),
        patient=_patient(values.get("patient")),
        identity=_patient(values.get("identity")),
        fault=fault,
    )


def _passed_over(source: Path, kind: str, keys: Iterable[str]) -> list[Problem]:
    names = [repr(key) for key in dict.fromkeys(keys)]
    return [Problem(None, f"{source} has {kind} that are not used: {abbreviate(names, 20)}.")] if names else []


def _read_manifest(source: Path) -> Table:
    known = {word for words in _SYNONYMS.values() for word in words}
    if (found := read_table(source, _SYNONYMS["image"], known)) is None:
        raise DataError(f'{source} has no header with a column "image". Write it like this:\n{MANIFEST_EXAMPLE}')
    header, rows = found
    roles = _roles(filter(None, header), str(source))
    empty = [key for key in roles.values() if not any(cells[header.index(key)] for _, cells in rows)]
    roles = {role: key for role, key in roles.items() if key not in empty or role == "image"}
    for number, key in enumerate(header):  # such as `set` or `subset`
        values = {cells[number].lower() for _, cells in rows} - {""}
        if "split" not in roles and key not in roles.values() and values and values <= SIDES.keys():
            roles["split"] = key
    entries = [
        _entry(dict(zip(header, cells, strict=True)), roles, source.parent, f"{source}, line {number}")
        for number, cells in rows
    ]
    filled = [name or f"column {n + 1}" for n, name in enumerate(header) if any(cells[n] for _, cells in rows)]
    table = Table(source, entries, is_listed=True)
    table.notes = _passed_over(source, "columns", (name for name in filled if name not in roles.values()))
    if "description" in roles:
        named = {cells[header.index(roles["description"])] for _, cells in rows} - {""}
        if len(named) > 1:
            raise DataError(f"{source} names several files under {roles['description']}. Give all rows the same one.")
        described = _read_datalist(_located(source.parent, named.pop()))
        table.description = described.description
        table.description_file = described.description_file
    return table


def _read_datalist(source: Path) -> Table:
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
    listing = Table(source, is_listed=True, description=description, description_file=source)
    unused = []
    for place, item, side, name in items:
        item = item if isinstance(item, Mapping) else {"image": item}
        roles = _roles(item, f"{source}, {place}")
        entry = _entry(item, roles, folder, f"{source}, {place}", side)
        listing.cases.append(entry._replace(name=name or entry.name))
        unused += [key for key in item if key not in roles.values()]
    read = _READ | {key for key in SIDES if isinstance(description.get(key), list)}
    others = (key for key in description if key not in read and not _FOR_PEOPLE.fullmatch(key))
    listing.notes = _passed_over(source, "keys", others) + _passed_over(source, "keys in its cases", unused)
    return listing


def read_list(source: Path) -> Table:
    """The cases of a datalist or a manifest, with a note on each key or column that is not used.

    Paths start at the list's folder, or at a datalist's `dataroot`. The files need not exist.
    """
    if source.suffix.lower() in _SPREADSHEETS:
        raise DataError(f"{source} is a workbook. Save its sheet as CSV, and give that file.")
    listing = _read_manifest(source) if source.suffix.lower() in _TABLES else _read_datalist(source)
    # Test cases are named apart, so that the names of those that train do not depend on them.
    is_test = [entry.split == TEST for entry in listing.cases]
    others = with_distinct_names([entry for entry, test in zip(listing.cases, is_test, strict=True) if not test])
    tests = [entry for entry, test in zip(with_distinct_names(listing.cases), is_test, strict=True) if test]
    listing.cases = others + tests
    listing.lists_patients = len(set(listing.patients.values())) > 1
    return listing


def with_channel_files(case: Case, source: Path, numbered: dict[Path, dict[str, list[Path]]]) -> Case:
    """A listed case with its channel files, which nnU-Net v1 lists without their numbers, and its images' `fault`.

    Args:
        case: as the list has it.
        source: the list.
        numbered: the channel files of the folders that have been listed so far.
    """
    if case.fault:
        return case
    first = case.images[0]
    if not os.path.exists(first) and os.path.isdir(first.parent):
        if first.parent not in numbered:
            numbered[first.parent] = channel_files(list_scans(first.parent))
        if files := numbered[first.parent].get(casefold(stem(first))):
            return case._replace(images=tuple(files), fault=missing_channel(files) or "")
    return case._replace(fault=missing_files(case.images, source))


def missing_files(paths: Iterable[Path | None], source: Path) -> str:
    """Say which of the paths in a list do not exist; empty if all do."""
    texts = []
    for path in paths:
        if path is None or os.path.exists(path):
            continue
        if os.name != "nt" and (drive := re.search(r"(?:^|/)([A-Za-z]:/.*)", path.as_posix())):
            texts.append(f"{drive[1]} is a path on a Windows drive. In {source.name}, give paths from its own folder.")
        else:
            texts.append(f"{path} is missing. Add it, or correct {source.name}, whose paths start at its own folder.")
    return " ".join(texts)


def place_of(image: Path, name: str | None = None) -> tuple[str, str]:
    """Its folder and its name, or another `name` there, however a list has spelled them."""
    return os.path.abspath(image.parent), casefold(name or stem(image))


def drop_repeated_tests(table: Table, source: Path) -> None:
    """Lists often repeat their other cases under "test", to get predictions for them. Those are no test cases."""
    listed = [case for case in table.cases if case.images]
    others = {place_of(case.images[0]): case.name for case in listed if case.split != TEST}
    kept = []
    for case in table.cases:
        if case.split == TEST and case.images and (name := others.get(place_of(case.images[0]))):
            text = f"{source} lists it for training or validation too, so it does not count as a test case."
            table.notes.append(Problem(name, text))
        else:
            kept.append(case)
    table.cases = kept
