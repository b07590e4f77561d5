"""Requests to save and stop: signals and a time limit."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Any

from monai_ext.data.workers import JOB_SIGNALS
from monai_ext.utils.failures import catching_signals

TIME_LIMIT_EXIT_CODE = 75  # EX_TEMPFAIL: try again later


class Preempted(SystemExit):
    """Training saved a checkpoint and stopped early. `code` is 128 plus the signal, or 75 for the time limit."""


class StopRequest:
    """Notes a signal, or that `time_limit` seconds have passed, for the trainer to act on between steps."""

    def __init__(self, time_limit: float | None) -> None:
        self._time_limit = time_limit
        self._since = time.monotonic()
        self._signal = 0

    def exit_code(self) -> int:
        """The code to exit with; 0 while nothing asks for a stop."""
        if self._signal:
            return 128 + self._signal
        expired = self._time_limit is not None and time.monotonic() - self._since >= self._time_limit
        return TIME_LIMIT_EXIT_CODE if expired else 0

    def _note(self, number: int, _frame: Any) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals for a while. A second Ctrl-C interrupts at once."""
        with catching_signals(JOB_SIGNALS, self._note):
            try:
                yield
            finally:
                self._signal = 0
                self._since = time.monotonic()


def describe(exit_code: int) -> str:
    """Name the cause behind an exit code."""
    return "the time limit" if exit_code == TIME_LIMIT_EXIT_CODE else signal.Signals(exit_code - 128).name
