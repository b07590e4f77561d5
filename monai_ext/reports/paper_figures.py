"""Figures for a paper, each as an SVG and a PDF file."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from monai_ext.reports.charts import new_figure, printable, save
from monai_ext.reports.wording import decimals_for

Files = dict[str, bytes]  # by their ending

MOST_PANELS = 12
_WIDTH = 6.5  # in inches, as the text of a page
_ROW_INCHES = 0.26
_PANELS_ACROSS = 3
_MOST_VECTOR_POINTS = 10_000
_LONGEST_NAME = 40
_CASES = "#1f6fb2"
_INK = "#1c2530"


class Sample(NamedTuple):
    """The `values` of some cases, with their `mean` and its interval from `low` to `high`."""

    values: np.ndarray
    mean: float
    low: float
    high: float


def _files(figure: Any) -> Files:
    files = {}
    for kind in ("svg", "pdf"):
        file = io.BytesIO()
        save(figure, file, kind, dpi=300)
        files[kind] = file.getvalue()
        figure.set_layout_engine("none")  # once is enough
    return files


def _name(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}\N{HORIZONTAL ELLIPSIS}")


def _dots(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    is_crowded = len(x) > _MOST_VECTOR_POINTS
    size = 1.5 if is_crowded else 4
    axes.plot(x, y, "o", color=_CASES, markersize=size, markeredgewidth=0, alpha=0.45, rasterized=is_crowded)


def _row_title(name: str, values: np.ndarray) -> str:
    """It says how many cases there are, and how many of them lie at infinity, where no dot can."""
    infinite = f", {count} infinite" if (count := np.isinf(values).sum()) else ""
    return f"{_name(name)} (n = {np.count_nonzero(~np.isnan(values))}{infinite})"


def cases_figure(samples: Mapping[str, Sample], x_label: str, marks_zero: bool = False) -> Files:
    """A row for each sample, with a dot for each case, and the mean with its interval."""
    rows = np.concatenate([np.full(len(own.values), row) for row, own in enumerate(samples.values())])
    values = np.concatenate([own.values for own in samples.values()])
    heights = rows + np.random.default_rng(0).uniform(-0.27, 0.27, len(rows))
    means, lows, highs = np.array([own[1:] for own in samples.values()], np.float64).T
    places = np.arange(len(samples))
    with new_figure((_WIDTH, 0.65 + _ROW_INCHES * max(2, len(samples))), "constrained") as figure:
        axes = figure.add_subplot()
        if marks_zero:
            axes.axvline(0, color="0.4", linewidth=0.8)
        _dots(axes, values[np.isfinite(values)], heights[np.isfinite(values)])
        axes.hlines(places, lows, highs, color=_INK, linewidth=1.5, zorder=3)
        axes.plot(means, places, "D", color=_INK, markerfacecolor="white", markersize=4.5, zorder=4)
        axes.set_yticks(places, [_row_title(name, own.values) for name, own in samples.items()])
        axes.set(xlabel=printable(x_label), ylim=(len(samples) - 0.5, -0.5))
        axes.grid(axis="x")
        return _files(figure)


def limits_of_agreement(differences: np.ndarray) -> list[float]:
    """The mean less 1.96 standard deviations, the mean, and the mean plus those. One difference has only a mean."""
    mean = float(differences.mean())
    reach = 1.96 * float(differences.std(ddof=1)) if len(differences) > 1 else math.nan
    return [mean - reach, mean, mean + reach]


def _agreement_panel(axes: Any, means: np.ndarray, differences: np.ndarray, title: str) -> None:
    low, bias, high = limits_of_agreement(differences)
    axes.axhline(0, color="0.7", linewidth=0.6)
    _dots(axes, means, differences)
    for level, style in ((low, "--"), (bias, "-"), (high, "--")):
        axes.axhline(level, color=_INK, linewidth=0.8, linestyle=style)
    decimals = max(0, decimals_for([np.abs(differences).max()]) - 1)
    limits = "" if math.isnan(low) else f", limits {low:z.{decimals}f} to {high:z.{decimals}f}"
    axes.set_title(f"{title}\nbias {bias:z.{decimals}f}{limits}", fontsize=8)


def bland_altman_figure(volumes: Mapping[str, tuple[np.ndarray, np.ndarray]], unit: str) -> Files:
    """From each label's predicted and true volumes. Many labels share one panel, of relative differences."""
    is_pooled = len(volumes) > MOST_PANELS
    count = 1 if is_pooled else len(volumes)
    across = min(count, _PANELS_ACROSS)
    down = math.ceil(count / across)
    with new_figure((_WIDTH if count > 1 else 4.5, 0.4 + (2.0 if count > 1 else 2.9) * down), "constrained") as figure:
        if is_pooled:
            predicted, true = np.concatenate(list(volumes.values()), axis=1)
            means = (predicted + true) / 2
            axes = figure.add_subplot(xscale="log")
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
            _agreement_panel(axes, means, 100 * (predicted - true) / means, f"All {len(volumes)} labels")
        else:
            for number, (name, (predicted, true)) in enumerate(volumes.items(), 1):
                axes = figure.add_subplot(down, across, number)
                axes.locator_params(nbins=5)
                _agreement_panel(axes, (predicted + true) / 2, predicted - true, _name(name))
        figure.supxlabel(f"Mean of the predicted and the true volume ({unit})", fontsize=8)
        figure.supylabel(f"Predicted \N{MINUS SIGN} true ({'% of the mean' if is_pooled else unit})", fontsize=8)
        return _files(figure)
