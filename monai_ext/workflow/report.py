"""`report.html`, put together from the other files of a run."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from monai_ext.errors import DataError
from monai_ext.handlers.savers import ORIGIN
from monai_ext.reports import page
from monai_ext.reports.figures import as_text, plot
from monai_ext.utils.files import read_at, read_json
from monai_ext.workflow.plan import StoredPlan
from monai_ext.workflow.run import Run

_LOSS_POINTS = 400
_SLOW_LOADING = 0.2

logger = logging.getLogger(__name__)


def _saved(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _columns(path: Path) -> dict[str, np.ndarray]:
    """A log's columns. They are read row by row, since a week's steps would fill gigabytes as text."""
    if not path.exists():
        return {}
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = csv.reader(file)
        header = next(rows, [])
        cells = np.fromiter(
            (float(cell or "nan") for row in rows for cell in (row + [""] * len(header))[: len(header)]), float
        )
    return dict(zip(header, cells.reshape(-1, len(header)).T, strict=True)) if header else {}


def _scores(scores: dict[str, Any], names: list[str], kind: str) -> Iterator[str]:
    """Scores called `<score>_<name>` make a table with a row for each name."""
    candidates = [key.removesuffix(f"_{name}") for name in names[:1] for key in scores if key.endswith(f"_{name}")]
    kinds = [key for key in candidates if all(f"{key}_{name}" in scores for name in names)]
    in_table = {f"{key}_{name}" for key in kinds for name in names}
    yield page.tiles({key: value for key, value in scores.items() if key not in in_table and key not in ORIGIN})
    if kinds:
        yield page.heading(f"By {kind}", 3)
        yield page.table([kind, *kinds], [[name, *(scores[f"{key}_{name}"] for key in kinds)] for name in names])


def _curves(logs: Path, groups: Sequence[Sequence[str]]) -> dict[str, str]:
    train, validation, plots = _columns(logs / "train.csv"), _columns(logs / "validation.csv"), {}
    if "loss" in train:
        finite = np.isfinite(train["loss"])
        count = max(1, min(_LOSS_POINTS, int(finite.sum())))
        steps, losses = (
            [part.mean() for part in np.array_split(train[key][finite], count) if len(part)] for key in ("step", "loss")
        )
        plots["Training loss"] = plot({"loss": (steps, losses)}, "step", "loss")
    for keys in groups:
        if curves := {key: (validation["epoch"], validation[key]) for key in keys if key in validation}:
            plots[f"Validation {', '.join(curves)}"] = plot(curves, "epoch", keys[0] if len(keys) < 3 else "score")
    return plots


def _time(seconds: dict[str, float]) -> Iterator[str]:
    total = sum(seconds.values()) or 1
    yield page.tiles({kind: f"{value:,.0f} s ({value / total:.0%})" for kind, value in seconds.items()})
    if seconds["waiting for data"] > _SLOW_LOADING * total:
        yield page.paragraph("Loading holds training up. If there are cores to spare, raise num_workers.")


class ReportWriter:
    """Writes `report.html` after each evaluation. Attach it after the handlers whose files it shows.

    Args:
        run: the bundle's run.
        plan: its plan.
        evaluator: if this is attached to a trainer, the evaluator that validates it.
        names: of the labels or sets that have scores of their own.
        kind: which of the two they are.
    """

    def __init__(
        self, run: Run, plan: StoredPlan, evaluator: Engine | None = None, names: Any = (), kind: str = "label"
    ) -> None:
        self.run, self.plan, self.evaluator, self.names, self.kind = run, plan, evaluator, list(names), kind

    def attach(self, engine: Any) -> None:
        evaluator: Any = self.evaluator or engine
        self._groups, key = [*self.run.task.curves], evaluator.state.key_metric_name
        if not any(key in group for group in self._groups):
            self._groups.append([key])
        if engine.state.rank == 0:
            evaluator.add_event_handler(Events.COMPLETED, self._write)

    def _write(self) -> None:
        folder = self.run.output_dir
        try:
            parts = list(self._parts(folder))
        except (DataError, KeyError, TypeError, ValueError) as error:  # a log that was edited must not end the run
            logger.warning(
                "report.html was not refreshed, since a file in %s is not as it was written: %s", folder, error
            )
            return
        page.save_page(folder / "report.html", f"{self.plan.task}: {folder.resolve().name}", parts)

    def _parts(self, folder: Path) -> Iterator[str]:
        examples, seconds = _saved(folder / "eval" / "examples.json"), _saved(folder / "logs" / "timing.json")
        if scores := _saved(folder / "eval" / "metrics.json"):
            yield page.heading("Scores")
            yield page.paragraph(
                "Of the best model so far." if self.run.mode == "train" else "Of the latest evaluation."
            )
            yield from _scores(scores, self.names, self.kind)
        if plots := {**_curves(folder / "logs", self._groups), **examples.get("plots", {})}:
            yield page.heading("Curves") + page.figures(plots)
        yield page.columns(
            page.heading(f"The {side} cases")
            + "".join(
                page.case(c["name"], c["note"], c.get("images") or c["pictures"], c.get("legend", {}))
                for c in examples[side]
            )
            for side in ("worst", "best")
            if examples.get(side)
        )
        if (robustness := folder / "eval" / "robustness.png").exists():
            image = as_text(read_at(robustness, 0, robustness.stat().st_size))
            yield page.heading("Robustness") + page.figures({"Dice against severity": image}, 1180)
        if seconds:
            yield page.heading("Time")
            yield from _time(seconds)
        record = _saved(folder / "run.json")
        tables = {
            "Settings": {**record.get("settings", {}), **{k: v for k, v in self.run.settings.items() if v is not None}},
            "Plan": self.plan.identity(),
        }
        if record:
            tables["Plan"] |= {"processes": record["processes"], "devices": record["devices"], **record["versions"]}
        yield page.columns(
            page.heading(title) + page.table([], [(k, str(v)) for k, v in values.items() if v is not None])
            for title, values in tables.items()
        )
