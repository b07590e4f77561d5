"""One HTML page from plain data. Every piece of text is escaped here."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from monai_ext.utils.files import PathLike, write_text

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: #fff; max-width: 1180px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d5dbe1 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .9em .2em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #edf0f3 }
th { white-space: nowrap }
img { width: 100%; display: block }
figure { margin: 0 0 .8em; flex: 0 1 var(--width); min-width: 0 }
figcaption, small { color: #56626e; font-size: 13px }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .9em }
.row { display: flex; flex-wrap: wrap; gap: 0 .6em }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 480px), 1fr)); gap: 0 2em }
.case .row { flex-wrap: nowrap; align-items: end } .case img { image-rendering: pixelated }
.tiles { gap: 0 2.2em } .tiles b { display: block; font-size: 24px }
.scroll { overflow-x: auto }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _text(value: Any) -> str:
    return html.escape("" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value))


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{_text(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def tiles(values: Mapping[str, Any]) -> str:
    """A few numbers, large."""
    cells = (
        f"<div><small>{_text(name)}</small><b>{_text('n/a' if v is None else v)}</b></div>"
        for name, v in values.items()
    )
    return f'<div class="row tiles">{"".join(cells)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(f"<th>{_text(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def figures(images: Mapping[str, str], width: int = 380) -> str:
    """PNG files, as base64 text by caption, side by side."""
    cells = (
        f'<figure><figcaption>{_text(caption)}</figcaption><img alt="{_text(caption)}" '
        f'src="data:image/png;base64,{_text(text)}"></figure>'
        for caption, text in images.items()
    )
    return f'<div class="row" style="--width: {int(width)}px">{"".join(cells)}</div>'


def case(name: str, note: str, images: Mapping[str, str], legend: Mapping[str, Sequence[int]]) -> str:
    """One case's images, with the names of their colors."""
    keys = (f'<i style="background: #{bytes(color).hex()}"></i>{_text(label)}' for label, color in legend.items())
    title = f"<b>{_text(name)}</b> <small>{_text(note)}{''.join(keys)}</small>"
    return f'<div class="case">{title}{figures(images, 570 // len(images))}</div>'


def columns(parts: Iterable[str]) -> str:
    return f'<div class="columns">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def save_page(path: PathLike, title: str, parts: Iterable[str]) -> None:
    """Write the page. `parts` come from this module's other functions."""
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{_text(title)}</title><style>{_STYLE}</style>'
    )
    body = "\n".join([heading(title, 1), *parts])
    write_text(path, f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n<body>\n{body}\n</body></html>\n')
