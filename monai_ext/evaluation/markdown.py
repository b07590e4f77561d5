"""Markdown from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from monai_ext.reports.wording import as_shown

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def text(value: Any) -> str:
    """On one line. An underscore within a word means nothing, and is left readable."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(as_shown(value).split()))


def heading(title: str, level: int = 2) -> str:
    return f"{'#' * level} {text(title)}"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {text(item)}" for item in items)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """The first column holds names, and the others are aligned as numbers."""
    lines = [map(text, header), ["---", *["---:"] * (len(header) - 1)], *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def document(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
