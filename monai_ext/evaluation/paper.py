"""The `figures/` and `tables/` that `summarize`, `compare` and `score` write for a paper."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.evaluation import latex
from monai_ext.evaluation.tables import Content, ScoreTable
from monai_ext.reports import page
from monai_ext.reports.charts import svg_text
from monai_ext.reports.paper_figures import Files, Sample, bland_altman_figure, cases_figure
from monai_ext.reports.wording import UNITS_BY_LENGTH, title_of
from monai_ext.utils.files import atomic_write, write_text
from monai_ext.utils.paths import safe_name

_PLOTTED = ("dice", "hd95", "surface_dice", "psnr", "ssim", "f1")

Columns = Mapping[str, np.ndarray]


class Figure(NamedTuple):
    """The `name` of its `files`, and its `caption`."""

    name: str
    caption: str
    files: Files


def score_figures(content: Content, values: Columns, are_differences: bool = False) -> Iterator[Figure]:
    """For each usual kind of score, or else the first: the cases' `values` by label, with the `content`'s intervals."""
    kinds = list(dict.fromkeys(entry["score"] for entry in content["scores"].values()))
    for score in [kind for kind in kinds if kind in _PLOTTED] or kinds[:1]:
        title = title_of(score, UNITS_BY_LENGTH[content["length_unit"]])
        middle = "difference" if are_differences else "mean"
        samples = {
            entry["label"] or "whole case": Sample(values[key], entry[middle], entry["low"], entry["high"])
            for key, entry in content["scores"].items()
            if entry["score"] == score
        }
        if are_differences:
            title = f"{title}, B \N{MINUS SIGN} A"
        caption = f"{title}. A dot is a case, the diamond is the mean, and the bar its 95% interval."
        yield Figure(safe_name(score), caption, cases_figure(samples, title, marks_zero=are_differences))


def volume_figures(content: Content, columns: Columns, method: str = "") -> Iterator[Figure]:
    """The Bland-Altman plots of a `method`, if its `columns` have volumes."""
    volumes = {}
    for key, true in columns.items():
        if key.startswith("true_volume_") and (predicted := columns.get(key.removeprefix("true_"))) is not None:
            is_anywhere = predicted + true > 0
            if is_anywhere.any():
                volumes[key.removeprefix("true_volume_")] = predicted[is_anywhere], true[is_anywhere]
    if volumes:
        caption = (
            f"Volumes{method and f' of {method}'} after Bland and Altman. The solid line is the bias, and the dashed "
            "ones lie 1.96 standard deviations from it. Cases in which neither side has the label are left out."
        )
        files = bland_altman_figure(volumes, UNITS_BY_LENGTH[content["length_unit"]]["volume"])
        yield Figure(f"bland_altman_{method.lower()}".rstrip("_"), caption, files)


def paper_files(folder: Path, prefix: str) -> list[str]:
    """The figures and tables that a command with this `prefix` has left in the `folder`."""
    patterns = (f"figures/{prefix}_*.svg", f"figures/{prefix}_*.pdf", f"tables/{prefix}_*.tex")
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in sorted(folder.glob(pattern))]


def write_paper_files(folder: Path, prefix: str, tables: Sequence[ScoreTable], figures: Sequence[Figure]) -> str:
    """Write each table as LaTeX, and each figure as SVG and PDF. Return the report's section on them."""
    for table in tables:
        path = folder / "tables" / f"{prefix}_{safe_name(table.score)}.tex"
        write_text(path, latex.table(table.title, table.columns))
    for figure in figures:
        for ending, content in figure.files.items():
            with atomic_write(folder / "figures" / f"{prefix}_{figure.name}.{ending}") as file:
                file.write(content)
    if not figures:
        return ""
    images = {figure.caption: svg_text(figure.files["svg"]) for figure in figures}
    where = page.note("figures/ has each as SVG and PDF, and tables/ has each score's table for LaTeX.")
    return page.heading("Figures") + where + page.figures(images, 520)
