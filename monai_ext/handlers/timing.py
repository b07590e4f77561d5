"""Where a run's time goes."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from monai_ext.errors import DataError
from monai_ext.utils.files import PathLike, read_json, write_json

KINDS = ("waiting for data", "computing", "validating")


class TimingHandler:
    """Adds up rank 0's seconds by kind in `timing.json`, over all resumes. The trainer's loader must be keyed.

    Args:
        log_dir: where the file goes.
        evaluator: the file is written after each of its runs.
    """

    def __init__(self, log_dir: PathLike, evaluator: Engine) -> None:
        self.path = Path(log_dir) / "timing.json"
        self.evaluator = evaluator
        self.seconds = dict.fromkeys(KINDS, 0.0)
        self._since = 0.0

    def attach(self, trainer: Any) -> None:
        if trainer.state.rank > 0:
            return
        trainer.add_event_handler(Events.STARTED, self._open)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._start)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stepped)
        self.evaluator.add_event_handler(Events.STARTED, self._start)
        self.evaluator.add_event_handler(Events.COMPLETED, self._validated)

    def _open(self, trainer: Any) -> None:
        with contextlib.suppress(DataError, KeyError, TypeError, ValueError):
            saved = read_json(self.path) if trainer.state.iteration else self.seconds
            self.seconds = {kind: float(saved[kind]) for kind in KINDS}

    def _start(self) -> None:
        self._since = time.perf_counter()

    def _stepped(self, trainer: Any) -> None:
        self.seconds["computing"] += time.perf_counter() - self._since
        self.seconds["waiting for data"] += trainer.state.dataloader.waited

    def _validated(self) -> None:
        self.seconds["validating"] += time.perf_counter() - self._since
        write_json(self.path, self.seconds, durable=False)
