"""LaTeX from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from monai_ext.reports.page import Number

_ESCAPES = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        **{letter: f"{{{letter}}}" for letter in "[]*"},  # which the end of the row before would take
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{EN DASH}": "--",
    }
)


def _cell(value: Any) -> str:
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in str(value)).split())
    text = text.translate(_ESCAPES)
    if isinstance(value, Number):
        return re.sub(r"-(?=\d|inf)", "$-$", text).replace("inf", r"$\infty$")
    return text


def table(title: str, columns: Iterable[tuple[str, Sequence[Any]]]) -> str:
    """A `tabular` with the rules of booktabs. The first column holds names, and the others are aligned as numbers."""
    rows = zip(*([name, *cells] for name, cells in columns), strict=True)
    header, *body = (" & ".join(map(_cell, row)) + r" \\" for row in rows)
    alignment = "l" + "r" * header.count(" & ")
    start = [f"% {_cell(title)}. It needs \\usepackage{{booktabs}}.", f"\\begin{{tabular}}{{{alignment}}}"]
    return "\n".join([*start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
