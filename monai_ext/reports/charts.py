"""Line plots and histograms by matplotlib, as SVG files in base64 text."""

from __future__ import annotations

import base64
import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

Points = Sequence[float] | np.ndarray

_STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",  # the browser draws the text
    "svg.hashsalt": "monai_ext",  # or the ids are random
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 8,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
}
_FEW_POINTS = 30
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without what an SVG file cannot hold."""
    return _NOT_IN_XML.sub("?", text)


@contextlib.contextmanager
def new_figure(inches: tuple[float, float], layout: Any = None) -> Iterator[Any]:
    """A figure to draw on and to `save`, which no matplotlibrc changes."""
    from matplotlib import figure, style

    logging.getLogger("fontTools").setLevel(logging.WARNING)  # or it lists each glyph of a PDF
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield figure.Figure(inches, dpi=110, layout=layout)


def save(figure: Any, file: IO[bytes], kind: str, **options: Any) -> None:
    """As "svg", "pdf" or "png", without the time."""
    figure.savefig(file, format=kind, metadata={"CreationDate" if kind == "pdf" else "Date": None}, **options)


@contextlib.contextmanager
def saved_figure(file: IO[bytes], kind: str, inches: tuple[float, float], layout: Any = None) -> Iterator[Any]:
    """A `new_figure`, which is saved once it is drawn."""
    with new_figure(inches, layout) as figure:
        yield figure
        save(figure, file, kind)


def svg_text(file: bytes) -> str:
    """As a page takes it."""
    return base64.b64encode(file[file.index(b"<svg") :]).decode()


def _chart(draw: Any, series: Mapping[str, Any], x_label: str, y_label: str) -> str:
    """The chart that `draw(axes, values)` makes of each of the `series`. It returns what the legend shows of them."""
    file = io.BytesIO()
    with saved_figure(file, "svg", (3.4, 2.25)) as figure:
        axes = figure.add_axes((0.23, 0.19, 0.73, 0.74))  # a layout engine would double the time
        axes.locator_params(nbins=5)
        handles = [draw(axes, values) for values in series.values()]
        x_label, y_label, *names = map(printable, (x_label, y_label, *series))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid()
        if len(names) > 1:
            axes.legend(handles, names, loc="best")
    return svg_text(file.getvalue())


def plot(curves: Mapping[str, tuple[Points, Points]], x_label: str, y_label: str) -> str:
    """Some lines, without their points that are not finite. They get a legend if there are several."""

    def draw(axes: Any, curve: Any) -> Any:
        x, y = np.compress(np.isfinite(curve).all(axis=0), curve, axis=1)
        axes.locator_params("x", integer=not np.any(x % 1), min_n_ticks=1)
        return axes.plot(x, y, marker="." if len(x) < _FEW_POINTS else "")[0]

    return _chart(draw, curves, x_label, y_label)


def histogram(groups: Mapping[str, np.ndarray], x_label: str) -> str:
    """How many cases of each group lie in each of some common bins. Values that are not finite are left out."""
    from matplotlib.ticker import MaxNLocator

    finite = {name: values[np.isfinite(values)] for name, values in groups.items()}
    pooled = np.concatenate(list(finite.values())).tolist() or [0]
    bins = MaxNLocator(30)
    edges = bins.tick_values(*bins.nonsingular(min(pooled), max(pooled)))

    def draw(axes: Any, values: np.ndarray) -> Any:
        counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
        heights = np.maximum(counts, np.sign(counts) * counts.max() / 50)  # one outlier among thousands must show
        axes.locator_params("y", integer=True)
        return axes.stairs(heights, edges, fill=True, alpha=0.7)

    return _chart(draw, finite, x_label, "Cases")
