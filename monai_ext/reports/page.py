"""One HTML page from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import base64
import html
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_ext.reports.assets import POLICY, SCRIPT, STYLE
from monai_ext.reports.wording import as_shown, decimals_for
from monai_ext.utils.files import PathLike, write_text

Columns = Iterable[tuple[str, Sequence[Any]]]

_FORMATS = {"/9j/": "jpeg", "PHN2": "svg+xml"}  # by the start of a file's base64 text
_SMALL_WIDTH = 200  # up to which an image is enlarged without smoothing


class Noted(NamedTuple):
    """A value with a `note` in small print and, on a tile, a `unit`."""

    value: Any
    note: str = ""
    unit: str = ""


class Markup(str):
    """A table's cell that this module has drawn, and that is not escaped."""


class Number(str):
    """A cell whose digits are chosen already. It is aligned and sorted as a number."""

    @classmethod
    def of(cls, value: float | None, decimals: int) -> Number:
        return cls("\N{EN DASH}" if value is None or value != value else f"{value:z,.{decimals}f}")

    @classmethod
    def of_range(cls, low: float, high: float, decimals: int) -> Number:
        return cls(f"{cls.of(low, decimals)} to {cls.of(high, decimals)}" if low == low else cls.of(low, decimals))


def _text(value: Any) -> str:
    return value if isinstance(value, Markup) else html.escape(as_shown(value))


def _small(text: str) -> str:
    return f"<small>{_text(text)}</small>" if text else ""


def _with_note(value: Any) -> str:
    return _text(value.value) + _small(value.note) if isinstance(value, Noted) else _text(value)


def _image(text: str, description: str) -> str:
    kind = _FORMATS.get(text[:4], "png")
    is_small = kind == "png" and int.from_bytes(base64.b64decode(text[:32])[16:20], "big") <= _SMALL_WIDTH
    start = "<img class=small" if is_small else "<img"
    return f'{start} alt="{_text(description)}" loading=lazy src="data:image/{kind};base64,{_text(text)}">'


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{_text(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def note(text: str) -> str:
    """A paragraph in small print."""
    return f'<p class="note">{_text(text)}</p>'


def tiles(values: Mapping[str, Noted]) -> str:
    """A few numbers, large."""
    cells = (
        f"<div>{_small(name)}<b>{_text('n/a' if value is None else value)}{_small(unit)}</b>{_small(remark)}</div>"
        for name, (value, remark, unit) in values.items()
    )
    return f'<div class="tiles">{"".join(cells)}</div>'


def facts(values: Mapping[str, Any]) -> str:
    """Names beside their values, which may be `Noted` and have several lines."""
    rows = (f"<tr><th>{_text(name)}</th><td>{_with_note(value)}</td></tr>" for name, value in values.items())
    return f'<table class="facts">{"".join(rows)}</table>'


def warnings(messages: Iterable[Noted | str]) -> str:
    items = (f"<li>{_with_note(message)}</li>" for message in messages)
    return f'<ul class="warnings">{"".join(items)}</ul>'


def bullets(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}' for item in items)}</ul>"


def cell(parts: Iterable[str]) -> Markup:
    """Of a `filtered_table`, from this module's other parts. A browser lays it out only when it comes into view."""
    return Markup(f'<div class="cell">{"".join(parts)}</div>')


def folded(summary: str, content: str) -> str:
    """What a click shows. Until then it is only text to the browser, so that thousands of them load quickly."""
    quoted = content.replace("&", "&amp;").replace("'", "&#39;")
    return f"<details data-content='{quoted}'><summary>{_text(summary)}</summary></details>"


def strip(values: np.ndarray, ends: tuple[float, float], band: Sequence[float] | None = None) -> Markup:
    """A cell with a tick for each value between the `ends`, a box over the middle half, and a bar at the median.

    A `band` marks a range below them. A table has one for each label. As files by matplotlib, 117
    would break the time and size in docs/report.md.
    """
    places = np.interp(values[np.isfinite(values)], ends, (2, 138)).round()
    first, median, third = np.quantile(places, (0.25, 0.5, 0.75))
    ticks = "".join(f"M{x} 7v6" for x in np.unique(places.astype(int)))
    line = ""
    if band is not None:
        start, end = np.interp(band, ends, (2, 138)).round()
        line = f'<path d="M{start - 1} 19H{end + 1}" stroke="#2e9e5b" stroke-width="3"/>'
    return Markup(
        '<svg width="140" height="20" aria-hidden="true"><path d="M2 10H138M2 4v12M138 4v12" stroke="#d5dbe1"/>'
        f'<path d="M{first} 2H{third}v16H{first}" fill="#b5d3ee"/><path d="{ticks}" stroke="#1f6fb2"/>'
        f'<path d="M{median} 1v18" stroke="#1c2530" stroke-width="2"/>{line}</svg>'
    )


def number_cells(values: Sequence[Any]) -> list[Number]:
    """With equally many decimals, so that their points line up."""
    known = [value for value in values if value is not None and value == value]
    is_whole = all(isinstance(value, numbers.Integral) for value in known)
    decimals = 0 if is_whole else decimals_for(known)
    return [Number.of(value, decimals) for value in values]


def _column(title: str, values: Sequence[Any]) -> list[str]:
    """The heading and the cells of a table's column. Their end tags are optional, and would add a fifth to a table."""
    if all(value is None or isinstance(value, float | numbers.Real) for value in values):
        values = number_cells(values)
    if all(isinstance(value, Number) for value in values):
        cells = (f"<td class=n>{_text(value)}" for value in values)
        return [f"<th data-numeric><button>{_text(title)}</button></th>", *cells]
    is_drawn = Markup in map(type, values)
    label = _text(title) if is_drawn else f"<button>{_text(title)}</button>"
    return [f"<th>{label}</th>", *(f"<td>{_text(value)}" for value in values)]


def _table(columns: Columns, row_starts: Iterable[str]) -> str:
    head, *rows = map("".join, zip(*itertools.starmap(_column, columns), strict=True))
    body = "".join(f"\n{start}{row}" for start, row in zip(row_starts, rows, strict=False))
    return f"<table><thead><tr>{head}</thead><tbody>{body}</tbody></table>"


def table(columns: Columns) -> str:
    """A table that a click on a heading sorts. Each column is a title and its cells: text, numbers or strips."""
    return f'<div class="scroll">{_table(columns, itertools.repeat("<tr>"))}</div>'


def filtered_table(columns: Columns, are_marked: Iterable[bool], only_marked: str) -> str:
    """A `table` of any height, under a search field and a box, called `only_marked`, that hides the other rows."""
    controls = (
        '<p class="filter"><input type=search aria-label=Filter placeholder="Filter by name, label or reason">'
        f"<label><input type=checkbox> {_text(only_marked)}</label><output></output></p>"
    )
    starts = ("<tr class=marked>" if is_marked else "<tr>" for is_marked in are_marked)
    return f'<div class="filtered">{controls}{_table(columns, starts)}</div>'


def _figures(images: Mapping[str, str], style: str) -> str:
    cells = (
        f"<figure><figcaption>{_text(caption)}</figcaption>{_image(text, caption)}</figure>"
        for caption, text in images.items()
    )
    return f'<div class="figures" style="{style}">{"".join(cells)}</div>'


def figures(images: Mapping[str, str], width: int = 280) -> str:
    """PNG, JPEG or SVG files, as base64 text by caption, side by side and at least `width` pixels wide."""
    return _figures(images, f"--width: {int(width)}px")


def drawing(images: Mapping[str, str], legend: Mapping[str, Sequence[int]], remark: str = "") -> str:
    """Images, three in a row, with the names of their colors and a `remark` on what they show."""
    keys = "".join(
        f'<span class="key"><i style="background: #{bytes(color).hex()}"></i>{_text(label)}</span>'
        for label, color in legend.items()
    )
    below = "".join(f'<p class="note">{part}</p>' for part in (keys, _text(remark)) if part)
    grid = _figures(images, f"--across: {min(3, len(images))}")
    return f'<div class="case">{grid}{below}</div>'


def case(name: str, note: str, images: Mapping[str, str], legend: Mapping[str, Sequence[int]], remark: str = "") -> str:
    """One case's `drawing`, under its name."""
    return f'<div class="named"><p><b>{_text(name)}</b> {_small(note)}</p>{drawing(images, legend, remark)}</div>'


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
