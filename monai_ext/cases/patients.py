"""Which cases in a tree of folders belong to one patient."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from monai_ext.cases.names import Listing, side_of_folder
from monai_ext.cases.problems import Problem
from monai_ext.errors import abbreviate
from monai_ext.io.dicom.folders import first_header

_TWO_NUMBERS = re.compile(r"(.*\d)[\s._-]\d+")


def _are_patients(groups: Collection[Collection[object]]) -> bool:
    """Patients are many and have few cases each. Sites and classes are few and have many."""
    return 1 < max(map(len, groups), default=0) <= len(groups)


def find_patients(listing: Listing, root: Path) -> None:
    """Give the labeled cases of one case folder one patient, and note names that look like time points."""
    by_folder, by_start = defaultdict[Path, list[int]](list), defaultdict[str, list[str]](list)
    for number, entry in enumerate(listing.entries):
        if entry.label is None or first_header(entry.images[0]):
            continue
        folder = entry.images[0].parent
        if folder == entry.label.parent and folder != root and not side_of_folder(folder.name):
            by_folder[folder].append(number)
        if match := _TWO_NUMBERS.fullmatch(entry.name):
            by_start[match[1]].append(entry.name)
    if _are_patients(by_folder.values()):
        for folder, numbers in by_folder.items():
            for number in numbers:
                listing.entries[number] = listing.entries[number]._replace(patient=str(folder))
    elif _are_patients(by_start.values()):
        alike = abbreviate([" with ".join(names) for names in by_start.values() if len(names) > 1], 3)
        text = f"Some names differ only in a last number, as time points do: {alike}. Each counts as a patient."
        listing.notes.append(Problem(None, f"{text} To keep them on one side, give a manifest with a patient column."))
