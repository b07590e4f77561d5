"""Small multiples of line plots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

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
    rows = -(-len(panels) // columns)
    figure = Figure((2.8 * columns + 1.8, 2.4 * rows + 0.4), dpi=110, layout="constrained")
    cells = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for cell, (title, curves) in zip(cells, panels.items(), strict=False):
        first, *others = curves.values()
        named = len(curves) <= _NAMED_CURVES
        lines = cell.plot(x, first, color="black", linewidth=2, marker="o", zorder=3)
        for values in others:
            lines += cell.plot(x, values, color=None if named else "0.7", linewidth=1)
        cell.set_title(title, parse_math=False)
        cell.set_xticks(list(x))
        cell.grid(alpha=0.3)
    for cell in cells[len(panels) :]:
        cell.set_visible(False)
    shown = len(curves) if named else 1
    for text in figure.legend(lines[:shown], list(curves)[:shown], loc="outside right upper").get_texts():
        text.set_parse_math(False)
    figure.supxlabel(x_label)
    figure.supylabel(y_label)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
