"""Showing how far the prediction of one large image has come."""

from __future__ import annotations

import logging
import time

from tqdm import tqdm

_BAR_AFTER_SECONDS = 3
_LOG_SECONDS = 15

logger = logging.getLogger(__name__)


class Progress:
    """Counts up to a `total` of some `unit`: in a bar on a terminal, and else in the log. Quick work shows nothing."""

    def __init__(self, total: int, unit: str) -> None:
        self._total = total
        self._unit = unit
        self._done = 0.0
        self._start = time.monotonic()
        self._logged = self._start
        is_hidden = None if logger.isEnabledFor(logging.INFO) else True  # None asks whether there is a terminal
        self._bar = tqdm(total=total, unit=unit, leave=False, delay=_BAR_AFTER_SECONDS, disable=is_hidden)

    def add(self, count: float) -> None:
        self._done = min(self._done + count, self._total)
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.update(round(self._done) - self._bar.n)
        elif self._done and now - self._logged > _LOG_SECONDS:
            self._logged = now
            left = tqdm.format_interval((now - self._start) * (self._total / self._done - 1))
            logger.info("%s %d of %d, %s left", self._unit.capitalize(), round(self._done), self._total, left)

    def close(self) -> None:
        self._bar.close()
