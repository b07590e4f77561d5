"""Lists of cases: MONAI's and Auto3DSeg's datalists, Decathlon's and nnU-Net's `dataset.json`, and CSV manifests."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from monai_ext.cases.folders import SIDES
from monai_ext.cases.groups import group_by
from monai_ext.cases.names import channel_files, folded_stem, missing_channel, with_distinct_names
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

_ALIKE = 0.9  # as "anotated" is to "annotated", and "annotator" is not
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
    "annotated": ("annotated", "annotatedlabels"),
    "case": ("case",),
    "fold": ("fold",),
    "split": ("split",),
}
_QUOTED_SIGN = re.compile(r"^'(?=[-=+@])")  # which keeps a spreadsheet from running a name as a formula
_FURTHER_CHANNEL = re.compile(r"(?:image|img)(\d{1,4})")
_NO_VALUE = re.compile(r"nan|n/?a|none|null|<na>|unknown|[-?]+|#n/a|#[\w/]+[!?]")  # of R, pandas, people and Excel
_KNOWN_KEY = re.compile(
    r"labels|modality|channel_names|file_ending|regions_class_order|dataset|dataroot"  # these are read
    r"|name|description|reference|licen[cs]e|rel(e)?ase|citation|num.*|tensorimagesize|converted_by"  # for people
)


def is_list(path: Path) -> bool:
    """Whether `dataset_dir` is a file that lists cases."""
    return path.is_file() and path.suffix.lower() in (".json", *_TABLES, *_SPREADSHEETS)


def _roles(keys: Iterable[str], where: str) -> dict[str, str]:
    """The column or key for each role. Further channels have the roles "image2" and so on."""
    given = group_by(keys, column_key)
    roles = {role: next((word for word in words if word in given), "") for role, words in _SYNONYMS.items()}
    if not roles["annotated"] and (typos := difflib.get_close_matches("annotated", given, 1, _ALIKE)):
        raise DataError(f"{where} has {given[typos[0]][0]!r}. If it lists the drawn labels, call it annotated.")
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


def stated_side(value: Any, where: str) -> str:
    """The side that a cell such as `val` gives; empty if the cell is. `where` names its row in a message."""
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


def _annotated(value: Any) -> str:
    """A cell or a datalist's entry, as text. A yes or a placeholder says nothing, and a no is "none"."""
    if isinstance(value, list):
        return ";".join(map(str, value)) or "none"
    text = "" if value is None else _QUOTED_SIGN.sub("", str(value).strip())
    if text.lower() in ("no", "false", "none"):
        return "none"
    return "" if text.lower() in ("yes", "true") or _NO_VALUE.fullmatch(text.lower()) else text


def _case_name(images: list[Path]) -> str:
    """The words with which all its files' names begin, or else the first one's name."""
    first, *others = map(name_of, images)
    starts = [first[: match.start()] for match in re.finditer(r"[\s._-]+|$", first)]
    shared = (
        start for start in reversed(starts) if all(re.match(rf"{re.escape(start)}([\s._-]|$)", o) for o in others)
    )
    return next(shared, "") or first


def _located(folder: Path, written: Any, where: str) -> Path:
    if not isinstance(written, str) or not written.strip() or "\0" in written:
        raise DataError(f'{where}: each case needs the paths "image" and "label", and one for each further channel.')
    return locate(folder, os.path.expanduser(os.path.expandvars(written.strip())))


def _entry(item: Mapping[str, Any], roles: Mapping[str, str], folder: Path, where: str, side: str = "") -> Case:
    values = {role: item[key] for role, key in roles.items()}
    located = functools.partial(_located, folder, where=where)
    further = sorted((role for role in roles if _FURTHER_CHANNEL.fullmatch(role)), key=lambda role: int(role[5:]))
    empty = [roles[role] for role in further if values[role] in ("", None)]
    cells = [values.get("image") or None, *(values[role] for role in further if roles[role] not in empty)]
    images = [located(path) for cell in cells for path in (cell if isinstance(cell, list) else [cell])]
    label = values.get("label")
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    label = located(label) if label else None
    fold = values.get("fold")
    split = stated_side(values.get("split"), where)
    if fold_side := SIDES.get(str(fold).strip().lower()):
        if split not in ("", fold_side):
            raise DataError(f"{where}: the fold says {fold}, and the split {values['split']}. Correct one of them.")
        fold = None
    name = _case_name(images)
    if len(images) > 1 and not further and label and has_volume_ending(label):  # as nnU-Net names cases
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
        annotated=_annotated(values.get("annotated")),
        description=located(values["description"]) if values.get("description") else None,
        low_quality=located(values["low_quality"]) if values.get("low_quality") else None,
        split=split or fold_side or side,
        fold=_fold(fold, where),
        patient=_patient(values.get("patient")),
        identity=_patient(values.get("identity")),
        fault=fault,
    )


def _note_unused(table: Table, kind: str, keys: Iterable[str]) -> None:
    if names := abbreviate(list(map(repr, dict.fromkeys(keys))), 20):
        table.add_note(f"{table.root} has {kind} that are not used: {names}.")


def _read_manifest(source: Path) -> Table:
    known = {word for words in _SYNONYMS.values() for word in words}
    if (found := read_table(source, _SYNONYMS["image"], known)) is None:
        raise DataError(f'{source} has no header with a column "image". Write it like this:\n{MANIFEST_EXAMPLE}')
    header, rows = found
    header = [key or f"column {number}" for number, key in enumerate(header, 1)]
    filled = {key: own for place, key in enumerate(header) if (own := {cells[place] for _, cells in rows} - {""})}
    roles = {role: key for role, key in _roles(header, str(source)).items() if key in filled}
    for key, values in filled.items():  # such as `set` or `subset`
        if key not in roles.values() and all(value.lower() in SIDES for value in values):
            roles.setdefault("split", key)
    cases = [
        _entry(dict(zip(header, cells, strict=True)), roles, source.parent, f"{source}, line {number}")
        for number, cells in rows
    ]
    table = Table(source, cases, is_listed=True)
    _note_unused(table, "columns", (key for key in filled if key not in roles.values()))
    described = {case.description for case in cases if case.description}
    if len(described) == 1 and all(case.description for case in cases if case.label):
        table.description_file = described.pop()
        table.description = _read_datalist(table.description_file).description
        table.cases = [case._replace(description=None) for case in cases]
    return table


def _read_datalist(source: Path) -> Table:
    content = read_json(source)
    if isinstance(content, list):
        content = {"training": content}
    if not isinstance(content, Mapping):
        raise DataError(f'{source} must hold a JSON object, with entries such as "labels" and "training".')
    description = {key.strip().lower(): value for key, value in content.items()}
    if len(description) < len(content):
        raise DataError(f"{source} has a key twice, in upper and lower case. Remove one.")
    root = description.get("dataroot")
    folder = locate(source.parent, os.path.expanduser(root)) if isinstance(root, str) else source.parent
    table = Table(source, is_listed=True, description=description, description_file=source)
    unused: list[str] = []

    def add(item: Any, place: str, side: str = "", name: str = "") -> None:
        where = f"{source}, {place}"
        item = item if isinstance(item, Mapping) else {"image": item}
        roles = _roles(item, where)
        case = _entry(item, roles, folder, where, side)
        table.cases.append(case._replace(name=name or case.name))
        unused.extend(key for key in item if key not in roles.values())

    if isinstance(description.get("dataset"), Mapping):
        for name, item in description["dataset"].items():
            add(item, f'"dataset", {name}', name=name)
    lists = [key for key in SIDES if isinstance(description.get(key), list)]
    for key in lists:
        for number, item in enumerate(description[key], 1):
            add(item, f'"{key}", case {number}', SIDES[key])
    _note_unused(table, "keys", (key for key in description if key not in lists and not _KNOWN_KEY.fullmatch(key)))
    _note_unused(table, "keys in its cases", unused)
    return table


def read_list(source: Path) -> Table:
    """The cases of a datalist or a manifest, with a note on each key or column that is not used.

    Paths start at the list's folder, or at a datalist's `dataroot`. The files need not exist.
    """
    if source.suffix.lower() in _SPREADSHEETS:
        raise DataError(f"{source} is a workbook. Save its sheet as CSV, and give that file.")
    listing = _read_manifest(source) if source.suffix.lower() in _TABLES else _read_datalist(source)
    # Test cases are named apart, so that the names of those that train do not depend on them.
    tests = [case for case in with_distinct_names(listing.cases) if case.split == TEST]
    listing.cases = with_distinct_names([case for case in listing.cases if case.split != TEST]) + tests
    listing.lists_patients = len(set(listing.patients.values())) > 1
    return listing


def with_channel_files(cases: Iterable[Case], source: Path) -> list[Case]:
    """The cases of the list `source` with their images' faults, and the channel files that nnU-Net v1 does not list."""
    numbered = functools.cache(lambda folder: channel_files(list_scans(folder)) if os.path.isdir(folder) else {})

    def completed(case: Case) -> Case:
        first = case.images[0]
        if not os.path.exists(first) and (files := numbered(first.parent).get(folded_stem(first))):
            return case._replace(images=tuple(files), fault=missing_channel(files) or "")
        return case._replace(fault=missing_files(case.images, source))

    return [case if case.fault else completed(case) for case in cases]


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
    others = {place_of(case.images[0]): case.name for case in table.cases if case.images and case.split != TEST}
    kept = []
    for case in table.cases:
        if case.split == TEST and case.images and (name := others.get(place_of(case.images[0]))):
            table.add_note(f"{source} lists it for training or validation too, so it is no test case.", name)
        else:
            kept.append(case)
    table.cases = kept
