"""One HTML page from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import base64
import html
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_ext.reports.assets import POLICY, SCRIPT, STYLE
from monai_ext.reports.charts import strip
from monai_ext.reports.wording import decimals_for, figure
from monai_ext.utils.files import PathLike, write_text

_FORMATS = {"/9j/": "jpeg", "PHN2": "svg+xml"}  # by the start of a file's base64 text
_SMALL_WIDTH = 200  # up to which an image is enlarged without smoothing


class Noted(NamedTuple):
    """A value with a `note` in small print and, on a tile, a `unit`."""

    value: Any
    note: str = ""
    unit: str = ""


class Strip(NamedTuple):
    """The spread of some `values` between two `ends`, for a table's cell."""

    values: np.ndarray
    ends: tuple[float, float]


def _text(value: Any) -> str:
    return html.escape("" if value is None else figure(value) if isinstance(value, float) else str(value))


def _small(text: str) -> str:
    return f"<small>{_text(text)}</small>" if text else ""


def _noted(value: Any) -> Noted:
    return value if isinstance(value, Noted) else Noted(value)


def _image(text: str, description: str) -> str:
    kind = _FORMATS.get(text[:4], "png")
    is_small = kind == "png" and int.from_bytes(base64.b64decode(text[:32])[16:20], "big") <= _SMALL_WIDTH
    return f'<img{" class=small" * is_small} alt="{_text(description)}" src="data:image/{kind};base64,{_text(text)}">'


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{_text(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def note(text: str) -> str:
    """A paragraph in small print."""
    return f'<p class="note">{_text(text)}</p>'


def tiles(values: Mapping[str, Any]) -> str:
    """A few numbers, large. Each may be `Noted`."""
    cells = (
        f"<div>{_small(name)}<b>{_text('n/a' if value is None else value)}{_small(unit)}</b>{_small(remark)}</div>"
        for name, (value, remark, unit) in zip(values, map(_noted, values.values()), strict=True)
    )
    return f'<div class="tiles">{"".join(cells)}</div>'


def facts(values: Mapping[str, Any]) -> str:
    """Names beside their values, which may be `Noted` and have several lines."""
    rows = (
        f"<tr><th>{_text(name)}</th><td>{_text(value)}{_small(remark)}</td></tr>"
        for name, (value, remark, _) in zip(values, map(_noted, values.values()), strict=True)
    )
    return f'<table class="facts">{"".join(rows)}</table>'


def warnings(messages: Iterable[Noted]) -> str:
    items = (f"<li>{_text(message.value)}{_small(message.note)}</li>" for message in messages)
    return f'<ul class="warnings">{"".join(items)}</ul>'


def _number_cells(values: Sequence[Any]) -> list[str]:
    """With equally many decimals, so that their points line up."""
    known = [value for value in values if value is not None and value == value]
    is_whole = all(isinstance(value, numbers.Integral) for value in known)
    decimals = 0 if is_whole else decimals_for(known)
    return ["\N{EN DASH}" if value is None or value != value else f"{value:,.{decimals}f}" for value in values]


def _column(title: str, values: Sequence[Any], is_sorted: bool) -> tuple[str, list[str], bool]:
    """Its heading, its cells, and whether they are numbers."""
    if any(isinstance(value, Strip) for value in values):
        cells = ["" if value is None else strip(*value) for value in values]
        return f"<th>{_text(title)}</th>", cells, False
    is_numeric = all(value is None or isinstance(value, float | numbers.Real) for value in values)
    attributes = " data-numeric" * is_numeric + ' aria-sort="ascending"' * is_sorted
    cells = _number_cells(values) if is_numeric else list(map(_text, values))
    return f"<th{attributes}><button>{_text(title)}</button></th>", cells, is_numeric


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], sorted_by: int | None = None) -> str:
    """A table that a click on a heading sorts. Cells are text, numbers, None or a `Strip`.

    Args:
        header: the headings.
        rows: as many cells each.
        sorted_by: the number of the column in whose rising order the rows are given, if any.
    """
    values = list(zip(*rows, strict=True)) or [()] * len(header)
    built = [_column(*column, n == sorted_by) for n, column in enumerate(zip(header, values, strict=True))]
    headings, cells, are_numeric = zip(*built, strict=True)
    starts = ["<td class=n>" if is_numeric else "<td>" for is_numeric in are_numeric]
    # End tags of cells and rows are optional, and would add a fifth to a large table.
    body = "".join("\n<tr>" + "".join(map(str.__add__, starts, row)) for row in zip(*cells, strict=True))
    return f'<div class="scroll"><table><thead><tr>{"".join(headings)}</thead><tbody>{body}</tbody></table></div>'


def _figures(images: Mapping[str, str], style: str) -> str:
    cells = (
        f"<figure><figcaption>{_text(caption)}</figcaption>{_image(text, caption)}</figure>"
        for caption, text in images.items()
    )
    return f'<div class="figures" style="{style}">{"".join(cells)}</div>'


def figures(images: Mapping[str, str], width: int = 280) -> str:
    """PNG, JPEG or SVG files, as base64 text by caption, side by side and at least `width` pixels wide."""
    return _figures(images, f"--width: {int(width)}px")


def case(name: str, note: str, images: Mapping[str, str], legend: Mapping[str, Sequence[int]], remark: str = "") -> str:
    """One case's images, three in a row, with the names of their colors and a `remark` on what they show."""
    keys = "".join(
        f'<span class="key"><i style="background: #{bytes(color).hex()}"></i>{_text(label)}</span>'
        for label, color in legend.items()
    )
    below = "".join(f'<p class="note">{part}</p>' for part in (keys, _text(remark)) if part)
    grid = _figures(images, f"--across: {min(3, len(images))}")
    return f'<div class="case"><p><b>{_text(name)}</b> {_small(note)}</p>{grid}{below}</div>'


def columns(parts: Iterable[str]) -> str:
    return f'<div class="columns">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def save_page(path: PathLike, title: str, parts: Iterable[str]) -> None:
    """Write the page. `parts` come from this module's other functions."""
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{_text(title)}</title><style>{STYLE}</style>'
    )
    body = "\n".join([heading(title, 1), *parts, f"<script>{SCRIPT}</script>"])
    write_text(path, f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n<body>\n{body}\n</body></html>\n')
