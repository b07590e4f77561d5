"""The files of `monai-ext summarize`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from monai_ext.evaluation import markdown
from monai_ext.evaluation.paper import paper_files, score_figures, volume_figures, write_paper_files
from monai_ext.evaluation.results import write_results
from monai_ext.evaluation.tables import SUMMARY_TITLES, Content, ScoreTable, cases_in_words, caveats, score_tables
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.reports import page
from monai_ext.reports.scores import score_sections
from monai_ext.reports.wording import UNITS_BY_LENGTH, counted, title_of
from monai_ext.utils.files import csv_text, json_text


def _notes(summary: Content) -> list[str]:
    if not summary["cases"]:
        return summary["notes"]
    unit = "patients" if summary["patients"] else "cases"
    method = f"{cases_in_words(summary)}. Intervals are of the mean, by a bootstrap of the {unit}."
    return [method, *caveats(summary), *summary["notes"]]


def _table_of_runs(summary: Content) -> ScoreTable:
    runs = summary["runs"]
    columns = [("Run", [run["run"] for run in runs]), ("Cases", page.number_cells([run["cases"] for run in runs]))]
    for key in dict.fromkeys(key for run in runs for key in run["scores"]):
        title = title_of(key, UNITS_BY_LENGTH[summary["length_unit"]])
        columns.append((title, page.number_cells([run["scores"].get(key) for run in runs])))
    return ScoreTable("runs", "Each run", list(columns))


def _score_sections(summary: Content, rows: Sequence[Content]) -> Iterator[str]:
    """As a run's report has them."""
    entries = summary["scores"]
    means = {key: entry["mean"] for key, entry in entries.items()}
    for entry in entries.values():
        ending = f"_{entry['label']}" if entry["label"] else ""
        means |= {kind + ending: entry[kind] for kind in MISS_COUNTS if kind in entry}
    labels = [entry["label"] for entry in entries.values() if entry["score"] == "dice" and entry["label"]]
    yield page.heading("Scores")
    yield from score_sections(means, rows, labels, units=UNITS_BY_LENGTH[summary["length_unit"]])


def write_summary(output: Path, summary: Content, rows: Sequence[Content], columns: Mapping[str, np.ndarray]) -> str:
    """Write all files, and return the beginning of the Markdown. The cases come both as `rows` and as `columns`."""
    title = f"Summary of {counted(len(summary['runs']), 'run')}"
    by_run = _table_of_runs(summary)
    tables = [*score_tables(summary, SUMMARY_TITLES), by_run]
    parts = [f"# {title}", markdown.bullets(_notes(summary)), *(table.as_markdown() for table in tables)]
    texts = {"summary.csv": csv_text(list(summary["scores"].values())), "cases.csv": csv_text(rows)} if rows else {}
    texts |= {"summary.md": markdown.document(parts), "summary.json": json_text(summary)}
    write_results(
        output,
        texts,
        following=["summary.html", *paper_files(output, "summary"), *(() if rows else ("summary.csv", "cases.csv"))],
    )
    drawn = [*score_figures(summary, columns), *volume_figures(summary, columns)]
    figures = write_paper_files(output, "summary", tables, drawn)
    scores = _score_sections(summary, rows) if rows else ()
    sections = [page.bullets(_notes(summary)), *scores, figures, page.heading(by_run.title), page.table(by_run.columns)]
    page.save_page(output / "summary.html", title, sections)
    return markdown.document(parts[:3])
