"""A case of any data set, and what can be wrong with one."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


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
