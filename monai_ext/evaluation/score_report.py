"""The files of `monai-ext score`, among them its `report.html`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.problems import LISTED_NAMES, Problem, grouped
from monai_ext.errors import DataError
from monai_ext.evaluation.label_cases import LabelCase, LabelScorer
from monai_ext.evaluation.paper import paper_files, score_figures, volume_figures, write_paper_files
from monai_ext.evaluation.results import read_results, write_results
from monai_ext.evaluation.scoring import Scored
from monai_ext.evaluation.sources import Pair
from monai_ext.evaluation.tables import SUMMARY_TITLES, score_tables, summarized_scores
from monai_ext.io.geometry import Grid, ras_affine, ras_extent, to_ras
from monai_ext.io.label_maps import on_grid
from monai_ext.io.planes import read_any
from monai_ext.io.structures import Structure, paint
from monai_ext.metrics.label_records import LESION_COUNTS
from monai_ext.reports import page
from monai_ext.reports.planes import ErrorPlanes
from monai_ext.reports.scores import score_sections
from monai_ext.reports.wording import UNITS_BY_LENGTH, figure, options_in_words
from monai_ext.utils.files import csv_text, json_text

_SHOWN = 3


def failure_lines(scored: Scored) -> list[str]:
    """One for each case that has no scores, or for each kind of them."""
    return grouped([Problem(name, text) for name, text in scored.failures.items()], LISTED_NAMES)


def note_lines(scored: Scored) -> list[str]:
    return grouped(scored.sources.notes, LISTED_NAMES)


def _scan(pair: Pair, case: LabelCase) -> np.ndarray | None:
    """The image is only a backdrop, so one that cannot be read or placed is done without."""
    with contextlib.suppress(DataError):
        if pair.image is not None:
            array = to_ras(on_grid(read_any(pair.image), pair.image, case.grid, pair.truth).array, case.grid)
            return array if len(array) == 3 and not case.grid.is_placed else array[0]
    return None


def _label_map(groups: Iterable[Sequence[Structure]], grid: Grid) -> np.ndarray:
    """The groups numbered from 1, in R, A, S order. Where they overlap, the smaller one is shown."""
    merged = [
        Structure(str(number), pieces=[piece for item in items for piece in item.pieces])
        for number, items in enumerate(groups, 1)
    ]
    painted, _ = paint(merged, {item.name: int(item.name) for item in merged}, grid.shape)
    return to_ras(painted[None], grid)[0]


def _draw(pair: Pair, case: LabelCase, labels: list[str]) -> dict[str, Any]:
    grid = case.grid
    planes = ErrorPlanes(
        _label_map([*(case.truth.get(label, ()) for label in labels), case.ignored], grid),
        _label_map((case.pred.get(label, ()) for label in labels), grid),
        ras_extent(grid)[1],
        ["no label", *labels],
        ignore_label=len(labels) + 1,
        affine=ras_affine(grid),
        is_placed=grid.is_placed,
    )
    return planes.draw(_scan(pair, case))


def _worst_cases(scored: Scored, scorer: LabelScorer) -> Iterator[str]:
    dice = {name: scores["dice"] for name, scores in scored.cases.items() if not math.isnan(scores["dice"])}
    pairs = sorted((pair for pair in scored.sources.pairs if pair.name in dice), key=lambda pair: dice[pair.name])
    for pair in pairs[:_SHOWN]:
        yield page.case(
            pair.name, f"Dice {figure(dice[pair.name], 3)}", **_draw(pair, scorer.read(pair), scored.labels)
        )


def _without_lesion_counts(scores: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in scores.items() if not key.startswith(LESION_COUNTS)}


def _paper_section(folder: Path, scored: Scored) -> str:
    """Write the figures and tables of the scores in `folder`, as a summary has them. A clip counts as one case."""
    results = read_results(folder / "cases.csv")
    content = {"length_unit": scored.length_unit or "mm", "scores": summarized_scores(results.scores, results.patients)}
    figures = [*score_figures(content, results.scores), *volume_figures(content, results.scores)]
    return write_paper_files(folder, "scores", score_tables(content, SUMMARY_TITLES), figures)


def _parts(folder: Path, scored: Scored, scorer: LabelScorer | None) -> Iterator[str]:
    yield page.facts({"Predictions": scored.sources.predictions, "Truth": scored.sources.truth})
    if scored.failures:
        yield page.heading("Failures")
        yield page.paragraph(f"{len(scored.failures)} case(s) could not be scored, so there are no means.")
        yield page.warnings(failure_lines(scored))
    if notes := note_lines(scored):
        yield page.heading("Warnings") + page.warnings(notes)
    units = UNITS_BY_LENGTH[scored.length_unit or "mm"]
    means = {} if scored.failures else _without_lesion_counts(scored.means)
    yield page.heading("Scores") + page.note(f"With {options_in_words(scored.options, units)}.")
    yield from score_sections(means, list(map(_without_lesion_counts, scored.rows())), scored.labels, units=units)
    if not scored.failures:
        yield _paper_section(folder, scored)
    if scorer and not scored.failures:
        yield page.heading("Lesions")
        yield page.note(
            "Summed over the cases. A lesion is a connected part. True and predicted ones are paired one to one, where "
            f"their IoU is at least {scorer.lesion_iou:g}."
        )
        counts = ([scored.means[f"{kind}_{name}"] for name in scored.labels] for kind in LESION_COUNTS)
        yield page.table(zip(["Label", "Found", "False", "Missed"], [scored.labels, *counts], strict=True))
    if scorer and (worst := list(_worst_cases(scored, scorer))):
        yield page.heading("The worst cases")
        yield page.columns(worst)


def write_scores(folder: Path, scored: Scored, scorer: LabelScorer | None, report: bool) -> None:
    """Write `cases.csv`, `metrics.json` and the `report`, for which the `scorer` reads the worst cases again."""
    texts = {"cases.csv": csv_text(scored.rows()), "metrics.json": json_text(scored.record())}
    write_results(folder, texts, following=["report.html", *paper_files(folder, "scores")])
    if report:
        title = f"Scores of {scored.sources.predictions.absolute().name}"
        page.save_page(folder / "report.html", title, _parts(folder, scored, scorer))
