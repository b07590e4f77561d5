"""The files of `monai-ext score`, among them its `report.html`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations

from monai_ext.cases.problems import LISTED_NAMES, Problem, grouped
from monai_ext.errors import DataError
from monai_ext.evaluation.label_cases import LESION_COUNTS, LabelCase, LabelScorer
from monai_ext.evaluation.results import write_results
from monai_ext.evaluation.scoring import Scored
from monai_ext.evaluation.sources import Pair
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.label_maps import on_grid
from monai_ext.io.planes import read_any
from monai_ext.io.structures import Structure, name_key, paint
from monai_ext.reports import page
from monai_ext.reports.planes import error_planes
from monai_ext.reports.scores import score_sections
from monai_ext.reports.wording import PIXEL_UNITS, UNITS, figure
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


def _draw(pair: Pair, case: LabelCase, labels: list[str]) -> dict[str, Any]:
    """Where labels overlap, the smaller one is shown."""
    grid = case.grid
    ignored = len(labels) + 1
    maps = []
    numbers = {name: number for number, name in enumerate(labels, 1)}
    for groups in (case.truth, case.pred):
        parts = [(numbers[name], items) for name, items in groups.items() if name in numbers]
        parts += [(ignored, case.ignored)] * (groups is case.truth)
        merged = [Structure(str(n), n, [piece for item in items for piece in item.pieces]) for n, items in parts]
        painted = paint(merged, {name_key(str(n)): n for n in range(1, ignored + 1)}, grid.shape)[0]
        maps.append(to_ras(painted[None], grid)[0])
    affine = grid.affine @ orientations.inv_ornt_aff(orientations.io_orientation(grid.affine), grid.shape)
    options: Any = {"ignore_label": ignored, "affine": affine, "is_placed": grid.is_placed}
    return error_planes(_scan(pair, case), maps[0], maps[1], ras_extent(grid)[1], ["no label", *labels], **options)


def _worst_cases(scored: Scored, scorer: LabelScorer) -> list[tuple[Pair, LabelCase]]:
    known = [
        pair for pair in scored.sources.pairs if not math.isnan(scored.cases.get(pair.name, {}).get("dice", math.nan))
    ]
    worst = sorted(known, key=lambda pair: scored.cases[pair.name]["dice"])[:_SHOWN]
    return [(pair, scorer.read(pair)) for pair in worst]


def _lesions(scored: Scored) -> Iterator[str]:
    rows = [[name, *(scored.means[f"{kind}_{name}"] for kind in LESION_COUNTS)] for name in scored.labels]
    yield page.heading("Lesions")
    yield page.note(
        "Summed over the cases. A lesion is a connected part. True and predicted ones are paired one to one, where "
        f"their IoU is at least {scored.options['lesion_iou']:g}."
    )
    yield page.table(["Label", "Found", "False", "Missed"], rows)


def _parts(scored: Scored, scorer: LabelScorer | None) -> Iterator[str]:
    worst = _worst_cases(scored, scorer) if scorer else []
    units = PIXEL_UNITS if scored.length_unit == "px" else UNITS
    yield page.facts({"Predictions": str(scored.sources.predictions), "Truth": str(scored.sources.truth)})
    if scored.failures:
        yield page.heading("Failures")
        yield page.paragraph(f"{len(scored.failures)} case(s) could not be scored, so there are no means.")
        yield page.warnings(map(page.Noted, failure_lines(scored)))
    if notes := note_lines(scored):
        yield page.heading("Warnings") + page.warnings(map(page.Noted, notes))
    rows = [{key: v for key, v in row.items() if not key.startswith(LESION_COUNTS)} for row in scored.rows()]
    means = {key: v for key, v in scored.means.items() if not key.startswith(LESION_COUNTS) and not scored.failures}
    options = ", ".join(
        f"{name} {value} {units.get(name, '')}".strip() for name, value in scored.options.items() if value is not None
    )
    yield page.heading("Scores") + page.note(f"With {options}.")
    yield from score_sections(means, rows, scored.labels, units=units)
    if scored.labels and not scored.failures:
        yield from _lesions(scored)
    if worst:
        yield page.heading("The worst cases")
        yield page.columns(
            page.case(
                pair.name, f"Dice {figure(scored.cases[pair.name]['dice'], 3)}", **_draw(pair, case, scored.labels)
            )
            for pair, case in worst
        )


def write_scores(folder: Path, scored: Scored, scorer: LabelScorer | None = None, report: bool = True) -> None:
    """Write `cases.csv`, `metrics.json` and the `report`, for which the `scorer` reads the worst cases again."""
    texts = {"cases.csv": csv_text(scored.rows()), "metrics.json": json_text(scored.record())}
    write_results(folder, texts, following=["report.html"])
    if report:
        title = f"Scores of {scored.sources.predictions.absolute().name}"
        page.save_page(folder / "report.html", title, _parts(scored, scorer))
