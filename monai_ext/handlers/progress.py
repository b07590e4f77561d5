"""Progress on the console."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import sys
import time
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from monai_ext.handlers.reading import latest_loss, scalar_metrics
from monai_ext.metrics.base import mean_of_known
from monai_ext.reports.wording import misses_in_words

_SHOWN_SCORES = 6
_FEW_SCORES = 8
_UNSHOWN = re.compile("threshold|^(missed|invented)(_|$)")
_LONGEST_SILENCE = 60  # in seconds, when there is no bar

logger = logging.getLogger(__name__)


def describe_scores(evaluator: Any) -> str:
    """The key metric and the first few other scores; of many, only those that belong to it. Then their misses."""
    scores = scalar_metrics(evaluator)
    key = evaluator.state.key_metric_name or ""
    misses = misses_in_words(scores)
    usual = [name for name in scores if name == key or not _UNSHOWN.search(name)]
    names = [name for name in usual if (key in name or len(usual) <= _FEW_SCORES) and name != "crop_border"]
    shown = sorted(names, key=lambda name: name != key)[:_SHOWN_SCORES]
    text = ", ".join(f"{name} {scores[name]:.4f}" for name in shown)
    return f"{text}; {misses}" if misses else text


class ProgressHandler:
    """Shows one bar with the loss and the time left; off a terminal, logs a line per epoch and every minute.

    Args:
        evaluator: its scores are logged after each validation.
    """

    def __init__(self, evaluator: Engine | None = None) -> None:
        self.evaluator = evaluator
        self._bar: Any = None
        self._stack = contextlib.ExitStack()
        self._losses: list[float] = []
        self._first_step = 0
        self._start = 0.0
        self._last_line = 0.0

    def attach(self, engine: Any) -> None:
        if engine.state.rank > 0:
            return
        engine.add_event_handler(Events.STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._close)
        if self.evaluator is not None:
            self.evaluator.add_event_handler(Events.COMPLETED, self._validated)

    @staticmethod
    def _total(engine: Any) -> int | None:
        return engine.state.epoch_length and engine.state.epoch_length * engine.state.max_epochs

    def _open(self, engine: Any) -> None:
        self._close()
        self._first_step = engine.state.iteration
        self._losses = []
        self._start = time.monotonic()
        self._last_line = self._start
        if sys.stderr.isatty():
            bar = tqdm(
                total=self._total(engine), initial=self._first_step, unit="step", smoothing=0, dynamic_ncols=True
            )
            self._bar = self._stack.enter_context(bar)
            self._stack.enter_context(logging_redirect_tqdm())

    def _close(self) -> None:
        self._stack.close()
        self._bar = None

    def _step(self, engine: Any) -> None:
        state = engine.state
        now = time.monotonic()
        if math.isfinite(loss := latest_loss(engine)):
            self._losses.append(loss)
        if self._bar is not None:
            del self._losses[:-20]
            self._bar.set_description(f"epoch {state.epoch}/{state.max_epochs}", refresh=False)
            self._bar.set_postfix_str(f"loss {mean_of_known(self._losses):.4g}", refresh=False)
            self._bar.update()
        elif now - self._last_line >= _LONGEST_SILENCE or state.iteration % (state.epoch_length or math.inf) == 0:
            mean = mean_of_known(self._losses)
            line = f"Epoch {state.epoch}/{state.max_epochs}, step {state.iteration}: loss {mean:.4g}"
            if total := self._total(engine):
                pace = (now - self._start) / max(1, state.iteration - self._first_step)
                line += f", {tqdm.format_interval(pace * (total - state.iteration))} left"
            logger.info(line)
            self._losses = []
            self._last_line = now

    def _validated(self, evaluator: Any) -> None:
        state = evaluator.state
        best = f" (best {state.best_metric:.4f}, epoch {state.best_metric_epoch})" if state.key_metric_name else ""
        logger.info("Validation after epoch %d: %s%s", state.epoch, describe_scores(evaluator), best)
