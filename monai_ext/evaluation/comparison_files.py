"""The files of `monai-ext compare`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.evaluation import markdown
from monai_ext.evaluation.paper import Columns, paper_files, score_figures, volume_figures, write_paper_files
from monai_ext.evaluation.results import write_results
from monai_ext.evaluation.tables import Content, ScoreTable, cases_in_words, caveats, score_tables
from monai_ext.reports import page
from monai_ext.reports.case_table import MOST_ROWS
from monai_ext.reports.wording import UNITS_BY_LENGTH, title_of
from monai_ext.utils.files import csv_text, json_text

_TITLES = {
    "count": "Pairs",
    "mean_a": "A",
    "mean_b": "B",
    "difference": "B - A",
    "interval": "95% interval",
    "p": "p",
    "p_holm": "Holm's p",
    "only_a": "Only A",
    "only_b": "Only B",
}


class Comparison(NamedTuple):
    """The `content` of `comparison.json`, and of the paired cases the `names`, scores and `differences`."""

    content: Content
    names: list[str]
    of_a: Columns
    of_b: Columns
    differences: Columns


def _notes(content: Content) -> list[str]:
    return [
        f"A is {content['a']}, and B is {content['b']}.",
        f"Paired: {cases_in_words(content)}.",
        "p is of Wilcoxon's signed-rank test. Holm's correction is over the labels of each score.",
        *caveats(content),
        *content["notes"],
    ]


def markdown_parts(content: Content) -> list[str]:
    """The title, the notes, and the tables, the headline score's first."""
    return [
        "# Comparison",
        markdown.bullets(_notes(content)),
        *map(ScoreTable.as_markdown, score_tables(content, _TITLES)),
    ]


def _table_of_cases(comparison: Comparison) -> Iterator[str]:
    """Of the first score, with the cases that differ most first."""
    key, entry = next(iter(comparison.content["scores"].items()))
    title = title_of(entry["score"], UNITS_BY_LENGTH[comparison.content["length_unit"]])
    order = np.argsort(-np.abs(comparison.differences[key]), kind="stable")[:MOST_ROWS]
    columns = {"A": comparison.of_a[key], "B": comparison.of_b[key], "B - A": comparison.differences[key]}
    yield page.heading("By case")
    yield page.note(f"{title} of {entry['label'] or 'the whole case'}, for the {len(order):,} that differ most.")
    names = [comparison.names[row] for row in order]
    yield page.table([("Case", names), *((name, values[order].tolist()) for name, values in columns.items())])


def write_comparison(output: Path, comparison: Comparison, as_markdown: str) -> None:
    content = comparison.content
    texts = {
        "comparison.csv": csv_text(list(content["scores"].values())),
        "comparison.md": as_markdown,
        "comparison.json": json_text(content),
    }
    write_results(output, texts, following=["comparison.html", *paper_files(output, "comparison")])
    tables = score_tables(content, _TITLES)
    figures = [
        *score_figures(content, comparison.differences, are_differences=True),
        *volume_figures(content, comparison.of_a, "A"),
        *volume_figures(content, comparison.of_b, "B"),
    ]
    first, *others = (page.heading(table.title) + page.table(table.columns) for table in tables)
    sections = [page.bullets(_notes(content)), first, write_paper_files(output, "comparison", tables, figures)]
    page.save_page(output / "comparison.html", "Comparison", [*sections, *_table_of_cases(comparison), *others])
