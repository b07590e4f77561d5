"""Charts as SVG files in base64 text. They take a millisecond each, and stay sharp at any width."""

from __future__ import annotations

import base64
import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

Points = Sequence[float] | np.ndarray

_COLORS = ("#1f6fb2", "#e07b00", "#2a9d5c", "#c2403d", "#8460b8", "#8c6d4f", "#d467b0", "#6b7681")
_WIDTH = 320
_HEIGHT = 210
_LEFT = 54
_RIGHT = 306
_BOTTOM = 174
_LEGEND_LINE = 15
_LETTER = 6.4  # in pixels
_FEW_POINTS = 30
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def _file(width: int, height: int, shapes: Iterable[str]) -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" fill="#3c4752"'
    return base64.b64encode(
        f'{start} font-family="sans-serif" font-size="11">{"".join(shapes)}</svg>'.encode()
    ).decode()


def _label(x: float, y: float, text: str, anchor: str = "middle", attributes: str = "") -> str:
    words = html.escape(_NOT_IN_XML.sub("?", text))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{attributes}>{words}</text>'


def _box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{color}"/>'


def _ticks(values: np.ndarray, count: int = 5) -> np.ndarray:
    """About `count` steps of a round size that enclose the finite values. Whole numbers get whole steps."""
    values = values[np.isfinite(values)].clip(-1e300, 1e300)
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    is_whole = (high > 1 or low == 1) and not (values % 1).any()
    if high - low <= 1e-6 * abs(high):
        margin = max(abs(high) / 50, float(is_whole)) or 1
        low = low - margin * (low != 0)
        high = high + margin * (high != 1)
    power = 10.0 ** math.floor(math.log10((high - low) / count))
    step = max(next(k * power for k in (1, 2, 5, 10, 20) if k * power * count >= (high - low) * 0.999), is_whole)
    return np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1) * step


def _tick_text(value: float) -> str:
    return f"{value / 1000:g}k" if 1e4 <= abs(value) < 1e7 else f"{value:.6g}"


class _Axes:
    """A grid with its ticks, labels and legend, and the way from values to pixels."""

    def __init__(self, x_ticks: np.ndarray, y_ticks: np.ndarray, labels: tuple[str, str], names: Sequence[str]) -> None:
        self.shapes: list[str] = []
        self._x_ends = x_ticks[[0, -1]]
        self._y_ends = y_ticks[[0, -1]]
        self._top = 8
        if len(names) > 1:
            self._add_legend(names)
        lines = [f"M{x:.1f} {self._top}V{_BOTTOM}" for x in self.x(x_ticks)]
        lines += [f"M{_LEFT} {y:.1f}H{_RIGHT}" for y in self.y(y_ticks)]
        self.shapes.append(f'<path d="{"".join(lines)}" stroke="#e1e6ea"/>')
        self.shapes += [_label(float(self.x(tick)), _BOTTOM + 14, _tick_text(tick)) for tick in x_ticks]
        self.shapes += [_label(_LEFT - 5, float(self.y(tick)) + 4, _tick_text(tick), "end") for tick in y_ticks]
        self.shapes.append(_label((_LEFT + _RIGHT) / 2, _HEIGHT - 5, labels[0]))
        self.shapes.append(_label(-(self._top + _BOTTOM) / 2, 10, labels[1], attributes=' transform="rotate(-90)"'))

    def _add_legend(self, names: Sequence[str]) -> None:
        x = float(_LEFT)
        y = 11
        for number, name in enumerate(names):
            width = 22 + _LETTER * len(name)
            if x > _LEFT and x + width > _WIDTH:
                x = _LEFT
                y = y + _LEGEND_LINE
            self.shapes += [_box(x, y - 8, 9, 9, _COLORS[number % len(_COLORS)]), _label(x + 13, y, name, "start")]
            x += width
        self._top = min(y + 10, _BOTTOM // 2)

    def x(self, values: Points) -> np.ndarray:
        return np.interp(values, self._x_ends, (_LEFT, _RIGHT))

    def y(self, values: Points) -> np.ndarray:
        return np.interp(values, self._y_ends, (_BOTTOM, self._top))


def plot(curves: Mapping[str, tuple[Points, Points]], x_label: str, y_label: str) -> str:
    """Some lines, without their points that are not finite. They get a legend if there are several."""
    lines = [np.array(curve, np.float64) for curve in curves.values()]
    xs, ys = np.concatenate([np.empty((2, 0)), *lines], axis=1)
    axes = _Axes(_ticks(xs), _ticks(ys), (x_label, y_label), list(curves))
    for number, line in enumerate(lines):
        (x, y) = line[:, np.isfinite(line).all(axis=0)]
        color = _COLORS[number % len(_COLORS)]
        pixels = np.rint(np.stack([axes.x(x), axes.y(y)], axis=1) * 2) / 2
        pixels = pixels[np.diff(pixels, axis=0, prepend=-1).any(axis=1)]  # a ROC curve may have a million points
        points = " ".join(f"{x:g},{y:g}" for x, y in pixels.tolist())
        axes.shapes.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        if len(pixels) < _FEW_POINTS:
            axes.shapes += [f'<circle cx="{x:g}" cy="{y:g}" r="2.5" fill="{color}"/>' for x, y in pixels.tolist()]
    return _file(_WIDTH, _HEIGHT, axes.shapes)


def histogram(groups: Mapping[str, np.ndarray], x_label: str, y_label: str = "Cases") -> str:
    """The counts of each group's finite values in common bins, with the groups' bars side by side."""
    ticks = _ticks(values := np.concatenate(list(groups.values())))
    edges = np.linspace(ticks[0], ticks[-1], (len(ticks) - 1) * (5 if len(values) < 200 else 10) + 1)
    counts = np.array([np.histogram(v[np.isfinite(v)].clip(*edges[[0, -1]]), edges)[0] for v in groups.values()])
    axes = _Axes(ticks, _ticks(np.array([0, max(2, counts.max())]), 4), (x_label, y_label), list(groups))
    lefts = axes.x(edges)
    width = (lefts[1] - lefts[0] - 0.6) / len(groups)
    for number, place in np.argwhere(counts).tolist():
        height = max(1.5, _BOTTOM - float(axes.y(counts[number, place])))  # one outlier among thousands must show
        color = _COLORS[number % len(_COLORS)]
        axes.shapes.append(_box(lefts[place] + 0.3 + number * width, _BOTTOM - height, width, height, color))
    return _file(_WIDTH, _HEIGHT, axes.shapes)


def strip(values: np.ndarray, ends: tuple[float, float]) -> str:
    """A tick for each value between the `ends`, a box over the middle half, and a bar at the median.

    It is an element and no file, since a browser takes seconds to open a hundred of those.
    """
    places = np.interp(values[np.isfinite(values)], ends, (2, 138))
    first, median, third = np.quantile(places, (0.25, 0.5, 0.75))
    ticks = "".join(f"M{x:g} 7v6" for x in np.unique(np.rint(places)).tolist())
    shapes = [
        '<path d="M2 10H138M2 4v12M138 4v12" stroke="#d5dbe1"/>',
        _box(first, 2, third - first, 16, "#b5d3ee"),
        f'<path d="{ticks}" stroke="{_COLORS[0]}"/>',
        _box(median - 1, 1, 2, 18, "#1c2530"),
    ]
    return f'<svg width="140" height="20" aria-hidden="true">{"".join(shapes)}</svg>'
