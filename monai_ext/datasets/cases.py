"""A case of any data set, and what can be wrong with one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from monai_ext.errors import abbreviate
from monai_ext.utils.logs import job_logger

_NOTES = re.compile(
    r"\.(json|txt|[ct]sv|md|ya?ml|html|pdf|log|db|ini|bval|bvec|img|img\.gz)$|^(licen[cs]e|readme)$", re.I
)


class Case(NamedTuple):
    """One scan: a file per channel, or one file with all channels, and its label map if it has one."""

    name: str
    images: tuple[Path, ...]
    label: Path | None = None


class Problem(NamedTuple):
    """A fault, with its file and fix. Leaving out `case` gets round it; None means that nothing does."""

    case: str | None
    text: str


def list_problems(problems: list[Problem]) -> str:
    """One line for each."""
    return "\n".join(
        f"  - {problem.case}: {problem.text}" if problem.case else f"  - {problem.text}" for problem in problems
    )


def mention_unread(paths: Iterable[Path]) -> None:
    """Warn of files beside the data that are of no kind that is read here, unless they are notes."""
    if names := [str(path) for path in paths if not _NOTES.search(path.name)]:
        job_logger.warning("These files are of no kind that is read here, and are left out: %s.", abbreviate(names))
