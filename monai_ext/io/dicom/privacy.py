"""Keeping a patient's name and id out of the names of structures."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from monai_ext.io.dicom.derived import unvalidated

_SHORTEST = 3  # an initial or an id such as 1 would match in "Lung_L" and "GTV 1"
_UNMISTAKABLE = 6  # shorter ones occur within other words


def without_patient(name: str, dataset: Any) -> str:
    """The name with "patient" in place of the data set's PatientID and of each part of its PatientName."""
    with unvalidated():
        person, identifier = (str(dataset.get(keyword) or "") for keyword in ("PatientName", "PatientID"))
    parts = {unicodedata.normalize("NFC", part.strip()) for part in (identifier, *re.split(r"[\^=,\s]", person))}
    patterns = [
        re.escape(part) if len(part) >= _UNMISTAKABLE else rf"(?<![^\W_]){re.escape(part)}(?![^\W_])"
        for part in sorted(parts, key=len, reverse=True)
        if len(part) >= _SHORTEST
    ]
    if not patterns:
        return name
    part = f"(?:{'|'.join(patterns)})"
    return re.sub(rf"{part}(?:[\^\s,_-]+{part})*", "patient", unicodedata.normalize("NFC", name), flags=re.IGNORECASE)
