"""`report.html`, put together from the other files of a run."""

from __future__ import annotations

import csv
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.errors import DataError, abbreviate
from monai_ext.migrations import migrate_example
from monai_ext.models.files import read_record
from monai_ext.models.plan import StoredPlan
from monai_ext.reports import page
from monai_ext.reports.charts import plot
from monai_ext.reports.figures import as_text
from monai_ext.reports.scores import score_sections
from monai_ext.reports.wording import counted, in_words, name_of, title_of
from monai_ext.utils.files import read_at
from monai_ext.utils.warning_log import LoggedWarning, read_warnings, save_recording
from monai_ext.workflow.report_facts import plan_facts, setting_facts, title_for
from monai_ext.workflow.run import Run

_LOSS_POINTS = 400
_TIME_UNITS = {"h": 3600, "min": 60}
_REFRESH_SECONDS = 10  # at least, since drawing the charts takes about one
_SLOW_LOADING = 0.2
_END_WARNINGS = 50  # shown from each end
_STAGES = {
    "validation": "Of the best model so far, on its validation cases.",
    "evaluation": "Of the latest evaluation.",
}

logger = logging.getLogger(__name__)


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        return list(csv.DictReader(file))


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


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _origin(warning: LoggedWarning) -> str:
    call = {"train": "training", "evaluate": "evaluation"}.get(warning.mode, warning.mode)
    start = "this" if warning.is_current else "an earlier"
    text = f"In {start} {call}, {_when(warning.time)}"
    if warning.ranks == [0]:
        return text
    return f"{text}, {'ranks' if warning.ranks[1:] else 'rank'} {abbreviate(list(map(str, warning.ranks)))}"


def _warnings(warnings: Sequence[LoggedWarning]) -> Iterator[str]:
    yield page.heading("Warnings")
    shown = list(warnings)
    if len(warnings) > 2 * _END_WARNINGS:
        del shown[_END_WARNINGS:-_END_WARNINGS]
        yield page.note(
            f"The first and the last {_END_WARNINGS} of {len(warnings):,}. All are in logs/warnings_*.jsonl."
        )
    yield page.warnings(page.Noted(warning.message, _origin(warning)) for warning in shown)


def _smoothed(train: Mapping[str, np.ndarray], name: str) -> tuple[list[float], list[float]]:
    """The steps and a loss, as means of consecutive steps."""
    finite = np.isfinite(train[name])
    count = max(1, min(_LOSS_POINTS, int(finite.sum())))
    steps, losses = (
        [part.mean() for part in np.array_split(train[key][finite], count) if len(part)] for key in ("step", name)
    )
    return steps, losses


def _curves(logs: Path, groups: Sequence[Sequence[str]], units: Mapping[str, str]) -> dict[str, str]:
    train = _columns(logs / "train.csv")
    validation = _columns(logs / "validation.csv")
    plots = {}
    if "loss" in train:
        plots["Training loss"] = plot({"loss": _smoothed(train, "loss")}, "Step", "Loss")
    for name in (name for name in train if name.startswith("loss_")):
        plots[f"Loss: {name.removeprefix('loss_')}"] = plot({"loss": _smoothed(train, name)}, "Step", "Loss")
    for keys in groups:
        if curves := {title_of(key): (validation["epoch"], validation[key]) for key in keys if key in validation}:
            is_one_score = len({key.removeprefix("input_") for key in keys}) == 1
            caption = ", ".join(name_of(key) for key in keys[: 1 if is_one_score else None] if key in validation)
            plots[f"Validation {caption}"] = plot(
                curves, "Epoch", title_of(keys[0], units) if is_one_score else "Score"
            )
    return plots


def _cases(side: str, cases: Sequence[dict[str, Any]]) -> str:
    shown = (
        page.case(c["name"], c["note"], c["images"], c.get("legend", {}), c.get("remark", ""))
        for c in map(migrate_example, cases)
    )
    return page.heading(f"The {side} cases") + "".join(shown)


def _time(seconds: dict[str, float]) -> Iterator[str]:
    total = sum(seconds.values()) or 1
    tiles = {}
    for kind, value in seconds.items():
        unit, size = next(((unit, size) for unit, size in _TIME_UNITS.items() if value >= 2 * size), ("s", 1))
        tiles[kind] = page.Noted(f"{value / size:,.1f}", f"{value / total:.0%}", unit)
    yield page.heading("Time") + page.tiles(tiles)
    if seconds["waiting for data"] > _SLOW_LOADING * total:
        yield page.paragraph("Loading holds training up. If there are cores to spare, raise num_workers.")


class ReportWriter:
    """Writes `report.html` after validations, and at the end. Attach it after the handlers whose files it shows.

    Args:
        run: the bundle's run.
        plan: its plan.
        evaluator: the engine that this is attached to or, if that is a trainer, the one that validates it.
        names: of the labels or sets that have scores of their own.
    """

    def __init__(self, run: Run, plan: StoredPlan, evaluator: Any, names: Sequence[str]) -> None:
        self.run = run
        self.plan = plan
        self.evaluator = evaluator
        self.names = list(names)
        self._score_files: list[tuple[int, int, int]] = []
        self._score_parts: list[str] = []
        self._written = time.monotonic()

    def attach(self, engine: Any) -> None:
        self._groups = [*self.run.task.curves]
        key = self.evaluator.state.key_metric_name
        if not any(key in group for group in self._groups):
            self._groups.append([key])
        engine.add_event_handler(Events.STARTED, lambda: save_recording(self._logs, engine.state.rank))
        if engine.state.rank > 0:
            return
        if self.evaluator is not engine:
            self.evaluator.add_event_handler(Events.COMPLETED, self._refresh)
        engine.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._write)

    @property
    def _logs(self) -> Path:
        return self.run.output_dir / "logs"

    def _refresh(self) -> None:
        if time.monotonic() - self._written >= _REFRESH_SECONDS:
            self._write()

    def _write(self) -> None:
        folder = self.run.output_dir
        try:
            parts = list(self._parts(folder))
        except (DataError, KeyError, TypeError, ValueError, csv.Error) as error:  # an edited log must not end the run
            logger.warning(
                "report.html was not refreshed, since a file in %s is not as it was written: %s", folder, error
            )
            return
        page.save_page(folder / "report.html", title_for(self.run, self.plan), parts)
        self._written = time.monotonic()

    def _scores(self, folder: Path, units: Mapping[str, str]) -> list[str]:
        """Kept from the last time while the files are, which is after each validation that sets no record."""
        paths = [folder / "metrics.json", folder / "cases.csv"]
        files = [(s.st_ino, s.st_mtime_ns, s.st_size) for s in map(Path.stat, filter(Path.exists, paths))]
        if files != self._score_files:
            scores = read_record(paths[0])
            rows = _rows(paths[1])
            stage = scores.get("stage", "validation" if self.run.mode == "train" else "evaluation")
            text = _STAGES.get(stage, "")
            if "weights" in scores:
                weights = f"the weights are {scores['weights']}" if scores["weights"] else "there are no weights"
                text += f" The data is {scores['dataset_dir']}, and {weights}."
            parts = [page.heading("Scores"), page.paragraph(text)]
            sections = score_sections(scores, rows, self.names, self.run.task.group_kind, units)
            self._score_parts = [*parts, *sections] if scores else []
            self._score_files = files
        return self._score_parts

    def _parts(self, folder: Path) -> Iterator[str]:
        examples = read_record(folder / "eval" / "examples.json")
        units = self.run.task.units(self.plan)
        warnings = read_warnings(self._logs)
        summary = counted(len(warnings), "warning") if warnings else "no warnings"
        yield page.note(f"The run in {folder}, as of {_when(time.time())}, with {summary} from monai_ext.")
        if warnings:
            yield from _warnings(warnings)
        yield from self._scores(folder / "eval", units)
        yield page.columns(_cases(side, examples[side]) for side in ("worst", "best") if examples.get(side))
        if plots := {**_curves(self._logs, self._groups, units), **examples.get("plots", {})}:
            yield page.heading("Curves") + page.figures(plots)
        if (robustness := folder / "eval" / "robustness.png").exists():
            image = as_text(read_at(robustness, 0, robustness.stat().st_size))
            yield page.heading("Robustness") + page.figures({"Dice against severity": image}, 1180)
        if seconds := read_record(self._logs / "timing.json"):
            yield from _time(seconds)
        record = read_record(folder / "run.json")
        tables: dict[str, Any] = {"Plan": plan_facts(self.run, self.plan), "Settings": setting_facts(self.run, record)}
        yield page.columns(page.heading(title) + page.facts(facts) for title, facts in tables.items())
        if record:
            versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
            processes = "1 process" if record["processes"] == 1 else f"{record['processes']} processes"
            yield page.note(f"Trained by {processes} on {in_words(record['devices'])}, with {versions}.")
