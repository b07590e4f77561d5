"""Atomic savers for weights and scores."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ignite.engine import Events

from monai_ext.handlers.progress import describe_scores
from monai_ext.handlers.reading import has_new_best
from monai_ext.metrics import CaseMetric
from monai_ext.utils.files import PathLike, write_csv, write_json
from monai_ext.utils.weights import save_weights

logger = logging.getLogger(__name__)


class ModelSaver:
    """Saves a network's weights atomically, as a flat state dict, when the engine that it is attached to completes.

    Args:
        path: the file.
        network: wrapped or bare.
        only_best: on an evaluator, save only when the key metric is the best so far, over all resumes of the run.
    """

    def __init__(self, path: PathLike, network: Any, only_best: bool = False) -> None:
        self.path, self.network, self.only_best = Path(path), network, only_best

    def attach(self, engine: Any) -> None:
        if engine.state.rank == 0:
            engine.add_event_handler(Events.COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        if not self.only_best or has_new_best(engine):
            save_weights(self.network, self.path)


class ScoreSaver:
    """Writes a metric's `metrics.json` (flat and strict: NaN is null) and `cases.csv` after an evaluation.

    Args:
        folder: where the two go.
        metric: one of the evaluator's metrics.
        only_best: write only when the key metric is the best so far, so that the files describe the best model.
    """

    def __init__(self, folder: PathLike, metric: CaseMetric, only_best: bool = False) -> None:
        self.folder, self.metric, self.only_best = Path(folder), metric, only_best

    def attach(self, engine: Any) -> None:
        if engine.state.rank == 0:
            engine.add_event_handler(Events.COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        if self.only_best and not has_new_best(engine):
            return
        rows = self.metric.rows()
        write_csv(self.folder / "cases.csv", rows)
        write_json(self.folder / "metrics.json", self.metric.scores)
        if not self.only_best:
            logger.info("%d cases: %s. All scores are in %s.", len(rows), describe_scores(engine), self.folder)
