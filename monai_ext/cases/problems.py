"""What can be wrong with a case, and how it is reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from monai_ext.cases.groups import group_by
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.dicom.folders import why_left_out
from monai_ext.runtime import World
from monai_ext.shared_work import map_shared
from monai_ext.utils.logs import job_logger

_NOTES = re.compile(
    r"\.(json|txt|[ct]sv|md|ya?ml|html|pdf|log|db|ini|bval|bvec|img|img\.gz)$|^(licen[cs]e|readme)$", re.I
)
_PARTICULARS = re.compile(r"\S*[/\\\d]\S*|(?<=kept:).*|(?<= lacks ).*(?=, which)|(?<=keeps no voxel of).*")
_FEWEST_GROUPED = 4
LISTED_NAMES = 10

Item = TypeVar("Item")


class Problem(NamedTuple):
    """A fault, with its file and fix. Leaving out `case` gets round it; None means that nothing does."""

    case: str | None
    text: str


def read_each(read: Callable[[Item], Any], items: Sequence[Item], world: World, what: str) -> dict[Item, Any]:
    """By item, what `read` finds, if anything. The ranks share the work. A fault is left to whoever uses the item."""

    def attempt(item: Item) -> Any:
        try:
            return read(item)
        except DataError:
            return None

    results = map_shared(attempt, items, world, what)
    return {item: found for item, found in zip(items, results, strict=True) if found}


def _kind(problem: Problem) -> str:
    """Its words, without the names, paths and figures."""
    text = problem.text.replace(problem.case, "0") if problem.case and len(problem.case) > 2 else problem.text
    return " ".join(_PARTICULARS.sub(" ", text).split())


def grouped(problems: Sequence[Problem], names: int | None = None, fewest: int = _FEWEST_GROUPED) -> list[str]:
    """One text for each problem. Of `fewest` or more of a kind, the first stands for all, with their `names`."""
    texts = []
    for group in group_by(dict.fromkeys(problems), _kind).values():
        lines = [f"{problem.case}: {problem.text}" if problem.case else problem.text for problem in group]
        if len(group) >= fewest:
            others = list(dict.fromkeys(problem.case for problem in group[1:] if problem.case))
            listed = f": {abbreviate(others, names or len(others))}" if others else ""
            lines = [f"{lines[0]} Likewise {len(group) - 1:,} more{listed}."]
        texts += lines
    return texts


def list_problems(problems: Sequence[Problem], names: int | None = None) -> str:
    """One line for each, or for each kind that repeats. It names all cases of that kind, or the first `names`."""
    return "\n".join(f"  - {text}" for text in grouped(problems, names))


def warn_of(notes: Sequence[Problem], names: int | None = LISTED_NAMES) -> None:
    """Log a warning for each note, or for each kind that repeats."""
    for text in grouped(notes, names):
        job_logger.warning(text)


def mention_unread(paths: Iterable[Path]) -> None:
    """Warn of files beside the data that are not read, unless they are notes. DICOM files get their reasons."""
    reasons = {path: why_left_out(path) for path in paths if not _NOTES.search(path.name)}
    warn_of([Problem(None, f"{path} {reason}, and is left out.") for path, reason in reasons.items() if reason])
    if names := [str(path) for path, reason in reasons.items() if not reason]:
        job_logger.warning("These files are of no kind that is read here, and are left out: %s.", abbreviate(names))
