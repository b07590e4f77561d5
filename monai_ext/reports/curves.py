"""Small multiples of line plots."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from monai_ext.reports.charts import saved_figure
from monai_ext.utils.files import PathLike, atomic_write

_COLUMNS = 4
_NAMED_CURVES = 11  # the first, and as many as there are colors


def save_curves(
    path: PathLike, panels: Mapping[str, Mapping[str, Sequence[float]]], x: Sequence[float], x_label: str, y_label: str
) -> None:
    """Write a PNG with a panel for each entry, on shared axes. All have the same curves, and the first stands out.

    With more curves than colors the others are gray and unnamed.
    """
    columns = min(_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    inches = 2.8 * columns + 1.8, 2.4 * rows + 0.4
    with atomic_write(path) as file, saved_figure(file, "png", inches, "constrained") as figure:
        cells = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
        for cell, (title, curves) in zip(cells, panels.items(), strict=False):
            first, *others = curves.values()
            lines = cell.plot(x, first, color="black", linewidth=2, marker="o", zorder=3)
            for values in others:
                if len(curves) <= _NAMED_CURVES:
                    lines += cell.plot(x, values, linewidth=1)
                else:
                    cell.plot(x, values, color="0.7", linewidth=1)
            cell.set(title=title, xticks=x)
            cell.grid()
        for cell in cells[len(panels) :]:
            cell.set_visible(False)
        figure.legend(lines, list(curves)[: len(lines)], loc="outside right upper")
        figure.supxlabel(x_label)
        figure.supylabel(y_label)
