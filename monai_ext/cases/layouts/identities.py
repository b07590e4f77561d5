"""What the folders of an embedding data set say: its sides, and the level at which the identities lie."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from monai_ext.cases.folders import side_folders
from monai_ext.cases.names import words
from monai_ext.cases.patients import is_patient_folder
from monai_ext.cases.table import TRAIN
from monai_ext.utils.paths import casefold, visible

_VISIT = re.compile(r"(study|ses|session|visit|series|exam|scan|view|cam|camera)[ _-]?\d+.*|ses-.+|\d{4}-?\d\d-?\d\d")
_IDENTITY = re.compile(r"(char|character|person|identity|id|class)[ _-]?\d+")


def identity_sides(root: Path) -> dict[str, Path]:
    """By side, the folder with its identities. One that only holds images is an identity, even if called Val."""
    sides = {
        side: folder
        for side, folder in side_folders(root).items()
        if any(entry.is_dir() or entry.suffix.lower() == ".rec" for entry in visible(folder))
    }
    return {TRAIN: root} | sides


def identity_depth(folders: Sequence[str]) -> int | None:
    """The level of the identities among some paths of folders with images, if their names say that it is a higher one.

    That is so for `patient7/2019` and for `anna/study1`.
    """
    paths = [casefold(folder).split("/") for folder in folders]
    for depth in range(1, max(map(len, paths))):
        deeper = [parts for parts in paths if len(parts) > depth]
        if all(is_patient_folder(parts[depth - 1]) or _VISIT.fullmatch(parts[depth]) for parts in deeper):
            return depth
    return None


def are_named_identities(folders: Sequence[str]) -> bool:
    """Whether the last names in these paths say that each is an identity, as in `Greek/character01`."""
    lasts = [casefold(folder).rpartition("/")[2] for folder in folders]
    return all(_IDENTITY.fullmatch(last) or is_patient_folder(last) for last in lasts)


def person_of(folder: str) -> str:
    """What the folders of one person share, as `visit1/Anna Smith` and `visit2/anna_smith` do."""
    *outer, last = casefold(folder).split("/")
    return "/".join("_".join(words(part)) for part in (*(part for part in outer if not _VISIT.fullmatch(part)), last))
