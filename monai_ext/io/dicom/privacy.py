"""Keeping a patient's name and id out of the names of structures."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any

from monai_ext.io.dicom.derived import unvalidated
from monai_ext.io.structures import Structure, name_key

_NAMES = ("PatientName", "PatientBirthName", "OtherPatientNames")
_IDS = ("PatientID", "OtherPatientIDs")
_SHORTEST = 3  # an initial or an id such as 1 would match in "Lung_L" and "GTV 1"
_UNMISTAKABLE_LETTERS = 4  # fewer occur within other words, as Ann does in "Annulus"
_UNMISTAKABLE_DIGITS = 6  # fewer occur within other numbers
# Where a word starts or ends: beside what is no letter, at a change of case, or beside a target such as PTV.
_LETTER = r"[^\W\d_]"
_EDGE = (
    rf"(?:(?<!{_LETTER})|(?!{_LETTER})|(?<=[gcip]tv)|(?=[gcip]tv)"
    r"|(?-i:(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[a-z])))"
)
# In the name of a structure these tell nothing of the patient, even of one who is called Lung, Bell or Mark.
_ANATOMY = re.compile(
    "aorta|artery|atrium|bladder|body|bone|bowel|brainstem|brain|breast|bronchus|canal|carina|cavity|cerebellum|chest|"
    "chiasm|cochlea|colon|cord|cornea|duodenum|esophagus|eye|femur|gland|head|heart|hippocampus|kidney|larynx|lens|"
    "lips|liver|lobe|lung|mandible|marrow|neck|nerve|node|pancreas|parotid|pelvis|pharynx|prostate|rectum|retina|ribs|"
    "skin|spinal|spine|spleen|stomach|thyroid|trachea|tumor|uterus|vein|ventricle|wall|left|right|"
    "boost|couch|external|marker",
    re.IGNORECASE,
)


def _without_accents(text: str) -> str:
    """Letter for letter, so that a place in the result is the same place in `text`."""
    bases = (unicodedata.normalize("NFD", letter)[0] for letter in text)
    return "".join(base if base.isascii() else letter for base, letter in zip(bases, text, strict=True))


def _values(dataset: Any, keywords: Sequence[str]) -> Iterator[str]:
    for keyword in keywords:
        with unvalidated():
            value = dataset.get(keyword) or ""
            texts = list(map(str, value if isinstance(value, MutableSequence) else [value]))
        yield from (unicodedata.normalize("NFC", text).strip() for text in texts)


def _identifiers(dataset: Any) -> set[str]:
    """The patient's ids, and the parts of their names. A part with a digit is a code, and stays whole."""
    found = set(_values(dataset, _IDS))
    for name in _values(dataset, _NAMES):
        for word in re.split(r"[\^=,\s]", name):
            found.add(word)
            if not re.search(r"\d", word):
                found.update(re.split(r"[\W_]", word))
    return found


def _pattern(identifier: str) -> str | None:
    """Matches it in text without accents, so Müller as Muller and as Mueller. None if it is too short to tell."""
    is_ideographic = any(unicodedata.east_asian_width(letter) == "W" for letter in identifier)
    if len(identifier) < (2 if is_ideographic else _SHORTEST):
        return None
    pattern = re.escape(identifier)
    if len(identifier) > _UNMISTAKABLE_LETTERS:  # or Rae would match in "RA"
        pattern = re.sub("(?i)(?<=[aou])e", "e?", pattern)
    pattern = _without_accents(re.sub("(?i)[äöü]", r"\g<0>e?", pattern))
    pattern = re.sub("(?i)ss|ß", "(?:ss|ß)", pattern)
    if identifier.isdecimal() and len(identifier) < _UNMISTAKABLE_DIGITS:
        return rf"(?<!\d){pattern}(?!\d)"
    if is_ideographic or len(identifier) >= _UNMISTAKABLE_LETTERS:
        return pattern
    return f"{_EDGE}{pattern}{_EDGE}"


def _replaced(name: str, spans: Sequence[tuple[int, int]]) -> str:
    """With one "patient" for each run of these spans."""
    for start, end in reversed(spans):
        name = f"{name[:start]}\0{name[end:]}"
    return re.sub(r"\x00(?:[\^\s,_-]*\x00)*", "patient", name)


def hide_patient(structures: Sequence[Structure], dataset: Any) -> None:
    """Put "patient" in place of the data set's patient in the names of its structures, and fill in their `spellings`.

    Words of anatomy stay. Structures whose names differ in the file still differ afterwards.
    """
    patterns = [pattern for part in sorted(_identifiers(dataset), key=len, reverse=True) if (pattern := _pattern(part))]
    if not patterns:
        return
    identifier = re.compile("|".join(patterns), re.IGNORECASE)
    owners = {name_key(item.name): name_key(item.name) for item in structures}  # by each name, the file's for it
    for item in structures:
        written = unicodedata.normalize("NFC", item.name)
        key = name_key(written)
        plain = _without_accents(written)
        spans = [match.span() for match in identifier.finditer(plain)]
        words = [match.span() for match in _ANATOMY.finditer(plain)]
        private = [(start, end) for start, end in spans if not any(a <= start and end <= b for a, b in words)]
        masked = _replaced(written, spans)
        if name_key(masked) == key:
            continue
        item.name = hidden = _replaced(written, private)
        number = 1
        while owners.setdefault(name_key(item.name), key) != key:
            number += 1
            item.name = f"{hidden}_{number}"
        item.spellings = (written, item.name)
        if owners.setdefault(name_key(masked), key) == key:  # labels may name it so, as those of stored runs do
            item.spellings += (masked,)


def without_patient(texts: Sequence[str], dataset: Any) -> list[str]:
    """The texts as `hide_patient` would show them if they were names."""
    structures = [Structure(text) for text in texts]
    hide_patient(structures, dataset)
    return [structure.name for structure in structures]
