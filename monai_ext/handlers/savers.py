"""Atomic savers for weights and scores."""

from __future__ import annotations

import itertools
import logging
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ignite.engine import Events

from monai_ext.errors import DataError, abbreviate
from monai_ext.handlers.progress import describe_scores
from monai_ext.handlers.reading import has_new_best, scalar_metrics
from monai_ext.metrics import CaseMetric, LabelScores
from monai_ext.utils.files import PathLike, read_json, write_csv, write_error, write_json
from monai_ext.utils.weights import save_weights

_FILES = ("metrics.json", "cases.csv", "examples.json")

logger = logging.getLogger(__name__)


class ModelSaver:
    """Saves a network's weights atomically, as a flat state dict, when the engine that it is attached to completes.

    Args:
        path: the file.
        network: wrapped or bare.
        only_best: on an evaluator, save only when the key metric is the best so far, over all resumes of the run.
    """

    def __init__(self, path: PathLike, network: Any, only_best: bool = False) -> None:
        self.path = Path(path)
        self.network = network
        self.only_best = only_best

    def attach(self, engine: Any) -> None:
        if engine.state.rank == 0:
            engine.add_event_handler(Events.COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        if not self.only_best or has_new_best(engine):
            save_weights(self.network, self.path)


def _move_aside(output_dir: Path, paths: Sequence[Path], into: Path | None) -> Path:
    folders = (output_dir / "earlier" / str(number) for number in itertools.count(1))
    if into is not None and any((into / path.relative_to(output_dir)).exists() for path in paths):
        into = None
    kept = into or next(folder for folder in folders if not folder.exists())
    for path in paths:
        target = kept / path.relative_to(output_dir)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        except OSError as error:
            raise write_error(target, error) from error
    return kept


def set_aside(output_dir: Path, paths: Sequence[Path], into: Path | None = None) -> Path:
    """Move results that new ones would replace to `earlier/`, and return their folder: `into`, if it has room."""
    kept = _move_aside(output_dir, paths, into)
    names = abbreviate([str(path.relative_to(output_dir)) for path in paths])
    logger.warning("Earlier results, from other data, weights or settings, are now in %s: %s.", kept, names)
    return kept


class ScoreSaver:
    """Writes `metrics.json` (flat and strict: NaN is null) with all scalar metrics, and a metric's `cases.csv`.

    Other scores that stand there are moved to `earlier/`, beside `folder`, unless training is replacing its own.

    Args:
        folder: where the two go.
        metric: the one of the evaluator's metrics that has a row for each case, if any.
        only_best: write only when the key metric is the best so far, so that the files describe the best model.
        origin: the `dataset_dir` and `weights`, for `metrics.json`.
        patients: by case, a pseudonym for the column `patient`. Without any, there is no such column.
        earlier: gives the folder to which the same evaluation has moved predictions, if any. Scores then go there too.
    """

    def __init__(
        self,
        folder: PathLike,
        metric: CaseMetric | None,
        only_best: bool = False,
        origin: Mapping[str, str] | None = None,
        patients: Mapping[str, str] | None = None,
        earlier: Callable[[], Path | None] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.metric = metric
        self.only_best = only_best
        self.origin = origin or {}
        self.patients = patients or {}
        self._earlier = earlier

    def attach(self, engine: Any) -> None:
        if engine.state.rank == 0:
            engine.add_event_handler(Events.COMPLETED, self)

    def _would_be_lost(self, earlier: Mapping[str, Any], scores: Mapping[str, Any]) -> bool:
        if self.only_best:
            return earlier.get("stage") == "evaluation"
        both = [(value, scores.get(name)) for name, value in earlier.items() if isinstance(value, float)]
        return any(now is None or not math.isclose(before, now, rel_tol=1e-4) for before, now in both)

    def _make_room(self, scores: Mapping[str, Any]) -> None:
        try:
            earlier = read_json(self.folder / "metrics.json")
        except DataError:
            return
        into = self._earlier() if self._earlier else None
        if into is None and not self._would_be_lost(earlier, scores):
            return
        files = [path for name in _FILES if (path := self.folder / name).exists()]
        # Evaluation has steps that validation lacks, such as the plan's largest_component, so its scores may differ.
        if earlier.get("stage") == "validation" and self.origin.items() <= earlier.items():
            logger.info(
                "The scores of training's own validation are kept in %s.", _move_aside(self.folder.parent, files, into)
            )
        else:
            set_aside(self.folder.parent, files, into)

    def __call__(self, engine: Any) -> None:
        if self.only_best and not has_new_best(engine):
            return
        scores = {**scalar_metrics(engine), **({} if self.metric is None else self.metric.scores)}
        if isinstance(self.metric, LabelScores) and self.metric.surface_tolerance is not None:
            scores["surface_tolerance"] = float(self.metric.surface_tolerance)
        self._make_room(scores)
        rows = [] if self.metric is None else self.metric.rows()
        if any(row.get("case") in self.patients for row in rows):
            rows = [{"case": row["case"], "patient": self.patients.get(row["case"]), **row} for row in rows]
        if rows:
            write_csv(self.folder / "cases.csv", rows)
        stage = {"stage": "validation" if self.only_best else "evaluation"} if self.origin else {}
        write_json(self.folder / "metrics.json", {**scores, **self.origin, **stage})
        if not self.only_best:
            count = f"{len(rows)} cases: " if rows else ""
            logger.info("%s%s. All scores are in %s.", count, describe_scores(engine), self.folder)
