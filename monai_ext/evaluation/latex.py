"""LaTeX from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import re
from collections.abc import Sequence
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


def table(title: str, columns: Sequence[tuple[str, Sequence[Any]]]) -> str:
    """A `tabular` with the rules of booktabs. The first column holds names, and the others are aligned as numbers.

    So that it fits a page, counts that are 0 in every row are only named in a comment.
    """
    zeros = [name for name, cells in columns[1:] if set(cells) == {"0"}]
    rows = zip(*([name, *cells] for name, cells in columns if name not in zeros), strict=True)
    header, *body = (" & ".join(map(_cell, row)) + r" \\" for row in rows)
    lines = [f"% {_cell(title)}. It needs \\usepackage{{booktabs}}."]
    if zeros:
        lines.append(f"% 0 in every row: {_cell(', '.join(zeros))}.")
    alignment = "l" + "r" * header.count(" & ")
    lines += [r"{\footnotesize\setlength{\tabcolsep}{3pt}%", f"\\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*lines, header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", ""])
